"""Cells as numbers."""

import numpy as np
import pandas as pd

from jaxmc._cli.sheets import Dialect, Sheet, as_text
from jaxmc._host.warnings import warn

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
# A last row counts as totals if it matches the sums this closely, below this many rows.
# Looser limits would catch more coarsely rounded totals, and warn of more coincidences.
_TOTALS_RTOL, _MIN_SUMMED_ROWS = 1e-3, 3


def without_markers(text: pd.Series, dialect: Dialect) -> pd.Series:
    markers = [*_MISSING, *(marker.strip().lower() for marker in dialect.missing)]
    return text.mask(text.str.lower().isin(markers))


def distinct_values(text: pd.Series, dialect: Dialect) -> pd.Series:
    return without_markers(pd.Series(text.unique(), dtype=str), dialect).dropna()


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
        stacked = pd.concat([column for _, column in cells.iloc[:, ~is_typed].items()])
        codes, distinct = pd.factorize(stacked, use_na_sentinel=False)
        codes = codes.reshape(-1, len(cells)).T
        text = without_markers(as_text(pd.Series(distinct)), dialect)
        parsed = _parse(text, dialect.decimal or _decimal_mark(text))
        values[:, ~is_typed] = parsed[codes]
        is_bad[:, ~is_typed] = (text.notna().to_numpy() & ~np.isfinite(parsed))[codes]
    if is_bad.any():
        i, j = np.unravel_index(is_bad.argmax(), is_bad.shape)
        typed = str(cells.iloc[int(i), int(j)]).strip()
        remedy = f"If it marks a missing value, name it with --missing. {advice}"
        if "," in typed:
            remedy = "Name the decimal mark with --decimal; thousands are not grouped."
        raise ValueError(
            f"{sheet.path}, line {cells.index[i]}: {typed!r} in column "
            f"{sheet.name(columns[j])} is no finite number. {remedy}"
        )
    marks = pd.Series([x.replace(",", ".") for x in dialect.missing], dtype=str)
    return np.where(np.isin(values, _parse(marks, ".")), np.nan, values)


def warn_of_totals(sheet: Sheet, values: np.ndarray) -> None:
    sums = np.nansum(values[:-1], axis=0)
    is_sum = np.isclose(values[-1], sums, rtol=_TOTALS_RTOL, atol=0) & (sums != 0)
    if len(values) > _MIN_SUMMED_ROWS and is_sum.sum() > max(len(sums) / 2, 1):
        warn(
            f"Line {sheet.cells.index[-1]} of {sheet.path} holds the sums of the "
            "columns, and is taken for data. Remove it, or it will sway the estimates."
        )


def _parse(text: pd.Series, decimal: str) -> np.ndarray:
    if decimal == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    is_number = text.str.fullmatch(
        r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", na=False
    )
    # Python's own conversion is exact, so observed cells keep every digit.
    return text.astype(object).where(is_number, np.nan).to_numpy().astype(float)


def _decimal_mark(text: pd.Series) -> str:
    """A comma, if there is one that cannot be separating thousands."""
    with_comma = text[text.str.contains(",", regex=False, na=False)]
    is_grouped = with_comma.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
    return "." if is_grouped.all() else ","
