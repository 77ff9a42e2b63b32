"""Dates written as text, and the order of ids that are numbers or dates."""

import numpy as np
import pandas as pd

from jaxmc._tables.entries import Entries
from jaxmc._tables.ids import as_ids

# Ids that a regular series skips become empty lines, if it then has at most this many
# times its lines. A higher ratio would fill sparser series, at more memory.
_MAX_GROWTH = 10
# A day, and perhaps a time of day.
_DATE = (
    r"(?P<day>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ](?:\d\d){1,2}|[A-Za-z]{3,9} \d\d?, \d{4})"
    r"(?:(?:,? |T)(?P<time>\d.*))?"
)
_DAY_FORMATS = (
    *("ISO8601", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
# The cells that tell whether text is dates. More take longer and seldom tell otherwise.
_SAMPLE = 1000


def looks_like_dates(text: pd.Series) -> bool:
    """Return whether at least half of the given cells are spelled as dates."""
    given = text.dropna()
    sample = given.iloc[:: len(given) // _SAMPLE + 1]
    return len(sample) > 0 and bool(sample.str.fullmatch(_DATE).mean() >= 0.5)


def read_dates(text: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Parse dates in the one spelling that fits the most of them.

    Returns:
        The times in UTC, with NaT where a cell is none; and a mask of the cells that
        another spelling, which fits as many, reads differently, as in 01/02/2024.
    """
    times = _parsed(text, "ISO8601")
    if times.count() == text.count() or not looks_like_dates(text):
        return times, np.zeros(len(text), bool)
    parts = text.str.extract(f"^{_DATE}$")
    codes, days = pd.factorize(parts["day"], use_na_sentinel=False)
    readings = [_parsed(pd.Series(days), x) for x in _DAY_FORMATS]
    most = max(x.count() for x in readings)
    best, *others = (x for x in readings if x.count() == most)
    is_unclear = np.any([best.notna() & (best != x) for x in (best, *others)], axis=0)
    spelled = best.dt.strftime("%Y-%m-%d ").astype(object).to_numpy()[codes]
    stamps = pd.Series(spelled, text.index, object) + parts["time"].fillna("00:00")
    times = _parsed(stamps, "ISO8601")
    # The slow parser is needed only for times such as 2:30 PM.
    return times.fillna(_parsed(stamps.where(times.isna()), "mixed")), is_unclear[codes]


def _parsed(text: pd.Series, spelling: str) -> pd.Series:
    times = pd.to_datetime(text, format=spelling, errors="coerce", utc=True)
    return times.dt.tz_localize(None)


def spelled_values(ids: pd.Index) -> pd.Series:
    """Return the numbers or else the dates that ids spell; null where unclear."""
    text = pd.Series(ids.astype(str))
    if (numbers := pd.to_numeric(text, errors="coerce")).notna().all():
        return numbers
    times, is_unclear = read_dates(text)
    return numbers if numbers.count() > times.count() else times.mask(is_unclear)


def in_order(entries: Entries, axis: int) -> Entries:
    """Sort the ids of one side of the entries, and put in those that they skip."""
    ids = entries.col_ids if axis else entries.row_ids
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
    """Return keys that sort text by what it spells, so that 10 comes after 2."""
    if pd.api.types.infer_dtype(ids) != "string":
        return np.asarray(ids)
    keys = spelled_values(ids)
    if keys.isna().any():
        raise ValueError(
            "The ids of an ordered side must be numbers or dates such as 2024-01-31, "
            f"but one is {ids[int(keys.isna().argmax())]!r}. Convert them, or pass a "
            "table whose lines are in order."
        )
    return keys.rank().to_numpy()


def _with_skipped(ids: pd.Index) -> pd.Index:
    """Fill the gaps in ascending integers or times, if those lie on an even grid."""
    if ids.dtype.kind not in "iM" or len(ids) < 2:
        return ids
    step = (ids[1:] - ids[:-1]).min()
    places = np.asarray((ids - ids[0]) / step, float)
    if (places % 1).any() or places[-1] >= _MAX_GROWTH * len(ids):
        return ids
    return as_ids("ids", ids[0] + step * pd.Index(np.arange(int(places[-1]) + 1)))
