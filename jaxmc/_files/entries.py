"""Files with one entry, or one pair, on each line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._files.cells import dates, numbers
from jaxmc._files.grids import Dialect, format_of, market_matrix
from jaxmc._files.layout import naming_sheets, no_columns, read_sheet, reading
from jaxmc._files.sheets import Sheet, match, numbered
from jaxmc._host.warnings import warn
from jaxmc._tables.summaries import holds_sums, is_called_total

PROPENSITY = "propensity"


class EntryFile(NamedTuple):
    rows: pd.Series
    cols: pd.Series
    values: np.ndarray
    missing_values: tuple[float, ...] = ()  # the user's markers that are numbers
    weights: np.ndarray | None = None


class PairFile(NamedTuple):
    rows: pd.Series
    cols: pd.Series
    sheet: Sheet

    def beside(self, results: Mapping[str, object]) -> Sheet:
        """Return the file's rows, with a further column for each result."""
        sheet = self.sheet
        if clash := set(results) & set(sheet.titles):
            raise ValueError(f"{sheet.path} has a column {min(clash)}. Rename it.")
        new = dict(enumerate(results.values(), sheet.cells.shape[1]))
        cells = pd.concat([sheet.cells, pd.DataFrame(new, sheet.cells.index)], axis=1)
        header = sheet.header and [*sheet.header, *results]
        return sheet._replace(header=header, cells=cells, asides=None)


def read_entries(
    path: Path,
    names: Sequence[str],
    dialect: Dialect,
    ordered: int | None = None,
    weights: str | None = None,
) -> EntryFile:
    """Read row ids, column ids and values, and the column of ``weights``, if any.

    ``ordered`` is the axis, if any, whose ids have an order.
    """
    if format_of(path) == ".mtx":
        if weights not in (None, PROPENSITY):
            raise ValueError(f"{path} has no column {weights} for --cell-weights.")
        return _market_entries(path, dialect)
    with naming_sheets(path, dialect):
        sheet, chosen = named_columns(path, names, dialect)
        advice = "If this is a header, pass --header." * (sheet.header is None)
        values, missing_values, _ = numbers(sheet, chosen[2:], advice)
    is_called_so = dialect.totals and is_called_total(sheet.cells.iloc[-1])
    if is_called_so and holds_sums(values[-1], values[:-1], True):
        warn(
            f"Line {sheet.cells.index[-1]} of {path} holds the sum of the values, and "
            "is left out. If it is data, pass --no-totals."
        )
        sheet, values = sheet._replace(cells=sheet.cells.iloc[:-1]), values[:-1]
    entries = EntryFile(*_ids(sheet, chosen, ordered), values[:, 0], missing_values)
    if weights == PROPENSITY and (found := sheet.find(weights)) is not None:
        warn(
            f"The propensities are estimated, and the column {sheet.name(found)} of "
            f"{path} is not used. To weight by a column of that name, give its number."
        )
    if weights is None or weights == PROPENSITY:
        return entries
    return entries._replace(weights=_weights(sheet, chosen, weights, entries.values))


def read_pairs(
    path: Path,
    names: Sequence[str],
    dialect: Dialect,
    ordered: int | None,
    known: EntryFile,
) -> PairFile:
    """Read the pairs to predict. The ``known`` entries tell a pair from a header."""
    sheet, chosen = named_columns(path, names[:2], dialect._replace(has_bare_rows=True))
    if dialect.header and sheet.header:
        sides = zip(chosen, (known.rows, known.cols), strict=True)
        if all(sheet.name(k) in pd.Index(ids) for k, ids in sides):
            raise ValueError(
                f"--header holds for {path} too, but its first line is a pair of ids. "
                "Give it a header."
            )
    return PairFile(*_ids(sheet, chosen, ordered), sheet)


def _market_entries(path: Path, dialect: Dialect) -> EntryFile:
    with reading(path):
        matrix = market_matrix(path)
    if not scipy.sparse.issparse(matrix):
        raise ValueError(f"{path} holds a whole table. Complete it with -o alone.")
    rows, cols = (pd.Series(x + 1).astype(str) for x in (matrix.row, matrix.col))
    cells = pd.DataFrame(matrix.data).rename(lambda k: k + 1)
    values, missing_values, _ = numbers(Sheet(path, dialect, ["value"], cells), [0])
    return EntryFile(rows, cols, values[:, 0], missing_values)


def named_columns(
    path: Path, names: Sequence[str], dialect: Dialect
) -> tuple[Sheet, list[int]]:
    """Return a file, and the positions of the columns with these names or numbers."""
    sheet = read_sheet(path, dialect._replace(names=tuple(names)))
    are_numbers = all(name.isdecimal() for name in names)
    if sheet.header is None and not sheet.has_types:
        width = np.flatnonzero((sheet.cells != "").any()).max() + 1
        sheet = sheet._replace(cells=sheet.cells.iloc[:, :width])
    chosen = match(path, sheet.titles, names) if sheet.origin or not are_numbers else []
    # The numbers do not count an index that has no name.
    skipped = sheet.index_levels if sheet.origin and not sheet.titles[0] else 0
    width = sheet.cells.shape[1] - skipped
    # A file of pairs may hold just the two ids, wherever the entries have them.
    is_bare = are_numbers and width == len(names) == 2
    counted = numbered(names, width) or [0, 1] * is_bare
    if not (chosen := chosen or [skipped + k for k in counted]):
        found = f"its header is {sheet.header}" if sheet.header else f"it has {width}"
        raise no_columns(path, names, found)
    return sheet, chosen


def _ids(
    sheet: Sheet, chosen: list[int], ordered: int | None
) -> tuple[pd.Series, pd.Series]:
    """Return the row and column ids."""
    rows, cols = (
        timed_ids(sheet, chosen[k], noun)
        if k == ordered
        else sheet.ids(chosen[k], noun)
        for k, noun in enumerate(("row id", "column id"))
    )
    return rows, cols


def timed_ids(sheet: Sheet, position: int, noun: str) -> pd.Series:
    """Return ids that have an order. Dates get one spelling in every file."""
    ids = sheet.ids(position, noun)
    distinct = ids.drop_duplicates()
    is_iso = distinct.str.match(r"\d{4}-\d\d-\d\d").all()
    times = None if is_iso else dates(sheet, position, distinct, True)
    return ids if times is None else ids.map(times.astype(str).set_axis(distinct.array))


def _weights(
    sheet: Sheet, chosen: list[int], name: str, values: np.ndarray
) -> np.ndarray:
    if (position := sheet.position(name, "--cell-weights")) in chosen[:2]:
        raise ValueError(f"--cell-weights names {name}, which holds ids, not weights.")
    # An entry without a value is left out, so it needs no weight.
    weights = np.where(np.isnan(values), 0, numbers(sheet, [position]).values[:, 0])
    if (is_bad := ~(weights >= 0)).any():
        k = int(is_bad.argmax())
        raise ValueError(
            f"{sheet.path}, line {sheet.cells.index[k]}: the weight in column "
            f"{sheet.name(position)} is {'negative' if weights[k] < 0 else 'missing'}. "
            "Give every value a weight of 0 or more."
        )
    return weights
