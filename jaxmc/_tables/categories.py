"""A table's columns of categories: their levels, as codes and back."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._tables.columns import CATEGORY
from jaxmc._tables.ids import folded, folded_cells, text_id
from jaxmc._tables.table import Table

# The levels in all. Each costs a fit as much time as a numeric column.
_MAX_LEVELS = 200


class Categories(NamedTuple):
    """Labels and levels are matched as text, so that a file finds those of a frame."""

    labels: tuple = ()
    levels: tuple[tuple, ...] = ()
    named: tuple = ()  # the labels that the user gave, whose holes are always filled

    def codes(self, table: Table) -> np.ndarray:
        """Return each row's levels; −1 where one is missing, new or absent."""
        codes = np.full((len(table.entries.row_ids), len(self.labels)), -1)
        for k, position in enumerate(positions_of(table, self.labels)):
            if position is not None:
                codes[: len(table.data_rows), k] = level_codes(
                    table.column(position), self.levels[k]
                )
        return codes

    def wanted(self, table: Table, fills_all: bool) -> dict[int, int]:
        """Return the position of each category with holes to fill, by its number."""
        return {
            k: position
            for k, position in enumerate(positions_of(table, self.labels))
            if position is not None
            and (fills_all or self.labels[k] in self.named)
            and table.column(position).isna().any()
        }

    def filled(
        self, table: Table, wanted: dict[int, int], codes: np.ndarray
    ) -> dict[int, Any]:
        """Return the `wanted` columns, by position, with these levels in the holes."""
        whole = np.full((len(table.frame), codes.shape[1]), -1)
        whole[table.data_rows] = codes
        return {
            at: _with_levels(table.frame.iloc[:, at], self.levels[k], whole[:, k])
            for k, at in wanted.items()
            if (codes[:, k] >= 0)[table.column(at).isna()].any()
        }


def find_categories(table: Table, named: Collection[Any]) -> Categories:
    """Return the named categories, and then the others as far as there is room."""
    found: dict[Any, tuple] = {}
    columns = [table.column(int(k)) for k in np.flatnonzero(table.roles == CATEGORY)]
    others = pd.Index(map(text_id, table.text_columns))
    repeated = others[others.duplicated()]
    for column in sorted(columns, key=lambda x: x.name not in named):
        levels, is_named = find_levels(column), column.name in named
        has_room = sum(map(len, found.values())) + len(levels) <= _MAX_LEVELS
        if is_named and text_id(column.name) in repeated:
            raise ValueError(f"More than one column is {column.name!r}. Rename one.")
        if is_named and not has_room:
            raise ValueError(
                f"Column {column.name!r} has {len(levels):,} categories, but all "
                f"columns together may have {_MAX_LEVELS}. Merge the rare ones."
            )
        if levels and has_room and text_id(column.name) not in repeated:
            found[column.name] = levels
    return Categories(tuple(found), tuple(found.values()), tuple(named))


def positions_of(table: Table, labels: tuple) -> list[int | None]:
    """Return where these columns, which are no numbers, lie in a table."""
    known = {text_id(table.frame.columns[k]): k for k in table.other_positions[::-1]}
    return [known.get(text_id(label)) for label in labels]


def level_codes(column: pd.Series, levels: tuple) -> np.ndarray:
    """Return the position of each cell's level, or −1."""
    keys = pd.Index([folded(x) for x in levels], dtype=object)
    firsts = np.flatnonzero(~keys.duplicated())
    found = keys[firsts].get_indexer(pd.Index(folded_cells(column)))
    return np.append(firsts, -1)[found]


def find_levels(column: pd.Series) -> tuple:
    """Return the levels by their first rows, each in its commonest spelling."""
    typed = column.astype(object).map(str).to_numpy()
    cells = pd.DataFrame({"key": folded_cells(column).to_numpy(), "as typed": typed})
    counts = cells.groupby(["key", "as typed"])["key"].transform("size").dropna()
    commonest = counts.groupby(cells["key"], sort=False).idxmax()
    found = column.iloc[commonest.to_numpy(int)]
    return tuple(x.item() if isinstance(x, np.generic) else x for x in found)


def _with_levels(column: pd.Series, levels: tuple, codes: np.ndarray) -> Any:
    """Return the column, in its own type, with these levels in its holes."""
    is_filled = column.isna().to_numpy() & (codes >= 0)
    cells = column.to_numpy(object, copy=True)
    cells[is_filled] = np.fromiter(levels, object)[codes[is_filled]]
    dtype: Any = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        new = [x for x in pd.unique(cells[is_filled]) if x not in dtype.categories]
        dtype = column.cat.add_categories(new).dtype
    if column.isna().all():  # an empty column has no type of its own
        return pd.Series(cells).infer_objects().array
    return pd.array(cells, dtype)
