"""Row and column levels of a dense table, by least squares."""

from typing import NamedTuple

import numpy as np

# More sweeps come closer to least squares where the pattern is nearly disconnected.
_SWEEPS = 20


class Additive(NamedTuple):
    rows: np.ndarray  # with a mean of zero
    columns: np.ndarray
    noise: float  # the residuals' variance


def fit_additive(table: np.ndarray) -> Additive:
    """Cell = row level + column level."""
    mask, values = (~np.isnan(table)).astype(float), np.nan_to_num(table)
    row_counts, column_counts = mask.sum(1), np.maximum(mask.sum(0), 1)
    row_sums, column_sums, rows = values.sum(1), values.sum(0), np.zeros(len(table))
    for _ in range(_SWEEPS):
        columns = (column_sums - rows @ mask) / column_counts
        rows = (row_sums - mask @ columns) / np.maximum(row_counts, 1)
        rows -= rows[row_counts > 0].mean() * (row_counts > 0)
    columns = (column_sums - rows @ mask) / column_counts
    freedom = mask.sum() - np.count_nonzero(row_counts) - table.shape[1] + 1
    squares = np.nansum((table - rows[:, None] - columns) ** 2)
    return Additive(rows, columns, float(squares / max(freedom, 1)))
