"""Cells as numbers."""

import numpy as np
import pandas as pd

from jaxmc._cli.grids import Dialect, format_of
from jaxmc._cli.sheets import Sheet, as_text
from jaxmc._model.columns import NUMBER_LIKE

PLAIN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+|( [0-9]{3})+|('[0-9]{3})+)(\.[0-9]*)?"
# Its comma could be the decimal mark, or group thousands.
_AMBIGUOUS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
_SPREADSHEET_ERROR = r"#[A-Z/0_]+[!?]"
# Other forms of the characters in a number. NFKC would also turn 10² into 102.
_ASCII = str.maketrans(
    "−–\xa0\u2009\u202f’０１２３４５６７８９．，－＋", "--   '0123456789.,-+"
)
_SWAPPED = str.maketrans(",.", ".,")


def markers(dialect: Dialect) -> set[str]:
    return {*_MISSING, *(marker.strip().lower() for marker in dialect.missing)}


def without_markers(text: pd.Series, dialect: Dialect) -> pd.Series:
    return text.mask(text.str.lower().isin(markers(dialect)))


def distinct_values(text: pd.Series, dialect: Dialect) -> pd.Series:
    return without_markers(pd.Series(text.unique(), dtype=str), dialect).dropna()


def coded(cells: pd.DataFrame, dialect: Dialect) -> tuple[np.ndarray, pd.Series]:
    """Each cell's position among the distinct texts, which are NaN if they are holes.

    All columns are taken at once, so that a wide table costs what a long one does.
    """
    flat = pd.Series(cells.to_numpy(object).ravel(), dtype=object)
    if pd.api.types.infer_dtype(flat) != "string":
        flat = as_text(flat)
    codes, distinct = pd.factorize(flat, use_na_sentinel=False)
    text = without_markers(as_text(pd.Series(distinct)), dialect)
    return codes.reshape(cells.shape), text


def are_like_numbers(text: pd.Series) -> np.ndarray:
    """A spreadsheet's error counts, so that it is named where a number should be."""
    found = _match(text, f"{PLAIN}|{_SPREADSHEET_ERROR}")
    rest = ~found & text.notna().to_numpy()
    found[rest] = [bool(NUMBER_LIKE.fullmatch(x)) for x in text[rest].tolist()]
    return found


def numbers(
    sheet: Sheet, columns: list[int], dialect: Dialect, advice: str
) -> np.ndarray:
    """These columns as a matrix, with NaN where a cell is marked as missing."""
    cells = sheet.cells[columns]
    is_typed = np.array([dtype.kind in "fiu" for dtype in cells.dtypes], bool)
    values = np.empty(cells.shape)
    values[:, is_typed] = cells.iloc[:, is_typed].to_numpy(float, na_value=np.nan)
    is_bad = np.isinf(values) & is_typed
    if not is_typed.all():
        objects = cells.iloc[:, ~is_typed].to_numpy(object, copy=True)
        # A workbook's numbers have no decimal mark, whatever its text has.
        is_stored = np.zeros(objects.shape, bool)
        if format_of(sheet.path) == ".xlsx":
            is_stored.flat[:] = [type(x) in (int, float) for x in objects.flat]
        own, objects[is_stored] = objects[is_stored].astype(float), ""
        codes, text = coded(pd.DataFrame(objects, dtype=object), dialect)
        parsed = _parsed(text, dialect.decimal)
        is_bad[:, ~is_typed] = (text.notna().to_numpy() & ~np.isfinite(parsed))[codes]
        (block := parsed[codes])[is_stored] = own
        values[:, ~is_typed] = block
    if is_bad.any():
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
    given = without_markers(as_text(column), dialect).dropna()
    is_clear = dialect.decimal == "," or not _match(given, _AMBIGUOUS).any()
    if dialect.decimal == "." or not (
        is_clear and _match(given, r"[-+]?[0-9]+(,[0-9]+)?").all()
    ):
        return column
    changed = given[given.str.contains(",")].str.replace(",", ".")
    return (
        column.astype(object).mask(column.index.isin(changed.index), changed)
        if len(changed)
        else column
    )


def _parsed(text: pd.Series, decimal: str | None) -> np.ndarray:
    """By the decimal mark that reads more of them. NaN where that leaves a doubt."""
    if not _match(text, PLAIN)[text.notna()].all():
        text = text.str.translate(_ASCII)
    elif decimal != ",":
        return _with_point(text)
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
