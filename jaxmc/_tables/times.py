"""Put the ids of a list of entries in order, for a side that is ordered."""

import numpy as np
import pandas as pd

from jaxmc._tables.entries import Entries
from jaxmc._tables.ids import as_ids

# Ids that a regular series skips become empty lines, if it then has at most this many
# times its lines. A higher ratio would fill sparser series, at more memory.
_MAX_GROWTH = 10


def in_order(entries: Entries, axis: int) -> Entries:
    """With the ids of one side ascending, and those that they skip put in."""
    ids = entries[3 + axis]
    assert isinstance(ids, pd.Index)
    if ids.empty:
        return entries
    ordered = _with_skipped(ids[np.argsort(_sort_keys(ids), kind="stable")])
    cells = [entries.rows, entries.cols]
    cells[axis] = ordered.get_indexer(ids)[cells[axis]]
    order = np.lexsort(cells[::-1])
    return Entries(
        cells[0][order],
        cells[1][order],
        entries.values[order],
        entries.row_ids if axis else ordered,
        ordered if axis else entries.col_ids,
        None if entries.weights is None else entries.weights[order],
    )


def _sort_keys(ids: pd.Index) -> np.ndarray:
    """Text counts as the numbers or the dates that it spells: 10 comes after 2."""
    if pd.api.types.infer_dtype(ids) != "string":
        return np.asarray(ids)
    keys = pd.to_numeric(pd.Series(ids), errors="coerce")
    if keys.isna().any():
        keys = pd.to_datetime(
            pd.Series(ids), errors="coerce", format="ISO8601", utc=True
        )
    if keys.isna().any():
        raise ValueError(
            "The ids of an ordered side must be numbers or dates such as 2024-01-31, "
            f"but one is {ids[int(keys.isna().argmax())]!r}. Convert them, or pass a "
            "table whose lines are in order."
        )
    return keys.rank().to_numpy()


def _with_skipped(ids: pd.Index) -> pd.Index:
    """For integers, and for times that lie on an even grid."""
    if ids.dtype.kind not in "iM" or len(ids) < 2:
        return ids
    step = (ids[1:] - ids[:-1]).min()
    places = np.asarray((ids - ids[0]) / step, float)
    if (places % 1).any() or places[-1] >= _MAX_GROWTH * len(ids):
        return ids
    return as_ids("ids", ids[0] + step * pd.Index(np.arange(int(places[-1]) + 1)))
