"""Whether the sampling pattern predicts held-out values, found without a solve.

It is a score test. Rows that chose the same columns should agree beyond their offsets.
So a held-out residual should correlate with those of similar rows in its column.
"""

import numpy as np
from scipy.sparse import csr_array

from jaxmc._methods.offsets import fit_offsets
from jaxmc._methods.splits import hide
from jaxmc._numerics.cells import Cells
from jaxmc._tables.entries import Entries

# In standard errors. A lower threshold would catch weaker patterns, and pay more often
# for a slower fit that gains nothing.
_THRESHOLD = 3.0
# The rows that are tested, and the products of entries that this may take. More give
# the test more power, in more time.
_MAX_ROWS, _MIN_ROWS, _MAX_PRODUCTS = 2000, 200, 2e9
# Similarities held at once: memory, for fewer Python calls.
_CHUNK = 2**22
# Residuals below this share of the values' range are the offsets' own error, and those
# below the second share of the largest value are rounding.
_NEGLIGIBLE, _ROUNDING = 1e-5, 1e-9


def pattern_helps(entries: Entries, seed: int) -> bool:
    """Return whether the rows' patterns or the columns' predict held-out residuals."""
    rng = np.random.default_rng(seed % 2**32)
    is_held_out = hide(len(entries.values), rng)
    residuals = _without_offsets(entries, ~is_held_out)
    train, held_out = (
        csr_array(
            (residuals[part], (entries.rows[part], entries.cols[part])), entries.shape
        )
        for part in (~is_held_out, is_held_out)
    )
    by_rows = _z_score(train, held_out, rng)
    return (
        by_rows > _THRESHOLD
        or _z_score(train.T.tocsr(), held_out.T.tocsr(), rng) > _THRESHOLD
    )


def _without_offsets(entries: Entries, is_known: np.ndarray) -> np.ndarray:
    """Return the values less the known entries' offsets; zero in lines without any."""
    values = entries.values / max(np.abs(entries.values).max(), np.finfo(float).tiny)
    if not is_known.any():
        return np.zeros(len(values))
    rows, cols = entries.rows, entries.cols
    cells = Cells(rows[is_known], cols[is_known], entries.shape)
    residuals = values - fit_offsets(cells, values[is_known]).at(rows, cols)
    is_real = np.abs(residuals) > _NEGLIGIBLE * np.ptp(values) + _ROUNDING
    return residuals * (
        is_real & (cells.counts[0][rows] > 0) & (cells.counts[1][cols] > 0)
    )


def _z_score(train: csr_array, held_out: csr_array, rng: np.random.Generator) -> float:
    """Return the z-score of the agreement between held-out cells and similar rows.

    Each row gives one statistic, since the cells in a row are dependent.
    """
    counts = np.diff(train.indptr)
    lengths = np.repeat(np.maximum(counts, 1) ** -0.5, counts)
    features = csr_array((lengths, train.indices, train.indptr), train.shape)
    wanted = int(np.clip(_MAX_PRODUCTS / max(train.nnz, 1), _MIN_ROWS, _MAX_ROWS))
    rows = rng.permutation(np.flatnonzero(np.diff(held_out.indptr)))[:wanted]
    statistics = [np.zeros(0)]
    for part in np.array_split(rows, len(rows) * max(train.shape) // _CHUNK + 1):
        similarities = features @ features[part].T.toarray()
        statistics.append((held_out[part] * (train.T @ similarities).T).sum(axis=1))
    # The root keeps a few long rows from outweighing the rest.
    each = np.sign(x := np.concatenate(statistics)) * np.sqrt(np.abs(x))
    return float(each.sum() / np.linalg.norm(each)) if each.any() else 0.0
