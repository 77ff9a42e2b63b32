"""A table's columns of categories, as indicators that are modelled with its numbers."""

import itertools
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._methods.base import text_id
from jaxmc._tables.table import Table

# A column of text is taken for categories if it has at most this many, and this many
# rows to each. Looser limits would take in ids and free text, which only add noise.
_MAX_LEVELS, _MIN_ROWS_PER_LEVEL = 30, 4
# The indicators in all. Each costs as much time as a numeric column.
_MAX_INDICATORS = 200


class Categories(NamedTuple):
    """Labels and levels are matched as text, so that a file finds those of a frame."""

    labels: tuple = ()
    levels: tuple[tuple, ...] = ()
    named: tuple = ()  # the labels that the user gave: their numbers are no quantities

    def indicators(self, table: Table) -> np.ndarray:
        """NaN where the category is missing or new, or its column is not there."""
        parts = [np.empty((len(table.entries.row_ids), 0))]
        for levels, position in zip(self.levels, self._positions(table), strict=True):
            codes = np.full(len(parts[0]), -1)
            if position is not None:
                texts = _texts(table.frame.iloc[:, position])
                codes = pd.Index(map(_level_key, levels)).get_indexer(pd.Index(texts))
            is_level = codes[:, None] == np.arange(len(levels))
            parts.append(np.where(codes[:, None] < 0, np.nan, is_level))
        return np.hstack(parts)

    def split(self, indicators: np.ndarray) -> list[np.ndarray]:
        return np.split(indicators, np.cumsum([len(x) for x in self.levels]), 1)[:-1]

    def filled(self, table: Table, codes: np.ndarray, fills_all: bool) -> Table:
        """With these levels, or −1 for none, in the named columns or in all."""
        frame = table.frame
        changed: set[int] = set()
        found = zip(self.labels, self.levels, self._positions(table), strict=True)
        for k, (label, levels, position) in enumerate(found):
            if position is not None and (fills_all or label in self.named):
                frame = frame if changed else frame.copy()
                column = _with_levels(frame.iloc[:, position], levels, codes[:, k])
                frame.isetitem(position, column)
                changed.add(position)
        return table._replace(frame=frame)

    def _positions(self, table: Table) -> Iterator[int | None]:
        known = {_text(table.frame.columns[k]): k for k in table.other_positions[::-1]}
        return (known.get(_text(label)) for label in self.labels)


def find_categories(table: Table, named: tuple) -> Categories:
    """The named columns, and then those of text that look like categories."""
    found: dict[Any, tuple] = {}
    columns = [table.frame.iloc[:, k] for k in table.other_positions]
    is_repeated = pd.Index([_text(x.name) for x in columns]).duplicated(keep=False)
    for column in itertools.compress(columns, is_repeated):
        if column.name in named:
            raise ValueError(f"More than one column is {column.name!r}. Rename one.")
    columns = [x for x, twin in zip(columns, is_repeated, strict=True) if not twin]
    for column in sorted(columns, key=lambda x: x.name not in named):
        texts = _texts(column)
        levels = _levels(column, texts)
        has_room = sum(map(len, found.values())) + len(levels) <= _MAX_INDICATORS
        if column.name in named and not has_room:
            raise ValueError(
                f"Column {column.name!r} has {len(levels):,} categories, but all "
                f"columns together may have {_MAX_INDICATORS}. Merge the rare ones."
            )
        is_few = len(levels) <= min(_MAX_LEVELS, texts.count() / _MIN_ROWS_PER_LEVEL)
        is_plain = all(isinstance(x, str | int | float) for x in levels)
        # One level tells nothing, and matters only if it has holes to fill.
        is_telling = len(levels) > 1 or texts.isna().any()
        is_usable = has_room and is_few and is_plain and is_telling
        if levels and (column.name in named or is_usable):
            found[column.name] = levels
    return Categories(tuple(found), tuple(found.values()), named)


def _levels(column: pd.Series, texts: pd.Series) -> tuple:
    """In the order of their first rows, each in its commonest spelling."""
    typed = column.astype(object).map(str).to_numpy()
    cells = pd.DataFrame({"key": texts.to_numpy(), "as typed": typed})
    counts = cells.groupby(["key", "as typed"])["key"].transform("size").dropna()
    commonest = counts.groupby(cells["key"], sort=False).idxmax()
    return tuple(map(_plain, column.iloc[commonest.to_numpy(int)]))


def _plain(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


def _text(x: Any) -> str:
    is_float = isinstance(x, float | np.floating)
    return text_id(x).removesuffix(".0") if is_float else text_id(x)


def _level_key(x: Any) -> str:
    """Spellings that differ in letter case, width or outer spaces are one level."""
    return unicodedata.normalize("NFKC", _text(x)).strip().casefold()


def _texts(column: pd.Series) -> pd.Series:
    return column.astype(object).map(_level_key, na_action="ignore").astype(object)


def _with_levels(column: pd.Series, levels: tuple, codes: np.ndarray) -> Any:
    """In the column's own type."""
    is_filled = column.isna().to_numpy() & (codes >= 0)
    if not is_filled.any():
        return column.array
    cells = column.to_numpy(object, copy=True)
    cells[is_filled] = np.fromiter(levels, object)[codes[is_filled]]
    dtype: Any = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        new = [x for x in pd.unique(cells[is_filled]) if x not in dtype.categories]
        dtype = column.cat.add_categories(new).dtype
    # An empty column has no type of its own.
    return (
        pd.array(cells, dtype)
        if column.notna().any()
        else pd.Series(cells).infer_objects().array
    )
