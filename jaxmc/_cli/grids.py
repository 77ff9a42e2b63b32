"""A file's cells, in the format that its name gives, and not yet interpreted."""

import bz2
import collections
import csv
import gzip
import io
import itertools
import lzma
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from jaxmc._host import memory
from jaxmc._model.columns import MAX_EXACT, NUMBER_LIKE
from jaxmc._model.tables import require_dense

ARRAYS = (".npy", ".mtx")
# More lines find a header below longer titles, but each is split by every separator.
HEAD_LINES = 50
# The columns that tell the layout. More would take longer, and seldom tell otherwise.
HEAD_COLUMNS = 100
# In a tie the first is taken, so a comma yields to the marks that it can stand between.
_SEPARATORS = ("\t", "::", ";", ",", "|", " ")
_COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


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


def suffixes(path: Path) -> tuple[str, str]:
    """That of the format, and that of any compression after it, in lower case."""
    if (last := path.suffix.lower()) in (*_COMPRESSIONS, ".zip"):
        return Path(path.stem).suffix.lower(), last
    return last, ""


def format_of(path: Path) -> str:
    kind = suffixes(path)[0]
    return kind if kind in (".xlsx", ".parquet", *ARRAYS) else "text"


def opened(path: Path) -> IO[bytes]:
    if (compression := suffixes(path)[1]) != ".zip":
        return _COMPRESSIONS.get(compression, io).open(path, "rb")
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not x.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files. Unpack the one to read.")
        return archive.open(names[0])


def text_grid(path: Path, dialect: Dialect) -> tuple[pd.DataFrame, str]:
    """The records by their first line, with None beyond their ends; the separator."""
    csv.field_size_limit(2**31 - 1)
    encoding = dialect.encoding or "utf-8"
    with io.TextIOWrapper(opened(path), encoding, newline="") as file:
        lines = itertools.chain([file.readline().removeprefix("\ufeff")], file)
        lines = itertools.islice(lines, dialect.skip_rows, None)  # type: ignore
        head = list(itertools.islice(lines, HEAD_LINES))
        separator = dialect.separator or max(
            _SEPARATORS, key=lambda x: _evidence(head, x, dialect)
        )
        records = _records(itertools.chain(head, lines), separator, dialect, True)
        return _grid(_numbered(records, separator, dialect.skip_rows)), separator


def _records(lines: Iterable[str], mark: str, dialect: Dialect, strict: bool) -> Any:
    if mark == " ":
        lines = (line.strip() + "\n" for line in lines)
    # Files with :: never quote, and `csv` splits at one character only.
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
    if len(mark) > 1:
        lines = map(str.replace, lines, *map(itertools.repeat, (mark, "\x1f")))
        mark, quoting = "\x1f", csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=mark, quoting=quoting, skipinitialspace=True, strict=strict
    )


def _evidence(head: list[str], mark: str, dialect: Dialect) -> tuple[float, int]:
    """How many lines it splits alike, and how many numbers it sets apart."""
    widths: collections.Counter[int] = collections.Counter()
    records, numbers, read = _records(head, mark, dialect, False), 0, 0
    for record in records:
        if len(record) > 1:
            widths[len(record)] += records.line_num - read
            numbers += sum(
                bool(NUMBER_LIKE.fullmatch(x)) for x in record[:HEAD_COLUMNS]
            )
        read = records.line_num
    # Titles and labels hold spaces too.
    return max(widths.values(), default=0) / (1 + (mark == " ")), numbers


def _numbered(records: Any, mark: str, skipped: int) -> Iterator[tuple[int, list]]:
    """Without blank lines, and without the fence of a Markdown code block."""
    start = 1
    try:
        for record in records:
            # Only commas and semicolons are always quoted when they are text.
            may_have_joined = records.line_num > start and mark not in (",", ";", " ")
            if may_have_joined and any(
                mark in x and "\n" in x.replace("\r", "\n") for x in record
            ):
                raise csv.Error
            first = record[0].strip() if record else ""
            if len(record) > 1 or (first and not first.startswith("```")):
                yield start + skipped, record
            start = records.line_num + 1
    except csv.Error:
        raise ValueError(
            f"a quotation mark that opens a cell on line {start + skipped} does not "
            "close at that cell's end. If such marks are part of the text, pass "
            "--no-quotes. See also --separator and --skip-rows."
        ) from None


def _grid(records: Iterable[tuple[int, list]]) -> pd.DataFrame:
    cells: list[Any] = []
    lines, widths = [], []
    for line, record in records:
        # Ids and ratings repeat, and so share their memory.
        cells += map(sys.intern, record) if type(record) is list else record
        lines.append(line)
        widths.append(len(record))
    shape = len(lines), max(widths, default=0)
    job = "Reading {:,} lines of up to {:,} cells".format(*shape)
    memory.require(9 * shape[0] * shape[1], job, "See --separator.")
    grid = np.full(shape, None, object)
    grid[np.arange(shape[1]) < np.c_[widths]] = np.fromiter(cells, object, len(cells))
    return pd.DataFrame(grid, np.array(lines, int), dtype=object, copy=False)


def workbook(path: Path, has_values: bool = False) -> Any:
    import openpyxl

    return openpyxl.load_workbook(_bytes(path), read_only=True, data_only=has_values)


def workbook_grid(path: Path, dialect: Dialect) -> pd.DataFrame:
    """The cells by row number, in their own types. An empty one is empty text."""

    def rows(has_values: bool) -> list[tuple]:
        book = workbook(path, has_values)
        if dialect.sheet not in (None, *book.sheetnames):
            listed = ", ".join(map(repr, book.sheetnames))
            raise ValueError(f"it has no sheet {dialect.sheet!r}, but only {listed}.")
        page = book[dialect.sheet] if dialect.sheet else book.worksheets[0]
        page.reset_dimensions()  # some programs store wrong ones
        return list(page.iter_rows(min_row=dialect.skip_rows + 1))

    found = rows(False)
    if formulas := {x.coordinate for row in found for x in row if x.data_type == "f"}:
        for x in itertools.chain.from_iterable(found := rows(True)):
            is_unknown = x.value is None and x.data_type == "n"
            if is_unknown and getattr(x, "coordinate", "") in formulas:
                raise ValueError(
                    f"the formula in cell {x.coordinate} has no stored value. Open the "
                    "file in a spreadsheet, and save it."
                )
    typed = (tuple(_plain(x.value) for x in row) for row in found)
    cells = _grid(enumerate(typed, dialect.skip_rows + 1)).to_numpy()  # type: ignore
    cells = np.where(pd.isna(cells), "", cells)
    # Formats reach beyond the table.
    width = np.flatnonzero((cells != "").any(axis=0)).max(initial=-1) + 1
    lines = np.arange(len(cells)) + dialect.skip_rows + 1
    return pd.DataFrame(cells[:, :width], lines, dtype=object)


def _plain(cell: Any) -> Any:
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT
    return int(cell) if is_whole else cell


def parquet_frame(path: Path) -> tuple[pd.DataFrame, Any]:
    """With its index, and with integers that stay so around holes; and its schema."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(_bytes(path))
    frame = table.to_pandas(integer_object_nulls=True)
    for k in np.flatnonzero(frame.dtypes == "object").tolist():
        if pd.api.types.infer_dtype(column := frame.iloc[:, k]) == "integer":
            frame.isetitem(k, pd.array(column.tolist()))
    return frame, table.schema


def market_matrix(path: Path) -> Any:
    content = _bytes(path)
    if (field := content.readline().lower().split()[3:4]) == [b"pattern"]:
        raise ValueError("it is a pattern file, which lists cells but has no values.")
    if field == [b"complex"]:
        raise ValueError("its values are complex.")
    return scipy.io.mmread(io.BytesIO(content.getvalue()), spmatrix=False)


def array_grid(path: Path) -> pd.DataFrame:
    matrix = np.load(_bytes(path)) if format_of(path) == ".npy" else market_matrix(path)
    if not scipy.sparse.issparse(matrix):
        return pd.DataFrame(matrix)
    require_dense(matrix.shape)
    values = pd.Series(matrix.data).groupby([matrix.row, matrix.col]).mean().unstack()
    return values.reindex(index=range(matrix.shape[0]), columns=range(matrix.shape[1]))


def _bytes(path: Path) -> io.BytesIO:
    with opened(path) as file:
        return io.BytesIO(file.read())
