"""Cells as numbers."""

import re
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pandas as pd

from jaxmc._files.grids import Dialect
from jaxmc._files.sheets import Sheet, as_text
from jaxmc._tables.dtypes import looks_numeric

PLAIN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+|( [0-9]{3})+|('[0-9]{3})+)(\.[0-9]*)?"
# Its comma could be the decimal mark, or group thousands.
_AMBIGUOUS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0_]+[!?]")
# The values that tell what a column holds. More take longer, and seldom tell otherwise.
_SAMPLE = 1000
# Other forms of the characters in a number. NFKC would also turn 10² into 102.
_ASCII = str.maketrans(
    "−–\xa0\u2009\u202f’０１２３４５６７８９．，－＋", "--   '0123456789.,-+"
)
_SWAPPED = str.maketrans(",.", ".,")


def markers(dialect: Dialect) -> set[str]:
    return {*_MISSING, *(marker.strip().lower() for marker in dialect.missing)}


def without_markers(text: pd.Series, dialect: Dialect) -> pd.Series:
    return text.mask(text.str.lower().isin(markers(dialect)))


def distinct_values(cells: Iterable[object], dialect: Dialect) -> list[str]:
    """As text, in their order, and without those that mark a hole."""
    missing, texts = markers(dialect), map(str.strip, map(str, cells))
    return [x for x in dict.fromkeys(texts) if x.lower() not in missing]


def are_numbers(distinct: list[str], with_units: bool = False) -> bool:
    """Whether half are. A spreadsheet's errors are passed over, to be named later."""
    sample = distinct[:: len(distinct) // _SAMPLE + 1]
    sample = [x for x in sample if not _SPREADSHEET_ERROR.fullmatch(x)]
    if with_units:
        sample = [re.sub(r"(?<=\d) ?\D+$", "", x) for x in sample]
    return looks_numeric(sample)


def numbers(
    sheet: Sheet, columns: list[int], dialect: Dialect, advice: str
) -> np.ndarray:
    """These columns as a matrix, with NaN where a cell is marked as missing."""
    cells = sheet.cells[columns]
    is_typed = np.array([dtype.kind in "fiu" for dtype in cells.dtypes], bool)
    values = np.empty(cells.shape)
    values[:, is_typed] = cells.iloc[:, is_typed].to_numpy(float, na_value=np.nan)
    objects = cells.iloc[:, ~is_typed].to_numpy(object)
    # All columns are taken at once, so that a wide table costs what a long one does.
    codes, distinct = pd.factorize(objects.ravel(), use_na_sentinel=False)
    # Stored numbers have no decimal mark, whatever the text beside them has.
    is_stored = np.array([isinstance(x, float | Decimal) for x in distinct], bool)
    text = without_markers(as_text(pd.Series(distinct).mask(is_stored)), dialect)
    parsed = _parsed(text, dialect.decimal)
    parsed[np.isnan(parsed) & text.notna()] = np.inf
    parsed[is_stored] = distinct[is_stored]
    values[:, ~is_typed] = parsed[codes].reshape(objects.shape)
    if (is_bad := np.isinf(values)).any():
        i, j = map(int, np.unravel_index(is_bad.argmax(), is_bad.shape))
        typed = str(cells.iloc[i, j]).strip()
        raise ValueError(
            f"{sheet.path}, line {cells.index[i]}: {typed!r} in column "
            f"{sheet.name(columns[j])} {_fault(typed, advice)}"
        )
    marks = pd.Series([x.replace(",", ".") for x in dialect.missing], dtype=str)
    return np.where(np.isin(values, _with_point(marks)), np.nan, values)


def with_points(column: pd.Series, dialect: Dialect) -> pd.Series:
    """Numbers that are categories get a decimal point, as the other numbers do."""
    text = without_markers(as_text(column), dialect)
    pointed = text.str.replace(",", ".")
    is_decimal = _parsed(text, dialect.decimal) == _with_point(pointed)
    if not (is_changed := is_decimal & _match(text, ".*,.*")).any():
        return column
    return column.astype(object).mask(is_changed, pointed)


def _parsed(text: pd.Series, decimal: str | None) -> np.ndarray:
    """By the decimal mark that reads more of them. NaN where that leaves a doubt."""
    if decimal != "," and _match(text.dropna(), PLAIN).all():
        return _with_point(text)
    text = text.str.translate(_ASCII)
    readings = [(_with_point(x), x) for x in (text, text.str.translate(_SWAPPED))]
    if decimal:
        return readings[decimal == ","][0]
    values, text = max(readings, key=lambda x: np.isfinite(x[0]).sum())
    # Only a cell such as 1,137.96 shows that the file groups thousands.
    is_unclear = _match(text, _AMBIGUOUS)
    is_shown = _match(text, ".*,.*") & np.isfinite(values) & ~is_unclear
    return values if is_shown.any() else np.where(is_unclear, np.nan, values)


def _with_point(text: pd.Series) -> np.ndarray:
    if (is_grouped := _match(text, _GROUPED) & ~_match(text, PLAIN)).any():
        text = text.mask(is_grouped, text.str.replace("[, ']", "", regex=True))
    # Python's own conversion is exact, so observed cells keep every digit.
    plain = text.astype(object).where(_match(text, PLAIN), np.nan)
    return plain.to_numpy().astype(float)


def _match(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"(?:{pattern})", na=False).to_numpy(bool, copy=True)


def _fault(typed: str, advice: str) -> str:
    text = pd.Series([typed.translate(_ASCII)], dtype=str)
    if np.isfinite([_parsed(text, mark) for mark in ".,"]).any():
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
