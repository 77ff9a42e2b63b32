"""Files that hold a table: which columns are labels, and which are numbers."""

import functools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._cli.entries import position_of, positions_of
from jaxmc._cli.grids import ARRAYS, Dialect, format_of
from jaxmc._cli.locating import locate_table
from jaxmc._cli.numbers import (
    are_like_numbers,
    coded,
    numbers,
    with_points,
    without_markers,
)
from jaxmc._cli.sheets import Sheet, naming_sheets, read_sheet
from jaxmc._host.warnings import warn
from jaxmc._model.columns import (
    are_long_ids,
    assembled,
    filled_column,
    looks_numeric,
)
from jaxmc._model.totals import is_called_total

_DATE_NAME = re.compile(r"(^|[\W_])(date|datum|fecha)($|[\W_])|^day$", re.IGNORECASE)
# The years 1954 to 2064. A wider range would take more quantities for dates.
_SERIALS = 20_000, 60_000


class Roles(NamedTuple):
    """What the user, or a saved model, says of the columns."""

    labels: Sequence[str] | None = None
    categories: Sequence[str] = ()  # read as text, but do not name the rows
    numeric: Collection[str] = ()
    texts: Collection[str] = ()
    filled: Collection[str] = ()  # the texts that the model has levels for


class Wide(NamedTuple):
    sheet: Sheet
    table: pd.DataFrame  # floats and categorical text; a stored index is no column
    labels: list[str]  # the names of the columns that make up its index

    @property
    def is_numeric(self) -> np.ndarray:
        return (self.table.dtypes == "float64").to_numpy()

    def around(self, result: pd.DataFrame) -> Sheet:
        """The file's labels and types, around a result in the shape of the table."""
        cells, is_numeric = self.sheet.cells, self.is_numeric
        first = cells.shape[1] - len(is_numeric)
        positions = (first + np.flatnonzero(is_numeric)).tolist()
        block = result.iloc[:, is_numeric].to_numpy()
        others = {k: cells[k] for k in range(first)}
        for k in np.flatnonzero(~is_numeric).tolist():
            columns = self.table.iloc[:, k], result.iloc[:, k]
            others[first + k] = _with_levels(cells[first + k], *columns)
        has_types = self.sheet.origin or format_of(self.sheet.path) in ARRAYS
        if has_types and block.dtype.kind == "f":
            dtypes, holes = cells.dtypes.tolist(), self.table.iloc[:, is_numeric].isna()
            for k, new, is_hole in zip(
                positions, block.T, holes.to_numpy().T, strict=True
            ):
                if dtypes[k] != np.float64:
                    others[k] = filled_column(cells[k].mask(is_hole), new, True)
        return self.sheet._replace(
            cells=assembled(block, positions, others).set_axis(cells.index)
        )


def read_wide(path: Path, dialect: Dialect, roles: Roles) -> Wide:
    with naming_sheets(path, dialect):
        sheet = read_sheet(
            path, dialect, functools.partial(locate_table, path, dialect)
        )
        named = positions_of(sheet, roles.categories)
        for k in named:
            sheet.cells.isetitem(k, with_points(sheet.cells[k], dialect).array)
        numeric = _numeric_columns(sheet, dialect, roles)
        numeric = [
            k for k in numeric if k not in named and sheet.name(k) not in roles.texts
        ]
        if not numeric:
            raise ValueError(f"{path} has no numeric column besides its categories.")
        advice = "If the column holds labels, name it with --labels."
        values = numbers(sheet, numeric, dialect, advice)
    others = sorted(set(range(sheet.cells.shape[1])) - set(numeric))
    texts = {k: sheet.text(k).str.normalize("NFC") for k in others}
    first = sheet.origin.levels if sheet.origin else 0
    levels = {
        k: _levels(
            x, dialect, k == 0 and not named and sheet.name(k) not in roles.filled
        )
        for k, x in texts.items()
        if k >= first
    }
    labels = [k for k in others if k not in named and (k < first or not first)]
    table = assembled(values, numeric, levels)
    table.index = _row_names([texts[k] for k in labels], sheet.cells.index)
    table.columns = pd.Index([sheet.name(int(k)) for k in table.columns])
    return Wide(sheet, table, [sheet.name(k) for k in labels])


def _levels(text: pd.Series, dialect: Dialect, may_be_ids: bool) -> pd.Categorical:
    """Among ids, NA is one too. The empty cells of a margin are no holes."""
    is_margin = (text == "").all()
    if may_be_ids and (is_margin or (text.is_unique and len(text) > 1)):
        return pd.Categorical(text)
    return pd.Categorical(without_markers(text, dialect))


def _row_names(labels: list[pd.Series], lines: pd.Index) -> pd.Index:
    """A row is named by its labels, or by its line."""
    numbered = "line " + pd.Series(lines, lines).astype(str)
    if not labels:
        return pd.Index(numbered)
    names = functools.reduce(lambda a, b: a + " " + b, labels)
    return pd.Index(names.mask(names.str.strip() == "", numbered)).rename(None)


def _numeric_columns(sheet: Sheet, dialect: Dialect, roles: Roles) -> list[int]:
    """A column that is half numbers counts, so that its other cells raise an error."""
    dtypes = sheet.cells.dtypes.tolist()
    is_numeric = np.array([x.kind in "fiu" for x in dtypes])
    is_code = np.zeros(len(dtypes), bool)
    is_written = np.array([x.kind == "O" and x.name != "category" for x in dtypes])
    if len(written := np.flatnonzero(is_written)):
        is_numeric[written], is_code[written] = _kinds(sheet, written, dialect, roles)
    if roles.labels is None:
        is_code[_first_if_ids(sheet) + _serial_dates(sheet)] = True
    if sheet.origin:
        is_numeric[: sheet.origin.levels] = False
        for k in np.flatnonzero([x.kind in "iu" for x in dtypes]).tolist():
            is_code[k] |= are_long_ids(sheet.cells[k])
    for k in np.flatnonzero(is_code).tolist():
        is_numeric[k] &= sheet.name(k) in roles.numeric
    is_numeric[[position_of(sheet, x, "--labels") for x in roles.labels or ()]] = False
    if not is_numeric.any():
        raise ValueError(
            f"{sheet.path} has no numeric column. See --separator, --decimal, "
            "--missing and --labels."
        )
    return np.flatnonzero(is_numeric).tolist()


def _kinds(
    sheet: Sheet, columns: np.ndarray, dialect: Dialect, roles: Roles
) -> tuple[np.ndarray, np.ndarray]:
    """Which of these hold numbers, and which have digits that a float would lose."""
    codes, text = coded(sheet.cells[columns], dialect)
    codes = np.sort(codes, axis=0)
    is_distinct = (np.diff(codes, axis=0, prepend=-1) > 0) & text.notna().to_numpy()[
        codes
    ]

    def count(found: Any) -> np.ndarray:
        return np.sum(np.asarray(found, bool)[codes] & is_distinct, axis=0)

    total, like = is_distinct.sum(axis=0), count(are_like_numbers(text))
    is_numeric = 2 * like >= total
    if sheet.header is not None:
        is_numeric &= (total > 0) | np.array(sheet.titles, object)[columns].astype(bool)
    for j in np.flatnonzero(~is_numeric & (total > 0) & (columns > 0)).tolist():
        distinct = text.iloc[codes[is_distinct[:, j], j]]
        if looks_numeric(distinct.str.replace(r"(?<=\d) ?\D+$", "", regex=True)):
            warn(
                f"Column {sheet.name(columns[j])} holds numbers with text, such as "
                f"{distinct.iloc[0]!r}, and was passed through. Remove the text to "
                "fill it."
            )
    is_lossy = text.str.fullmatch(r"[-+]?[0-9]{16,300}", na=False).to_numpy(
        bool, copy=True
    )
    is_lossy[is_lossy] = [int(float(x)) != int(x) for x in text[is_lossy]]
    if roles.labels is None:
        is_lossy |= text.str.fullmatch("0[0-9]+", na=False).to_numpy(bool)
    are_whole = count(text.str.fullmatch("[-+]?[0-9]+", na=False)) == like
    return is_numeric, are_whole & (count(is_lossy) > 0)


def _first_if_ids(sheet: Sheet) -> list[int]:
    """The first column, if it has no name, or a distinct integer on each line."""
    if sheet.header is None or (sheet.origin and sheet.origin.levels):
        return []
    titles, cells = sheet.titles, sheet.without_gaps().cells
    # A workbook can have a margin.
    k = next(k for k, x in enumerate(titles) if x or (sheet.text(k) != "").any())
    text = sheet._replace(cells=cells).text(k)
    is_whole = text.str.fullmatch(r"\d+")
    if is_called_total(text.iloc[-1:]):
        is_whole = is_whole.iloc[:-1]
    is_index = text.is_unique and is_whole.all() and len(titles) > k + 2
    return [k] * bool(is_index or not titles[k])


def _serial_dates(sheet: Sheet) -> list[int]:
    """Columns that are named as dates, and hold a spreadsheet's numbers for them."""
    named = (k for k, x in enumerate(sheet.titles) if _DATE_NAME.search(x))
    serials = {k: pd.to_numeric(sheet.text(k), errors="coerce").dropna() for k in named}
    return [k for k, x in serials.items() if len(x) and x.between(*_SERIALS).all()]


def _with_levels(typed: pd.Series, old: pd.Series, new: pd.Series) -> Any:
    """A column of text as it was typed, with the levels that it was filled with."""
    if new.dtype.name != "category":  # these are statuses
        return new
    if not (is_filled := (old.isna() & new.notna()).to_numpy()).any():
        return typed
    # A level is written as the file has it elsewhere, in that cell's type.
    levels = old.reset_index(drop=True).dropna().drop_duplicates()
    found = pd.Index(levels.astype(object)).get_indexer(pd.Index(new.astype(object)))
    if (found[is_filled] < 0).any():
        return typed.astype(object).mask(is_filled, new.to_numpy(object))
    return typed.iloc[np.where(is_filled, levels.index[found], np.arange(len(old)))]
