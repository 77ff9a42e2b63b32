"""Files that hold a table: which columns are labels, and which are numbers."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files.entries import position_of, positions_of
from jaxmc._files.grids import ARRAYS, Dialect, format_of
from jaxmc._files.locating import locate_table
from jaxmc._files.numbers import (
    are_numbers,
    distinct_values,
    numbers,
    with_points,
    without_markers,
)
from jaxmc._files.sheets import Sheet, naming_sheets, read_sheet
from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import MAX_EXACT, are_long_ids, assembled, filled_column
from jaxmc._tables.summaries import is_called_total

# Fewer digits would take months, hours and bearings for codes.
_MIN_CODE_DIGITS = 4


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
        given = self.table.iloc[:, is_numeric].to_numpy()
        is_whole = ((given % 1 == 0) & (np.abs(given) < MAX_EXACT)).all(axis=0)
        return self.sheet._replace(
            cells=assembled(block, positions, others).set_axis(cells.index),
            whole=[] if has_types else np.compress(is_whole, positions).tolist(),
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
    numeric = {k for k, x in enumerate(dtypes) if x.kind in "fiu"}
    typed = (k for k in numeric if sheet.origin and dtypes[k].kind != "f")
    ids, codes = {k for k in typed if are_long_ids(sheet.cells[k])}, set()
    written = [k for k, x in enumerate(dtypes) if x.kind == "O" and x != "category"]
    for k, cells in zip(written, sheet.cells[written].to_numpy(object).T, strict=True):
        if not _holds_numbers(sheet, k, distinct := distinct_values(cells, dialect)):
            continue
        numeric.add(k)
        if all(x.lstrip("+-").isdecimal() for x in distinct):
            ids |= {k for x in distinct if 15 < len(x) < 300 and float(x) != int(x)}
            codes |= {k} if _are_codes(distinct) else set()
    if roles.labels is None:
        # Where most columns have leading zeros, those only pad the numbers.
        ids |= codes if 2 * len(codes) <= len(numeric) else set()
        ids |= _first_if_ids(sheet)
    numeric -= {k for k in ids if sheet.name(k) not in roles.numeric}
    numeric -= {position_of(sheet, x, "--labels") for x in roles.labels or ()}
    numeric -= set(positions_of(sheet, roles.categories))
    numeric -= {k for k in numeric if sheet.name(k) in roles.texts}
    numeric -= set(range(sheet.origin.levels if sheet.origin else 0))
    if not numeric:
        raise ValueError(
            f"{sheet.path} has no numeric column. See --separator, --decimal, "
            "--missing, --labels and --categories."
        )
    return sorted(numeric)


def _holds_numbers(sheet: Sheet, position: int, distinct: list[str]) -> bool:
    if not distinct:  # without a name either, it is a margin
        return sheet.header is None or bool(str(sheet.header[position]).strip())
    if are_numbers(distinct):
        return True
    if position > 0 and are_numbers(distinct, with_units=True):
        warn(
            f"Column {sheet.name(position)} holds numbers with text, such as "
            f"{distinct[0]!r}, and was passed through. Remove the text to fill it."
        )
    return False


def _are_codes(integers: list[str]) -> bool:
    """Whether they have one length, and some a leading zero, as postcodes do."""
    has_zeros = any(x[0] == "0" and len(x) >= _MIN_CODE_DIGITS for x in integers)
    return has_zeros and len(set(map(len, integers))) == 1


def _first_if_ids(sheet: Sheet) -> set[int]:
    """The first column, if it has no name, or a distinct integer on each line."""
    if sheet.header is None or (sheet.origin and sheet.origin.levels):
        return set()
    titles, sheet = sheet.titles, sheet.without_gaps()
    # A workbook can have a margin.
    k = next(k for k, x in enumerate(titles) if x or (sheet.text(k) != "").any())
    text = sheet.text(k)
    text = text.iloc[:-1] if is_called_total(text.iloc[-1:]) else text
    is_index = text.is_unique and text.str.isdecimal().all() and len(titles) > k + 2
    return {k} if is_index or not titles[k] else set()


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
