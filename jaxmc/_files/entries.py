"""Files with one entry, or one pair, on each line."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from jaxmc._files.dates import in_iso
from jaxmc._files.grids import Dialect, format_of, market_matrix
from jaxmc._files.locating import locate_table
from jaxmc._files.numbers import numbers
from jaxmc._files.sheets import Head, Sheet, as_text, naming_sheets, read_sheet, reading
from jaxmc._host.warnings import warn
from jaxmc._tables.ids import text_id
from jaxmc._tables.summaries import holds_sums, is_called_total

PROPENSITY = "propensity"


def read_entries(
    path: Path,
    names: Sequence[str],
    dialect: Dialect,
    ordered: int | None = None,
    weights: str | None = None,
) -> tuple[Any, ...]:
    """Row ids, column ids and values; then the cell weights, if a column is named.

    ``ordered`` is the axis, if any, whose ids have an order.
    """
    if format_of(path) == ".mtx":
        if weights not in (None, PROPENSITY):
            raise ValueError(f"{path} has no column {weights} for --cell-weights.")
        return _market_entries(path, dialect)
    with naming_sheets(path, dialect):
        sheet, chosen = _read(path, names, dialect)
        advice = "If this is a header, pass --header." * (sheet.header is None)
        values = numbers(sheet, chosen[2:], dialect, advice)
    is_called_so = dialect.totals and is_called_total(sheet.cells.iloc[-1])
    if is_called_so and holds_sums(values[-1], values[:-1], True):
        warn(
            f"Line {sheet.cells.index[-1]} of {path} holds the sum of the values, and "
            "is left out. If it is data, pass --no-totals."
        )
        sheet, values = sheet._replace(cells=sheet.cells.iloc[:-1]), values[:-1]
    entries = *_ids(sheet, chosen, ordered), values[:, 0]
    if weights == PROPENSITY and (found := match(path, sheet.titles, [weights])):
        warn(
            f"The propensities are estimated, and the column {sheet.name(found[0])} of "
            f"{path} is not used. To weight by a column of that name, give its number."
        )
    if weights is None or weights == PROPENSITY:
        return entries
    return *entries, _weights(sheet, chosen, weights, dialect, ~np.isnan(values[:, 0]))


def _market_entries(path: Path, dialect: Dialect) -> tuple[Any, ...]:
    with reading(path):
        matrix = market_matrix(path)
    if not scipy.sparse.issparse(matrix):
        raise ValueError(f"{path} holds a whole table. Complete it with -o alone.")
    ids = (pd.Series(x + 1).astype(str) for x in (matrix.row, matrix.col))
    sheet = Sheet(path, ["value"], pd.DataFrame(matrix.data).rename(lambda k: k + 1))
    return *ids, numbers(sheet, [0], dialect, "")[:, 0]


def read_pairs(
    path: Path, names: Sequence[str], dialect: Dialect, ordered: int | None, known: Any
) -> tuple[Any, ...]:
    """The file, its row ids and its column ids. ``known`` are the entries."""
    sheet, chosen = _read(path, names[:2], dialect)
    if dialect.header and sheet.header:
        sides = zip(chosen, known, strict=False)
        if all(sheet.name(k) in pd.Index(ids) for k, ids in sides):
            raise ValueError(
                f"--header holds for {path} too, but its first line is a pair of ids. "
                "Give it a header."
            )
    return sheet, *_ids(sheet, chosen, ordered)


def id_column(sheet: Sheet, position: int, noun: str) -> pd.Series:
    column = sheet.cells[position]
    # An array holds its ids as floats.
    if column.dtype.kind == "f" and ((column % 1 == 0) & (column.abs() < 2**63)).all():
        column = column.astype(np.int64)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    spelled = as_text(pd.Series(distinct)).str.normalize("NFC")
    text = spelled.take(codes).set_axis(column.index)
    if (text == "").any():
        line = (text == "").idxmax()
        raise ValueError(f"{sheet.path}, line {line}: the {noun} is empty.")
    return text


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
    is_named = not all(name.isdecimal() for name in names)
    dialect = dialect._replace(names=tuple(names))
    locate = functools.partial(_locate, path, dialect, is_named)
    sheet = read_sheet(path, dialect, locate).without_gaps()
    chosen = match(path, sheet.titles, names) if is_named or sheet.origin else []
    # The numbers do not count an index that has no name.
    skipped = sheet.origin.levels if sheet.origin and not sheet.titles[0] else 0
    counted = _counted(names, sheet.cells.shape[1] - skipped)
    if not (chosen := chosen or [skipped + k for k in counted]):
        raise _not_found(path, names, f"its header is {sheet.header}")
    return sheet, chosen


def _counted(names: Sequence[str], width: int) -> list[int]:
    """A file of pairs may hold just the two ids, wherever the entries have them."""
    is_bare = width == len(names) == 2 and all(name.isdecimal() for name in names)
    return numbered(names, width) or [0, 1] * is_bare


def _locate(
    path: Path, dialect: Dialect, is_named: bool, head: Head
) -> tuple[int, bool]:
    """The header is the first line that holds the names, whatever stands above it."""
    names = dialect.names
    # A row of data can hold the numbers 1, 2 and 3 by chance.
    if is_named:
        for line, fields in head.items():
            if match(path, fields, names):
                return line, True
    elif dialect.header:
        return locate_table(path, dialect, head)
    elif _counted(names, len(head[min(head)])):
        return min(head), False
    first = ",".join(head[min(head)])
    raise _not_found(path, names, f"line {min(head)} is {first[:80]!r}")


def _not_found(path: Path, names: Sequence[str], instead: str) -> ValueError:
    return ValueError(
        f"{path} has no columns {', '.join(names)}: {instead}. Give --entries the "
        "names in the header or, if there is none, column numbers from 1. See also "
        "--separator, --skip-rows and --encoding."
    )


def _ids(sheet: Sheet, chosen: list[int], ordered: int | None) -> list[pd.Series]:
    ids = [
        id_column(sheet, chosen[0], "row id"),
        id_column(sheet, chosen[1], "column id"),
    ]
    if ordered is not None:
        ids[ordered] = in_iso(sheet, chosen[ordered], ids[ordered])
    return ids


def _weights(
    sheet: Sheet, chosen: list[int], name: str, dialect: Dialect, is_given: np.ndarray
) -> np.ndarray:
    found = [position_of(sheet, name, "--cell-weights")]
    if found[0] in chosen[:2]:
        raise ValueError(f"--cell-weights names {name}, which holds ids, not weights.")
    # An entry without a value is left out, so it needs no weight.
    weights = np.where(is_given, numbers(sheet, found, dialect, "")[:, 0], 0)
    if (is_bad := ~(weights >= 0)).any():
        k = int(is_bad.argmax())
        raise ValueError(
            f"{sheet.path}, line {sheet.cells.index[k]}: the weight in column "
            f"{sheet.name(found[0])} is {'negative' if weights[k] < 0 else 'missing'}. "
            "Give every value a weight of 0 or more."
        )
    return weights


def position_of(sheet: Sheet, name: str, flag: str) -> int:
    found = match(sheet.path, sheet.titles, [name])
    if not (found := found or numbered([name], sheet.cells.shape[1])):
        raise ValueError(
            f"{flag} names {name}, which is no column of {sheet.path}. Give a name in "
            "its header, or a column number from 1."
        )
    return found[0]


def positions_of(sheet: Sheet, names: Sequence[str]) -> list[int]:
    """Of those names that the file has. Without a header, its columns count from 1."""
    if sheet.header is None:
        return [k for name in names for k in numbered([name], sheet.cells.shape[1])]
    return [k for name in names for k in match(sheet.path, sheet.titles, [name])]
