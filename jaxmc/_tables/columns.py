"""The role of each column of a table, from what the user says or from its cells."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import are_long_ids, has_numbers_as_text, holds_numbers
from jaxmc._tables.ids import folded_cells
from jaxmc._tables.times import looks_like_dates

NUMBER, CATEGORY, LABEL, TIME = ROLES = "number", "category", "label", "time"

# Text is a category if it has at most this many levels, and this many rows to each.
# Looser limits would take in ids and free text.
_MAX_LEVELS, _MIN_ROWS_PER_LEVEL = 30, 4
# With fewer rows, whole numbers count up by chance.
_MIN_COUNTER_LENGTH = 6
_YEARS = 1500, 2100
# With up to this many values, a column called school may hold years of schooling.
_MAX_SCHOOL_YEARS = 30

# These match a name's words, in lower case and with one space between them.
_SUBJECTS = (
    "user|patient|subject|subj|person|participant|respondent|customer|client|student"
    "|employee|household|hh|case|record|obs|row|item|movie|product|order|sample|firm"
    "|school|account|serial|invoice"
)
_ID = re.compile(
    rf"(.* )?(id|uid|uuid|identifier|zip|zipcode|postcode|post(al)? code|zip code|fips"
    rf"|ssn|isbn|(tele)?phone( number| no)?)|id (\d+|no|nr|num|number|code|{_SUBJECTS})"
    rf"|row ?names|unnamed \d+||({_SUBJECTS}) ?(id|key|number)"
)
# These may be counts too, as student_num is. Ids have many distinct values.
_ID_IF_MANY = re.compile(
    "patient|subject|subj|participant|respondent|user|record|unit|firm|store|school|site"
)
_ID_IF_DISTINCT = re.compile(rf"id .*|({_SUBJECTS}) ?(no|nr|num)")
_CODE = re.compile(r"(.* )?(?<!\bof )code")
_TIME = re.compile(
    r"(.* )?(year|yr|quarter|month|week|day|date|hour|minute|time|period|t)s?"
)
# Quantities that a design steps through one by one.
_DESIGN = re.compile(
    r"(.* )?(x|n|k|age|dose|size|count|rank|depth|length|level|score)s?"
)
_SHARE = re.compile(
    r"%|\b(percent(age)?|pct|perc|proportion|fraction|prob(s|ability|abilities)?)\b"
    r"|\bshare( of\b|$)"
)


class Column(NamedTuple):
    """What a fit took a column to be. `Report.columns` has one for each.

    Attributes:
        role: "number" for a quantity, "category" for one of a few levels, "label" for
            an id or free text, and "time". Labels and times are never filled.
        low, high: The bounds of a number's fills, intervals and draws.
        step: The distance between its values, or 0 if it is continuous. Fills keep
            to it with ``discrete=True``.

    Example:
        >>> print(jaxmc.Column("number", 1, 5, step=1))
        number from 1 to 5, in steps of 1
    """

    role: str
    low: float = -np.inf
    high: float = np.inf
    step: float = 0.0

    def __str__(self) -> str:
        steps = f", in steps of {self.step:g}" * (self.step > 0)
        return f"{self.role} {described_range(self.low, self.high)}".strip() + steps


def described_range(low: float | None, high: float | None) -> str:
    has_low, has_high = (x is not None and np.isfinite(x) for x in (low, high))
    if has_low and has_high:
        return f"from {low:g} to {high:g}"
    return f"at least {low:g}" if has_low else f"at most {high:g}" if has_high else ""


def find_roles(
    frame: pd.DataFrame, given: Mapping[object, str], reads_names: bool
) -> np.ndarray:
    """Return each column's role: the given one, or that which its cells show.

    Only with ``reads_names`` can numbers be taken for labels, categories or times.
    """
    roles, is_first = np.full(frame.shape[1], NUMBER, object), True
    # Taking out a column is slow, so most floats are told by their type and name alone.
    for k, (label, dtype) in enumerate(frame.dtypes.items()):
        name = _words(label) if reads_names and isinstance(label, str) else None
        if label in given:
            roles[k] = _checked_role(frame.iloc[:, k], given[label])
        elif dtype.kind != "f" and not holds_numbers(frame.iloc[:, k]):
            roles[k] = _role_of_text(frame.iloc[:, k], name)
        elif reads_names and dtype.kind != "f" and are_long_ids(frame.iloc[:, k]):
            roles[k] = LABEL
        elif name is not None and (is_first or _may_be_ids(name)):
            leads = is_first and frame.shape[1] > k + 2
            roles[k] = _role_of_numbers(frame.iloc[:, k], name, leads)
        is_first &= roles[k] != NUMBER
    return roles


def is_named_as_share(label: object) -> bool:
    """Return whether a column's name says that it holds percentages or shares."""
    return isinstance(label, str) and bool(_SHARE.search(_words(label)))


def _words(label: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)
    return " ".join(re.findall(r"[^\W_]+|%", spaced)).lower()


def _may_be_ids(name: str) -> bool:
    return any(x.fullmatch(name) for x in (_ID, _ID_IF_MANY, _ID_IF_DISTINCT, _CODE))


def _checked_role(column: pd.Series, role: str) -> str:
    if role == NUMBER and not holds_numbers(column):
        raise ValueError(
            f"Column {column.name!r} is to be a number, but holds {column.dtype} cells "
            "that are none. Convert it with pandas.to_numeric."
        )
    return role


def _role_of_text(column: pd.Series, name: str | None) -> str:
    kind = pd.api.types.infer_dtype(column)
    if kind.startswith(("date", "time", "period")):
        return TIME
    if kind == "string" and looks_like_dates(column):
        return TIME
    if has_numbers_as_text(column):
        warn(
            f"Column {column.name!r} looks numeric but holds text, so its holes are "
            "not filled. Convert it with pandas.to_numeric."
        )
    is_id = bool(name and _ID.fullmatch(name))
    return CATEGORY if not is_id and _has_few_levels(column) else LABEL


def _has_few_levels(column: pd.Series) -> bool:
    cells = column.dropna().astype(object)
    if not set(map(type, cells)) or not all(
        issubclass(x, str | int | float | np.number | np.bool_)
        and not issubclass(x, np.complexfloating)
        for x in set(map(type, cells))
    ):
        return False
    spellings = pd.Series(cells.unique())
    if len(spellings) > 10 * _MAX_LEVELS:
        return False
    count = folded_cells(spellings).nunique()
    # One level tells nothing, and matters only if it has holes to fill.
    is_telling = count > 1 or len(cells) < len(column)
    return is_telling and count <= min(_MAX_LEVELS, len(cells) / _MIN_ROWS_PER_LEVEL)


def _role_of_numbers(column: pd.Series, name: str, leads: bool) -> str:
    """Return the role of a numeric column, from its name and its values.

    ``leads`` says that it is the first column of numbers, with others after it.
    """
    values = column.mask(column.isna(), np.nan).to_numpy(float, na_value=np.nan)
    places = np.flatnonzero(~np.isnan(values))
    given, is_time = values[places], bool(_TIME.fullmatch(name))
    if len(given) < 2 or not np.isfinite(given).all():
        return NUMBER
    counts = np.unique(given, return_counts=True)[1]
    is_whole, levels = not (given % 1).any(), len(counts)
    if is_whole and given.min() >= 0 and given.max() > 1:
        if _ID.fullmatch(name) and (name or levels == len(given)):
            return LABEL
        # The ids of a long table repeat, but each of them equally often.
        if _ID_IF_DISTINCT.fullmatch(name) and np.mean(counts == counts.max()) > 0.8:
            return LABEL
        most = _MAX_SCHOOL_YEARS if name == "school" else 11
        if _ID_IF_MANY.fullmatch(name) and levels > most:
            return LABEL
        if _CODE.fullmatch(name):
            return CATEGORY if _has_few_levels(column) else LABEL
    steps = np.diff(given) / np.diff(places)
    is_even = steps[0] != 0 and np.allclose(steps, steps[0], rtol=0.05, atol=0)
    if not (leads and is_even and len(given) >= _MIN_COUNTER_LENGTH):
        return NUMBER
    if is_time or (is_whole and _YEARS[0] <= given.min() <= given.max() <= _YEARS[1]):
        return TIME if len(given) == len(values) else NUMBER
    is_counter = is_whole and (steps == 1).all() and len(name) > 1
    return LABEL if is_counter and not _DESIGN.fullmatch(name) else NUMBER
