"""Labelled entries, checked and numbered."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Entries(NamedTuple):
    """Distinct cells, as positions in ``row_ids`` and ``col_ids``."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    row_ids: pd.Index
    col_ids: pd.Index


def as_ids(name: str, ids: Any) -> pd.Index:
    if not pd.api.types.is_list_like(ids):
        ids = [ids]
    elif hasattr(ids, "__array__"):
        ids = np.asarray(ids)
        if ids.ndim != 1:
            raise ValueError(f"{name} must be a sequence, but has shape {ids.shape}.")
    return pd.Index(ids, tupleize_cols=False)


def number_entries(
    row_ids: Any, col_ids: Any, values: Any, known: Entries | None = None
) -> Entries:
    """Drop missing values and average repeats. Ids in ``known`` keep their numbers."""
    row_ids, col_ids = as_ids("row_ids", row_ids), as_ids("col_ids", col_ids)
    values = _as_values(values)
    if not len(row_ids) == len(col_ids) == len(values):
        raise ValueError(
            "row_ids, col_ids and values must have one length, but have "
            f"{len(row_ids)}, {len(col_ids)} and {len(values)}."
        )
    for fault, where in (
        ("has no row id", row_ids.isna()),
        ("has no column id", col_ids.isna()),
        ("is infinite", np.isinf(values)),
    ):
        if where.any():
            k = int(where.argmax())
            raise ValueError(
                f"The entry ({row_ids[k]}, {col_ids[k]}, {values[k]}) {fault} "
                f"({where.sum():,} in all). Correct it, or leave it out."
            )
    given = ~np.isnan(values)
    if not given.any():
        raise ValueError("There are no observations: at least one value is needed.")
    if not given.all():
        warn(f"{np.sum(~given):,} of the entries have no value, and were left out.")
    rows, row_ids = _number(row_ids[given], known and known.row_ids)
    cols, col_ids = _number(col_ids[given], known and known.col_ids)
    cells, which, counts = np.unique(
        rows * len(col_ids) + cols, return_inverse=True, return_counts=True
    )
    rows, cols = np.divmod(cells, len(col_ids))
    if counts.max() > 1:
        k = int(counts.argmax())
        warn(
            f"{np.sum(counts > 1):,} of the pairs, such as ({row_ids[rows[k]]}, "
            f"{col_ids[cols[k]]}), occur more than once. Each got its mean value."
        )
    means = np.bincount(which, values[given]) / counts
    return Entries(rows, cols, means, row_ids, col_ids)


def warn(message: str) -> None:
    """Warn at the line that called the public function."""
    warnings.warn(message, RuntimeWarning, stacklevel=4)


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
