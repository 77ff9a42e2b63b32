"""The types of a file's cells: numbers, dates or text, and which of them are holes.

What a column is for is not decided here, but in `_tables.columns`.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files.grids import Dialect
from jaxmc._files.sheets import Sheet
from jaxmc._host.warnings import warn
from jaxmc._tables.columns import CATEGORY, NUMBER
from jaxmc._tables.dtypes import (
    NUMBER_LIKE,
    are_long_ids,
    assembled,
    holds_numbers,
    looks_numeric,
)
from jaxmc._tables.ids import folded
from jaxmc._tables.summaries import is_called_total
from jaxmc._tables.times import looks_like_dates, read_dates

PLAIN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+|( [0-9]{3})+|('[0-9]{3})+)(\.[0-9]*)?"
# Its comma could be the decimal mark, or group thousands.
_AMBIGUOUS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
# These mark a hole among numbers or dates, in any letter case.
_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
# Only programs write these, so they mark a hole among text too.
_SURE_MARKERS = ("", "#N/A", "NaN", "<NA>")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0_]+[!?]")
_PHONE = re.compile(r"\+[1-9][\d ()/-]{7,}")
# Digits among letters or dashes, as in T8H1N, 48067-1234 or 3+, but not in 1e5.
_CODE = re.compile(rf"(?!#|{PLAIN}$).*(\d.*[A-Za-z]|[A-Za-z].*\d|\d[-/|:]\d|\d\+$)")
# Fewer digits would take months, hours and bearings for codes.
_MIN_CODE_DIGITS = 4
# The values that tell what a column holds. More take longer, and seldom tell otherwise.
_SAMPLE = 1000
# Other forms of the characters in a number. NFKC would also turn 10² into 102.
_ASCII = str.maketrans(
    "−–\xa0\u2009\u202f’０１２３４５６７８９．，－＋", "--   '0123456789.,-+"
)
_SWAPPED = str.maketrans(",.", ".,")


class Numbers(NamedTuple):
    values: np.ndarray  # with NaN in the holes
    missing_values: tuple[
        float, ...
    ]  # the user's markers that are numbers in this file
    decimal: str  # the mark that they were read with


def markers(dialect: Dialect) -> set[str]:
    """Return what marks a hole among numbers, in lower case."""
    return {*_MARKERS, *(marker.strip().lower() for marker in dialect.missing)}


def distinct_texts(cells: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(map(str.strip, map(str, cells))))


def typed_columns(
    sheet: Sheet,
    columns: Sequence[int],
    roles: Mapping[int, str],
    levels: Mapping[int, Collection[object]],
    needs_dates: bool,
) -> tuple[pd.DataFrame, Numbers]:
    """Return columns as floats, times or text; and how the floats were read.

    Args:
        sheet, columns: The file, and the positions that label the result's columns.
        roles: Those that are given. Numbers are read as such, and all others as text.
        levels: Those of the categories that a saved model knows.
        needs_dates: Whether dates that cannot be read are an error, and not text.
    """
    numeric, shown = _numeric_columns(sheet, columns, roles)
    advice = "If it is no quantity, pass --column {0}=label or --column {0}=category."
    read = numbers(sheet, numeric, advice)
    others = {}
    for k in sorted(set(columns) - set(numeric)):
        text = sheet.text(k)
        if k not in roles and (times := dates(sheet, k, text, needs_dates)) is not None:
            others[k] = times
            continue
        holes = _holes_in_text(sheet, k, text.unique().tolist(), shown, levels.get(k))
        others[k] = text.mask(text.isin(holes))
        if roles.get(k) == CATEGORY and read.decimal == ",":
            others[k] = with_points(others[k])
    return assembled(read.values, numeric, others), read


def _numeric_columns(
    sheet: Sheet, columns: Sequence[int], roles: Mapping[int, str]
) -> tuple[list[int], set[str]]:
    """Return the columns of numbers, and the spellings of the holes among them."""
    cells, missing = sheet.cells, markers(sheet.dialect)
    numeric = {k for k in columns if roles.get(k) == NUMBER}
    wanted = [k for k in columns if roles.get(k, NUMBER) == NUMBER]
    dtypes, shown = cells.dtypes.tolist(), set(_SURE_MARKERS)
    if sheet.has_types:
        for k in wanted:
            is_float = dtypes[k].kind == "f"
            if is_float or (holds_numbers(cells[k]) and not are_long_ids(cells[k])):
                numeric.add(k)
        return sorted(numeric), shown
    empty, padded = {}, set()
    for k, column in zip(wanted, cells[wanted].to_numpy(object).T, strict=True):
        distinct = distinct_texts(column)
        given = [x for x in distinct if x.lower() not in missing]
        if k not in numeric and not given:
            empty[k] = distinct
        elif k in numeric or _are_numbers(sheet, k, given):
            numeric.add(k)
            shown |= {x for x in distinct if x.lower() in missing}
            padded |= {k} if k not in roles and _has_leading_zeros(given) else set()
    # Where most columns have leading zeros, those only pad the numbers.
    if len(padded) == 1 or 2 * len(padded) <= len(numeric):
        numeric -= padded
    for k, distinct in empty.items():
        if _holes_in_text(sheet, k, distinct, shown, None) == distinct:
            numeric.add(k)
    return sorted(numeric), shown


def _are_numbers(sheet: Sheet, position: int, distinct: list[str]) -> bool:
    """Return whether half of the values are numbers, and a float would lose none.

    The other half then raise an error, where they are read.
    """
    sample = distinct[:: len(distinct) // _SAMPLE + 1]
    sample = [x for x in sample if not _SPREADSHEET_ERROR.fullmatch(x)]
    if all(map(re.compile(PLAIN).fullmatch, sample)):
        is_mixed = False
    elif position == 0 and is_called_total(distinct[-_SAMPLE:]):
        return False  # these are labels, such as years, and some rows sum up others
    elif looks_numeric(sample):
        codes = [x for x in sample if _CODE.match(x.replace(",", "."))]
        digits = list(filter(NUMBER_LIKE.fullmatch, set(sample) - set(codes)))
        is_mixed = bool(codes) and all(map(str.isdecimal, digits))
        # One such cell among whole numbers is likelier to be a typing error.
        is_mixed = is_mixed and (
            _has_leading_zeros(digits) or sheet.text(position).isin(codes).sum() > 1
        )
    elif looks_numeric([re.sub(r"(?<=\d) ?\D+$", "", x) for x in sample]):
        is_mixed, codes = True, [x for x in sample if not NUMBER_LIKE.fullmatch(x)]
    else:
        return False
    if is_mixed and position > 0:
        warn(
            f"Column {sheet.name(position)} of {sheet.path} holds numbers with text, "
            f"such as {codes[0]!r}, and is read as text. If it is a quantity, remove "
            "that text."
        )
    is_phone = any(map(_PHONE.fullmatch, sample)) and all(x[0] != "-" for x in sample)
    long = (x for x in distinct if 15 < len(x) < 300 and x.lstrip("+-").isdecimal())
    is_rounded = any(float(x) != int(x) for x in long) and _are_whole(sample)
    return not (is_mixed or is_phone or is_rounded)


def _are_whole(distinct: list[str]) -> bool:
    return all(x.lstrip("+-").isdecimal() for x in distinct)


def _has_leading_zeros(distinct: list[str]) -> bool:
    """Return whether these are codes such as 02139: long, and some with a first 0."""
    sample = distinct[:: len(distinct) // _SAMPLE + 1]
    given = [x for x in sample if not _CODE.match(x)]
    are_long = all(x.isdecimal() and len(x) >= _MIN_CODE_DIGITS for x in given)
    return are_long and any(x[0] == "0" for x in distinct)


def _holes_in_text(
    sheet: Sheet,
    position: int,
    distinct: list[str],
    shown: set[str],
    levels: Collection[object] | None,
) -> list[str]:
    """Return those of a column's spellings that are holes, and not levels or ids.

    A word such as NA is a hole if the file's numbers have ``shown`` it to be one and
    it is unlike the levels; among booleans or codes; or if a model lacks that level.
    """
    named = set(map(folded, sheet.dialect.missing))
    holes = {
        x for x in distinct if x in _SURE_MARKERS or (named and folded(x) in named)
    }
    words = [x for x in distinct if x.lower() in _MARKERS and x not in holes]
    others = [x for x in distinct[:_SAMPLE] if x not in holes and x not in words]
    are_booleans = {x.lower() for x in others} <= {"true", "false"}
    for word in words:
        if levels is not None:
            is_hole = folded(word) not in map(folded, levels)
        elif others and position == 0 and len(distinct) == len(sheet.cells):
            is_hole = False  # it is one of the ids
        elif others and (are_booleans or all(map(NUMBER_LIKE.fullmatch, others))):
            is_hole = True
        else:
            is_alike = _is_like_levels(word, others)
            is_hole = word in shown and not is_alike
            if (word in shown) == is_alike:  # the two signs disagree
                warn(
                    f"{word} is kept as a value in column {sheet.name(position)} of "
                    f"{sheet.path}. If it marks a hole there, pass --missing {word}."
                )
        holes |= {word} if is_hole else set()
    return [x for x in distinct if x in holes]


def _is_like_levels(word: str, levels: list[str]) -> bool:
    """Return whether this is NA among codes such as EU, or None among words."""
    if word.lower() == "na":
        alike = [x for x in levels if len(x) == 2 and x.isupper() == word.isupper()]
    else:
        is_word = word.lower() == "none"
        alike = [x for x in levels if is_word and x[0].islower() == word.islower()]
    return 2 * len(alike) > len(levels)


def dates(
    sheet: Sheet, position: int, text: pd.Series, is_strict: bool
) -> pd.Series | None:
    """Return a column's ``text`` as times, or None if it is other text.

    If ``is_strict``, a cell among dates that is none, or could be two, is an error.
    """
    text = _without_markers(text, sheet.dialect)
    if not looks_like_dates(text):
        return None
    times, is_unclear = read_dates(text)
    is_bad = text.notna() & times.isna()
    if is_strict and (is_bad := is_bad | is_unclear).any():
        line, typed = next(iter(text[is_bad].items()))
        raise ValueError(
            f"{sheet.path}, line {line}: {typed!r} in column {sheet.name(position)} is "
            "no date, or could be either of two. Write dates as 2021-03-14."
        )
    return None if is_bad.any() else times


def numbers(sheet: Sheet, columns: list[int], advice: str = "") -> Numbers:
    """Read these columns as a matrix. ``advice`` ends the error about other text."""
    cells, dialect = sheet.cells[columns], sheet.dialect
    is_typed = np.array([dtype.kind in "fiu" for dtype in cells.dtypes], bool)
    values = np.empty(cells.shape)
    values[:, is_typed] = cells.iloc[:, is_typed].to_numpy(float, na_value=np.nan)
    objects = cells.iloc[:, ~is_typed].to_numpy(object)
    # All columns are taken at once, so that a wide table costs what a long one does.
    codes, distinct = pd.factorize(objects.ravel(), use_na_sentinel=False)
    # Stored numbers have no decimal mark, whatever the text beside them has.
    is_stored = np.array([isinstance(x, float | Decimal) for x in distinct], bool)
    text = pd.Series(distinct).astype(str).mask(is_stored | pd.isna(distinct), "")
    text = _without_markers(text.str.strip(), dialect)
    parsed, mark = _parsed(text, dialect.decimal)
    parsed[np.isnan(parsed) & text.notna()] = np.inf
    parsed[is_stored] = distinct[is_stored]
    values[:, ~is_typed] = parsed[codes].reshape(objects.shape)
    if (is_bad := np.isinf(values)).any():
        i, j = map(int, np.unravel_index(is_bad.argmax(), is_bad.shape))
        typed, name = str(cells.iloc[i, j]).strip(), sheet.name(columns[j])
        raise ValueError(
            f"{sheet.path}, line {cells.index[i]}: {typed!r} in column {name} "
            f"{_fault(typed, advice.format(shlex.quote(name)))}"
        )
    missing = _marker_values(dialect.missing, mark)
    with np.errstate(over="ignore"):  # a float32 column holds its marker rounded
        values[np.isin(values, np.r_[missing, np.array(missing, np.float32)])] = np.nan
    return Numbers(values, missing, mark)


def _marker_values(missing: Sequence[str], mark: str) -> tuple[float, ...]:
    """Return the markers that are surely one number. 1,000 matches only as typed."""
    text = pd.Series([x.strip().translate(_ASCII) for x in missing], dtype=str)
    is_unclear = _match(text.str.replace(".", ",") if mark == "," else text, _AMBIGUOUS)
    values = _with_point(text[~is_unclear].str.replace(",", "."))
    return tuple(values[np.isfinite(values)].tolist())


def with_points(column: pd.Series) -> pd.Series:
    """Replace the decimal comma of each number in a column, and leave all else."""
    return column.replace(r"^([-+]?\d+),(\d+)$", r"\1.\2", regex=True)


def _without_markers(text: pd.Series, dialect: Dialect) -> pd.Series:
    return text.mask(text.str.lower().isin(markers(dialect)))


def _parsed(text: pd.Series, decimal: str | None) -> tuple[np.ndarray, str]:
    """Parse by the decimal mark that reads more cells, and return that mark too.

    A cell is NaN if it is no number, or if the mark leaves it in doubt.
    """
    if decimal != "," and _match(text.dropna(), PLAIN).all():
        return _with_point(text), "."
    text = text.str.translate(_ASCII)
    texts = {".": text, ",": text.str.translate(_SWAPPED)}
    readings = {mark: _with_point(x) for mark, x in texts.items()}
    mark = decimal or max(readings, key=lambda x: np.isfinite(readings[x]).sum())
    values, is_unclear = readings[mark], _match(texts[mark], _AMBIGUOUS)
    # Only a cell such as 1,137.96 shows that the file groups thousands.
    is_shown = _match(texts[mark], ".*,.*") & np.isfinite(values) & ~is_unclear
    if not (decimal or is_shown.any()):
        values[is_unclear] = np.nan
    return values, mark


def _with_point(text: pd.Series) -> np.ndarray:
    if (is_grouped := _match(text, _GROUPED) & ~_match(text, PLAIN)).any():
        text = text.mask(is_grouped, text.str.replace("[, ']", "", regex=True))
    # Python's own conversion is exact, so observed cells keep every digit.
    plain = text.astype(object).where(_match(text, PLAIN), np.nan)
    return plain.to_numpy().astype(float)


def _match(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"(?:{pattern})", na=False).to_numpy(bool, copy=True)


def _fault(typed: str, advice: str) -> str:
    """Say why a cell is no number, and what to do."""
    text = pd.Series([typed.translate(_ASCII)], dtype=str)
    if np.isfinite([_parsed(text, mark)[0] for mark in ".,"]).any():
        return (
            "depends on the decimal mark, which the file leaves in doubt. Use one "
            "mark throughout, and name it with --decimal."
        )
    if any(map(str.isdigit, typed)) and not typed.startswith("#"):
        advice = f"Write numbers plainly, as -1234.5, with no unit or bracket. {advice}"
    return (
        "is no finite number. If it marks a missing value, name it with --missing. "
        + advice
    )
