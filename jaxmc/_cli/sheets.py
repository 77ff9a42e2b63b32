"""Any file as a header and a grid of cells, not yet interpreted."""

import csv
import itertools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from jaxmc._model.sides import text_id
from jaxmc._model.tables import require_dense

_SEPARATORS = ("\t", ";", ",", "|", " ")
# More lines find a header below longer titles, but each is split by every separator.
_HEAD_LINES = 50

# The first lines that hold anything, by number, as each separator would split them.
Heads = dict[str, dict[int, list[str]]]
# Finds the separator, the first line that counts, and whether that is a header.
Locate = Callable[[Heads], tuple[str, int, bool]]


class Dialect(NamedTuple):
    """What the user said about the files; None where the file itself can tell."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    missing: tuple[str, ...] = ()
    sheet: str | None = None


class Sheet(NamedTuple):
    path: Path
    header: list[str] | None
    cells: pd.DataFrame  # as typed, indexed by line number; columns count from 0

    def text(self, position: int) -> pd.Series:
        return as_text(self.cells[position])

    def name(self, position: int) -> str:
        return text_id((self.header and self.header[position].strip()) or position + 1)


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(str).mask(column.isna(), "").str.strip()


def read_sheet(path: Path, dialect: Dialect, locate: Locate) -> Sheet:
    kind = path.suffix.lower()
    if kind in _WITHOUT_TITLES:
        frame = _library_call(_WITHOUT_TITLES[kind], path)
        header = None if kind != ".parquet" else [str(name) for name in frame.columns]
        frame.index, frame.columns = np.arange(len(frame)) + 1, range(frame.shape[1])
        return Sheet(path, header, frame)
    read = _read_workbook if kind == ".xlsx" else _read_text
    cells, has_header = read(path, dialect, locate)
    cells.index += 1
    # Spreadsheets leave empty rows, and empty columns.
    is_filled = cells.apply(lambda column: as_text(column) != "")
    width = np.flatnonzero(is_filled.any(axis=0)).max() + 1
    cells = cells.iloc[is_filled.any(axis=1).to_numpy(), :width]
    if not has_header:
        return Sheet(path, None, cells)
    if len(cells) == 1:
        raise ValueError(f"{path} has no rows below its header.")
    return Sheet(path, [str(name) for name in cells.iloc[0]], cells.iloc[1:])


def read_matrix_market(path: Path) -> Any:
    return _library_call(_market, path)


def lacks_corner(head: dict[int, list[str]], line: int) -> bool:
    """Whether a line is one field short of all below it, as R writes a header."""
    below = [x for k, x in head.items() if k > line]
    return bool(below) and all(len(x) == len(head[line]) + 1 and x[-1] for x in below)


def _read_text(path: Path, dialect: Dialect, locate: Locate) -> tuple[Any, bool]:
    try:
        with path.open(encoding=dialect.encoding) as file:
            lines = itertools.islice(enumerate(file), dialect.skip_rows, None)
            filled = ((k, text) for k, text in lines if text.strip(" \t;,|\n"))
            head = dict(itertools.islice(filled, _HEAD_LINES))
        if not head:
            raise ValueError(f"{path} is empty.")
        heads = {
            mark: {k: _fields(text, mark) for k, text in head.items()}
            for mark in ([dialect.separator] if dialect.separator else _SEPARATORS)
        }
        separator, line, has_header = locate(heads)
        # Between commas, a decimal comma would look like a missing corner.
        split = heads[separator]
        is_short = has_header and separator != "," and lacks_corner(split, line)
        cells = pd.read_csv(
            path,
            sep=r"\s+" if separator == " " else separator,
            encoding=dialect.encoding,
            skiprows=line + is_short,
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
        raise ValueError(f"{path}: {error} See --separator and --skip-rows.") from None
    if is_short:
        cells = pd.concat([pd.DataFrame([["", *split[line]]]), cells])
    return cells.set_axis(np.arange(len(cells)) + line), has_header


def _fields(text: str, separator: str) -> list[str]:
    text = text.strip() if separator == " " else text
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True))


def _read_workbook(path: Path, dialect: Dialect, locate: Locate) -> tuple[Any, bool]:
    options: Any = {"header": None, "dtype": object, "na_filter": False}
    cells = _library_call(
        lambda path: pd.read_excel(
            path, dialect.sheet or 0, engine="openpyxl", **options
        ),
        path,
    ).iloc[dialect.skip_rows :]
    lines = ((k, as_text(row).tolist()) for k, row in cells.iterrows())
    head = dict(itertools.islice(((k, x) for k, x in lines if any(x)), _HEAD_LINES))
    if not head:
        raise ValueError(f"{path} is empty.")
    _, line, has_header = locate({",": head})
    return cells.loc[line:], has_header


def _library_call(read: Callable[[Path], Any], path: Path) -> Any:
    try:
        return read(path)
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as {path.suffix}: {error}") from None


def _parquet(path: Path) -> pd.DataFrame:
    frame = pd.read_parquet(path)
    has_labels = any(frame.index.names) or frame.index.dtype.kind != "i"
    return frame.reset_index(drop=not has_labels)


def _market(path: Path) -> Any:
    return scipy.io.mmread(path, spmatrix=False)


def _dense_market(path: Path) -> pd.DataFrame:
    matrix = _market(path)
    if not scipy.sparse.issparse(matrix):
        return pd.DataFrame(matrix)
    require_dense(matrix.shape)
    values = pd.Series(matrix.data).groupby([matrix.row, matrix.col]).mean().unstack()
    return values.reindex(index=range(matrix.shape[0]), columns=range(matrix.shape[1]))


_WITHOUT_TITLES: dict[str, Callable[[Path], Any]] = {
    ".parquet": _parquet,
    ".npy": lambda path: pd.DataFrame(np.load(path)),
    ".mtx": _dense_market,
}
