"""The noise level of some entries, and the components that stand above it.

A fit that predicts well shrinks the true components and spends many others on noise, so
its residual says more about its penalty than about the data. Here the entries are
fitted anew, as a mean for each column plus a few factors with normal priors, by
variational Bayes (Ilin and Raiko, 2010). Then σ² is the residual sum of squares over
the count of entries less the degrees of freedom.

A row's coordinates are its factors and 1, and a column's its factors and its mean.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxmc._model.entries import Entries
from jaxmc._model.pattern import leading_eigenpairs
from jaxmc._model.uncompiled.cells import Cells

# A component's strength is its sum of squares on the observed cells over σ²√(mn). Below
# 1 it cannot be told from noise. Those above the first limit are counted: a lower one
# would count noise in small tables. Those below the second are dropped: a lower one
# would keep more weak components out of the noise level, in more sweeps.
_COUNTED, _KEPT = 2.5, 1.5
# The most components that are sought. More would describe richer data, in a time that
# grows with their cube.
_MAX_COMPONENTS = 50
# A quick search tries this many, or as many as keep that cube times the lines within
# the second limit. More would finish the search on more data, and delay every summary.
_QUICK_COMPONENTS, _QUICK_WORK = 8, 8e6
# The fewest components that a round adds, and the power steps that find them. More of
# either save sweeps, at a higher price for each.
_MIN_ADDED, _POWER_STEPS = 4, 4
# The sweeps end once σ and the counted strengths move by less than these shares.
# Smaller ones add sweeps, and digits that the sampling error hides.
_TOL, _STRENGTH_TOL, _MAX_SWEEPS = 2e-3, 0.05, 100
# Over the largest deviation from a column's mean: the least σ that rounding lets the
# degrees of freedom resolve, and a prior for the means that is as good as flat.
_MIN_NOISE, _MEAN_SPREAD = 1e-6, 1e3
# With fewer degrees of freedom left, σ would be off by over a third.
_MIN_FREEDOM = 4
# The elements of the covariances formed at once: memory, for fewer Python calls.
_CHUNK = 2**20


class Separated(NamedTuple):
    """The entries are near ``means + left @ right.T``, plus noise."""

    noise: float
    left: np.ndarray  # with a column for each component that is counted
    right: np.ndarray
    means: np.ndarray
    spread: float  # the root of the columns' summed variances, noise included
    is_cut: bool  # whether the search ended early, so that the noise is only a bound


class _Data(NamedTuple):
    cells: Cells
    values: np.ndarray
    weights: np.ndarray
    long: int  # the axis with more lines
    # The weights and the weighted values, with a row for each line of that axis.
    matrices: tuple[Any, Any]


class _Fit(NamedTuple):
    """The rows' factors are uncorrelated, with mean 0 and variance 1."""

    means: list[np.ndarray]  # of the rows' coordinates, and of the columns'
    seconds: np.ndarray  # the second moments of each line of the short side
    spreads: np.ndarray  # of the columns' factors
    variance: float  # of the noise
    strengths: np.ndarray
    freedom: float  # the degrees that are left to the residual


def separate(entries: Entries, is_quick: bool) -> Separated | None:
    """None if the entries are too few. Every line must have one."""
    cells = Cells(entries.rows, entries.cols, entries.shape)
    weights = np.ones(len(cells.rows)) if entries.weights is None else entries.weights
    weights = weights / weights.mean()
    # In two steps, so that the sums cannot overflow.
    size = np.abs(entries.values).max() or 1.0
    centres = cells.sums(weights * entries.values / size)[1] / cells.sums(weights)[1]
    values = entries.values / size - centres[cells.cols]
    largest = max(np.abs(values).max(), _MIN_NOISE)
    values, unit = values / largest, size * largest
    long = int(entries.shape[1] > entries.shape[0])
    first, second = (
        _by_line(cells.matrix(x), long) for x in (weights, weights * values)
    )
    data = _Data(cells, values, weights, long, (first, second))

    quick = max(_QUICK_COMPONENTS, (_QUICK_WORK / sum(cells.shape)) ** (1 / 3))
    fit, is_cut = _grown(data, quick if is_quick else np.inf)
    if fit.freedom < _MIN_FREEDOM:
        return None
    (a, b), counted = fit.means, np.flatnonzero(fit.strengths > _COUNTED)
    noise = np.sqrt(_squares(data, fit.means)[0] / fit.freedom)
    total = len(b) * (fit.spreads @ fit.spreads + noise**2)
    return Separated(
        float(unit * noise),
        a[:, counted],
        unit * b[:, counted],
        size * centres + unit * b[:, -1],
        float(unit * np.sqrt(total)),
        is_cut,
    )


def _grown(data: _Data, limit: float) -> tuple[_Fit, bool]:
    """Add components while all stand above the noise; and whether a limit ended it."""
    # Centring takes one rank from the rows, and the noise needs one for itself.
    room = min(data.cells.shape[0] - 2, data.cells.shape[1] - 1)
    most = min(room, _MAX_COMPONENTS)
    fit, count, last = _swept(data, _without_factors(data)), 0, -1
    while last < count == len(fit.spreads) < most and fit.variance > _MIN_NOISE**2:
        added = min(max(count // 2, _MIN_ADDED), most - count)
        if count + added > limit:
            return fit, True
        fit = _swept(data, _swept(data, _widened(data, fit, added)))
        if count + added == most or fit.strengths.min() < 2 * _COUNTED:
            fit = _settled(data, fit)
        count, last = int(np.sum(fit.strengths > _COUNTED)), count
    return fit, count == most < room


def _by_line(matrix: Any, axis: int) -> Any:
    if not axis:
        return matrix
    return matrix.T.tocsr() if scipy.sparse.issparse(matrix) else matrix.T


def _without_factors(data: _Data) -> _Fit:
    means = [np.ones((data.cells.shape[0], 1)), np.zeros((data.cells.shape[1], 1))]
    variance = max(np.mean(data.weights * data.values**2), _MIN_NOISE**2)
    seconds, none = means[1 - data.long][:, None], np.zeros(0)
    return _Fit(means, seconds, none, variance, none, 0.0)


def _widened(data: _Data, fit: _Fit, extra: int) -> _Fit:
    """With the residual's leading components before its own."""
    cells, short = data.cells, 1 - data.long
    # Without their mean, the thinnest lines would lead.
    roots = [np.sqrt((x + x.mean()) / 2) for x in cells.counts]
    errors = np.sqrt(data.weights) * (data.values - cells.sample(*fit.means))
    matrix = cells.matrix(errors / (roots[0][cells.rows] * roots[1][cells.cols]))
    matrix, size = matrix.T if data.long else matrix, cells.shape[short]
    squares, vectors = leading_eigenpairs(
        lambda x: matrix.T @ (matrix @ x), size, min(2 * extra, size), _POWER_STEPS
    )
    spreads = np.sqrt(np.maximum(squares[-extra:], 0))
    new = vectors[:, -extra:] * np.sqrt(len(errors)) / roots[short][:, None]
    old, means = fit.means[short], list(fit.means)
    means[short] = both = np.column_stack([new * spreads**short, old])
    seconds = both[:, None] * both[:, :, None]
    seconds[:, extra:, extra:] = fit.seconds
    return fit._replace(
        means=means,
        seconds=seconds,
        spreads=np.append(spreads, fit.spreads),
        strengths=np.append(np.zeros(extra), fit.strengths),
    )


def _settled(data: _Data, fit: _Fit) -> _Fit:
    for _ in range(_MAX_SWEEPS):
        last, fit = fit, _swept(data, fit)
        fall = 1 - np.sqrt(fit.variance / last.variance)
        # While σ falls, a weak component may yet emerge.
        is_kept = fit.strengths > (_KEPT if fall < 5 * _TOL else _TOL)
        is_kept |= fit.strengths > (1 + _STRENGTH_TOL) * last.strengths
        if not is_kept.all():
            fit = _only(fit, is_kept)
        elif abs(fall) < _TOL:
            moves = np.abs(fit.strengths - last.strengths) / fit.strengths
            if not (moves > _STRENGTH_TOL).any():
                break
    return fit


def _only(fit: _Fit, is_kept: np.ndarray) -> _Fit:
    kept = np.append(is_kept, True)
    return fit._replace(
        means=[x[:, kept] for x in fit.means],
        seconds=fit.seconds[:, kept][:, :, kept],
        spreads=fit.spreads[is_kept],
        strengths=fit.strengths[is_kept],
    )


def _swept(data: _Data, fit: _Fit) -> _Fit:
    """Update the long side, the short one, the priors and σ."""
    long, short, width = data.long, 1 - data.long, len(fit.spreads) + 1
    one = np.eye(width)[-1]
    priors = (one, 1 - one), (0 * one, np.append(fit.spreads, _MEAN_SPREAD))
    # Symmetric matrices are multiplied as their upper triangles.
    i, j = np.triu_indices(width)
    places = np.empty((width, width), int)
    places[i, j] = places[j, i] = np.arange(len(i))
    packed, lines = np.ascontiguousarray(fit.seconds[:, i, j]), data.cells.shape[long]
    grams, sums = np.zeros_like(packed), np.zeros((len(packed), width))
    parts, total, step = (
        [],
        np.zeros((width, width)),
        max(_CHUNK // width**2, len(sums)),
    )
    for k in range(0, lines, step):
        weights, values = (x[k : k + step] for x in data.matrices)
        own = (weights @ packed)[:, places], values @ fit.means[short]
        part, seconds = _posterior(*own, priors[long], fit.variance)
        grams += weights.T @ seconds[:, i, j]
        sums += values.T @ part
        total += seconds.sum(0)
        parts.append(part)
    grams = grams[:, places]
    part, seconds = _posterior(grams, sums, priors[short], fit.variance)
    order = slice(None, None, -1 if long else 1)
    means = [np.concatenate(parts), part][order]

    residual, explained = _squares(data, means)
    # The estimates' variance over σ², less the changes of basis, which move none.
    spent = (np.vdot(grams, seconds) - explained) / fit.variance
    rank = np.sum(fit.strengths > _COUNTED)
    freedom = float(len(data.values) - spent + rank * (rank + 1))
    variance = max(residual / max(freedom, 1), _MIN_NOISE**2)

    bases, spreads = _bases(*[total / lines, seconds.mean(0)][order])
    seconds = bases[short].T @ seconds @ bases[short]
    diagonals = np.sum(grams @ bases[long] * bases[long], axis=1)
    squares = np.sum(diagonals * np.linalg.diagonal(seconds), axis=0)[:-1]
    strengths = squares / (variance * np.sqrt(float(lines) * len(sums)))
    means = [x @ basis for x, basis in zip(means, bases, strict=True)]
    return _Fit(means, seconds, spreads, variance, strengths, freedom)


def _posterior(
    grams: np.ndarray,
    sums: np.ndarray,
    prior: tuple[np.ndarray, np.ndarray],
    variance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The means and second moments of each line's regression, under a normal prior."""
    mean, spreads = prior
    scales = np.outer(spreads, spreads) / variance
    inverses = np.linalg.inv(np.eye(len(mean)) + scales * grams) * scales
    means = mean + (inverses @ (sums - grams @ mean)[..., None])[..., 0]
    return means, variance * inverses + means[:, None] * means[:, :, None]


def _squares(data: _Data, means: list[np.ndarray]) -> tuple[float, float]:
    """The weighted sums of squares of the residual and of the estimates."""
    estimates = data.cells.sample(*means)
    return data.weights @ (data.values - estimates) ** 2, data.weights @ estimates**2


def _bases(rows: np.ndarray, cols: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Given each side's second moments, those of a `_Fit`; and the columns' spreads."""
    mean = rows[:-1, -1]
    values, vectors = np.linalg.eigh(rows[:-1, :-1] - np.outer(mean, mean))
    root = vectors * np.sqrt(np.maximum(values, _MIN_NOISE**2))
    values, vectors = np.linalg.eigh(root.T @ cols[:-1, :-1] @ root)
    basis = np.eye(len(rows))
    basis[:-1] = np.column_stack([root @ vectors[:, ::-1], mean])
    return [np.linalg.inv(basis).T, basis], np.sqrt(np.abs(values[::-1]))
