"""Factor analysis by variational Bayes, as in Ilin and Raiko (2010).

A cell is its column's mean plus a few factors with normal priors, plus noise. A row's
coordinates are its factors and 1, and a column's are its factors and its mean. The
noise variance σ² is the residual sum of squares over the count of entries less the
degrees of freedom.

`swept` improves a fit. `search` uses it to find the number of factors, and `refit` to
fit a known number to other rows.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxmc._numerics.cells import Cells, Matrix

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
# A refit ends once a sweep changes the noise variances by less than this share. A
# smaller one would take more sweeps, for a change that their sampling error hides.
_REFIT_TOL, _MAX_REFIT_SWEEPS = 1e-3, 100
# A refit works in this unit, which raises the floor of σ to 2⁻¹⁶. Below that, float64
# holds neither the model's precision matrix nor the posterior of a row with few cells.
_REFIT_UNIT = 2**-16 / MIN_NOISE

# The means and the spreads of the normal prior of a line's coordinates.
_Prior = tuple[np.ndarray, np.ndarray]


class FactorModel(NamedTuple):
    """A row is ``means + loadings @ z`` plus noise, where z is standard normal."""

    means: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray  # each column's variance


class Observed:
    """The cells to fit, with values of size up to about 1.

    Args:
        weights: Each cell's precision, up to a factor.
        noise: Whether the columns have one level, or each its own. "guarded" levels
            cannot fall to zero, as a search needs; "pooled" ones are less biased.
        repeats: How often each row counts. If they are given, the rows are taken as the
            long side.
    """

    def __init__(
        self,
        cells: Cells,
        values: np.ndarray,
        weights: np.ndarray,
        noise: Literal["shared", "guarded", "pooled"],
        repeats: np.ndarray | None = None,
    ) -> None:
        self.cells, self.values, self.noise = cells, values, noise
        # The axis whose lines are solved in chunks, and whose moments are not kept.
        self.long = int(repeats is None and cells.shape[1] > cells.shape[0])
        self.repeats = np.ones(cells.shape[self.long]) if repeats is None else repeats
        self.matrices = [self.by_long_line(x) for x in (weights, weights * values)]
        self.weights, self.counts = weights, cells.counts[1]
        if repeats is not None:
            each = repeats[cells.rows]
            self.weights, self.counts = weights * each, self.by_column(each)

    def by_column(self, by_cell: np.ndarray) -> np.ndarray:
        """Sum a number for each cell in each column."""
        return np.bincount(self.cells.cols, by_cell, self.cells.shape[1])

    def by_long_line(self, by_cell: np.ndarray) -> Matrix:
        """Return a number for each cell as a matrix, with a row for each long line."""
        matrix = self.cells.matrix(by_cell)
        if not self.long:
            return matrix
        return matrix.T if isinstance(matrix, np.ndarray) else matrix.T.tocsr()


class FactorFit(NamedTuple):
    """The state of the sweeps. The rows' factors are uncorrelated and standardised."""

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
        """The number of components that stand above the noise."""
        return int(np.sum(self.strengths > COUNTED))

    @property
    def is_exact(self) -> bool:
        """Whether σ² is at its floor, which a mean over columns only comes near."""
        return self.variance < 2 * MIN_NOISE**2

    def weights(self, data: Observed) -> np.ndarray:
        """Return the cells' weights, allowing for each column's noise level."""
        if data.noise == "shared":
            return data.weights
        return data.weights / self.ratios[data.cells.cols]

    def only(self, is_kept: np.ndarray) -> "FactorFit":
        """Return the fit with only these components."""
        kept = np.append(is_kept, True)
        return self._replace(
            means=[x[:, kept] for x in self.means],
            seconds=self.seconds[:, kept][:, :, kept],
            spreads=self.spreads[is_kept],
            strengths=self.strengths[is_kept],
        )


def without_factors(data: Observed) -> FactorFit:
    """Return the fit of the columns' means alone, to values centred in each column."""
    rows, cols = data.cells.shape
    means, none = [np.ones((rows, 1)), np.zeros((cols, 1))], np.zeros(0)
    variance = max(np.mean(data.weights * data.values**2), MIN_NOISE**2)
    seconds = means[1 - data.long][:, None]
    return swept(
        data, FactorFit(means, seconds, none, none, variance, np.ones(cols), none, 0)
    )


def swept(data: Observed, fit: FactorFit) -> FactorFit:
    """Update the long side, the short one, the noise and the priors."""
    long, short, priors = data.long, 1 - data.long, _priors(fit)
    first, moments, squares, grams, sums = _long_side(data, fit, priors[long])
    second, seconds = _posterior(grams, sums, priors[short], fit.variance)
    order = slice(None, None, -1 if long else 1)
    means = [first, second][order]

    # The estimates' variance over σ² is the degrees of freedom. It also counts the
    # changes of basis, which move no estimate.
    explained, residual = _squares(data, means)
    expected = np.sum(grams * seconds, (1, 2))
    spent = (expected.sum() - explained @ (1 / fit.ratios)) / fit.variance
    if fit.variance < _MAX_COUNTING_NOISE**2:
        # Rounding swamps that in a line with too few entries. But without noise nothing
        # is shrunk, so each coordinate that the entries determine spends one.
        rows, cols = data.cells.counts
        spent = rows.clip(0, fit.counted).sum() + cols.clip(0, fit.counted + 1).sum()
    freedom = float(data.counts.sum() - spent + fit.counted * (fit.counted + 1))
    variance, ratios = residual @ (1 / fit.ratios) / max(freedom, 1), fit.ratios
    levels = np.sqrt(variance * ratios)
    if data.noise != "shared":
        if long:  # the columns' expected squares are from before the rows' update
            explained, residual = _squares(data, [fit.means[0], first])
            expected = squares
        spent = (expected - explained / fit.ratios) / fit.variance
        shrunk, levels = _column_noise(data, fit, residual, spent, freedom)
        variance = np.exp(np.log(shrunk).mean())
        ratios = shrunk / variance
    variance = max(variance, MIN_NOISE**2)

    bases, spreads = _bases(*[moments, seconds.mean(0)][order])
    seconds = bases[short].T @ seconds @ bases[short]
    diagonals = np.sum(grams @ bases[long] * bases[long], axis=1)
    strengths = np.sum(diagonals * np.linalg.diagonal(seconds), axis=0)[:-1]
    strengths /= variance * np.sqrt(float(len(first)) * len(second))
    means = [x @ basis for x, basis in zip(means, bases, strict=True)]
    return FactorFit(
        means, seconds, spreads, strengths, variance, ratios, levels, freedom
    )


def refit(
    start: FactorModel, table: np.ndarray, repeats: np.ndarray | None = None
) -> tuple[FactorModel, bool]:
    """Fit a model with as many factors as ``start``, and return whether it settled.

    ``table`` has NaN in its holes, and values of size about 1. ``repeats`` says how
    often each row counts, which need not be a whole number.
    """
    cells = Cells.of(is_observed := ~np.isnan(table))
    repeats = np.ones(len(table)) if repeats is None else repeats
    values = table[is_observed] / _REFIT_UNIT
    data = Observed(cells, values, np.ones(len(values)), "pooled", repeats)
    columns = np.column_stack([start.loadings, start.means]) / _REFIT_UNIT
    noise = np.maximum(start.noise / _REFIT_UNIT**2, MIN_NOISE**2)
    variance = np.exp(np.log(noise).mean())
    fit = FactorFit(
        means=[np.empty(0), columns],  # a sweep begins with the rows
        seconds=columns[:, None] * columns[:, :, None],
        spreads=np.sqrt(np.mean(columns[:, :-1] ** 2, 0)),
        strengths=np.full(start.loadings.shape[1], np.inf),
        variance=variance,
        ratios=noise / variance,
        levels=np.sqrt(noise),
        freedom=0,
    )
    for _ in range(_MAX_REFIT_SWEEPS):
        fit = swept(data, fit)
        last, noise = noise, fit.variance * fit.ratios
        if is_settled := bool(np.abs(np.log(noise / last)).mean() < _REFIT_TOL):
            break
    columns, noise = _REFIT_UNIT * fit.means[1], _REFIT_UNIT**2 * noise
    return FactorModel(columns[:, -1], columns[:, :-1], noise), is_settled


def deviance(data: Observed, fit: FactorFit) -> float:
    """Return −2 log-likelihood plus a constant, with the long side integrated out."""
    weights = fit.weights(data)
    mean, spreads = _priors(fit)[data.long]
    total = weights @ data.values**2 / fit.variance
    total += np.log(fit.variance / weights).sum()
    for _, grams, sums in _chunks(data, fit):
        precisions = (
            np.eye(len(mean)) + np.outer(spreads, spreads) * grams / fit.variance
        )
        moves = _posterior(grams, sums, (mean, spreads), fit.variance)[0] - mean
        total += np.linalg.slogdet(precisions)[1].sum()
        total -= np.sum(moves * (sums - grams @ mean)) / fit.variance
        total -= (2 * sums - grams @ mean).sum(0) @ mean / fit.variance
    return float(total)


def _priors(fit: FactorFit) -> tuple[_Prior, _Prior]:
    """Return the prior of a row's coordinates, and that of a column's."""
    one = np.eye(len(fit.spreads) + 1)[-1]
    return (one, 1 - one), (0 * one, np.append(fit.spreads, _MEAN_SPREAD))


def _chunks(
    data: Observed, fit: FactorFit
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield slices of the long side, with their lines' normal equations."""
    (short, width), (mask, values) = fit.seconds.shape[:2], data.matrices
    own, other = _precisions(data, fit)
    packed, means = other * _packed(fit.seconds), other * fit.means[1 - data.long]
    step = max(_CHUNK // width**2, short)
    for k in range(0, len(own), step):
        part = slice(k, k + step)
        grams = _unpacked(own[part] * (mask[part] @ packed), width)
        yield part, grams, own[part] * (values[part] @ means)


def _precisions(data: Observed, fit: FactorFit) -> list[np.ndarray]:
    """Return what the columns' noise makes each long line weigh, and each short one."""
    sides = [np.ones((data.cells.shape[0], 1)), 1 / fit.ratios[:, None]]
    return sides[::-1] if data.long else sides


@functools.cache
def _triangle(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the upper triangle's flat indices, and each element's place among them."""
    (i, j), places = np.triu_indices(width), np.empty((width, width), int)
    places[i, j] = places[j, i] = np.arange(len(i))
    return i * width + j, places


def _packed(matrices: np.ndarray) -> np.ndarray:
    """Return symmetric matrices' upper triangles, which halve the products' work."""
    return matrices.reshape(len(matrices), -1).take(_triangle(matrices.shape[1])[0], 1)


def _unpacked(packed: np.ndarray, width: int) -> np.ndarray:
    return packed.take(_triangle(width)[1], axis=1)


def _long_side(data: Observed, fit: FactorFit, prior: _Prior) -> tuple[np.ndarray, ...]:
    """Update the long side.

    Return its lines' means, their mean second moments and each one's expected sum of
    squares; then the Gram matrices and right-hand sides of the short side's lines.
    """
    (mask, values), width = data.matrices, fit.seconds.shape[1]
    own, other = _precisions(data, fit)
    own, lines = own * data.repeats[:, None], len(own)
    grams, total = np.zeros_like(_packed(fit.seconds)), np.zeros(width**2)
    means, squares = np.empty((lines, width)), np.empty(lines)
    for part, own_grams, sums in _chunks(data, fit):
        means[part], seconds = _posterior(own_grams, sums, prior, fit.variance)
        squares[part] = np.einsum("kij,kij->k", own_grams, seconds)
        grams += mask[part].T @ (own[part] * _packed(seconds))
        total += data.repeats[part] @ seconds.reshape(len(seconds), -1)
    grams, sums = _unpacked(other * grams, width), other * (values.T @ (own * means))
    moments = total.reshape(width, width) / data.repeats.sum()
    return means, moments, squares, grams, sums


def _posterior(
    grams: np.ndarray, sums: np.ndarray, prior: _Prior, variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and second moments of each line's Bayesian regression."""
    mean, spreads = prior
    scales = np.outer(spreads, spreads) / variance
    inverses = np.linalg.inv(np.eye(len(mean)) + scales * grams) * scales
    means = mean + (inverses @ (sums - grams @ mean)[..., None])[..., 0]
    return means, variance * inverses + means[:, None] * means[:, :, None]


def _squares(data: Observed, means: list[np.ndarray]) -> list[np.ndarray]:
    """Return each column's weighted sums of squares: of estimates, and of residuals."""
    estimates = data.cells.sample(*means)
    parts = estimates, data.values - estimates
    return [data.by_column(data.weights * x**2) for x in parts]


def _column_noise(
    data: Observed,
    fit: FactorFit,
    residual: np.ndarray,
    spent: np.ndarray,
    freedom: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' noise variances shrunk together, and their own levels.

    ``residual`` and ``spent`` are each one's sum of squares and degrees of freedom.
    """
    own = np.maximum(data.counts - spent, MIN_NOISE)
    own *= max(freedom, 1) / own.sum()
    typical = np.sum(residual / fit.ratios) / own.sum()
    shrunk = (residual + _SHARED_FREEDOM * typical) / (own + _SHARED_FREEDOM)
    if data.noise == "pooled":
        shrunk = _pooled(residual, own)
    # A column with under one degree of freedom takes the rest from the others.
    levels = np.sqrt((residual + (1 - own).clip(0) * shrunk) / own.clip(1))
    return np.maximum(shrunk, MIN_NOISE**2), levels


def _pooled(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Return variances, drawn together as far as chance explains their differences."""
    freedom = np.maximum(freedom, 1)
    logs = np.log(np.maximum(squares / freedom, MIN_NOISE**2))
    # The logarithm of a sample variance has a bias of about −1/ν, and a variance 2/ν.
    errors, centre = 2 / freedom, np.mean(logs + 1 / freedom)
    between = max(logs.var() - errors.mean(), 0)
    return np.exp(centre + (logs - centre) * between / (between + errors))


def _bases(rows: np.ndarray, cols: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the change of basis of each side that standardises the rows' factors.

    ``rows`` and ``cols`` are the sides' mean second moments. Also return the spreads of
    the columns' factors in the new basis, in which they are uncorrelated.
    """
    mean = rows[:-1, -1]
    values, vectors = np.linalg.eigh(rows[:-1, :-1] - np.outer(mean, mean))
    root = vectors * np.sqrt(np.maximum(values, MIN_NOISE**2))
    values, vectors = np.linalg.eigh(root.T @ cols[:-1, :-1] @ root)
    basis = np.eye(len(rows))
    basis[:-1] = np.column_stack([root @ vectors[:, ::-1], mean])
    return [np.linalg.inv(basis).T, basis], np.sqrt(np.abs(values[::-1]))
