"""The chance that a row picks a column.

Picks follow EASE (Steck, 2019): a ridge regression of each column of the pattern on
all the others. With X the pattern after scaling, and H = XᵀX(XᵀX + λI)⁻¹, a row x
has (xH − x·diag H) / (1 − diag H). One eigendecomposition of the Gram matrix on X's
short side serves every λ.

Beyond `_MAX_EXACT`, only the leading eigenvalues s are found, and the others take the
1 / (s + λ) of the last of these. Unlike truncation, that keeps what rare columns say
about each other.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, diags_array

from jaxmc._methods.splits import hide
from jaxmc._numerics.subspace import leading_eigenpairs

# The longest short side whose Gram matrix is formed (16 MiB): exactness, for time that
# grows with its cube.
_MAX_EXACT = 2048
# Beyond that, the eigenpairs kept and the products spent on them: nearness to EASE,
# for time in proportion to each.
_RANK, _POWER_STEPS = 256, 3
# Cells of a dense intermediate: memory, for fewer Python calls.
_CHUNK = 2**22
# The powers of their counts that rows and columns are divided by. The first pair is
# plain EASE, and each further one costs a decomposition.
_EXPONENTS = ((0.0, 0.0), (0.25, 0.125), (0.5, 0.25))
# λ is sought in steps of this ratio, and at most this many from its start: precision
# and reach, for a ranking of the held-out rows at each step.
_RIDGE_STEP, _MAX_STEPS = 2.0, 10
# Limits on the rows ranked in tuning, and on their cells: a steadier measure, for time
# and memory.
_MAX_TUNING_ROWS, _MAX_TUNING_CELLS = 4000, 2**23
# The places that the measure counts. More make it steadier, but less about the top.
_TUNING_PLACES = 30
# No score is below this share of popularity, which so orders the columns that the
# regression rules out. A larger share would override the regression elsewhere too.
_POPULARITY_FLOOR = 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class PatternSpectrum:
    """The scaled pattern X, and eigenpairs of its Gram matrix on the short side."""

    # Row i of the pattern has the columns picks[starts[i] : starts[i + 1]].
    starts: np.ndarray
    picks: np.ndarray
    row_scales: np.ndarray
    col_scales: np.ndarray
    values: np.ndarray  # ascending
    vectors: np.ndarray

    @functools.cached_property
    def scaled(self) -> csr_array:
        return _scaled(self.starts, self.picks, self.row_scales, self.col_scales)

    @property
    def is_wide(self) -> bool:
        return len(self.vectors) < len(self.col_scales)

    @property
    def is_complete(self) -> bool:
        return len(self.values) == len(self.vectors)

    def gains(self, ridge: float) -> tuple[np.ndarray, float]:
        """Split 1 / (s + λ) into a part for each eigenpair, and one common to all s."""
        common = 0.0 if self.is_complete else 1 / (float(self.values[0]) + ridge)
        return 1 / (self.values + ridge) - common, common

    def leverages(self, ridge: float) -> np.ndarray:
        """Return the diagonal of H."""
        gains, common = self.gains(ridge)
        if self.is_wide:
            parts = _row_blocks(self.scaled.T.tocsr(), len(gains))
            leading = np.concatenate([(x @ self.vectors) ** 2 @ gains for x in parts])
        else:
            leading = self.vectors**2 @ (self.values * gains)
        if self.is_complete:
            return leading
        return leading + common * self.scaled.power(2).sum(axis=0)

    def smoother(self, rows: csr_array) -> Callable[[float], np.ndarray]:
        """Return the function from λ to xH. The work that no λ changes is done once."""
        scaled, vectors = self.scaled, self.vectors
        x = rows @ diags_array(self.col_scales)
        coordinates = (
            (x @ scaled.T).toarray() @ vectors if self.is_wide else x @ vectors
        )
        overlaps = 0 if self.is_complete else _gram_times(scaled, x.T.toarray()).T

        def smoothed(ridge: float) -> np.ndarray:
            gains, common = self.gains(ridge)
            if self.is_wide:
                leading = (coordinates * gains) @ vectors.T @ scaled
            else:
                leading = (coordinates * (self.values * gains)) @ vectors.T
            return leading if self.is_complete else leading + common * overlaps

        return smoothed


class ChoiceModel(NamedTuple):
    """The regressions of each column of a pattern on all the others."""

    spectrum: PatternSpectrum
    ridge: float
    leverages: np.ndarray
    popularity: np.ndarray  # the share of the rows that picked each column

    def scores(self, rows: csr_array) -> np.ndarray:
        """Return each cell's chance of a pick, given the other picks of its row.

        These are a regression's estimates, so they can exceed 1.
        """
        rows = _as_pattern(rows)
        if rows.shape[1] != len(self.popularity):
            raise ValueError(
                f"The rows have {rows.shape[1]} columns, but the pattern had "
                f"{len(self.popularity)}. Number the columns as in the fit."
            )
        # From a file, λ is a NumPy float, which would widen the float32 arrays.
        smoothed = self.spectrum.smoother(rows)(float(self.ridge))
        scores = _regressed(smoothed, self.leverages, self.spectrum.col_scales)
        i, j = rows.nonzero()
        scores[i, j] -= (self.leverages / _unexplained(self.leverages))[j]
        scores[np.diff(rows.indptr) == 0] = self.popularity
        return np.maximum(scores, _POPULARITY_FLOOR * self.popularity, order="C")


def fit_choice(pattern: csr_array) -> ChoiceModel:
    """Tune the scaling and λ on held-out cells, and refit. Stored cells are picks."""
    pattern = _as_pattern(pattern)
    return choice_model(pattern, *_tuned(pattern))


def choice_model(
    pattern: csr_array, exponents: tuple[float, float], ridge: float
) -> ChoiceModel:
    """Fit with this scaling and λ, and keep no more of the rows than scores need."""
    pattern = _as_pattern(pattern)
    # Sorted by a hash of their picks, the rows no longer tell their places in the data.
    hashes = pattern @ np.random.default_rng(0).random(pattern.shape[1])
    spectrum = _spectrum(pattern[np.argsort(hashes)], exponents)
    if spectrum.is_complete and not spectrum.is_wide:
        spectrum = dataclasses.replace(
            spectrum,
            starts=spectrum.starts[:1],
            picks=spectrum.picks[:0],
            row_scales=spectrum.row_scales[:0],
        )
    popularity = pattern.sum(axis=0) / max(pattern.shape[0], 1)
    return ChoiceModel(spectrum, ridge, spectrum.leverages(ridge), popularity)


def _as_pattern(cells: csr_array) -> csr_array:
    """Return a matrix with a one wherever something is stored, even a zero."""
    pattern = csr_array(cells, dtype=np.float32, copy=True)
    pattern.sum_duplicates()
    pattern.data[:] = 1
    return pattern


def _unexplained(leverages: np.ndarray) -> np.ndarray:
    # Rounding, or an inexact eigenvector, can take a leverage to 1.
    return np.maximum(1 - leverages, 1e-4)


def _regressed(
    smoothed: np.ndarray, leverages: np.ndarray, col_scales: np.ndarray
) -> np.ndarray:
    """Turn xH into the regressions' estimates, exact at the cells not picked."""
    return smoothed / (_unexplained(leverages) * col_scales)


def _spectrum(pattern: csr_array, exponents: tuple[float, float]) -> PatternSpectrum:
    row_scales = _scales(pattern.sum(axis=1), exponents[0])
    col_scales = _scales(pattern.sum(axis=0), exponents[1])
    parts = pattern.indptr, pattern.indices.astype(np.int32), row_scales, col_scales
    scaled = _scaled(*parts)
    tall = scaled.T.tocsr() if scaled.shape[0] < scaled.shape[1] else scaled
    if (size := tall.shape[1]) <= _MAX_EXACT:
        gram = _gram_times(tall, np.eye(size, dtype=np.float32))
        values, vectors = scipy.linalg.eigh(gram, driver="evd")
    else:
        product = functools.partial(_gram_times, tall)
        values, vectors = leading_eigenpairs(product, size, _RANK, _POWER_STEPS)
    vectors = np.ascontiguousarray(vectors)
    return PatternSpectrum(*parts, np.maximum(values, 0), vectors)


def _scaled(
    starts: np.ndarray, picks: np.ndarray, rows: np.ndarray, cols: np.ndarray
) -> csr_array:
    """Return the pattern with each pick times its row's and its column's scale."""
    cells = np.repeat(rows, np.diff(starts)) * cols[picks]
    return csr_array((cells, picks, starts), (len(rows), len(cols)))


def _scales(counts: np.ndarray, exponent: float) -> np.ndarray:
    """Return the lines' scales, of mean square 1 so that a λ suits all exponents."""
    scales = np.maximum(counts, 1) ** -exponent
    return scales / np.sqrt(np.average(scales**2, weights=np.maximum(counts, 1)))


def _row_blocks(matrix: csr_array, width: int) -> list[csr_array]:
    """Split the rows so that products with ``width`` dense columns stay small."""
    step = max(_CHUNK // max(width, 1), 1)
    if matrix.shape[0] <= step:
        return [matrix]
    return [matrix[k : k + step] for k in range(0, matrix.shape[0], step)]


def _gram_times(matrix: csr_array, block: np.ndarray) -> np.ndarray:
    block = np.ascontiguousarray(block)
    products = (x.T @ (x @ block) for x in _row_blocks(matrix, block.shape[1]))
    return sum(products, np.zeros_like(block))


def _tuned(pattern: csr_array) -> tuple[tuple[float, float], float]:
    train, rows, held_out = _split(pattern)
    # The mean count of a column that is not empty, which λ is added to.
    ridge = pattern.nnz / len(np.unique(pattern.indices)) if pattern.nnz else 1.0
    if not held_out.nnz:
        return _EXPONENTS[0], ridge
    trials = []
    for exponents in _EXPONENTS:
        measure = _measure(_spectrum(train, exponents), train[rows], held_out)
        quality, ridge = _local_maximum(measure, ridge)
        trials.append((quality, exponents, ridge))
    return max(trials, key=lambda trial: trial[0])[1:]


def _split(pattern: csr_array) -> tuple[csr_array, np.ndarray, csr_array]:
    """Hold out some picks. Return the rest, the rows that lost any, and those lost."""
    rng, counts = np.random.default_rng(0), np.diff(pattern.indptr)
    limit = min(_MAX_TUNING_ROWS, _MAX_TUNING_CELLS // max(pattern.shape[1], 1) + 1)
    chosen = rng.permutation(np.flatnonzero(counts > 1))[:limit]
    is_held_out = np.repeat(np.isin(np.arange(len(counts)), chosen), counts)
    is_held_out[is_held_out] = hide(int(is_held_out.sum()), rng)
    held_out = pattern.copy()
    held_out.data[:] = is_held_out
    held_out.eliminate_zeros()
    rows = np.flatnonzero(np.diff(held_out.indptr))
    return pattern - held_out, rows, held_out[rows]


def _measure(
    spectrum: PatternSpectrum, seen: csr_array, held_out: csr_array
) -> Callable[[float], float]:
    """Return the function from λ to the rows' mean NDCG on their held-out picks."""
    smoothed, is_hit = spectrum.smoother(seen), held_out.astype(bool).toarray()
    places = min(_TUNING_PLACES, seen.shape[1])
    discounts = 1 / np.log2(np.arange(places) + 2)
    ideal = discounts.cumsum()[np.minimum(is_hit.sum(axis=1), places) - 1]

    def ndcg(ridge: float) -> float:
        leverages = spectrum.leverages(ridge)
        scores = _regressed(smoothed(ridge), leverages, spectrum.col_scales)
        scores[seen.nonzero()] = -np.inf
        hits = np.take_along_axis(is_hit, highest(scores, places), 1)
        return float(np.mean(hits @ discounts / ideal))

    return ndcg


def _local_maximum(
    measure: Callable[[float], float], start: float
) -> tuple[float, float]:
    """Step λ up and then down while that helps. Return the best measure and its λ."""
    at = functools.cache(lambda step: measure(start * _RIDGE_STEP**step))
    best = 0
    for direction in (1, -1):
        while abs(best) < _MAX_STEPS and at(best + direction) > at(best):
            best += direction
    return at(best), start * _RIDGE_STEP**best


def highest(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the positions of each row's k highest scores, from the highest down."""
    costs = np.negative(scores, order="C")
    top = np.argpartition(costs, k - 1, axis=1)[:, :k]
    return np.take_along_axis(top, np.take_along_axis(costs, top, 1).argsort(), 1)
