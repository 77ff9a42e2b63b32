"""A file's cells, in the format that its name gives, and not yet interpreted."""

import array
import collections
import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
from pandas.io.common import get_handle  # type: ignore

from jaxmc._host import memory
from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import MAX_EXACT, NUMBER_LIKE
from jaxmc._tables.table import require_dense

ARRAYS = (".npy", ".mtx")
# More lines find a header below longer titles, but each is split by every separator.
HEAD_LINES = 50
# The columns that tell the layout. More would take longer, and seldom tell otherwise.
HEAD_COLUMNS = 100
# In a tie the first is taken, so a comma yields to the marks that it can stand between.
_SEPARATORS = ("\t", "::", ";", ",", "|", " ")


class Dialect(NamedTuple):
    """What the user said about the files; None where the file itself can tell."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    missing: tuple[str, ...] = ()
    sheet: str | None = None
    header: bool | None = None
    quotes: bool = True
    totals: bool = True
    names: tuple[str, ...] = ()  # columns that the file has, by name or by number


class Grid(NamedTuple):
    cells: np.ndarray  # objects, with empty text in an empty cell
    lines: np.ndarray  # where each record starts
    widths: np.ndarray  # how many cells each record had
    separator: str = ","


def suffixes(path: Path) -> tuple[str, str]:
    """That of the format, and that of any compression after it, in lower case."""
    if (last := path.suffix.lower()) in (".gz", ".bz2", ".xz", ".zip"):
        return Path(path.stem).suffix.lower(), last
    return last, ""


def format_of(path: Path) -> str:
    kind = suffixes(path)[0]
    return kind if kind in (".xlsx", ".parquet", *ARRAYS) else "text"


def _content(path: Path) -> io.BytesIO:
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        return io.BytesIO(file.handle.read())


def text_grid(path: Path, dialect: Dialect) -> Grid:
    """The records, without blank lines or the fences of a Markdown code block."""
    flat, widths, lines, mark = _parse(path, dialect)
    offsets, columns = np.cumsum(widths) - widths, np.arange(widths.max(initial=0))
    kept, is_lone = widths > 1, widths == 1
    kept[is_lone] = [x.strip()[:3] not in ("", "```") for x in flat[offsets[is_lone]]]
    memory.require(17 * kept.sum() * len(columns), "Reading it", "See --separator.")
    positions = offsets[kept, None] + columns
    positions[columns >= widths[kept, None]] = -1
    return Grid(flat[positions], lines[kept], widths[kept], mark)


def _parse(path: Path, dialect: Dialect) -> tuple[np.ndarray, Any, Any, str]:
    """All cells and then an empty one; each record's width and line; the separator."""
    csv.field_size_limit(2**31 - 1)
    with io.TextIOWrapper(_content(path), dialect.encoding or "utf-8", newline="") as f:
        # With one more line, a quotation that never closes always spans several.
        lines = [f.readline().removeprefix("\ufeff"), *f, ""][dialect.skip_rows :]
    head = lines[:HEAD_LINES]
    mark = dialect.separator or max(_SEPARATORS, key=lambda x: _score(head, x, dialect))
    # A list for each record would keep the garbage collector busy.
    flat, widths, ends = [], [], array.array("q", [0])
    for record in (records := _records(lines, mark, dialect)):
        flat += record
        widths.append(len(record))
        ends.append(records.line_num)
    if dialect.quotes and len(mark) == 1:
        _check_quotes(path, lines, np.array(ends), mark, dialect)
    del lines
    flat.append("")
    numbers = np.array(ends[:-1]) + dialect.skip_rows + 1
    return np.fromiter(flat, object, len(flat)), np.array(widths, int), numbers, mark


def _records(lines: list[str], mark: str, dialect: Dialect, **options: Any) -> Any:
    if not dialect.quotes or len(mark) > 1:  # files with :: never quote
        options["quoting"] = csv.QUOTE_NONE
    if mark == " ":
        lines = [x.replace("\t", " ").strip() + "\n" for x in lines]
    if len(mark) > 1:  # `csv` splits at one character only
        lines, mark = [x.replace(mark, "\x1f") for x in lines], "\x1f"
    return csv.reader(lines, delimiter=mark, skipinitialspace=True, **options)


def _score(head: list[str], mark: str, dialect: Dialect) -> tuple[bool, float, int]:
    """Whether it shows the columns; the lines that it splits alike; their numbers."""
    rows = [x for x in _records(head, mark, dialect) if len(x) > 1]
    words = {x.casefold() for x in dialect.names if not x.isdecimal()}
    wide = (row for row in rows if len(row) >= len(dialect.names))
    has_names = any(words <= {x.strip().casefold() for x in row} for row in wide)
    lines: collections.Counter[int] = collections.Counter()
    for row in rows:
        lines[len(row)] += 1 + "".join(row).count("\n")
    cells = (x for row in rows for x in row[:HEAD_COLUMNS])
    # Titles and labels hold spaces too.
    alike = max(lines.values(), default=0) / (1 + (mark == " "))
    return has_names, alike, sum(bool(NUMBER_LIKE.fullmatch(x)) for x in cells)


def _check_quotes(
    path: Path, lines: list[str], starts: np.ndarray, mark: str, dialect: Dialect
) -> None:
    """A quotation mark that is part of a cell's text is lost, and can join lines."""
    remedy = "If such marks are part of the text, pass --no-quotes."
    for k in np.flatnonzero(np.diff(starts) > 1):
        if _is_joined(lines[starts[k] : starts[k + 1]], mark, dialect):
            raise ValueError(
                f"a quotation on line {starts[k] + dialect.skip_rows + 1} does not "
                f"close at its cell's end. {remedy} See also --separator."
            )
    # A cell that starts with a quotation and goes on, as in "Weird Al" Yankovic.
    m, text = re.escape(mark), "".join(lines)
    pattern = rf'"(?<![^{m}\r\n]")[^"\s{m}][^"\r\n]*"(?! *{m}) *[^"\s]+'
    if found := re.search(pattern, text):
        warn(f"{path}: the cell that starts {found[0][:40]} loses its quotes. {remedy}")


def _is_joined(lines: list[str], mark: str, dialect: Dialect) -> bool:
    """Whether the lines of this record were meant as several."""
    if mark != " ":  # spaces may follow a closing quotation mark
        lines = [re.sub('" +', '"', x) for x in lines]
    try:
        record, *_ = _records(lines, mark, dialect, strict=True)
    except csv.Error:
        return True
    # Only commas, semicolons and spaces are common within a text.
    return mark not in ",; " and any(x.count(mark) >= len(record) - 1 for x in record)


def workbook(path: Path, has_values: bool = False) -> Any:
    import openpyxl

    return openpyxl.load_workbook(_content(path), read_only=True, data_only=has_values)


def workbook_grid(path: Path, dialect: Dialect) -> Grid:
    """The cells in their own types. pandas would take #DIV/0! for a hole."""

    def rows(has_values: bool) -> list[tuple]:
        book = workbook(path, has_values)
        if dialect.sheet not in (None, *book.sheetnames):
            listed = ", ".join(map(repr, book.sheetnames))
            raise ValueError(f"it has no sheet {dialect.sheet!r}, but only {listed}.")
        page = book[dialect.sheet] if dialect.sheet else book.worksheets[0]
        page.reset_dimensions()  # some programs store wrong ones
        return list(page.iter_rows(min_row=dialect.skip_rows + 1))

    found = rows(False)
    if formulas := [x for row in found for x in row if x.data_type == "f"]:
        found = rows(True)
    for formula in formulas:
        x = found[formula.row - dialect.skip_rows - 1][formula.column - 1]
        if x.value is None and x.data_type == "n":
            raise ValueError(
                f"the formula in cell {formula.coordinate} has no stored value. Open "
                "the file in a spreadsheet, and save it."
            )
    cells = np.full((len(found), max(map(len, found), default=0)), "", object)
    for k, row in enumerate(found):
        cells[k, : len(row)] = [_plain(x.value) for x in row]
    # Formats reach beyond the table.
    width = np.flatnonzero((cells != "").any(axis=0)).max(initial=-1) + 1
    lines = np.arange(len(cells)) + dialect.skip_rows + 1
    return Grid(cells[:, :width], lines, np.full(len(cells), width))


def _plain(cell: Any) -> Any:
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT
    return int(cell) if is_whole else "" if cell is None else cell


def parquet_frame(path: Path) -> tuple[pd.DataFrame, Any]:
    """With its index, and with integers that stay so around holes; and its schema."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(_content(path))
    frame = table.to_pandas(integer_object_nulls=True)
    for k in np.flatnonzero(frame.dtypes == "object").tolist():
        if pd.api.types.infer_dtype(column := frame.iloc[:, k]) == "integer":
            frame.isetitem(k, pd.array(column.tolist()))
    return frame, table.schema


def market_matrix(path: Path) -> Any:
    if (field := scipy.io.mminfo(_content(path))[4]) == "pattern":
        raise ValueError("it is a pattern file, which lists cells but has no values.")
    if field == "complex":
        raise ValueError("its values are complex.")
    return scipy.io.mmread(_content(path), spmatrix=False)


def array_grid(path: Path) -> pd.DataFrame:
    is_market = format_of(path) == ".mtx"
    matrix = market_matrix(path) if is_market else np.load(_content(path))
    if not scipy.sparse.issparse(matrix):
        return pd.DataFrame(matrix)
    require_dense(matrix.shape)
    values = pd.Series(matrix.data).groupby([matrix.row, matrix.col]).mean().unstack()
    return values.reindex(index=range(matrix.shape[0]), columns=range(matrix.shape[1]))
