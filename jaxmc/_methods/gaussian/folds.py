"""The rows on which the candidates compete, and their division into folds."""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.held_out import HeldOut, hold_out

# More folds fit more like the final model, and each takes as long as it. Small tables
# lose the most by a fold, and pay the least.
FOLDS, _FOLDS_IF_SMALL, _SMALL_ROWS = 5, 10, 50
# In units of `_row_cost`. Beyond the first, only some of the folds are fitted; beyond
# the second, only a sample of the rows. More of either would gain a little accuracy.
_WORK_OF_ALL_FOLDS, _WORK_OF_SAMPLE = 1.5e6, 3e6
# The sample's bounds: rows for each column, and rows in all.
_MIN_ROWS_PER_COLUMN, _MAX_ROWS = 20, 20_000
# Holes lie in runs if one follows another this much more often than by chance. Then the
# folds are stretches of rows, each fold this many. Fewer are a harder test.
_MIN_PERSISTENCE, _STRETCHES = 0.5, 2


class Folds(NamedTuple):
    table: np.ndarray
    is_trained: np.ndarray  # the rows of each fold's fit, and lastly all rows
    held_out: HeldOut


def _row_cost(table: np.ndarray) -> float:
    """Proportional to the time that conditioning takes, up to some hundred holes."""
    return np.mean((np.isnan(table).sum(1) + 3) ** 2) + table.shape[1] ** 2 / 30


def sample_rows(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows that are not empty. Those with a seldom observed column come first."""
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
    used = count
    if count is None:
        count = _FOLDS_IF_SMALL if len(table) < _SMALL_ROWS else FOLDS
        used = round(count * _WORK_OF_ALL_FOLDS / (len(table) * _row_cost(table)))
    count = min(count, len(table))
    used = min(max(used or 1, 1), count)
    labels = _labels(np.isnan(table), count, rng)
    labels[labels >= used] = -1
    held_out = hold_out(table, labels, scored, rng)
    return Folds(table, labels != np.arange(used + 1)[:, None], held_out)


def _labels(is_hole: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold."""
    size, shares = len(is_hole), is_hole.mean(0)
    # The edges of columns that are mostly empty say nothing of how the rows drift.
    holes = is_hole[:, shares < 0.5]
    changes, by_chance = np.sum(holes[1:] != holes[:-1]), 2 * size * holes.var(0).sum()
    if changes < (1 - _MIN_PERSISTENCE) * by_chance and size >= _STRETCHES * count:
        return np.arange(size) * (_STRETCHES * count) // size % count
    # Dealt out in the order of their rarest columns, so that every fold has its share.
    rarest, labels = np.where(is_hole, 0, shares).max(1), np.empty(size, int)
    labels[np.lexsort((rng.random(size), -rarest))] = np.arange(size) % count
    return labels
