"""Folds of whole rows, and the cells in them that the models are scored on.

A model never sees the rows of its fold. Each scored cell is hidden in a copy of its
row, so it is estimated from as many cells as a real hole would be.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import runs
from jaxmc._methods.gaussian.mixtures import Mixture, moments

# More cells give steadier weights and intervals, and each costs as much as a row.
_MAX_CELLS = 4000
# A copy of a row hides one cell for this many columns. Hiding more would save time, but
# make the estimates worse than those of real holes.
_COLUMNS_PER_HIDDEN_CELL = 12
# Columns are scored in proportion to their holes, plus this share of the mean number.
# More would serve new rows with other holes better, and the table's own holes worse.
_EVEN_SHARE = 0.2
# A column is thin with fewer cells than this, if others have twice as many. Its cells
# are too few to choose its model. A higher count would overrule more columns that
# could.
_THIN_COUNT = 15
# The most that a hole's estimated chance can be, and one minus the least. Wider limits
# would follow the holes more closely, with fewer cells.
_MAX_CHANCE = 0.9


class HeldOut(NamedTuple):
    copies: np.ndarray  # of rows, ordered by fold
    folds: np.ndarray  # of each copy
    # For each hidden cell:
    places: np.ndarray  # its copy
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    importance: np.ndarray  # with a mean of 1, to stand for the holes

    def estimates(self, models: list[Mixture]) -> np.ndarray:
        """The hidden cells' means and variances, each from the model of its fold."""
        parts = runs(self.folds, len(models))
        whole = np.concatenate(
            [moments(models[k], self.copies[at]) for k, at in parts], 1
        )
        return whole[:, self.places, self.columns]

    def deviance(self, means: np.ndarray, variances: np.ndarray) -> float:
        """Of Laplace errors whose sizes follow those variances, up to a factor."""
        sizes = np.abs(means - self.values) / np.sqrt(variances)
        logs = np.mean(self.importance * np.log(variances))
        return float(logs + 2 * np.log(np.mean(self.importance * sizes) + 1e-12))

    def error(self, means: np.ndarray) -> float:
        """The mean square."""
        return float(np.mean(self.importance * (means - self.values) ** 2))


def is_thin(table: np.ndarray) -> np.ndarray:
    counts = np.sum(~np.isnan(table), 0)
    return counts < min(_THIN_COUNT, counts.max() / 2)


def hold_out(
    table: np.ndarray, folds: np.ndarray, scored: int, rng: np.random.Generator
) -> HeldOut:
    """Of the first ``scored`` columns, in the rows whose fold is not negative."""
    is_observed = ~np.isnan(table[:, :scored])
    rows, columns = np.nonzero(is_observed & (folds >= 0)[:, None])
    holes = len(table) - is_observed.sum(0)
    wanted = holes * ~is_thin(table)[:scored] + _EVEN_SHARE * holes.mean() + 1e-3
    cells = np.where(
        is_thin(table), len(table), np.bincount(columns, minlength=table.shape[1])
    )
    importance = wanted[columns] / cells[columns] * _likeness(table)[rows, columns]
    # Priority sampling (Duffield et al., 2007), whose weights keep sums unbiased.
    priorities = importance / (1 - rng.random(len(rows)))
    ranked = np.argsort(-priorities)
    if len(ranked) > _MAX_CELLS:
        importance = np.maximum(importance, priorities[ranked[_MAX_CELLS]])
    chosen = rng.permutation(ranked[:_MAX_CELLS])
    chosen = chosen[np.lexsort((rows[chosen], folds[rows[chosen]]))]
    rows, columns, importance = rows[chosen], columns[chosen], importance[chosen]
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    turns = np.arange(len(rows)) - np.repeat(firsts, np.diff(firsts, append=len(rows)))
    typical = is_observed.sum() / is_observed.any(1).sum()
    is_new = turns % max(int(typical // _COLUMNS_PER_HIDDEN_CELL), 1) == 0
    copies, places = table[rows[is_new]], np.cumsum(is_new) - 1
    copies[_borrowed_holes(table, copies, columns[is_new], rng)] = np.nan
    copies[places, columns] = np.nan
    hidden = places, rows, columns, table[rows, columns], importance / importance.mean()
    return HeldOut(copies, folds[rows[is_new]], *hidden)


def _borrowed_holes(
    table: np.ndarray, copies: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Where holes come together, a cell that is hidden alone is too easy to estimate.

    So some copies also get the holes of a row that really lacks their column: enough of
    them that the two kinds of row have equally many holes.
    """
    is_hole, width = np.isnan(table), table.shape[1]
    counts, others = is_hole.sum(0), is_hole.sum(1) - 1.0
    donors = np.append(np.nonzero(is_hole.T)[1], 0)
    picks = (counts.cumsum() - counts)[columns] + rng.random(len(columns)) * counts[
        columns
    ]
    borrowed = is_hole[donors[picks.astype(int)]] & ~np.isnan(copies)
    borrowed[np.arange(len(columns)), columns] = False
    real = others @ is_hole / np.maximum(counts, 1)
    own = (others + 1) @ ~is_hole / np.maximum(len(table) - counts, 1)
    added = np.bincount(columns, borrowed.sum(1), width)
    chances = (
        (real - own) * np.bincount(columns, minlength=width) / np.maximum(added, 1)
    )
    return (
        borrowed
        & (rng.random(len(columns)) < (chances * (counts > 0))[columns])[:, None]
    )


def _likeness(table: np.ndarray) -> np.ndarray:
    """How much each cell's row is like those that lack its column, with a mean of 1.

    It is the odds of a hole, by a regression on the row's other cells. Where holes lie
    at random, the regression is shrunk to nothing.
    """
    is_hole, (count, width) = np.isnan(table), table.shape
    shares, values = is_hole.mean(0), np.nan_to_num(table)
    inverse = np.linalg.inv(values.T @ values + 0.05 * count * np.eye(width))
    slopes = inverse @ values.T @ (is_hole - shares)
    # Each column's regression leaves that column out.
    slopes -= inverse * (slopes.diagonal() / inverse.diagonal())
    fitted = values @ slopes
    explained = np.vecdot(fitted.T, (is_hole - shares).T)
    by_chance = (width + 2 * np.sqrt(2 * width)) * shares * (1 - shares)
    fitted *= np.maximum(1 - by_chance / np.maximum(explained, 1e-300), 0)
    chances = np.clip(shares + fitted, 1 - _MAX_CHANCE, _MAX_CHANCE)
    odds = chances / (1 - chances) * ~is_hole
    return odds * np.sum(~is_hole, 0) / np.maximum(odds.sum(0), 1e-300)
