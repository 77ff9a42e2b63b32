"""Columns that are no numbers, as further columns that inform the numbers.

A category gives an indicator for each level. A label that repeats, such as the unit of
a long table, has too many levels for that, and gives its groups' means instead.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._tables.categories import Categories, find_levels, level_codes, positions_of
from jaxmc._tables.columns import TIME
from jaxmc._tables.dtypes import as_matrix, holds_numbers
from jaxmc._tables.table import Table

# A label's groups must differ in a column by this many standard errors of the F
# statistic. Fewer would add more columns that are noise.
_MIN_SCORE = 4.0
# The columns of means in all. Each costs as much time as a numeric column.
_MAX_MEANS = 12
# A mean of fewer values, or of equal ones, would tell them to whoever has the file.
_MIN_VALUES = 3


class Predictors(NamedTuple):
    """Those beside the categories' indicators."""

    times: tuple = ()  # the labels of columns of times that are numbers, such as years
    labels: tuple = ()
    levels: tuple[tuple, ...] = ()  # of each label
    # For each label, a tuple for each informative column: its mean in each group.
    means: tuple[tuple[tuple[float, ...], ...], ...] = ()
    is_private: tuple[tuple[tuple[bool, ...], ...], ...] = ()  # of each of those means

    def without_private(self) -> "Predictors":
        """Return the predictors without the means that tell their values."""
        levels, means = [], []
        for own, x, is_private in zip(
            self.levels, self.means, self.is_private, strict=True
        ):
            shared = np.where(is_private, np.nan, x)
            kept = np.flatnonzero(~np.isnan(shared).all(axis=0))
            levels.append(tuple(own[k] for k in kept))
            means.append(shared[:, kept])
        flags = [np.zeros(x.shape, bool) for x in means]
        return self._replace(
            levels=tuple(levels),
            means=tuple(map(_as_tuples, means)),
            is_private=tuple(map(_as_tuples, flags)),
        )

    def of(self, table: Table) -> np.ndarray:
        """Return a column for each time and mean. It is NaN where that is unknown."""
        count = len(table.entries.row_ids)
        parts = [np.full((count, len(self.times)), np.nan)]
        for k, at in enumerate(positions_of(table, self.times)):
            if at is not None and holds_numbers(column := table.column(at)):
                parts[0][: len(column), k] = as_matrix(column.to_frame())[:, 0]
        found = positions_of(table, self.labels)
        for at, levels, means in zip(found, self.levels, self.means, strict=True):
            codes = np.full(count, -1)
            if at is not None:
                codes[: len(table.data_rows)] = level_codes(table.column(at), levels)
            parts.append(np.c_[means, np.full(len(means), np.nan)].T[codes])
        return np.hstack(parts)


def indicators(categories: Categories, codes: np.ndarray) -> np.ndarray:
    """Return a column for each level, with NaN where the code is −1."""
    parts = (
        np.where(code[:, None] < 0, np.nan, code[:, None] == np.arange(len(levels)))
        for levels, code in zip(categories.levels, codes.T, strict=True)
    )
    return np.hstack([np.empty((len(codes), 0)), *parts])


def find_predictors(
    table: Table,
    categories: Categories,
    numbers: np.ndarray,
    rng: np.random.Generator,
    *,
    uses_times: bool,
    uses_labels: bool,
) -> tuple[Predictors, np.ndarray]:
    """Return the predictors, and their columns to train on.

    In those, each half of a group has the means of the other half, so that no value
    helps to predict itself.
    """
    others = [table.column(k) for k in table.other_positions]
    is_time = table.roles[table.other_positions] == TIME
    times = tuple(
        x.name
        for x, own in zip(others, is_time, strict=True)
        if uses_times and own and holds_numbers(x) and x.nunique() > 1
    )
    found, parts = Predictors(times), [Predictors(times).of(table)]
    names = pd.Index([x.name for x in others], tupleize_cols=False)
    for column, own, is_twin in zip(
        others, is_time, names.duplicated(False), strict=True
    ):
        is_taken = own or is_twin or column.name in categories.labels
        if not uses_labels or is_taken or not _repeats(column):
            continue
        levels = find_levels(column)
        codes = level_codes(column, levels)
        scores = _group_scores(numbers, codes)
        room = _MAX_MEANS - sum(map(len, found.means))
        best = [k for k in np.argsort(-scores)[:room] if scores[k] > _MIN_SCORE]
        if not best:
            continue
        values = pd.DataFrame(numbers[:, best])
        groups, order = values.groupby(codes), rng.permutation(len(codes))
        means = groups.mean().reindex(range(len(levels)))
        is_private = (groups.count() < _MIN_VALUES) | (groups.min() == groups.max())
        is_private = is_private.reindex(means.index) & means.notna()
        half = np.empty_like(codes)
        half[order] = pd.Series(order).groupby(codes[order]).cumcount() % 2
        by_half = values.groupby(np.where(codes < 0, -3, 2 * codes + half)).mean()
        parts.append(by_half.reindex(2 * codes + 1 - half).to_numpy())
        found = Predictors(
            times,
            labels=(*found.labels, column.name),
            levels=(*found.levels, levels),
            means=(*found.means, _as_tuples(means.to_numpy().T)),
            is_private=(*found.is_private, _as_tuples(is_private.to_numpy().T)),
        )
    return found, np.hstack(parts)


def _as_tuples(matrix: np.ndarray) -> tuple[tuple, ...]:
    return tuple(map(tuple, matrix.tolist()))


def _repeats(column: pd.Series) -> bool:
    """Return whether a column of plain values has two rows or more for each."""
    cells = column.dropna().astype(object)
    if not all(issubclass(x, str | int | float) for x in set(map(type, cells))):
        return False
    return 1 < cells.nunique() <= len(cells) / 2


def _group_scores(numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each column's log F statistic between the groups, in standard errors."""
    values = pd.DataFrame(numbers[codes >= 0])
    groups = values.groupby(codes[codes >= 0])
    counts, squares = groups.count(), values.var(ddof=0) * values.count()
    within = (groups.var(ddof=0) * counts).sum()
    first, second = (counts > 0).sum() - 1, values.count() - (counts > 0).sum()
    ratio = (squares - within) / first / (within / second + 1e-12 * squares)
    scores = np.log(ratio.clip(lower=1)) / np.sqrt(2 / first + 2 / second)
    return scores.where((first > 0) & (second > 2), 0).fillna(0).to_numpy()
