"""Cells as dates."""

import pandas as pd

from jaxmc._cli.sheets import Sheet

_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(\d\d)?|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d.*)?"
)
_FORMATS = (
    *("ISO8601", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)


def dates(sheet: Sheet, position: int, text: pd.Series) -> pd.Series | None:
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
            "dates as 2021-03-14, or name the column with --categories."
        )
    return best.dt.tz_localize(None)
