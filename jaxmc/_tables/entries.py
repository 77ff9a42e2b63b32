"""Labelled entries, checked and numbered."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import is_complex
from jaxmc._tables.ids import as_ids, warn_of_twins


class Entries(NamedTuple):
    """Distinct cells in order, as positions in ``row_ids`` and ``col_ids``."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    row_ids: pd.Index
    col_ids: pd.Index
    weights: np.ndarray | None = None  # None for all ones

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_ids), len(self.col_ids)

    def subset(self, keep: np.ndarray) -> "Entries":
        if keep.all():
            return self
        weights = None if self.weights is None else self.weights[keep]
        rows, cols, values = (x[keep] for x in self[:3])
        return self._replace(rows=rows, cols=cols, values=values, weights=weights)

    def describe(self, k: int) -> str:
        """Name an entry for a message."""
        row, col = self.row_ids[self.rows[k]], self.col_ids[self.cols[k]]
        return f"({row}, {col}, {self.values[k]:g})"

    def to_matrix(self) -> np.ndarray:
        """With NaN in the holes."""
        matrix = np.full(self.shape, np.nan)
        matrix[self.rows, self.cols] = self.values
        return matrix

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        return (
            np.bincount(self.rows, minlength=len(self.row_ids)),
            np.bincount(self.cols, minlength=len(self.col_ids)),
        )


def number_entries(
    row_ids: Any,
    col_ids: Any,
    values: Any,
    known: tuple[pd.Index | None, pd.Index | None] = (None, None),
    keep_empty: bool = False,
    weights: Any = None,
    missing_values: tuple[float, ...] = (),
) -> Entries:
    """Number the ids, after the ``known`` ones; by default only those with values."""
    row_ids, col_ids = as_ids("row_ids", row_ids), as_ids("col_ids", col_ids)
    values = as_values(values)
    if missing_values:
        values = np.where(np.isin(values, missing_values), np.nan, values)
    if not len(row_ids) == len(col_ids) == len(values):
        raise ValueError(
            "row_ids, col_ids and values must have one length, but have "
            f"{len(row_ids)}, {len(col_ids)} and {len(values)}."
        )
    for name, ids in (("row", row_ids), ("column", col_ids)):
        if (where := ids.isna()).any():
            k = int(where.argmax())
            raise ValueError(
                f"The entry ({row_ids[k]}, {col_ids[k]}, {values[k]}) has no {name} id "
                f"({where.sum():,} in all). Correct it, or leave it out."
            )
    if weights is not None and len(
        weights := as_values(weights, "cell_weights")
    ) != len(values):
        raise ValueError(
            f"There are {len(values):,} values, but {len(weights):,} cell weights. "
            "Give one for each."
        )
    if not keep_empty:
        given = _given(values)
        weights = None if weights is None else weights[given]
        row_ids, col_ids, values = row_ids[given], col_ids[given], values[given]
    rows, row_ids = _number(row_ids, known[0])
    cols, col_ids = _number(col_ids, known[1])
    return checked_cells(rows, cols, values, row_ids, col_ids, weights)


def checked_cells(
    rows: np.ndarray,
    cols: np.ndarray,
    values: Any,
    row_ids: pd.Index,
    col_ids: pd.Index,
    weights: np.ndarray | None = None,
) -> Entries:
    """Refuse infinite values, drop missing ones, and average repeats."""
    values = as_values(values)
    if (where := np.isinf(values)).any():
        k = int(where.argmax())
        raise ValueError(
            f"The cell ({row_ids[rows[k]]}, {col_ids[cols[k]]}, {values[k]}) is "
            f"infinite ({where.sum():,} in all). Correct it, or mark it as missing."
        )
    given = _given(values)
    if weights is not None:
        check_weights(
            Entries(rows, cols, values, row_ids, col_ids, weights).subset(given)
        )
    keys = (rows.astype(np.int64) * len(col_ids) + cols)[given]
    cells, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rows, cols = np.divmod(cells, max(len(col_ids), 1))
    if counts.max(initial=0) > 1:
        k = int(counts.argmax())
        warn(
            f"{np.sum(counts > 1):,} of the pairs, such as ({row_ids[rows[k]]}, "
            f"{col_ids[cols[k]]}), occur more than once. Each got its mean value."
        )
    means = np.bincount(which, values[given]) / counts
    if weights is not None:
        totals = np.bincount(which, weights[given])
        sums = np.bincount(which, weights[given] * values[given])
        np.divide(sums, totals, out=means, where=(counts > 1) & (totals > 0))
        weights = totals / counts
    return Entries(rows, cols, means, row_ids, col_ids, weights)


def check_weights(entries: Entries) -> None:
    weights = np.asarray(entries.weights)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        k = int(bad.argmax())
        raise ValueError(
            "Cell weights must be finite and not negative, but that of "
            f"{entries.describe(k)} is {weights[k]} ({bad.sum():,} in all)."
        )
    if len(weights) and not weights.any():
        raise ValueError("All cell weights are zero: at least one must be positive.")


def _given(values: np.ndarray) -> np.ndarray:
    given = ~np.isnan(values)
    if not given.all():
        warn(f"{np.sum(~given):,} of the entries have no value, and were left out.")
    return given


def as_values(values: Any, name: str = "values") -> np.ndarray:
    try:
        series = pd.Series(
            values if np.ma.isMaskedArray(values) else np.asarray(values)
        )
        if series.dtype.kind in "mM":
            raise TypeError(f"the dtype is {series.dtype}")
        if is_complex(series):
            raise TypeError("some are complex")
        return pd.to_numeric(series).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a sequence of real numbers: {error}"
        ) from None


def _number(ids: pd.Index, known: pd.Index | None) -> tuple[np.ndarray, pd.Index]:
    both = ids if known is None else known.append(ids)
    codes, found = both.factorize()
    distinct = as_ids("ids", found)
    warn_of_twins(distinct, 0 if known is None else len(known))
    return codes[len(both) - len(ids) :].astype(np.int64), distinct


def not_empty(entries: Entries) -> Entries:
    if not len(entries.values):
        raise ValueError("There are no observations: every value is missing.")
    return entries
