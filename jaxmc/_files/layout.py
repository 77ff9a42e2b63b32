"""Where the table lies in a file: its titles, header, separator rows and notes."""

import contextlib
import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files import grids
from jaxmc._files.cells import distinct_texts, markers
from jaxmc._files.grids import Dialect, Grid, format_of
from jaxmc._files.sheets import Origin, Sheet, match
from jaxmc._host.warnings import warn
from jaxmc._tables.dtypes import NUMBER_LIKE, looks_numeric
from jaxmc._tables.ids import text_id

# The first records that hold anything, as text, by their line.
Head = dict[int, list[str]]

# Sorted integers in this range make a header. A wider range would take more rows of
# data for one, and a narrower one would ask for --header more often.
_YEARS = range(1000, 3000)
# How a note starts, and what else sets it apart from a label.
_NOTES = (
    re.compile(r"#( |$)|(data )?(source|note)s?\b[^:]{0,9}:", re.IGNORECASE),
    re.compile(r"[*†©#(\[]|(source|note)s?\b|.*:( |$)|(\S+ ){4}", re.IGNORECASE),
)
# The last rows that may be notes, and the labels above them that they are compared to.
_MAX_NOTES, _MAX_LABELS = 50, 1000


class Subjects(NamedTuple):
    """The rows or the columns that a file of features is to describe."""

    ids: pd.Index
    names: Sequence[str] = ()  # of the columns that the ids were read from
    has_labels: bool = True  # if not, the file has no ids, and is matched in order


def read_sheet(path: Path, dialect: Dialect, subjects: Subjects | None = None) -> Sheet:
    """Read any file as a header and rows. ``subjects`` are given for features."""
    with reading(path):
        if (kind := format_of(path)) == ".parquet":
            return _parquet_sheet(path, dialect)
        if kind in grids.ARRAYS:
            return Sheet(path, dialect, None, _counted(grids.array_grid(path)))
        read = grids.workbook_grid if kind == ".xlsx" else grids.text_grid
        cells, lines, widths, separator = grid = read(path, dialect)
    is_filled = cells != ""
    if not len(used := np.flatnonzero(is_filled.any(axis=1))):
        raise ValueError(f"{path} is empty.")
    head = {
        int(lines[k]): [str(x).strip() for x in cells[k, : widths[k]]]
        for k in used[: grids.HEAD_LINES]
    }
    while len(head) > 2 and _NOTES[0].match(head[max(head)][0]):
        head.popitem()  # the words of a note may outnumber the columns
    line, has_header = _find_header(path, dialect, head, subjects)
    top = int(lines.searchsorted(line))
    header, width = None, widths[top]
    if has_header:
        # Between commas, a decimal comma would look like a missing corner.
        corner = [""] * (separator != "," and _lacks_corner(head, line))
        width = np.flatnonzero(is_filled[top:, : len(corner) + width].any(0))[-1] + 1
        header, top = [*corner, *cells[top]][:width], top + 1
    elif top == used[0]:
        top = 0  # without a header, an empty row at the top may be data
    if not len(used := used[used >= top]):
        raise ValueError(f"{path} has no rows below its header.")
    data = used[: len(used) - _count_notes(path, dialect, grid, used, width)]
    # A line of another width may have lost or gained a separator.
    if len(long := lines[data][is_filled[data, width:].any(axis=1)]):
        raise ValueError(
            f"{path}, line {long[0]} has more than the {width} cells of the table's "
            "first line. See --separator and --skip-rows."
        )
    if len(short := lines[data][widths[data] < width]):
        warn(
            f"{path}, line {short[0]} has fewer than {width} cells ({len(short):,} "
            "such in all). Its last ones are taken to be empty."
        )
    for k in used[is_filled[used, width:].any(axis=1)]:  # a note that was split
        cells[k, width - 1] = separator.join(map(str, cells[k, width - 1 : widths[k]]))
    body, asides = (
        pd.DataFrame(cells[rows, :width], lines[rows], dtype=object, copy=False)
        for rows in (data, np.delete(np.arange(top, used[-1] + 1), data - top))
    )
    return Sheet(path, dialect, header, body, asides)


def _find_header(
    path: Path, dialect: Dialect, head: Head, subjects: Subjects | None
) -> tuple[int, bool]:
    """Return the first line of the table, and whether that is a header.

    The names of columns tell first, then the ids of rows, and lastly the cells' types.
    """
    first, is_listed = min(head), subjects is not None and subjects.has_labels
    # A row of data can hold the numbers 1, 2 and 3 by chance.
    needed = () if all(map(str.isdecimal, dialect.names)) else dialect.names
    ids, names = (subjects.ids, subjects.names) if subjects else ((), needed)
    data = [k for k, x in head.items() if len(x) > 1 and text_id(x[0]) in ids]
    above = [k for k, x in head.items() if len(x) > 1 and not (data and k >= data[0])]
    if named := [k for k in above if match(path, head[k], names)]:
        # A title can hold a name too, but fills fewer cells.
        return max(named, key=lambda k: sum(map(bool, head[k]))), True
    if needed:
        raise no_columns(
            path, needed, f"line {first} is {','.join(head[first])[:80]!r}"
        )
    if statistics.median_high(map(len, head.values())) < 2:
        if is_listed or subjects is None:
            raise ValueError(
                f"{path} does not split into columns. See --separator and --skip-rows."
            )
        return first, _is_header(path, dialect, head, first, subjects)
    if subjects and not head[first][0] and all(head[first][1:]):
        return first, True
    line = _below_titles(head)
    if data:
        line = first if _lacks_corner(head, first) else line
        if line >= data[0]:
            return data[0], False
        return line, _is_header(path, dialect, head, line, subjects)
    if line != first and _is_header(path, dialect, head, line, subjects):
        return line, True
    return first, _is_header(path, dialect, head, first, subjects)


def no_columns(path: Path, names: Sequence[str], instead: str) -> ValueError:
    return ValueError(
        f"{path} has no columns {', '.join(names)}: {instead}. Give the "
        "names in the header or, if there is none, column numbers from 1. See also "
        "--separator, --skip-rows and --encoding."
    )


def _below_titles(head: Head) -> int:
    """Return the first line that is nearly full, if those above it are half empty."""
    filled = {k: sum(map(bool, fields)) for k, fields in head.items()}
    width = max(filled.values())
    full = next(k for k in head if filled[k] >= max(width - 1, 2) or k == max(head))
    are_titles = all(2 * filled[k] <= width + 1 for k in head if k < full)
    return full if are_titles else min(head)


def _is_header(
    path: Path, dialect: Dialect, head: Head, line: int, subjects: Subjects | None
) -> bool:
    """Return whether a line differs in kind from those below it, or raise in doubt."""
    if dialect.header is not None or dialect.names:
        return bool(dialect.header)
    rows = [x[: grids.HEAD_COLUMNS] for k, x in head.items() if k > line]
    missing = markers(dialect)
    columns = [
        [x for x in distinct_texts(cells) if x.lower() not in missing]
        for cells in zip_longest(*rows, fillvalue="")
    ]
    first = [""] * _lacks_corner(head, line) + head[line] + [""] * len(columns)
    numeric = [k for k, x in enumerate(columns) if x and looks_numeric(x)]
    named = [first[k] for k in numeric if first[k].lower() not in missing]
    if not numeric or not all(looks_numeric([x]) for x in named):
        return True
    has_holes = any(first[k].lower() in missing for k in numeric[1:])
    if has_holes or len(set(named)) < len(named):
        return False
    integers = [int(x) for x in named if x.isdecimal()]
    is_sorted = sorted(integers) in (integers, integers[::-1])
    is_sequence = is_sorted and len(integers) == len(named)
    has_labels = sum(map(bool, columns)) > len(numeric)
    are_years = all(x in _YEARS for x in integers)
    are_positions = integers == list(range(len(integers)))
    if is_sequence and (has_labels or are_years or are_positions):
        return True
    if has_labels and not first[0]:
        return True
    if is_sequence or has_labels:
        advice = "Say which, with --header or --no-header."
        if subjects:
            advice = "Give the file a header, with a word as the name of some column."
        raise ValueError(f"Line {line} of {path} could be a header or data. {advice}")
    return False


def _lacks_corner(head: Head, line: int) -> bool:
    """Return whether a line is one field short of all below it, as R's header is."""
    below = [x for k, x in head.items() if k > line]
    return bool(below) and all(len(x) == len(head[line]) + 1 and x[-1] for x in below)


def _count_notes(
    path: Path, dialect: Dialect, grid: Grid, used: np.ndarray, width: int
) -> int:
    """Return how many of the last ``used`` rows are notes, such as a source.

    A note has no numbers, and is unlike the labels above it or is set apart from them.
    All rows after the first note are notes too.
    """
    starts = []
    for k in used[:0:-1][: _MAX_NOTES * (width > 1)]:
        cells = [str(x).strip() for x in grid.cells[k]]
        if not _may_be_note([x for x in cells if x], width, dialect):
            break
        starts.append((k, *next(x for x in enumerate(cells) if x[1])))
    above = used[: len(used) - len(starts)][-_MAX_LABELS:]
    for count, (k, column, text) in reversed(list(enumerate(starts, 1))):
        labels = distinct_texts(grid.cells[above, column])
        if any(x.match(text) and not any(map(x.match, labels)) for x in _NOTES):
            return count
        # A date or an id that follows a separator starts a new block of rows.
        is_apart = k - 1 not in used and not any(map(str.isdigit, text))
        is_unlike = is_apart or _shape(text) not in map(_shape, labels)
        if is_unlike and not dialect.has_bare_rows:
            warn(
                f"Line {grid.lines[k]} of {path}, {text[:40]!r}, is taken for a note, "
                "and is not filled. If it is data, write NA in its empty cells."
            )
            return count
    return 0


def _may_be_note(filled: list[str], width: int, dialect: Dialect) -> bool:
    """Return whether a row's filled cells are few, and hold no values."""
    missing = markers(dialect)
    values = sum(x.lower() in missing or bool(NUMBER_LIKE.fullmatch(x)) for x in filled)
    if filled and _NOTES[0].match(filled[0]):
        return 2 * values < width
    most = 1 if dialect.has_bare_rows else (width + 1) // 2
    return not values and 0 < len(filled) <= most


def _shape(text: str) -> str:
    """Reduce each word to a and each number to 0, so that like labels become equal."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text_id(text)))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn each library's own errors about a damaged file into one line."""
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
    """List a workbook's sheets in any error, since the first may be a cover note."""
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


def _parquet_sheet(path: Path, dialect: Dialect) -> Sheet:
    frame, schema = grids.parquet_frame(path)
    index = frame.index
    is_plain = index.names == [None] and index.equals(pd.RangeIndex(len(index)))
    labels = index.to_frame(index=False).iloc[:, : 0 if is_plain else None]
    names = ["" if x is None else x for x in index.names[: labels.shape[1]]]
    cells = pd.concat([labels, frame.reset_index(drop=True)], axis=1, ignore_index=True)
    origin = Origin(index, frame.columns, schema, len(names))
    header = list(map(str, [*names, *frame]))
    return Sheet(path, dialect, header, _counted(cells), origin=origin)


def _counted(frame: pd.DataFrame) -> pd.DataFrame:
    if frame.empty:
        raise ValueError("it has no cells.")
    return frame.set_axis(np.arange(len(frame)) + 1)
