"""The order and the spacing that ids give to the lines of an ordered side."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._tables.columns import TIME
from jaxmc._tables.entries import Entries
from jaxmc._tables.ids import as_ids
from jaxmc._tables.table import Table
from jaxmc._tables.times import spelled_values

# A grid has at most this many places for each line. A higher ratio would follow sparser
# and more uneven series, at more time and memory.
_MAX_GROWTH = 10
# Whole numbers in this range can be years.
_FIRST_YEAR, _LAST_YEAR = 1700, 2200
# A daily series without weekends is one of business days once it has this many lines.
_MIN_BUSINESS_DAYS = 10
_DAY = 86_400
_CYCLES = {
    "business day": (5, 365.25 * 5 / 7),
    "time": (_DAY, 7 * _DAY, 365.25 * _DAY),
    "quarter": (4,),
    "month": (12,),
    "week": (365.25 / 7,),
}


class Timeline(NamedTuple):
    """How ids are read as times, and the time between two places of the grid."""

    calendar: str = "position"  # then the lines are taken as they stand
    step: float = 1.0

    @property
    def cycles(self) -> list[float]:
        """Those of a day, a week and a year that this calendar has, in steps."""
        lengths = np.array(_CYCLES.get(self.calendar, ())) / self.step
        # The mean month of a short series is not quite a twelfth of a year.
        return np.where(
            abs(lengths - lengths.round()) < 0.1, lengths.round(), lengths
        ).tolist()

    def times(self, ids: pd.Index) -> np.ndarray:
        """Return each id's time in steps; NaN if it is none of this calendar."""
        if self.calendar == "position":
            return np.full(len(ids), np.nan)
        return _CALENDARS[self.calendar](time_values(ids)) / self.step

    def places(self, ids: pd.Index) -> np.ndarray:
        """Return each line's own place on an even grid that starts at 0."""
        times = self.times(ids)
        if len(ids) < 2 or not _gives_order(self.calendar, times * self.step):
            return np.arange(len(ids))
        order = np.argsort(times)
        gaps = np.maximum(np.diff(times[order]).round(), 1)
        while gaps.sum() >= _MAX_GROWTH * len(ids):
            gaps = np.minimum(gaps, gaps.max() // 2)
        return np.r_[0, gaps.cumsum()].astype(int)[np.argsort(order)]


def find_timeline(ids: pd.Index) -> Timeline:
    values = time_values(ids)
    for calendar, read in _CALENDARS.items():
        if len(ids) < 2 or not _gives_order(calendar, times := read(values)):
            continue
        gaps = np.diff(np.sort(times))
        typical = np.quantile(gaps, 0.5, method="lower")
        if calendar == "business day" and (typical > 1 or _has_weekends(values)):
            continue
        base = (
            gaps.min() if gaps.sum() < _MAX_GROWTH * len(ids) * gaps.min() else typical
        )
        # Months, and days around a change of the clocks, differ a little in length.
        return Timeline(calendar, float(gaps[np.abs(gaps - base) < base / 2].mean()))
    return Timeline()


def time_column(table: Table) -> tuple:
    """Return the label of a column that orders the rows, unless their ids are dates."""
    if find_timeline(table.entries.row_ids).calendar in ("position", "number"):
        for label in table.frame.columns[np.flatnonzero(table.roles == TIME)]:
            if find_timeline(row_times(table, (label,))) != Timeline():
                return (label,)
    return ()


def row_times(table: Table, column: tuple) -> pd.Index:
    """Return the cells of a `time_column` if the table has it, and else the ids."""
    found = np.flatnonzero(table.frame.columns.isin(column))
    return pd.Index(table.column(found[0])) if len(found) else table.entries.row_ids


def _gives_order(calendar: str, times: np.ndarray) -> bool:
    """Shuffled numbers give none, unless they are years: sort_values leaves such."""
    if not np.isfinite(times).all() or len(np.unique(times)) < len(times):
        return False
    gaps, are_years = np.diff(times), (times >= _FIRST_YEAR) & (times <= _LAST_YEAR)
    is_sorted = (gaps > 0).all() or (gaps < 0).all()
    return bool(calendar != "number" or is_sorted or are_years.all())


def time_values(ids: pd.Index) -> pd.Series:
    """Return the numbers or the times in UTC that ids stand for; null for others."""
    if isinstance(ids, pd.PeriodIndex):
        ids = ids.to_timestamp()
    if isinstance(ids, pd.TimedeltaIndex):
        ids = ids.total_seconds()
    if isinstance(ids, pd.DatetimeIndex):
        return pd.Series(ids.tz_convert(None) if ids.tz else ids)
    return pd.Series(ids) if ids.dtype.kind in "fiu" else spelled_values(ids)


def _numbers(values: pd.Series) -> np.ndarray:
    if values.dtype.kind == "M":
        return np.full(len(values), np.nan)
    return values.to_numpy(float, na_value=np.nan)


def _parts_of_years(base: int, count: float, values: pd.Series) -> np.ndarray:
    """Read numbers such as 202403, whose last digits count the parts of a year."""
    years, parts = np.divmod(_numbers(values), base)
    fits = (years >= _FIRST_YEAR) & (years <= _LAST_YEAR) & (parts % 1 == 0)
    fits &= (parts >= 1) & (parts <= np.ceil(count))
    return np.where(fits, years * count + parts, np.nan)


def _seconds(values: pd.Series) -> np.ndarray:
    """Read times, and numbers such as 20240131."""
    if values.dtype.kind != "M":
        numbers = _numbers(values)
        fits = (numbers // 1e4 >= _FIRST_YEAR) & (numbers // 1e4 <= _LAST_YEAR)
        text = pd.Series(np.where(fits & (numbers % 1 == 0), numbers, 0).astype(int))
        values = pd.to_datetime(text.astype(str), format="%Y%m%d", errors="coerce")
    return (values - np.datetime64(0, "s")).dt.total_seconds().to_numpy(float)


def _business_days(values: pd.Series) -> np.ndarray:
    # Day 0 was a Thursday.
    weeks, days = np.divmod(_seconds(values) // _DAY + 3, 7)
    return 5 * weeks + np.minimum(days, 5)


def _has_weekends(values: pd.Series) -> bool:
    days = (_seconds(values) // _DAY + 3) % 7
    return len(days) < _MIN_BUSINESS_DAYS or bool((days >= 5).any())


# The first that reads all ids is taken.
_CALENDARS: dict[str, Callable[[pd.Series], np.ndarray]] = {
    "business day": _business_days,
    "time": _seconds,
    "quarter": functools.partial(_parts_of_years, 10, 4),
    "month": functools.partial(_parts_of_years, 100, 12),
    "week": functools.partial(_parts_of_years, 100, 365.25 / 7),
    "number": _numbers,
}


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
    places, step = find_timeline(ids).places(ids), (ids[1:] - ids[:-1]).min()
    if not np.array_equal((ids - ids[0]) / step, places):
        return ids
    return as_ids("ids", ids[0] + step * pd.Index(np.arange(places[-1] + 1)))
