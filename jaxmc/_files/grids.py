"""A file's cells, in the format that its name gives, and not yet interpreted."""

import array
import bz2
import collections
import csv
import gzip
import io
import lzma
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from jaxmc._host import memory
from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import MAX_EXACT, NUMBER_LIKE
from jaxmc._tables.ids import folded
from jaxmc._tables.table import require_dense

ARRAYS = (".npy", ".mtx")
# More lines find a header below longer titles, but each is split by every separator.
HEAD_LINES = 50
# The columns that tell the layout. More would take longer, and seldom tell otherwise.
HEAD_COLUMNS = 100
# In a tie the first is taken, so a comma yields to the marks that it can stand between.
_SEPARATORS = ("\t", "::", ";", ",", "|", " ")
_DECOMPRESSORS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_COMMENT = "# "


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
    has_bare_rows: bool = False  # whether rows that hold only an id are to be expected


class Grid(NamedTuple):
    cells: np.ndarray  # objects, with empty text in an empty cell
    lines: np.ndarray  # where each record starts
    widths: np.ndarray  # how many cells each record had
    separator: str = ","


def suffixes(path: Path) -> tuple[str, str]:
    """Return the suffix of the format, and that of any compression, in lower case."""
    if (last := path.suffix.lower()) in (*_DECOMPRESSORS, ".zip"):
        return Path(path.stem).suffix.lower(), last
    return last, ""


def format_of(path: Path) -> str:
    kind = suffixes(path)[0]
    return kind if kind in (".xlsx", ".parquet", *ARRAYS) else "text"


def _content(path: Path) -> io.BytesIO:
    """Return a file's bytes, decompressed."""
    if (compression := suffixes(path)[1]) != ".zip":
        with _DECOMPRESSORS.get(compression, io).open(path, "rb") as file:
            return io.BytesIO(file.read())
    with zipfile.ZipFile(path) as archive:
        # A Mac adds hidden files, which hold the attributes of the others.
        files = (x.filename for x in archive.infolist() if not x.is_dir())
        names = [x for x in files if not Path(x).name.startswith(".")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files. Unpack it, and name one.")
        return io.BytesIO(archive.read(names[0]))


def text_grid(path: Path, dialect: Dialect) -> Grid:
    """Split text into records, without blank lines or Markdown's code fences."""
    flat, widths, lines, mark = _parse(path, dialect)
    offsets, columns = np.cumsum(widths) - widths, np.arange(widths.max(initial=0))
    kept, is_lone = widths > 1, widths == 1
    kept[is_lone] = [x.strip()[:3] not in ("", "```") for x in flat[offsets[is_lone]]]
    memory.require(17 * kept.sum() * len(columns), "Reading it", "See --separator.")
    positions = offsets[kept, None] + columns
    positions[columns >= widths[kept, None]] = -1
    return Grid(flat[positions], lines[kept], widths[kept], mark)


def _parse(path: Path, dialect: Dialect) -> tuple[np.ndarray, Any, Any, str]:
    """Return the cells, the records' widths and lines, and the separator.

    The cells come in one flat array, which ends with a further empty one.
    """
    csv.field_size_limit(2**31 - 1)
    with io.TextIOWrapper(_content(path), dialect.encoding or "utf-8", newline="") as f:
        # With one more line, a quotation that never closes always spans several.
        lines = [f.readline().removeprefix("\ufeff"), *f, ""][dialect.skip_rows :]
    top = next(k for k, x in enumerate(lines) if not x.startswith(_COMMENT))
    head = lines[top : top + HEAD_LINES]
    mark = dialect.separator or max(_SEPARATORS, key=lambda x: _score(head, x, dialect))
    lines[:top] = _uncommented(lines[:top], lines[top], mark, dialect)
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


def _uncommented(
    lines: list[str], below: str, mark: str, dialect: Dialect
) -> list[str]:
    """Blank the comments above a table, but keep a header from `numpy.savetxt`."""

    def split(line: str) -> list[str]:
        return next(_records([line], mark, dialect), [])

    if not lines or len(cells := split(below)) < 2:
        return lines
    # The mark can also start a cell, as in "# of cases".
    kept = [x if len(split(x)) == len(cells) else "\n" for x in lines]
    is_number = [bool(NUMBER_LIKE.fullmatch(x)) or x in ("", "nan") for x in cells]
    names = lines[-1].removeprefix(_COMMENT)
    if kept[-1] == lines[-1] and (not all(is_number) or names.startswith("of ")):
        return kept
    for header in (names, mark.join(names.split()) + "\n"):
        if len(split(header)) == len(cells) and any(is_number):
            return ["\n"] * (len(lines) - 1) + [header]
    return kept


def _records(lines: list[str], mark: str, dialect: Dialect, **options: Any) -> Any:
    if not dialect.quotes or len(mark) > 1:  # files with :: never quote
        options["quoting"] = csv.QUOTE_NONE
    if mark == " ":
        lines = [x.replace("\t", " ").strip() + "\n" for x in lines]
    if len(mark) > 1:  # `csv` splits at one character only
        lines, mark = [x.replace(mark, "\x1f") for x in lines], "\x1f"
    return csv.reader(lines, delimiter=mark, skipinitialspace=True, **options)


def _score(head: list[str], mark: str, dialect: Dialect) -> tuple[bool, float, int]:
    """Rate a separator by the names, the like lines and the numbers that it gives."""
    rows = [x for x in _records(head, mark, dialect) if len(x) > 1]
    words = {folded(x) for x in dialect.names if not x.isdecimal()}
    wide = (row for row in rows if len(row) >= len(dialect.names))
    has_names = any(not words or words <= set(map(folded, row)) for row in wide)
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
    """Object to quotation marks that are part of a cell's text, and would be lost."""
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
    """Return whether the lines of this record were meant as several."""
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
    """Read a sheet's cells in their own types. pandas would take #DIV/0! for a hole."""

    def read(has_values: bool) -> tuple[list[tuple], list[bytes]]:
        """Return the rows, and the merged ranges, which openpyxl does not stream."""
        book = workbook(path, has_values)
        if dialect.sheet not in (None, *book.sheetnames):
            listed = ", ".join(map(repr, book.sheetnames))
            raise ValueError(f"it has no sheet {dialect.sheet!r}, but only {listed}.")
        page = book[dialect.sheet] if dialect.sheet else book.worksheets[0]
        page.reset_dimensions()  # some programs store wrong ones
        with page._get_source() as source:
            merged = re.findall(rb"mergeCell ref=.(\w+:\w+)", source.read())
        return list(page.iter_rows()), merged

    found, merged = read(False)
    rows = found[dialect.skip_rows :]
    if formulas := [x for row in rows for x in row if x.data_type == "f"]:
        found, _ = read(True)
    for formula in formulas:
        x = found[formula.row - 1][formula.column - 1]
        if x.value is None and x.data_type == "n":
            raise ValueError(
                f"the formula in cell {formula.coordinate} has no stored value. Open "
                "the file in a spreadsheet, and save it."
            )
    cells = np.full((len(found), max(map(len, found), default=0)), "", object)
    for k, row in enumerate(found):
        cells[k, : len(row)] = [plain_cell(x.value) for x in row]
    for span in merged:
        _unmerge(cells, span.decode())
    cells = cells[dialect.skip_rows :]
    # Formats reach beyond the table.
    width = np.flatnonzero((cells != "").any(axis=0)).max(initial=-1) + 1
    lines = np.arange(len(cells)) + dialect.skip_rows + 1
    return Grid(cells[:, :width], lines, np.full(len(cells), width))


def _unmerge(cells: np.ndarray, span: str) -> None:
    """Repeat a merged cell down its rows, and a number in a row of data across too."""
    from openpyxl.utils import range_boundaries

    left, top, right, bottom = range_boundaries(span)
    if (block := cells[top - 1 : bottom, left - 1 : right]).size:
        is_in_data = np.sum(cells[top - 1] != "") > 1
        is_wide = is_in_data and isinstance(block[0, 0], int | float)
        block[:, : None if is_wide else 1] = block[0, 0]


def plain_cell(cell: object) -> object:
    """Return a whole float as an integer, and None as empty text."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT:
        return int(cell)
    return "" if cell is None else cell


def parquet_frame(path: Path) -> tuple[pd.DataFrame, Any]:
    """Return a Parquet file's frame and schema. Integers stay so around holes."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(_content(path))
    frame = table.to_pandas(integer_object_nulls=True)
    for k in np.flatnonzero(frame.dtypes == "object").tolist():
        if pd.api.types.infer_dtype(column := frame.iloc[:, k]) == "integer":
            frame.isetitem(k, pd.array(column.tolist()))
    return frame, table.schema


def market_matrix(path: Path) -> Any:
    """Read a Matrix Market file. A cell that is repeated gets the sum."""
    if (field := scipy.io.mminfo(_content(path))[4]) == "pattern":
        raise ValueError("it is a pattern file, which lists cells but has no values.")
    if field == "complex":
        raise ValueError("its values are complex.")
    matrix = scipy.io.mmread(_content(path), spmatrix=False)
    if scipy.sparse.issparse(matrix):
        matrix.sum_duplicates()
    return matrix


def array_grid(path: Path) -> pd.DataFrame:
    is_market = format_of(path) == ".mtx"
    matrix = market_matrix(path) if is_market else np.load(_content(path))
    if not scipy.sparse.issparse(matrix):
        return pd.DataFrame(matrix)
    require_dense(matrix.shape)
    values = np.full(matrix.shape, np.nan)
    values[matrix.row, matrix.col] = matrix.data
    return pd.DataFrame(values)
