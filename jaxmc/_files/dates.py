"""Cells as dates."""

import pandas as pd

from jaxmc._files.sheets import Sheet

_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(\d\d)?|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d.*)?"
)
_FORMATS = (
    *("ISO8601", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)


def in_iso(sheet: Sheet, position: int, ids: pd.Series) -> pd.Series:
    """Ids that are dates in another spelling, as text that a model can put in order."""
    distinct = ids.drop_duplicates()
    is_iso = distinct.str.match(r"\d{4}-\d\d-\d\d").all()
    if is_iso or (times := dates(sheet, position, distinct)) is None:
        return ids
    spelled = times.astype(str).set_axis(pd.Index(distinct))
    return ids.map(spelled)


def dates(
    sheet: Sheet, position: int, text: pd.Series, advice: str = ""
) -> pd.Series | None:
    """The column as times, or None unless half of its ``text`` looks like dates."""
    given = text.dropna()
    if given.empty or given.str.fullmatch(_DATE).mean() < 0.5:
        return None
    readings = [
        pd.to_datetime(text, format=x, errors="coerce", utc=True) for x in _FORMATS
    ]
    most = max(x.count() for x in readings)
    best, *others = (x for x in readings if x.count() == most)
    is_unclear = best.isna()
    for other in others:
        is_unclear |= best != other
    if (is_unclear := is_unclear & text.notna()).any():
        line, typed = next(iter(text[is_unclear].items()))
        raise ValueError(
            f"{sheet.path}, line {line}: {typed!r} in column "
            f"{sheet.name(position)} is no date, or could be either of two. Write "
            f"dates as 2021-03-14{advice}."
        )
    return best.dt.tz_localize(None)
