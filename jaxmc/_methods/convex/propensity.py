"""Weights that undo uneven sampling, estimated from the mask alone.

The chance that a cell is observed is a logistic regression on its row's count, its
column's count, and the mask's singular pairs that stand above the noise. Each of these
leaves the cell itself out. Otherwise an observed cell would raise its own chance, and
the regression would find structure in uniform sampling.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, logit

from jaxmc._host.starts import start_generator
from jaxmc._numerics.logistic import increasing_logistic
from jaxmc._numerics.subspace import leading_eigenpairs
from jaxmc._tables.entries import Entries

# The most singular pairs, and the products spent on them: finer and weaker structure,
# for time in proportion to each.
_RANK, _POWER_STEPS = 24, 6
# The observed cells in the regression, and the cells drawn to find unobserved ones:
# steadier slopes, for time. Also the cells whose features are held at once.
_SAMPLE = 2**17
# No chance counts as less than this share of the mean chance: less variance in a
# weighted fit, for bias in the cells that are seen most rarely.
_LEAST_CHANCE = 0.1


class _Side(NamedTuple):
    """The rows of the mask, or its columns."""

    counts: np.ndarray
    scales: np.ndarray
    vectors: np.ndarray


class _Mask(NamedTuple):
    """The singular pairs are those of the scaled mask, less its margins' product."""

    rows: _Side
    cols: _Side
    singular_values: np.ndarray

    def features(self, i: np.ndarray, j: np.ndarray, is_observed: bool) -> np.ndarray:
        """Return each cell's features, as they would be if it were not observed."""
        rows, cols, values = self
        margins = (
            logit((rows.counts[i] - is_observed + 1) / (len(cols.counts) + 1)),
            logit((cols.counts[j] - is_observed + 1) / (len(rows.counts) + 1)),
        )
        scales = (rows.scales[i] * cols.scales[j])[:, None]
        # u = Av/σ, so the cell's own term can be taken out of it; and likewise of v.
        u, v, own = rows.vectors[i], cols.vectors[j], is_observed * scales / values
        terms = values * (u - own * v) * (v - own * u) * scales
        return np.column_stack([*margins, terms])


def inverse_propensities(entries: Entries) -> np.ndarray:
    """Return one over each entry's chance of being observed, scaled to mean 1."""
    count, size = len(entries.rows), entries.shape[0] * entries.shape[1]
    if count in (0, size):
        return np.ones(count)
    rng, mask = start_generator(), _summary(entries)
    sample = rng.choice(count, min(count, _SAMPLE), replace=False)
    observed = mask.features(entries.rows[sample], entries.cols[sample], True)
    unobserved = mask.features(*_unobserved_cells(entries, rng), False)
    labels = np.repeat([True, False], [len(observed), len(unobserved)])
    slopes, intercept = increasing_logistic(np.r_[observed, unobserved], labels)
    # The two classes were sampled at different rates, which shifts only the intercept.
    intercept += np.log(min(_SAMPLE / size, 1) / min(_SAMPLE / count, 1))
    parts = np.array_split(np.stack(entries[:2]), count // _SAMPLE + 1, axis=1)
    logits = np.concatenate([mask.features(i, j, True) @ slopes for i, j in parts])
    weights = 1 / np.maximum(expit(logits + intercept), _LEAST_CHANCE * count / size)
    return weights / weights.mean()


def _unobserved_cells(
    entries: Entries, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    n_rows, n_cols = entries.shape
    drawn = rng.choice(n_rows * n_cols, min(n_rows * n_cols, _SAMPLE), replace=False)
    keys = entries.rows.astype(np.int64) * n_cols + entries.cols
    return np.divmod(drawn[~np.isin(drawn, keys, assume_unique=True)], n_cols)


def _summary(entries: Entries) -> _Mask:
    (row_counts, col_counts), count = entries.counts(), len(entries.rows)
    # Adding the mean count keeps the singular vectors off rows with a cell or two.
    row_scales, col_scales = ((x + x.mean()) ** -0.5 for x in (row_counts, col_counts))
    cells = row_scales[entries.rows] * col_scales[entries.cols]
    scaled = csr_array((cells, entries[:2]), entries.shape)
    left, right = row_counts * row_scales / count, col_counts * col_scales

    def times(block: np.ndarray) -> np.ndarray:
        return scaled @ block - np.outer(left, right @ block)

    def gram_times(block: np.ndarray) -> np.ndarray:
        image = times(block)
        return scaled.T @ image - np.outer(right, left @ image)

    squares, vectors = leading_eigenpairs(gram_times, len(right), _RANK, _POWER_STEPS)
    is_kept = squares > _noise_edge(row_counts, col_counts) ** 2
    values, vectors = np.sqrt(squares[is_kept]), vectors[:, is_kept]
    rows = _Side(row_counts, row_scales, times(vectors) / values)
    return _Mask(rows, _Side(col_counts, col_scales, vectors), values)


def _noise_edge(row_counts: np.ndarray, col_counts: np.ndarray) -> float:
    """Estimate the largest singular value of a random mask with these margins."""
    count = row_counts.sum()
    # A scaled cell then has the variance a_i·b_j·(1 − its chance) / count.
    a, b = (x / (x + x.mean()) for x in (row_counts, col_counts))
    edge = np.sqrt(a.sum() * (b @ b) / b.sum()) + np.sqrt(b.sum() * (a @ a) / a.sum())
    return float(edge * np.sqrt((1 - count / len(a) / len(b)) / count))
