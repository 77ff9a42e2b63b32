"""Files with one entry, or one pair, on each line."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._cli.numbers import numbers
from jaxmc._cli.sheets import Dialect, Heads, Sheet, read_matrix_market, read_sheet
from jaxmc._model.sides import text_id


def read_entries(path: Path, names: Sequence[str], dialect: Dialect) -> tuple[Any, ...]:
    """Row ids, column ids and values."""
    if path.suffix.lower() == ".mtx":
        matrix = read_matrix_market(path)
        if not scipy.sparse.issparse(matrix):
            raise ValueError(f"{path} holds a whole table. Complete it with -o alone.")
        ids = (pd.Series(x + 1).astype(str) for x in (matrix.row, matrix.col))
        return *ids, matrix.data
    sheet, chosen = _read(path, names, dialect)
    advice = "If this is a header, give --entries its names." * (sheet.header is None)
    values = numbers(sheet, chosen[2:], dialect, advice)[:, 0]
    return *_ids(sheet, chosen), values


def read_pairs(path: Path, names: Sequence[str], dialect: Dialect) -> tuple[Any, ...]:
    """The file, its row ids and its column ids."""
    sheet, chosen = _read(path, names[:2], dialect)
    return sheet, *_ids(sheet, chosen)


def match(path: Path, fields: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each name, in any letter case; none unless all are there."""
    fields, names = [text_id(x.strip()) for x in fields], list(map(text_id, names))
    found = [
        [i for i, field in enumerate(fields) if field == name]
        or [i for i, field in enumerate(fields) if field.casefold() == name.casefold()]
        for name in names
    ]
    if not all(found):
        return []
    for name, positions in zip(names, found, strict=True):
        if len(positions) > 1:
            raise ValueError(f"{path} has more than one column {name}. Rename one.")
    return [positions[0] for positions in found]


def numbered(names: Sequence[str], width: int) -> list[int]:
    """The positions of columns that are counted from 1; none unless all are there."""
    if all(name.isdecimal() and 0 < int(name) <= width for name in names):
        return [int(name) - 1 for name in names]
    return []


def _read(
    path: Path, names: Sequence[str], dialect: Dialect
) -> tuple[Sheet, list[int]]:
    sheet = read_sheet(path, dialect, functools.partial(_locate, path, names))
    chosen = match(path, sheet.header or [], names) or _counted(
        names, sheet.cells.shape[1]
    )
    if not chosen:
        raise _not_found(path, names, f"its header is {sheet.header}")
    return sheet, chosen


def _counted(names: Sequence[str], width: int) -> list[int]:
    """A file of pairs may hold just the two ids, wherever the entries have them."""
    is_bare = width == len(names) == 2 and all(name.isdecimal() for name in names)
    return numbered(names, width) or [0, 1] * is_bare


def _locate(path: Path, names: Sequence[str], heads: Heads) -> tuple[str, int, bool]:
    """The header is the first line that holds the names, whatever stands above it."""
    lines = list(next(iter(heads.values())))
    # A row of data can hold the numbers 1, 2 and 3 by chance.
    is_named = not all(name.isdecimal() for name in names)
    for line in lines if is_named else lines[:1]:
        for separator, head in heads.items():
            fields = head[line]
            if match(path, fields, names) if is_named else _counted(names, len(fields)):
                return separator, line, is_named
    separator, head = next(iter(heads.items()))
    first = separator.join(head[lines[0]])
    raise _not_found(path, names, f"line {lines[0] + 1} is {first[:80]!r}")


def _not_found(path: Path, names: Sequence[str], instead: str) -> ValueError:
    return ValueError(
        f"{path} has no columns {', '.join(names)}: {instead}. Give --entries the "
        "names in the header or, if there is none, column numbers from 1. See also "
        "--separator, --skip-rows and --encoding."
    )


def _ids(sheet: Sheet, chosen: list[int]) -> list[pd.Series]:
    found = []
    for name, position in zip(("row", "column"), chosen, strict=False):
        column = sheet.cells[position]
        # An array of entries holds its ids as floats.
        if column.dtype.kind == "f" and (column % 1 == 0).all():
            sheet = sheet._replace(cells=sheet.cells.astype({position: np.int64}))
        found.append(text := sheet.text(position).str.normalize("NFC"))
        if (text == "").any():
            line = (text == "").idxmax()
            raise ValueError(f"{sheet.path}, line {line}: the {name} id is empty.")
    return found
