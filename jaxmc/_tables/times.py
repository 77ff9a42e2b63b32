"""Dates written as text."""

import numpy as np
import pandas as pd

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
_QUARTER = r"^(\d{4})[- ]?[Qq]([1-4])$"
_QUARTER_FIRST = r"^[Qq]([1-4])[- /]?(\d{4})$"
_MONTH_FORMATS = ("%b %Y", "%B %Y", "%b-%Y", "%m/%Y", "%Y/%m", "%YM%m")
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
    if times.count() < len(text):
        months = text.str.replace(_QUARTER_FIRST, r"\2Q\1", regex=True).str.replace(
            _QUARTER, lambda x: f"{x[1]}/{3 * int(x[2]) - 2}", regex=True
        )
        readings = (_parsed(months, x) for x in _MONTH_FORMATS)
        times = max(times, *readings, key=pd.Series.count)
    return numbers if numbers.count() > times.count() else times.mask(is_unclear)
