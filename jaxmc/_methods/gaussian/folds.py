"""Folds of whole rows, and the cells in them that the candidates are scored on.

A model never sees the rows of its fold. Each scored cell is hidden in a copy of its
row, so it is estimated from as many cells as a real hole would be.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import Gaussians, condition, paired, runs
from jaxmc._methods.gaussian.mixtures import Mixture, moments
from jaxmc._methods.splits import deal_rows

# More folds fit more like the final model, and each takes as long as it. Small tables
# lose the most by a fold, and pay the least.
FOLDS, _FOLDS_IF_SMALL, _SMALL_ROWS = 5, 10, 50
# In units of `_row_cost`. Beyond the first, only some of the folds are fitted; beyond
# the second, only a sample of the rows. More of either would gain a little accuracy.
_WORK_OF_ALL_FOLDS, _WORK_OF_SAMPLE = 1.5e6, 3e6
# The sample's bounds: rows for each column, and rows in all.
_MIN_ROWS_PER_COLUMN, _MAX_ROWS = 20, 20_000
# More cells give steadier weights and intervals, and each costs as much as a row.
_MAX_CELLS = 4000
# A copy of a row hides one cell for this many columns. Hiding more would save time, but
# make the estimates worse than those of real holes.
_COLUMNS_PER_HIDDEN_CELL = 12
# Columns are scored in proportion to their holes, plus this share of the mean number.
# More would serve new rows with other holes better, and the table's own holes worse.
_EVEN_SHARE = 0.2
# A column is scarce with fewer cells than this, if another has twice as many. They are
# too few to choose its model. A higher count would overrule more columns that could.
_SCARCE_COUNT = 15
# The most that a hole's estimated chance can be, and one minus the least. Wider limits
# would follow the holes more closely, with fewer cells.
_MAX_CHANCE = 0.9


class HeldOut(NamedTuple):
    """The scored cells, and the copies of their rows in which they are hidden."""

    copies: np.ndarray  # of rows, ordered by fold
    folds: np.ndarray  # of each copy
    # For each hidden cell:
    places: np.ndarray  # its copy
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    importance: np.ndarray  # with a mean of 1, to stand for the holes

    def estimates(self, models: list[Mixture]) -> np.ndarray:
        """Return the cells' means and variances, each by the model of its fold."""
        if all(len(x.shares) == 1 for x in models):  # all folds in one pass
            parts = zip(*(x.gaussians for x in models), strict=True)
            stack = Gaussians(*map(np.concatenate, parts))
            given = condition(stack, paired(self.copies, self.folds))
            whole = np.stack([given.filled, given.variances])
        else:
            by_fold = zip(models, runs(self.folds, len(models)), strict=True)
            whole = np.hstack([moments(x, self.copies[at]) for x, (_, at) in by_fold])
        return whole[:, self.places, self.columns]

    def deviance(self, means: np.ndarray, variances: np.ndarray) -> float:
        """Return the mean deviance of the errors, as Laplace with those variances.

        A common factor of the variances is fitted, so only their ratios count.
        """
        sizes = np.abs(means - self.values) / np.sqrt(variances)
        logs = np.mean(self.importance * np.log(variances))
        return float(logs + 2 * np.log(np.mean(self.importance * sizes) + 1e-12))

    def error(self, means: np.ndarray) -> float:
        """Return the mean squared error of these estimates, weighted by importance."""
        return float(np.mean(self.importance * (means - self.values) ** 2))


class Folds(NamedTuple):
    table: np.ndarray
    is_trained: np.ndarray  # the rows of each fold's fit, and lastly all rows
    held_out: HeldOut


def sample_rows(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rows to compare the candidates on: all with values, or a sample.

    The sample favours rows in which a seldom observed column has a value.
    """
    is_observed = ~np.isnan(table)
    rows = np.flatnonzero(is_observed.any(1))
    affordable = min(_WORK_OF_SAMPLE / _row_cost(table), _MAX_ROWS)
    size = int(max(affordable, _MIN_ROWS_PER_COLUMN * table.shape[1]))
    if len(rows) <= size:
        return rows
    counts = is_observed.sum(0)
    rarest = np.argsort(counts)[is_observed[:, np.argsort(counts)].argmax(1)]
    chances = np.maximum(len(rows) / 10 / counts[rarest[rows]], 1)
    return np.sort(rows[np.argsort(rng.random(len(rows)) / chances)[:size]])


def make_folds(
    table: np.ndarray, scored: int, count: int | None, rng: np.random.Generator
) -> Folds:
    """Deal the rows into folds, and hide cells of the first ``scored`` columns.

    Without a ``count``, the table's size decides, and a large one uses only some folds.
    """
    used = count
    if count is None:
        count = _FOLDS_IF_SMALL if len(table) < _SMALL_ROWS else FOLDS
        used = round(count * _WORK_OF_ALL_FOLDS / (len(table) * _row_cost(table)))
    count = min(count, len(table))
    used = min(max(used or 1, 1), count)
    labels = deal_rows(np.isnan(table), count, rng)
    labels[labels >= used] = -1
    held_out = hold_out(table, labels, scored, rng)
    return Folds(table, labels != np.arange(used + 1)[:, None], held_out)


def is_scarce(table: np.ndarray) -> np.ndarray:
    """Return for each column whether it has too few cells to choose its own model."""
    counts = np.sum(~np.isnan(table), 0)
    return counts < min(_SCARCE_COUNT, counts.max() / 2)


def hold_out(
    table: np.ndarray, folds: np.ndarray, scored: int, rng: np.random.Generator
) -> HeldOut:
    """Choose and hide cells of the first ``scored`` columns, to stand for the holes.

    ``folds`` has each row's fold, which is negative for a row that is never held out.
    """
    is_observed = ~np.isnan(table[:, :scored])
    rows, columns = np.nonzero(is_observed & (folds >= 0)[:, None])
    holes = len(table) - is_observed.sum(0)
    scarce = is_scarce(table)[:scored]
    wanted = holes * ~scarce + _EVEN_SHARE * holes.mean() + 1e-3
    cells = np.where(scarce, len(table), np.bincount(columns, minlength=scored))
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
    """Return further cells to hide, so that copies have as many holes as real rows.

    Where holes come together, a cell that is hidden alone is too easy to estimate. So
    some copies also get the holes of a row that really lacks their column.
    """
    is_hole, width = np.isnan(table), table.shape[1]
    counts, others = is_hole.sum(0), is_hole.sum(1) - 1.0
    donors = np.append(np.nonzero(is_hole.T)[1], 0)
    starts = counts.cumsum() - counts
    picks = starts[columns] + rng.random(len(columns)) * counts[columns]
    borrowed = is_hole[donors[picks.astype(int)]] & ~np.isnan(copies)
    borrowed[np.arange(len(columns)), columns] = False
    real = others @ is_hole / np.maximum(counts, 1)
    own = (others + 1) @ ~is_hole / np.maximum(len(table) - counts, 1)
    added = np.bincount(columns, borrowed.sum(1), width)
    lacking = (real - own) * np.bincount(columns, minlength=width) * (counts > 0)
    chances = lacking / np.maximum(added, 1)
    return borrowed & (rng.random(len(columns)) < chances[columns])[:, None]


def _likeness(table: np.ndarray) -> np.ndarray:
    """Return how like each cell's row is to those that lack its column, with mean 1.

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


def _row_cost(table: np.ndarray) -> float:
    """Return the relative time to condition a row, for up to some hundred holes."""
    return np.mean((np.isnan(table).sum(1) + 3) ** 2) + table.shape[1] ** 2 / 30
