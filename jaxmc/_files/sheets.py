"""A file as a header and the cells below it, and its columns by name or by number."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._files.grids import Dialect, format_of
from jaxmc._tables.features import TAG_SEPARATOR
from jaxmc._tables.ids import folded, text_id


class Origin(NamedTuple):
    """What a Parquet file has besides its cells."""

    rows: pd.Index
    columns: pd.Index
    schema: Any
    levels: int  # the first columns of the cells, which show the index


class Sheet(NamedTuple):
    """The table in a file, or a result in its shape."""

    path: Path
    dialect: Dialect
    header: list[Any] | None
    cells: pd.DataFrame  # as typed, indexed by line number; columns count from 0
    asides: pd.DataFrame | None = None  # its separator rows and notes, likewise
    origin: Origin | None = None
    whole: Sequence[int] = ()  # columns that had no type and no hole, and hold integers
    foreign: Collection[str] = ()  # texts that came from a model, and not from the file

    @property
    def titles(self) -> list[str]:
        return [text_id(x).strip() for x in self.header or ()]

    @property
    def has_types(self) -> bool:
        """Whether the format stores a type for each column."""
        return format_of(self.path) not in ("text", ".xlsx")

    @property
    def index_levels(self) -> int:
        """The number of first columns that show a stored index."""
        return self.origin.levels if self.origin else 0

    def name(self, position: int) -> str:
        """Return a column's title, or else its number from 1."""
        title = self.header and text_id(self.header[position]).strip()
        return title or str(position + 1)

    def text(self, position: int) -> pd.Series:
        """Return a column as a text file would hold it, with empty text for a null."""
        column = self.cells[position]
        if pd.api.types.infer_dtype(column) in ("mixed", "unknown-array"):
            column = column.astype(object).map(_joined)
        codes, found = pd.factorize(column, use_na_sentinel=False)
        distinct = pd.Series(found).infer_objects()
        # pandas leaves out a time of day that is midnight throughout.
        cells = distinct.astype(str if distinct.dtype.kind == "M" else object)
        text = np.array([text_id(x).strip() for x in cells.tolist()], object)
        text[distinct.isna().to_numpy()] = ""
        return pd.Series(text[codes], column.index, str)

    def ids(self, position: int, noun: str) -> pd.Series:
        """Return a column as text, and refuse an empty cell."""
        if (is_empty := (text := self.text(position)) == "").any():
            line = is_empty.idxmax()
            raise ValueError(f"{self.path}, line {line}: the {noun} is empty.")
        return text

    def find(self, name: str, by_number: bool = True) -> int | None:
        """Return the position of the column with this title, or this number from 1."""
        found = match(self.path, self.titles, [name])
        if by_number or self.header is None:
            found = found or numbered([name], self.cells.shape[1])
        return found[0] if found else None

    def position(self, name: str, flag: str) -> int:
        """Return the position of the column that a flag names."""
        if (position := self.find(name)) is None:
            raise ValueError(
                f"{flag} names {name}, which is no column of {self.path}. Give a name "
                "in its header, or a column number from 1."
            )
        return position

    def with_empty_rows(self) -> "Sheet":
        """Return the sheet with the empty rows among its data taken for data too."""
        if self.asides is None or self.asides.empty:
            return self
        is_above = self.asides.index < self.cells.index[-1]
        cells = pd.concat([self.cells, self.asides[is_above]]).sort_index()
        return self._replace(cells=cells, asides=self.asides[~is_above])

    def margins(self) -> list[int]:
        """Return the columns that have neither a title nor a value."""
        untitled = [k for k, x in enumerate(self.titles) if not x]
        return [k for k in untitled if (self.text(k) == "").all()]


def match(path: Path, fields: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the position of each name, in any case; none unless all are there."""
    found = []
    for name in names:
        alike = [k for k, x in enumerate(fields) if folded(x) == folded(name)]
        exact = [k for k in alike if text_id(fields[k]) == text_id(name)]
        found.append(exact or alike)
    if not all(found):
        return []
    for name, positions in zip(names, found, strict=True):
        if len(positions) > 1:
            raise ValueError(f"{path} has more than one column {name}. Rename one.")
    return [positions[0] for positions in found]


def numbered(names: Sequence[str], width: int) -> list[int]:
    """Return the positions of columns counted from 1; none unless all are there."""
    if all(name.isdecimal() and 0 < int(name) <= width for name in names):
        return [int(name) - 1 for name in names]
    return []


def _joined(cell: object) -> object:
    """Spell a list as tags, and any other cell that cannot be hashed as it prints."""
    if isinstance(cell, np.ndarray | list):
        return TAG_SEPARATOR.join(map(text_id, cell))
    return str(cell) if isinstance(cell, dict) else cell
