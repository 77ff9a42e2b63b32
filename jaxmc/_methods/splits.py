"""The ways to divide entries or rows at random, for tests on held-out data."""

import numpy as np

from jaxmc._methods.gaps import Runs
from jaxmc._tables.entries import Entries

# The share that one split hides. More give a steadier measure, of a fit that is less
# like the final one.
_HIDDEN_SHARE = 0.2
# Holes lie in runs if one follows another this much more often than by chance. Then the
# folds are stretches of rows, each fold this many. Fewer are a harder test.
_MIN_PERSISTENCE, _STRETCHES = 0.5, 2


def hide(shape: int | tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return a mask that hides each item with a chance of one in five."""
    return rng.random(shape) < _HIDDEN_SHARE


def deal(count: int, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return a fold for each of ``count`` items. The folds' sizes differ by 0 or 1."""
    return rng.permutation(count) % folds


def deal_rows(is_hole: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return a fold for each row of a table, in stretches if its holes lie in runs."""
    size, shares = len(is_hole), is_hole.mean(0)
    # The edges of columns that are mostly empty say nothing of how the rows drift.
    holes = is_hole[:, shares < 0.5]
    changes, by_chance = np.sum(holes[1:] != holes[:-1]), 2 * size * holes.var(0).sum()
    if changes < (1 - _MIN_PERSISTENCE) * by_chance and size >= _STRETCHES * folds:
        return np.arange(size) * (_STRETCHES * folds) // size % folds
    # Dealt out in the order of their rarest columns, so that every fold has its share.
    rarest, labels = np.where(is_hole, 0, shares).max(1), np.empty(size, int)
    labels[np.lexsort((rng.random(size), -rarest))] = np.arange(size) % folds
    return labels


def deal_entries(
    entries: Entries,
    folds: int,
    rng: np.random.Generator,
    whole_axes: list[int],
    ordered_axis: int | None,
    runs: Runs | None = None,
) -> np.ndarray:
    """Return a fold for each entry. Half of the lines of ``whole_axes`` stay whole.

    Along ``ordered_axis`` those lines go in stretches as long as the typical empty one.
    The other entries go one by one, or in pieces like the ``runs``.
    """
    labels = deal(len(entries.values), folds, rng)
    if runs is not None:
        pieces = runs.deal(entries, folds, rng)
        labels = pieces if len(np.unique(pieces)) == folds else labels
    for axis in whole_axes:
        counts = entries.counts()[axis]
        length = _stretch(counts, folds) if ordered_axis == axis else 1
        groups = (np.cumsum(counts > 0) - 1) // length
        drawn = deal(groups[-1] + 1, 2 * folds, rng)[groups[entries[axis]]]
        labels = np.where(drawn % 2 == 0, drawn // 2, labels)
    return labels


def _stretch(counts: np.ndarray, folds: int) -> int:
    """Return the median run of empty lines, or less so that each fold gets one."""
    edges = np.flatnonzero(np.diff(np.r_[0, counts == 0, 0]))
    longest = np.count_nonzero(counts) // (2 * folds)
    return max(int(min(np.median(edges[1::2] - edges[::2]), longest)), 1)
