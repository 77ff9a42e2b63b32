"""Lists of entries in delimited text files."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

_SEPARATORS = ("\t", ";", ",", "|", " ")
_HEAD_LINES = 50
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")


class Dialect(NamedTuple):
    """What the user said about the files; None where the file itself can tell."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    missing: tuple[str, ...] = ()


class Table(NamedTuple):
    path: Path
    header: list[str] | None
    cells: pd.DataFrame  # text as typed, indexed by line number
    chosen: list[int]  # the positions of the columns that were asked for

    def column(self, which: int) -> pd.Series:
        return self.cells[self.chosen[which]].str.strip()


def read_table(path: Path, names: Sequence[str], dialect: Dialect) -> Table:
    """Read a file that has columns of these names or, without a header, numbers."""
    try:
        with path.open(encoding=dialect.encoding) as file:
            stop = dialect.skip_rows + _HEAD_LINES
            head = list(itertools.islice(enumerate(file), dialect.skip_rows, stop))
        line, separator, header, chosen = _locate(path, head, names, dialect)
        cells = pd.read_csv(
            path,
            sep=r"\s+" if separator == " " else separator,
            encoding=dialect.encoding,
            skiprows=line,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as text ({error}). Name its encoding with "
            "--encoding, such as cp1252 or utf-16."
        ) from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    cells.index += line + 1
    is_filled = cells.apply(lambda column: column.str.strip() != "")
    rows = is_filled.any(axis=1).to_numpy(copy=True)
    rows[0] &= header is None
    # Spreadsheets leave empty rows, and empty columns at the end.
    width = max(*np.flatnonzero(is_filled.any(axis=0)), *chosen) + 1
    table = Table(path, header and header[:width], cells.iloc[rows, :width], chosen)
    if table.cells.empty:
        raise ValueError(f"{path} has no rows below its header.")
    return table


def ids(table: Table, which: int) -> pd.Series:
    column = table.column(which)
    if (column == "").any():
        line = (column == "").idxmax()
        name = ("row", "column")[which]
        raise ValueError(f"{table.path}, line {line}: the {name} id is empty.")
    return column


def numbers(table: Table, which: int, dialect: Dialect) -> pd.Series:
    """A column as numbers, with NaN where it is marked as missing."""
    text = table.column(which)
    markers = [marker.lower() for marker in dialect.missing]
    text = text.mask(text.str.lower().isin([*_MISSING, *markers]))
    decimal = dialect.decimal or _decimal_mark(text)

    def parse(text: pd.Series) -> pd.Series:
        if decimal == ",":
            text = text.str.translate(str.maketrans(",.", ".,"))
        return pd.to_numeric(text, errors="coerce").astype(float)

    values = parse(text)
    if (bad := text.notna() & ~np.isfinite(values)).any():
        line = bad.idxmax()
        remedy = "If it marks a missing value, name it with --missing."
        if table.header is None and line == text.index[0]:
            remedy = "If this is a header, give --entries its names; else --skip-rows."
        elif "," in text[line]:
            remedy = "If the comma is a decimal mark, pass --decimal ','."
        raise ValueError(
            f"{table.path}, line {line}: {text[line]!r} is no finite number. {remedy}"
        )
    marks = pd.Series([marker.replace(",", ".") for marker in markers], dtype=str)
    return values.mask(values.isin(pd.to_numeric(marks, errors="coerce")))


def _decimal_mark(text: pd.Series) -> str:
    """A comma, if there is one that cannot be separating thousands."""
    with_comma = text[text.str.contains(",", regex=False, na=False)]
    is_grouped = with_comma.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
    return "." if is_grouped.all() else ","


def _locate(
    path: Path, head: list[tuple[int, str]], names: Sequence[str], dialect: Dialect
) -> tuple[int, str, list[str] | None, list[int]]:
    """The first line, the separator, the header and the columns' positions.

    The header is the first line that holds the names, whatever stands above it.
    """
    head = [
        (line, text.rstrip("\r\n")) for line, text in head if text.strip(" \t;,|\n")
    ]
    if not head:
        raise ValueError(f"{path} is empty.")
    separators = [dialect.separator] if dialect.separator else _SEPARATORS
    for (line, text), separator in itertools.product(head, separators):
        fields = _fields(text, separator)
        # A row of data can hold the numbers 1, 2 and 3 by chance.
        if not _are_numbers(names) and (chosen := _match(path, fields, names)):
            return line, separator, fields, chosen
    line, text = head[0]
    if _are_numbers(names):
        chosen = [int(name) - 1 for name in names]
        for separator in separators:
            width = len(_fields(text, separator))
            if width > max(chosen):
                return line, separator, None, chosen
            if width == len(names) == 2:
                return line, separator, None, [0, 1]
    raise ValueError(
        f"{path} has no columns {', '.join(names)}: line {line + 1} is {text[:80]!r}. "
        "Give --entries the names in the header or, if there is none, column numbers "
        "from 1. See also --separator, --skip-rows and --encoding."
    )


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() and int(name) > 0 for name in names)


def _fields(text: str, separator: str) -> list[str]:
    text = text.strip() if separator == " " else text
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True))


def _match(path: Path, fields: list[str], names: Sequence[str]) -> list[int]:
    """The position of each name, in any letter case; none unless all are there."""
    fields = [field.strip() for field in fields]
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
