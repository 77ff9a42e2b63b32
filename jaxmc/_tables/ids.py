"""Ids, labels and levels, and the two forms in which they are compared as text."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn


def as_ids(name: str, ids: Any) -> pd.Index:
    """Return one id or a sequence of them as a flat index. Tuples stay whole."""
    if not pd.api.types.is_list_like(ids):
        ids = [ids]
    elif hasattr(ids, "__array__"):
        ids = np.asarray(ids)
        if ids.ndim != 1:
            raise ValueError(f"{name} must be a sequence, but has shape {ids.shape}.")
    return pd.Index(ids, tupleize_cols=False)


def text_id(label: object) -> str:
    """Spell an id as text, so that one from a file finds the same one from a frame.

    An accent has two encodings, and a hole elsewhere in a column turns 7 into 7.0.
    """
    is_whole = isinstance(label, float | np.floating) and label.is_integer()
    return unicodedata.normalize("NFC", str(int(label) if is_whole else label))  # type: ignore[call-overload]


def folded(label: object) -> str:
    """Spell an id as a reader takes it: without case, width, spare spaces or .0."""
    key = " ".join(unicodedata.normalize("NFKC", text_id(label)).casefold().split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key) if key.endswith("0") else key


def folded_cells(column: pd.Series) -> pd.Series:
    """Apply `folded` to each cell but the holes."""
    return column.astype(object).map(folded, na_action="ignore").astype(object)


def warn_of_twins(ids: pd.Index, n_known: int) -> None:
    """Name the ids after the first ``n_known`` that a reader would take for others."""
    if ids.dtype.kind != "O" or len(ids) <= n_known:
        return
    first: dict[str, str] = {}
    twins = []
    for k, x in enumerate(ids.tolist()):
        if isinstance(x, str):
            twin = first.setdefault(folded(x), x)
            if twin != x and k >= n_known:
                twins.append((twin, x))
    if twins:
        warn(
            "The ids {!r} and {!r} differ only in spaces, letter case, a final .0 or "
            "the form of a character, and count as two ({:,} such in all). If they are "
            "one, write them alike.".format(*twins[0], len(twins))
        )
