"""A file's table as a frame for the library, and results back in the file's shape."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files.cells import typed_columns, with_points
from jaxmc._files.layout import Subjects
from jaxmc._files.sheets import Sheet
from jaxmc._model.model import Model
from jaxmc._tables.columns import CATEGORY, LABEL, NUMBER, TIME, find_roles
from jaxmc._tables.dtypes import MAX_EXACT, assembled, filled_column
from jaxmc._tables.ids import text_id
from jaxmc._tables.table import require_dense


class Known(NamedTuple):
    """What the user, or a saved model, says of a file's columns, by their positions."""

    labels: list[str]  # what the library calls each one
    roles: Mapping[int, str]
    named: Collection[int]  # categories that were asked for, and never name the rows
    levels: Mapping[int, tuple] = {}  # of a model's categories
    reads_names: bool = True  # whether other numbers may be taken for labels


class TableFile(NamedTuple):
    """A file's table, and the frame that stands for it."""

    sheet: Sheet
    frame: (
        pd.DataFrame
    )  # floats, times and categorical text, indexed by the rows' names
    positions: list[int]  # in the sheet, of the frame's columns
    roles: np.ndarray  # of those
    naming: list[int]  # the columns of the sheet that name the rows
    missing_values: tuple[float, ...]  # the user's markers that are numbers

    @property
    def numbers(self) -> pd.Index:
        """The labels of the columns of numbers."""
        return self.frame.columns[self.roles == NUMBER]

    @property
    def subjects(self) -> tuple[Subjects, Subjects]:
        """The rows and the columns, as files of features find them."""
        names = [x for x in map(self.sheet.name, self.naming) if not x.isdecimal()]
        rows = Subjects(self.frame.index, names, bool(self.naming))
        return rows, Subjects(self.numbers)

    def around(self, result: pd.DataFrame) -> Sheet:
        """Return the file with a result's numbers and levels, and all else as typed."""
        cells, is_number = self.sheet.cells, self.roles == NUMBER
        places = np.compress(is_number, self.positions).tolist()
        given, block = (x.iloc[:, is_number].to_numpy() for x in (self.frame, result))
        is_status, foreign = block.dtype.kind != "f", set[str]()
        others = {k: cells[k] for k in set(range(cells.shape[1])) - set(places)}
        for j in np.flatnonzero(~is_number).tolist():
            k, old, new = self.positions[j], self.frame.iloc[:, j], result.iloc[:, j]
            if is_status:
                others[k] = cells[k] if new.dtype == old.dtype else new
            elif (is_filled := (old.isna() & new.notna()).to_numpy()).any():
                others[k] = _with_levels(cells[k], old, new, is_filled)
                foreign |= set(map(str, new[is_filled & ~new.isin(old)]))
        if self.sheet.has_types and not is_status:
            dtypes = cells.dtypes.tolist()
            for k, old, new in zip(places, given.T, block.T, strict=True):
                if dtypes[k] != np.float64:
                    others[k] = filled_column(cells[k].mask(np.isnan(old)), new, True)
        is_whole = ((given % 1 == 0) & (np.abs(given) < MAX_EXACT)).all(axis=0)
        return self.sheet._replace(
            cells=assembled(block, places, others).set_axis(cells.index),
            whole=[]
            if self.sheet.has_types
            else np.compress(is_whole, places).tolist(),
            foreign=foreign,
        )


def known_to_user(sheet: Sheet, roles: Mapping[int, str], reads_names: bool) -> Known:
    """Label the columns as pandas would, so that the library guesses alike for both."""
    labels = [x or f"Unnamed: {k}" for k, x in enumerate(sheet.titles)]
    labels = labels or [sheet.name(k) for k in range(sheet.cells.shape[1])]
    named = [k for k, role in roles.items() if role == CATEGORY]
    return Known(labels, roles, named, reads_names=reads_names)


def known_to_model(sheet: Sheet, roles: Mapping[int, str], model: Model) -> Known:
    """Give the columns the labels, roles and levels that they had in a model's fit."""
    fitted, report = model._state.fitted, model.report
    named, labels = set(map(text_id, fitted.categories.named)), fitted.categories.labels
    levels = dict(zip(map(text_id, labels), fitted.categories.levels, strict=True))
    had = dict.fromkeys(map(text_id, report.text_columns), LABEL)
    had |= dict.fromkeys(fitted.cols.ids, NUMBER) | dict.fromkeys(named, CATEGORY)
    had |= {text_id(label): x.role for label, x in report.columns.items()}
    if sheet.header is None:
        found = _labels_in_order(sheet, roles, model)
    else:
        # Models of formats 1 to 3 know a column without a title by its number.
        found = known_to_user(sheet, roles, True).labels
        found = [x if (x := sheet.name(k)) in had else y for k, y in enumerate(found)]
    return Known(
        found,
        {k: had[x] for k, x in enumerate(found) if x in had} | dict(roles),
        [k for k, x in enumerate(found) if x in named],
        {k: levels[x] for k, x in enumerate(found) if x in levels},
    )


def _labels_in_order(sheet: Sheet, roles: Mapping[int, str], model: Model) -> list[str]:
    """Return the model's labels for the columns of a file that has no header."""
    known, width = list(model._state.fitted.cols.ids), sheet.cells.shape[1]
    others = list(map(text_id, model.report.text_columns))
    if len(model.report.columns) == width:
        return list(map(text_id, model.report.columns))
    if others and len(known + others) == width and "".join(known + others).isdecimal():
        return sorted(known + others, key=int)
    cells, _ = typed_columns(sheet, range(width), roles, {}, needs_dates=False)
    if (is_number := (cells.dtypes == "float64").to_numpy()).sum() != len(known):
        raise ValueError(
            f"{sheet.path} has {is_number.sum()} numeric columns and no header, but "
            f"the model has {len(known)}. Give it a header."
        )
    labels = np.array([f"Unnamed: {k}" for k in range(width)], object)
    labels[is_number] = known
    if np.sum(~is_number) == len(others):
        labels[~is_number] = others
    return labels.tolist()


def table_in(sheet: Sheet, known: Known, has_places: bool, is_new: bool) -> TableFile:
    """Type a sheet's cells, and name its rows.

    Args:
        sheet, known: The file, and what is said of its columns.
        has_places: Whether a row's position says something of it, as in an order.
            Then, or without a header, an empty row is data unless rows have labels.
        is_new: Whether these are new rows for a model, which guesses no roles itself.
    """
    require_dense(sheet.cells.shape)
    skipped = {*range(sheet.index_levels), *sheet.margins()}
    positions = [k for k in range(sheet.cells.shape[1]) if k not in skipped]
    frame, read = typed_columns(sheet, positions, known.roles, known.levels, False)
    is_number = (frame.dtypes == "float64").to_numpy()
    if not is_number.any():
        raise ValueError(
            f"{sheet.path} has no numeric column. See --separator, --decimal, "
            "--missing and --column."
        )
    # As categoricals, codes such as 02139 are not taken for numbers gone wrong.
    frame = frame.astype(
        {k: "category" for k, x in frame.dtypes.items() if x.kind == "O"}
    )
    frame.columns = pd.Index([known.labels[k] for k in positions])
    given: dict[object, str] = {
        known.labels[k]: role for k, role in known.roles.items()
    }
    roles = find_roles(frame, given, known.reads_names)
    naming = _naming(sheet, dict(zip(positions, roles, strict=True)), known.named)
    keeps_empty = not naming and (has_places or sheet.header is None)
    if keeps_empty and len((whole := sheet.with_empty_rows()).cells) > len(frame):
        return table_in(whole, known, has_places, is_new)
    for j in np.flatnonzero(roles != NUMBER).tolist():
        k, column = positions[j], frame.iloc[:, j]
        if is_new and is_number[j]:
            frame.isetitem(j, column.astype("category").array)
        # Results have decimal points, and a file with both marks could not be read.
        is_numeric = roles[j] != LABEL and (is_number[j] or k in known.roles)
        if is_numeric and read.decimal == "," and not sheet.has_types:
            sheet.cells.isetitem(k, with_points(sheet.cells[k]).to_numpy(object))
    frame.index, frame.attrs = (
        _row_names(sheet, naming),
        {"totals": sheet.dialect.totals},
    )
    return TableFile(sheet, frame, positions, roles, naming, read.missing_values)


def _naming(
    sheet: Sheet, roles: Mapping[int, str], named: Collection[int]
) -> list[int]:
    """Return the columns that name the rows: a stored index, or the labels and times.

    Categories are added if it takes them to tell the rows apart.
    """
    if sheet.index_levels:
        return list(range(sheet.index_levels))
    labels = [k for k, role in roles.items() if role in (LABEL, TIME)]
    others = [k for k, role in roles.items() if role != NUMBER and k not in named]
    if others == labels or (labels and _row_names(sheet, labels).is_unique):
        return labels
    return others if _row_names(sheet, others).is_unique else labels


def _row_names(sheet: Sheet, naming: list[int]) -> pd.Index:
    """Return each row's labels, joined by spaces; or its line, if it has none."""
    lines = sheet.cells.index
    numbered = "line " + pd.Series(lines, lines).astype(str)
    if not naming:
        return pd.Index(numbered)
    names = functools.reduce(lambda a, b: a + " " + b, map(sheet.text, naming))
    return pd.Index(names.mask(names.str.strip() == "", numbered)).rename(None)


def _with_levels(
    typed: pd.Series, old: pd.Series, new: pd.Series, is_filled: np.ndarray
) -> pd.Series:
    """Put fills among typed cells, each spelled as the file has it elsewhere."""
    levels = old.reset_index(drop=True).dropna().drop_duplicates()
    found = pd.Index(levels.astype(object)).get_indexer(pd.Index(new.astype(object)))
    if (found[is_filled] < 0).any():
        return typed.astype(object).mask(is_filled, new.to_numpy(object))
    return typed.iloc[np.where(is_filled, levels.index[found], np.arange(len(old)))]
