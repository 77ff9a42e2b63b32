"""Any file as a header and the cells below it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._cli import grids
from jaxmc._cli.grids import Dialect, format_of
from jaxmc._host.warnings import warn
from jaxmc._model.sides import text_id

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
        is_filled = _is_filled(self.cells.to_numpy())
        width = len(self.header or ()) or np.flatnonzero(is_filled.any(0)).max() + 1
        return self._replace(cells=self.cells[is_filled.any(1)].iloc[:, :width])


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(str).mask(column.isna(), "").str.strip()


def read_sheet(path: Path, dialect: Dialect, locate: Locate) -> Sheet:
    kind, separator = format_of(path), ","
    with reading(path):
        if kind == ".parquet":
            return _parquet_sheet(path)
        if kind in grids.ARRAYS:
            return Sheet(path, None, _counted(grids.array_grid(path)))
        if kind == ".xlsx":
            grid = grids.workbook_grid(path, dialect)
        else:
            grid, separator = grids.text_grid(path, dialect)
    cells, lines = grid.to_numpy(), grid.index
    if not len(filled := np.flatnonzero(_is_filled(cells).any(axis=1))):
        raise ValueError(f"{path} is empty.")
    head = {
        int(lines[k]): [str(x).strip() for x in cells[k] if x is not None]
        for k in filled[: grids.HEAD_LINES]
    }
    line, has_header = locate(head)
    # Without a header, an empty row at the top is data. Those at the end never are.
    start = int(lines.searchsorted(line)) * (has_header or line > min(head))
    cells, lines = cells[start : filled[-1] + 1], lines[start : filled[-1] + 1]
    first = cells[0][pd.notna(cells[0])].tolist()
    if not has_header:
        return Sheet(path, None, _within(path, cells, lines, len(head[line])))
    if len(cells) == 1:
        raise ValueError(f"{path} has no rows below its header.")
    # Between commas, a decimal comma would look like a missing corner.
    header = [""] * (separator != "," and lacks_corner(head, line)) + first
    is_used = _is_filled(cells[:, : len(header)]).any(axis=0)
    header = header[: np.flatnonzero(is_used).max() + 1]
    return Sheet(path, header, _within(path, cells[1:], lines[1:], len(header)))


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
        names: Sequence[str] = ()
        if format_of(path) == ".xlsx" and dialect.sheet is None:
            with reading(path):
                names = grids.workbook(path).sheetnames
        if len(names) < 2:
            raise
        raise ValueError(
            f"{error} That is on the first of its sheets, {', '.join(map(repr, names))}"
            ". Choose another with --sheet."
        ) from None


def lacks_corner(head: Head, line: int) -> bool:
    """Whether a line is one field short of all below it, as R writes a header."""
    below = [x for k, x in head.items() if k > line]
    return bool(below) and all(len(x) == len(head[line]) + 1 and x[-1] for x in below)


def _is_filled(cells: np.ndarray) -> Any:
    is_filled = cells.astype(bool)  # quick, but a workbook's 0 is false too
    rest = cells[~is_filled]
    is_filled[~is_filled] = pd.notna(rest) & (rest != "")
    return is_filled


def _within(path: Path, cells: np.ndarray, lines: pd.Index, width: int) -> pd.DataFrame:
    """A line of another width may have lost or gained a separator."""
    if (is_long := _is_filled(cells[:, width:]).any(axis=1)).any():
        raise ValueError(
            f"{path}, line {lines[int(is_long.argmax())]} has more than the {width} "
            "cells of the table's first line. See --separator and --skip-rows."
        )
    cells = cells[:, :width]
    if (is_short := pd.isna(cells[:, -1]) & _is_filled(cells).any(axis=1)).any():
        warn(
            f"{path}, line {lines[is_short][0]} has fewer than {width} cells "
            f"({is_short.sum():,} such in all). Its last ones are taken to be empty."
        )
    return pd.DataFrame(cells, lines, dtype=object, copy=False)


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
