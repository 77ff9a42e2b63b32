"""Any file as a header and the cells below it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files import grids
from jaxmc._files.grids import Dialect, format_of
from jaxmc._host.warnings import warn
from jaxmc._tables.ids import text_id

# The first records that hold anything, as text, by their line.
Head = dict[int, list[str]]
# Finds the first line that counts, and whether that is a header.
Locate = Callable[[Head], tuple[int, bool]]


class Origin(NamedTuple):
    """What a Parquet file has besides its cells."""

    rows: pd.Index
    columns: pd.Index
    schema: Any
    levels: int  # the first columns of the cells, which show the index


class Sheet(NamedTuple):
    path: Path
    header: list[Any] | None
    cells: pd.DataFrame  # as typed, indexed by line number; columns count from 0
    origin: Origin | None = None
    whole: Sequence[int] = ()  # columns that had no type and no hole, and hold integers

    @property
    def titles(self) -> list[str]:
        return [text_id(x).strip() for x in self.header or ()]

    def text(self, position: int) -> pd.Series:
        return as_text(self.cells[position])

    def name(self, position: int) -> str:
        title = self.header and text_id(self.header[position]).strip()
        return title or str(position + 1)

    def without_gaps(self) -> "Sheet":
        """Without empty rows and last columns, where those hold no place."""
        if format_of(self.path) not in ("text", ".xlsx"):
            return self
        cells = self.cells.to_numpy()
        is_used = cells[:, 0] != ""
        is_used[~is_used] = (cells[~is_used] != "").any(axis=1)
        width = len(self.header or ()) or np.flatnonzero((cells != "").any(0))[-1] + 1
        return self._replace(cells=self.cells[is_used].iloc[:, :width])


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(str).mask(column.isna(), "").str.strip()


def read_sheet(path: Path, dialect: Dialect, locate: Locate) -> Sheet:
    with reading(path):
        if (kind := format_of(path)) == ".parquet":
            return _parquet_sheet(path)
        if kind in grids.ARRAYS:
            return Sheet(path, None, _counted(grids.array_grid(path)))
        read = grids.workbook_grid if kind == ".xlsx" else grids.text_grid
        cells, lines, widths, separator = read(path, dialect)
    is_filled = cells != ""
    if not len(used := np.flatnonzero(is_filled.any(axis=1))):
        raise ValueError(f"{path} is empty.")
    head = {
        int(lines[k]): [str(x).strip() for x in cells[k, : widths[k]]]
        for k in used[: grids.HEAD_LINES]
    }
    line, has_header = locate(head)
    top = int(lines.searchsorted(line))
    header, width = None, widths[top]
    if has_header:
        # Between commas, a decimal comma would look like a missing corner.
        corner = [""] * (separator != "," and lacks_corner(head, line))
        width = np.flatnonzero(is_filled[top:, : len(corner) + width].any(0))[-1] + 1
        header, top = [*corner, *cells[top]][:width], top + 1
    elif top == used[0]:
        top = 0  # without a header, an empty row at the top is data
    if not len(used := used[used >= top]):
        raise ValueError(f"{path} has no rows below its header.")
    # A line of another width may have lost or gained a separator.
    if len(long := lines[used][is_filled[used, width:].any(axis=1)]):
        raise ValueError(
            f"{path}, line {long[0]} has more than the {width} cells of the table's "
            "first line. See --separator and --skip-rows."
        )
    if len(short := lines[used][widths[used] < width]):
        warn(
            f"{path}, line {short[0]} has fewer than {width} cells ({len(short):,} "
            "such in all). Its last ones are taken to be empty."
        )
    rows = slice(top, used[-1] + 1)
    frame = pd.DataFrame(cells[rows, :width], lines[rows], dtype=object, copy=False)
    return Sheet(path, header, frame)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Each library has errors of its own for a damaged file. All become one line."""
    if grids.suffixes(path)[0] in (".xls", ".ods"):
        raise ValueError(f"{path} is in a format that is not read. Save it as .xlsx.")
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path} cannot be read as text ({error}). Name its encoding with "
            "--encoding, such as cp1252 or utf-16."
        ) from None
    except (MemoryError, ImportError, FileNotFoundError):
        raise
    except Exception as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


@contextlib.contextmanager
def naming_sheets(path: Path, dialect: Dialect) -> Iterator[None]:
    """A first sheet that holds no table may be a cover note."""
    try:
        yield
    except ValueError as error:
        if format_of(path) != ".xlsx" or dialect.sheet is not None:
            raise
        with reading(path):
            names = grids.workbook(path).sheetnames
        listed = ", ".join(map(repr, names))
        advice = f" That is on the first of its sheets, {listed}. See --sheet."
        raise ValueError(f"{error}{advice * (len(names) > 1)}") from None


def lacks_corner(head: Head, line: int) -> bool:
    """Whether a line is one field short of all below it, as R writes a header."""
    below = [x for k, x in head.items() if k > line]
    return bool(below) and all(len(x) == len(head[line]) + 1 and x[-1] for x in below)


def _parquet_sheet(path: Path) -> Sheet:
    frame, schema = grids.parquet_frame(path)
    index = frame.index
    is_plain = index.names == [None] and index.equals(pd.RangeIndex(len(index)))
    labels = index.to_frame(index=False).iloc[:, : 0 if is_plain else None]
    names = ["" if x is None else x for x in index.names[: labels.shape[1]]]
    cells = pd.concat([labels, frame.reset_index(drop=True)], axis=1, ignore_index=True)
    origin = Origin(index, frame.columns, schema, len(names))
    return Sheet(path, list(map(str, [*names, *frame])), _counted(cells), origin)


def _counted(frame: pd.DataFrame) -> pd.DataFrame:
    if frame.empty:
        raise ValueError("it has no cells.")
    return frame.set_axis(np.arange(len(frame)) + 1)
