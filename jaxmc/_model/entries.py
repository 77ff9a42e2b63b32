"""Labelled entries, checked and numbered."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn


class Entries(NamedTuple):
    """Distinct cells in order, as positions in ``row_ids`` and ``col_ids``."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    row_ids: pd.Index
    col_ids: pd.Index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_ids), len(self.col_ids)

    def subset(self, keep: np.ndarray) -> "Entries":
        if keep.all():
            return self
        return Entries(self.rows[keep], self.cols[keep], self.values[keep], *self[3:])

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        return (
            np.bincount(self.rows, minlength=len(self.row_ids)),
            np.bincount(self.cols, minlength=len(self.col_ids)),
        )


def as_ids(name: str, ids: Any) -> pd.Index:
    if not pd.api.types.is_list_like(ids):
        ids = [ids]
    elif hasattr(ids, "__array__"):
        ids = np.asarray(ids)
        if ids.ndim != 1:
            raise ValueError(f"{name} must be a sequence, but has shape {ids.shape}.")
    return pd.Index(ids, tupleize_cols=False)


def number_entries(
    row_ids: Any,
    col_ids: Any,
    values: Any,
    known: tuple[pd.Index | None, pd.Index | None] = (None, None),
    keep_empty: bool = False,
) -> Entries:
    """Number the ids, after the ``known`` ones; by default only those with values."""
    row_ids, col_ids = as_ids("row_ids", row_ids), as_ids("col_ids", col_ids)
    values = _as_values(values)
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
    if not keep_empty:
        given = _given(values)
        row_ids, col_ids, values = row_ids[given], col_ids[given], values[given]
    rows, row_ids = _number(row_ids, known[0])
    cols, col_ids = _number(col_ids, known[1])
    return checked_cells(rows, cols, values, row_ids, col_ids)


def checked_cells(
    rows: np.ndarray,
    cols: np.ndarray,
    values: Any,
    row_ids: pd.Index,
    col_ids: pd.Index,
) -> Entries:
    """Refuse infinite values, drop missing ones, and average repeats."""
    values = _as_values(values)
    if (where := np.isinf(values)).any():
        k = int(where.argmax())
        raise ValueError(
            f"The cell ({row_ids[rows[k]]}, {col_ids[cols[k]]}, {values[k]}) is "
            f"infinite ({where.sum():,} in all). Correct it, or mark it as missing."
        )
    given = _given(values)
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
    return Entries(rows, cols, means, row_ids, col_ids)


def _given(values: np.ndarray) -> np.ndarray:
    given = ~np.isnan(values)
    if not given.all():
        warn(f"{np.sum(~given):,} of the entries have no value, and were left out.")
    return given


def _as_values(values: Any) -> np.ndarray:
    try:
        series = pd.Series(
            values if np.ma.isMaskedArray(values) else np.asarray(values)
        )
        if series.dtype.kind in "cmM":
            raise TypeError(f"the dtype is {series.dtype}")
        return pd.to_numeric(series).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"values must be a sequence of real numbers: {error}"
        ) from None


def _number(ids: pd.Index, known: pd.Index | None) -> tuple[np.ndarray, pd.Index]:
    both = ids if known is None else known.append(ids)
    codes, distinct = both.factorize()
    return codes[len(both) - len(ids) :].astype(np.int64), as_ids("ids", distinct)
