"""Files of side information: a line for each id, and a column for each feature."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files.dates import dates
from jaxmc._files.entries import id_column, match, positions_of
from jaxmc._files.grids import Dialect
from jaxmc._files.locating import is_header, locate_table, splits
from jaxmc._files.numbers import (
    are_numbers,
    distinct_values,
    numbers,
    with_points,
    without_markers,
)
from jaxmc._files.sheets import Head, Sheet, as_text, lacks_corner, read_sheet
from jaxmc._host.warnings import warn
from jaxmc._tables.features import TAG_SEPARATOR
from jaxmc._tables.ids import text_id

_HEADER_ADVICE = "Give the file a header, with a word as the name of some column."


class Subjects(NamedTuple):
    """The rows or the columns that a file is to describe."""

    ids: pd.Index
    fields: Sequence[str] = ()  # the names of the columns that the ids were read from
    has_labels: bool = True  # if not, the file has no ids, and is matched in order


def of_entries(names: Sequence[str], *lists: Sequence[Any]) -> list[Subjects]:
    """The rows and the columns of lists that each start with row and column ids."""
    sides = []
    for k, name in enumerate(names[:2]):
        ids = np.concatenate([np.asarray(pd.Index(x[k]).unique()) for x in lists if x])
        sides.append(Subjects(pd.Index(ids), [name] * (not name.isdecimal())))
    return sides


def read_features(
    files: dict[str, tuple[Path, Subjects]], dialect: Dialect, categories: Sequence[str]
) -> dict[str, pd.DataFrame]:
    """Each file as a table indexed by id. ``categories`` name columns that are text."""
    sheets = {
        key: read_sheet(path, dialect, functools.partial(_locate, path, dialect, of))
        for key, (path, of) in files.items()
    }
    for name in categories:
        if not any(positions_of(sheet, [name]) for sheet in sheets.values()):
            raise ValueError(
                f"--categories names {name}, which is no column of a table, of "
                "--row-features or of --col-features."
            )
    return {
        key: _table(sheet, files[key][1], dialect, positions_of(sheet, categories))
        for key, sheet in sheets.items()
    }


def _locate(
    path: Path, dialect: Dialect, subjects: Subjects, head: Head
) -> tuple[int, bool]:
    """The ids and their name tell a header from data where the cells cannot."""
    split = {k: fields for k, fields in head.items() if len(fields) > 1}
    data = [k for k, fields in split.items() if text_id(fields[0]) in subjects.ids]
    above = [k for k in split if not data or k < data[0]]
    if named := [k for k in above if match(path, head[k], subjects.fields)]:
        # A title can hold the name too, but fills fewer cells.
        return max(named, key=lambda k: sum(map(bool, head[k]))), True
    line, (corner, *names) = next(iter(head.items()))
    if splits(head) and names and all(names) and not corner:
        return line, True
    if splits(head) and data:
        if not lacks_corner(head, line):
            line = locate_table(path, dialect._replace(header=True), head)[0]
        if line >= data[0]:
            return data[0], False
    elif splits(head) or subjects.has_labels:  # without ids, one column is a table
        return locate_table(path, dialect, head, _HEADER_ADVICE)
    return line, is_header(path, dialect, head, line, _HEADER_ADVICE)


def _table(
    sheet: Sheet, subjects: Subjects, dialect: Dialect, categories: list[int]
) -> pd.DataFrame:
    if subjects.has_labels:
        sheet = sheet.without_gaps()
        skipped = match(sheet.path, sheet.titles, subjects.fields) or [0]
        ids = _ids(sheet, skipped, subjects)
    else:
        skipped, ids = [], _in_order(sheet, subjects)
    # pandas and R write row numbers under no name.
    skipped += [0] * bool(sheet.header and not sheet.titles[0])
    kept = [k for k in range(sheet.cells.shape[1]) if k not in skipped]
    names = pd.Index([sheet.name(k) for k in kept])
    if names.empty:
        raise ValueError(f"{sheet.path} has ids but no features. See --separator.")
    if not names.is_unique:
        name = names[names.duplicated()][0]
        raise ValueError(f"{sheet.path} has more than one column {name}. Rename one.")
    inferred = [k for k in kept if k not in categories]
    typed = {k for k in inferred if sheet.cells[k].dtype.kind in "fiu"}
    texts = {k: _text(sheet, k, dialect) for k in kept if k not in typed}
    texts |= {k: with_points(x, dialect) for k, x in texts.items() if k in categories}
    otherwise = ", or name the column with --categories"
    times = {
        k: x
        for k in inferred
        if k in texts and (x := dates(sheet, k, texts[k], otherwise)) is not None
    }
    numeric = [
        k
        for k in inferred
        if k in typed or (k not in times and _is_numeric(sheet, k, texts[k], dialect))
    ]
    advice = "If the column holds categories, name it with --categories."
    values = numbers(sheet, numeric, dialect, advice)
    columns = {k: x.to_numpy() for k, x in (texts | times).items()}
    columns |= zip(numeric, values.T, strict=True)
    table = pd.DataFrame(columns, ids)[kept].set_axis(names, axis=1)
    table.attrs["totals"] = dialect.totals
    return table


def _ids(sheet: Sheet, positions: list[int], subjects: Subjects) -> pd.Index:
    """Several labels make one id, as they do in a table."""
    parts = [id_column(sheet, k, "id") for k in positions]
    ids = functools.reduce(lambda a, b: a + " " + b, parts)
    if (is_repeat := ids.duplicated()).any():
        line = ids.index[int(is_repeat.argmax())]
        raise ValueError(
            f"{sheet.path}, line {line}: the id {ids[line]!r} in column "
            f"{sheet.name(positions[0])} is repeated from line "
            f"{(ids == ids[line]).idxmax()}. Keep one line for each id."
        )
    if not ids.isin(subjects.ids).any():
        remedy = f", or name their column {', '.join(subjects.fields)}"
        example = next(iter(subjects.ids), "")
        raise ValueError(
            f"{sheet.path} has none of the ids in the data, such as {example!r}: its "
            f"column {sheet.name(positions[0])} starts with {ids.iloc[0]!r}. Write "
            f"them alike, and put them first{remedy * bool(subjects.fields)}."
        )
    # A name shows that the ids were put in the index on purpose.
    return pd.Index(ids, name=sheet.name(positions[0]))


def _in_order(sheet: Sheet, subjects: Subjects) -> pd.Index:
    if len(sheet.cells) != len(subjects.ids):
        raise ValueError(
            f"The table's rows have no labels, so {sheet.path} is matched in order, "
            f"but it has {len(sheet.cells):,} rows for the table's "
            f"{len(subjects.ids):,}. Give it one for each, with NA in an empty one, or "
            "give both files a column of ids (see --labels)."
        )
    return subjects.ids


def _is_numeric(sheet: Sheet, position: int, text: pd.Series, dialect: Dialect) -> bool:
    """A column that is half numbers counts, so that its other cells raise an error.

    Digits among letters or dashes, as in postcodes, make it text, with a warning.
    """
    dtype = sheet.cells[position].dtype
    if dtype.kind != "O" or isinstance(dtype, pd.CategoricalDtype):
        return False
    if not are_numbers(found := distinct_values(text, dialect), with_units=True):
        return False
    distinct = pd.Series(found, dtype=str)
    codes = distinct[distinct.str.contains(r"\d.*[A-Za-z]|[A-Za-z].*\d|\d[-/|:]\d")]
    codes = codes[pd.to_numeric(codes.str.replace(",", "."), errors="coerce").isna()]
    codes = codes[~codes.str.startswith("#")]  # a spreadsheet's errors, as #DIV/0!
    if len(codes):
        warn(
            f"Column {sheet.name(position)} of {sheet.path} holds numbers with text, "
            f"such as {codes.iloc[0]!r}, and was read as categories. Remove the text, "
            "or name the column with --categories."
        )
    return codes.empty


def _text(sheet: Sheet, position: int, dialect: Dialect) -> pd.Series:
    column = sheet.cells[position].astype(object).map(_as_typed, na_action="ignore")
    return without_markers(as_text(column), dialect)


def _as_typed(cell: Any) -> str:
    """A cell of a binary file as a text file would hold it."""
    if isinstance(cell, np.ndarray | list):
        return TAG_SEPARATOR.join(map(_as_typed, cell))
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
