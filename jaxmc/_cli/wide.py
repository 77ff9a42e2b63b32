"""Files that hold a table: which columns are labels, and which are numbers."""

import functools
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxmc._cli.entries import match, numbered, positions_of
from jaxmc._cli.locating import locate_table
from jaxmc._cli.numbers import distinct_values, numbers, warn_of_totals, without_markers
from jaxmc._cli.sheets import Dialect, Sheet, read_sheet
from jaxmc._host.warnings import warn
from jaxmc._model.tables import looks_numeric


def read_wide(
    path: Path,
    dialect: Dialect,
    header: bool | None,
    labels: Sequence[str] | None,
    known: Container[str] = (),
    categories: Sequence[str] = (),
    texts: Container[str] = (),
) -> tuple[Sheet, pd.DataFrame]:
    """The file, and its table: floats, with the label columns as text.

    ``known`` and ``texts`` are a saved model's numeric columns and its others. Those of
    ``categories`` that the file has are read as text, but do not name the rows.
    """
    locate = functools.partial(locate_table, path, dialect, header)
    sheet = read_sheet(path, dialect, locate)
    named = positions_of(sheet, categories)
    numeric = _numeric_columns(sheet, dialect, labels, known)
    numeric = [k for k in numeric if k not in named and sheet.name(k) not in texts]
    if not numeric:
        raise ValueError(f"{path} has no numeric column besides its categories.")
    advice = "If the column holds labels, name it with --labels."
    values = numbers(sheet, numeric, dialect, advice)
    warn_of_totals(sheet, values)
    columns = dict(zip(numeric, values.T, strict=True))
    return sheet, _labelled_table(sheet, columns, named, dialect)


def _numeric_columns(
    sheet: Sheet, dialect: Dialect, labels: Sequence[str] | None, known: Container[str]
) -> list[int]:
    width = sheet.cells.shape[1]
    is_label = np.array([not _is_numeric(sheet, k, dialect) for k in range(width)])
    if labels is None:
        is_label[0] |= _are_row_numbers(sheet) and sheet.name(0) not in known
    else:
        is_label[[_position(sheet, name) for name in labels]] = True
    if is_label.all():
        raise ValueError(
            f"{sheet.path} has no numeric column. See --separator, --decimal and "
            "--missing."
        )
    return np.flatnonzero(~is_label).tolist()


def _labelled_table(
    sheet: Sheet,
    numeric: dict[int, np.ndarray],
    categories: list[int],
    dialect: Dialect,
) -> pd.DataFrame:
    """All columns in the file's order. A row is named by its labels, or by its line."""
    positions = range(sheet.cells.shape[1])
    texts = {
        k: sheet.text(k).str.normalize("NFC") for k in positions if k not in numeric
    }
    levels = {k: pd.Categorical(without_markers(x, dialect)) for k, x in texts.items()}
    table = pd.DataFrame(numeric | levels)[positions]
    labels = [x.to_numpy() for k, x in texts.items() if k not in categories]
    table.index = pd.Index(
        functools.reduce(lambda a, b: a + " " + b, labels)
        if labels
        else [f"line {k}" for k in sheet.cells.index]
    )
    return table.set_axis([sheet.name(k) for k in positions], axis=1)


def _position(sheet: Sheet, name: str) -> int:
    found = match(sheet.path, sheet.header or [], [name])
    if not (found := found or numbered([name], sheet.cells.shape[1])):
        raise ValueError(f"--labels names {name}, which is no column of {sheet.path}.")
    return found[0]


def _is_numeric(sheet: Sheet, position: int, dialect: Dialect) -> bool:
    """A column that is half numbers counts, so that its other cells raise an error."""
    if (kind := sheet.cells[position].dtype.kind) != "O":
        return kind in "fiu"
    distinct = distinct_values(sheet.text(position), dialect)
    if distinct.empty:
        return sheet.header is None or bool(sheet.header[position].strip())
    if looks_numeric(distinct):
        return True
    if position > 0 and looks_numeric(
        distinct.str.replace(r"(?<=\d) ?\D+$", "", regex=True)
    ):
        warn(
            f"Column {sheet.name(position)} holds numbers with text, such as "
            f"{distinct.iloc[0]!r}, and was passed through. Remove the text to fill it."
        )
    return False


def _are_row_numbers(sheet: Sheet) -> bool:
    """Whether the first column has no name, or a distinct integer on each line."""
    if sheet.header is None:
        return False
    text = sheet.text(0)
    is_index = text.is_unique and text.str.fullmatch(r"\d+").all()
    return bool(is_index and sheet.cells.shape[1] > 2) or not sheet.header[0].strip()
