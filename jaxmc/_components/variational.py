"""A mean for each column plus a few factors with normal priors, by variational Bayes.

As in Ilin and Raiko (2010). A row's coordinates are its factors and 1, and a column's
are its factors and its mean. The noise variance σ² is the residual sum of squares over
the count of entries less the degrees of freedom.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxmc._numerics.cells import Cells

# A component's strength is its sum of squares on the observed cells over σ²√(mn). Below
# 1 it cannot be told from noise. A lower limit would count noise in small tables.
COUNTED = 2.5
# For values up to 1: the least σ at which rounding spares the degrees of freedom, and a
# prior for the means that is as good as flat.
MIN_NOISE, _MEAN_SPREAD = 1e-6, 1e3
# Below this σ the degrees of freedom are counted. A lower limit would let rounding into
# them, and a higher one would overlook that weak components are shrunk.
_MAX_COUNTING_NOISE = 1e-5
# The degrees of freedom that the other columns lend to one's own noise level. With
# fewer, a component can settle on one column and take its noise away.
_SHARED_FREEDOM = 3
# The elements of the covariances formed at once: memory, for fewer Python calls.
_CHUNK = 2**20


class Data(NamedTuple):
    cells: Cells
    values: np.ndarray
    weights: np.ndarray
    shares_noise: bool  # if not, each column has a level of its own

    @property
    def long(self) -> int:
        """The axis with more lines."""
        return int(self.cells.shape[1] > self.cells.shape[0])

    def by_long_line(self, by_cell: np.ndarray) -> Any:
        matrix = self.cells.matrix(by_cell)
        if not self.long:
            return matrix
        return matrix.T.tocsr() if scipy.sparse.issparse(matrix) else matrix.T


class Fit(NamedTuple):
    """The rows' factors are uncorrelated, with mean 0 and variance 1."""

    means: list[np.ndarray]  # of the rows' coordinates, and of the columns'
    seconds: np.ndarray  # the second moments of each line of the short side
    spreads: np.ndarray  # of the columns' factors
    strengths: np.ndarray
    variance: float  # σ²
    ratios: np.ndarray  # of each column's noise variance to σ²
    levels: np.ndarray  # each column's noise level, without the floor or the shrinkage
    freedom: float  # the degrees that are left to the residual

    @property
    def counted(self) -> int:
        return int(np.sum(self.strengths > COUNTED))

    @property
    def is_exact(self) -> bool:
        """Whether σ² is at its floor, which a mean over columns only comes near."""
        return self.variance < 2 * MIN_NOISE**2

    def weights(self, data: Data) -> np.ndarray:
        if data.shares_noise:
            return data.weights
        return data.weights / self.ratios[data.cells.cols]

    def only(self, is_kept: np.ndarray) -> "Fit":
        kept = np.append(is_kept, True)
        return self._replace(
            means=[x[:, kept] for x in self.means],
            seconds=self.seconds[:, kept][:, :, kept],
            spreads=self.spreads[is_kept],
            strengths=self.strengths[is_kept],
        )


def without_factors(data: Data) -> Fit:
    """For values that are centred in each column."""
    rows, cols = data.cells.shape
    means, none = [np.ones((rows, 1)), np.zeros((cols, 1))], np.zeros(0)
    variance = max(np.mean(data.weights * data.values**2), MIN_NOISE**2)
    seconds = means[1 - data.long][:, None]
    return swept(
        data, Fit(means, seconds, none, none, variance, np.ones(cols), none, 0)
    )


def swept(data: Data, fit: Fit) -> Fit:
    """Update the long side, the short one, the noise and the priors."""
    long, short, weights = data.long, 1 - data.long, fit.weights(data)
    priors = _priors(fit)
    first, moments, squares, grams, sums = _long_side(data, fit, priors[long])
    second, seconds = _posterior(grams, sums, priors[short], fit.variance)
    order = slice(None, None, -1 if long else 1)
    means = [first, second][order]

    # The estimates' variance over σ² is the degrees of freedom. It also counts the
    # changes of basis, which move no estimate.
    estimates, expected = data.cells.sample(*means), np.sum(grams * seconds, (1, 2))
    spent = (expected.sum() - weights @ estimates**2) / fit.variance
    if fit.variance < _MAX_COUNTING_NOISE**2:
        # Rounding swamps that in a line with too few entries. But without noise nothing
        # is shrunk, so each coordinate that the entries determine spends one.
        rows, cols = data.cells.counts
        spent = rows.clip(0, fit.counted).sum() + cols.clip(0, fit.counted + 1).sum()
    freedom = float(len(weights) - spent + fit.counted * (fit.counted + 1))
    residual = weights @ (data.values - estimates) ** 2
    variance, ratios = residual / max(freedom, 1), fit.ratios
    levels = np.sqrt(variance * ratios)
    if not data.shares_noise:
        if long:  # the columns' expected squares are from before the rows' update
            estimates, expected = data.cells.sample(fit.means[0], first), squares
        shrunk, levels = _column_noise(data, fit, estimates, expected, freedom)
        variance = np.exp(np.log(shrunk).mean())
        ratios = shrunk / variance
    variance = max(variance, MIN_NOISE**2)

    bases, spreads = _bases(*[moments, seconds.mean(0)][order])
    seconds = bases[short].T @ seconds @ bases[short]
    diagonals = np.sum(grams @ bases[long] * bases[long], axis=1)
    strengths = np.sum(diagonals * np.linalg.diagonal(seconds), axis=0)[:-1]
    strengths /= variance * np.sqrt(float(len(first)) * len(second))
    means = [x @ basis for x, basis in zip(means, bases, strict=True)]
    return Fit(means, seconds, spreads, strengths, variance, ratios, levels, freedom)


def deviance(data: Data, fit: Fit) -> float:
    """−2 log-likelihood, up to a constant, with the long side integrated out."""
    other, weights = fit.means[1 - data.long], fit.weights(data)
    mean, spreads = _priors(fit)[data.long]
    total = weights @ data.values**2 / fit.variance
    total += np.log(fit.variance / weights).sum()
    for _, _, grams, values in _chunks(data, fit):
        sums = values @ other
        precisions = (
            np.eye(len(mean)) + np.outer(spreads, spreads) * grams / fit.variance
        )
        moves = _posterior(grams, sums, (mean, spreads), fit.variance)[0] - mean
        total += np.linalg.slogdet(precisions)[1].sum()
        total -= np.sum(moves * (sums - grams @ mean)) / fit.variance
        total -= (2 * sums - grams @ mean).sum(0) @ mean / fit.variance
    return float(total)


def _priors(fit: Fit) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """The means and spreads of a row's coordinates, and of a column's."""
    one = np.eye(len(fit.spreads) + 1)[-1]
    return (one, 1 - one), (0 * one, np.append(fit.spreads, _MEAN_SPREAD))


def _chunks(data: Data, fit: Fit) -> Iterator[tuple[slice, Any, np.ndarray, Any]]:
    """Lines of the long side, with their weights, Gram matrices and weighted values."""
    weights, (short, width) = fit.weights(data), fit.seconds.shape[:2]
    matrices = [data.by_long_line(x) for x in (weights, weights * data.values)]
    packed, step = _packed(fit.seconds), max(_CHUNK // width**2, short)
    for k in range(0, data.cells.shape[data.long], step):
        mask, values = (x[k : k + step] for x in matrices)
        yield slice(k, k + step), mask, _unpacked(mask @ packed, width), values


def _packed(matrices: np.ndarray) -> np.ndarray:
    """Symmetric matrices as their upper triangles, which halves the products."""
    i, j = np.triu_indices(matrices.shape[1])
    return np.ascontiguousarray(matrices[:, i, j])


def _unpacked(packed: np.ndarray, width: int) -> np.ndarray:
    (i, j), places = np.triu_indices(width), np.empty((width, width), int)
    places[i, j] = places[j, i] = np.arange(len(i))
    return packed.take(places, axis=1)


def _long_side(data: Data, fit: Fit, prior: tuple) -> tuple[np.ndarray, ...]:
    """Its means, their mean second moments, and each line's expected sum of squares.

    Then the short side's normal equations.
    """
    other, lines = fit.means[1 - data.long], data.cells.shape[data.long]
    grams, sums, total = 0 * _packed(fit.seconds), 0 * other, 0 * fit.seconds[0]
    means, squares = np.empty((lines, len(total))), np.empty(lines)
    for part, mask, own, values in _chunks(data, fit):
        means[part], seconds = _posterior(own, values @ other, prior, fit.variance)
        squares[part] = np.einsum("kij,kij->k", own, seconds)
        grams += mask.T @ _packed(seconds)
        sums += values.T @ means[part]
        total += seconds.sum(0)
    return means, total / lines, squares, _unpacked(grams, len(total)), sums


def _posterior(
    grams: np.ndarray, sums: np.ndarray, prior: tuple, variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The means and second moments of each line's regression, under a normal prior."""
    mean, spreads = prior
    scales = np.outer(spreads, spreads) / variance
    inverses = np.linalg.inv(np.eye(len(mean)) + scales * grams) * scales
    means = mean + (inverses @ (sums - grams @ mean)[..., None])[..., 0]
    return means, variance * inverses + means[:, None] * means[:, :, None]


def _column_noise(
    data: Data, fit: Fit, estimates: np.ndarray, expected: np.ndarray, freedom: float
) -> tuple[np.ndarray, np.ndarray]:
    """Their variances, shrunk towards each other; and their own levels."""
    explained, residual = (
        data.cells.sums(data.weights * x**2)[1]
        for x in (estimates, data.values - estimates)
    )
    spent = (expected - explained / fit.ratios) / fit.variance
    own = np.maximum(data.cells.counts[1] - spent, MIN_NOISE)
    own *= max(freedom, 1) / own.sum()
    typical = np.sum(residual / fit.ratios) / own.sum()
    shrunk = (residual + _SHARED_FREEDOM * typical) / (own + _SHARED_FREEDOM)
    # A column with under one degree of freedom takes the rest from the others.
    levels = np.sqrt((residual + (1 - own).clip(0) * shrunk) / own.clip(1))
    return np.maximum(shrunk, MIN_NOISE**2), levels


def _bases(rows: np.ndarray, cols: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Given each side's second moments, those of a `Fit`; and the columns' spreads."""
    mean = rows[:-1, -1]
    values, vectors = np.linalg.eigh(rows[:-1, :-1] - np.outer(mean, mean))
    root = vectors * np.sqrt(np.maximum(values, MIN_NOISE**2))
    values, vectors = np.linalg.eigh(root.T @ cols[:-1, :-1] @ root)
    basis = np.eye(len(rows))
    basis[:-1] = np.column_stack([root @ vectors[:, ::-1], mean])
    return [np.linalg.inv(basis).T, basis], np.sqrt(np.abs(values[::-1]))
