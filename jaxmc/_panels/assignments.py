"""Who is treated when: in fact, in placebos, and with the start dated back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmc._panels.panel import Panel, estimable


class Block(NamedTuple):
    """Treated cells that one fit estimates: some units, over consecutive periods."""

    rows: np.ndarray
    cols: np.ndarray


class Assignment(NamedTuple):
    treated: np.ndarray  # the cells to estimate
    hidden: np.ndarray  # those, and all that are treated in fact
    scored: np.ndarray  # the cells of treated units with an outcome and an estimate
    blocks: list[Block]


def assignment(panel: Panel, treated: np.ndarray, is_by_cell: bool) -> Assignment:
    """Return the assignment that treats these cells, and group them into blocks.

    A block is a spell of the units with one history of treatment, or else one cell.
    """
    hidden, rows = treated | panel.treated, np.flatnonzero(treated.any(axis=1))
    scored = panel.observed & estimable(panel.observed & ~hidden)
    scored &= (treated & scored).any(axis=1)[:, None] & (treated | ~hidden)
    if is_by_cell:
        cells = np.argwhere(treated & scored)
        return Assignment(treated, hidden, scored, [Block(*x[:, None]) for x in cells])
    histories, cohorts = np.unique(treated[rows], axis=0, return_inverse=True)
    blocks = []
    for k, cols in enumerate(map(np.flatnonzero, histories)):
        spells = np.split(cols, np.flatnonzero(np.diff(cols) > 1) + 1)
        blocks += [Block(rows[cohorts.ravel() == k], spell) for spell in spells]
    blocks = [x for x in blocks if scored[np.ix_(*x)].any()]
    return Assignment(treated, hidden, scored, blocks)


def controls(panel: Panel) -> np.ndarray:
    """Return the units that are never treated, and have outcomes to compare."""
    is_compared = panel.observed[:, panel.treated.any(axis=0)].any(axis=1)
    return np.flatnonzero(~panel.treated.any(axis=1) & is_compared)


def placebos(
    panel: Panel, count: int, rng: np.random.Generator, is_by_cell: bool
) -> Iterator[Assignment]:
    """Yield assignments that give controls, in turn, the treated units' histories."""
    histories = panel.treated[panel.treated.any(axis=1)]
    units, turns = controls(panel), list[int]()
    size = min(len(histories), len(units) // 2)  # at least half stay untreated
    if size == 1 and len(np.unique(histories, axis=0)) == 1:
        count = min(count, len(units))  # further ones would be repeats
    for _ in range(count if size else 0):
        turns = turns if len(turns) >= size else rng.permutation(units).tolist()
        treated = np.zeros_like(panel.treated)
        treated[turns[:size]], turns = rng.permutation(histories)[:size], turns[size:]
        if (placebo := assignment(panel, treated, is_by_cell)).blocks:
            yield placebo


def backdated(panel: Panel, is_by_cell: bool) -> Assignment:
    """Return the assignment that treats the last periods before each unit's start.

    They are as many as its treatment lasts, and at most about a third of those before.
    """
    starts, lengths = panel.treated.argmax(axis=1), panel.treated.sum(axis=1)
    before = starts[:, None] - np.arange(len(panel.times))
    reach = np.minimum(lengths, (starts + 1) // 3)
    return assignment(panel, (before > 0) & (before <= reach[:, None]), is_by_cell)


def event_times(panel: Panel, treated: np.ndarray) -> np.ndarray:
    """Return the periods since a cell's spell began, or until the first; else NaN."""
    begins = treated & ~np.pad(treated, ((0, 0), (1, 0)))[:, :-1]
    latest = np.maximum.accumulate(np.where(begins, panel.places, -1), axis=1)
    first = panel.places[treated.argmax(axis=1), None]
    is_before = (latest < 0) & treated.any(axis=1, keepdims=True)
    since = panel.places - np.where(is_before, first, latest)
    return np.where(treated | is_before, since, np.nan)
