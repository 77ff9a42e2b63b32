"""Each row's best unseen columns."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jaxmc._host import memory
from jaxmc._methods.base import Fitted, Rows
from jaxmc._numerics.checks import concrete_real, static_count
from jaxmc._ranking.liking import Liking, liking_from_estimates
from jaxmc._ranking.picks import ChoiceModel, fit_choice, highest
from jaxmc._tables.ids import as_ids

# Cells that are scored at once: memory, for fewer Python calls.
_CHUNK = 2**21


class Ranked(NamedTuple):
    """The parts of a model that a ranking needs."""

    fitted: Fitted
    rows: Rows
    observed: np.ndarray  # row · number of columns + column, ascending
    liking: Liking | None


class LazyChoice:
    """What ranking by choice needs. It is fitted once, and only if it is asked for."""

    _state: Ranked | None = None

    def of(self, state: Ranked) -> "LazyChoice":
        """Keep to the first state, so that adding rows fits nothing anew."""
        self._state = self._state or state
        return self

    @functools.cached_property
    def fitted(self) -> tuple[ChoiceModel, Liking]:
        state = self._state
        assert state is not None
        cells = np.divmod(state.observed, len(state.fitted.cols.ids))
        liking = state.liking or liking_from_estimates(
            state.fitted.standardised(state.rows, *cells)
        )
        return fit_choice(pattern_of(state)), liking


def pattern_of(state: Ranked) -> csr_array:
    """Return a matrix with ones at the observed cells."""
    return _pattern_rows(state, np.arange(len(state.rows.axis.ids)))


def top_k(
    state: Ranked,
    row_ids: Any,
    k: int,
    min_count: int,
    choice: tuple[ChoiceModel, Liking] | None,
) -> pd.DataFrame:
    """By estimate or, with ``choice``, by the chance of a pick that is liked."""
    wanted = as_ids("row_ids", row_ids)
    rows = state.rows.axis.positions("row", wanted)
    concrete_real("min_count", min_count)
    j = np.flatnonzero(state.fitted.cols.counts[:-1] >= min_count)
    k = min(static_count("k", k), len(j))
    memory.require(64 * len(rows) * k, "That list", "Ask for fewer rows at a time.")
    best = np.zeros((len(rows), k), int)
    estimates, scores = np.zeros((2, len(rows), k))
    step = _CHUNK // len(state.fitted.cols.counts) + 1
    for start in range(0, len(rows) if k else 0, step):
        part = slice(start, start + step)
        best[part], estimates[part], scores[part] = _best(
            state, rows[part], j, k, choice
        )
    which, place = np.nonzero(is_unseen := scores > -np.inf)
    columns = {"row": wanted[which], "place": place + 1}
    columns["column"] = state.fitted.cols.ids[best[is_unseen]]
    columns["prediction"] = state.fitted.domain.valid(estimates, best)[is_unseen]
    if choice is not None:
        columns["score"] = scores[is_unseen]
    return pd.DataFrame(columns)


def _best(
    state: Ranked,
    i: np.ndarray,
    j: np.ndarray,
    k: int,
    choice: tuple[ChoiceModel, Liking] | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns, unclipped estimates and scores. Seen cells come last, and score −∞."""
    seen = _pattern_rows(state, i)
    standardised = state.fitted.standardised(state.rows, i[:, None], j)
    scores = estimates = state.fitted.on_data_scale(standardised, j)
    if choice is not None:
        picking, liking = choice
        scores = picking.scores(seen)[:, j] * liking.chance(standardised)
    scores = np.where(seen.astype(bool).toarray()[:, j], -np.inf, scores)
    top = highest(scores, k) if choice is None else _untied(scores, estimates, k)
    return (
        j[top],
        np.take_along_axis(estimates, top, 1),
        np.take_along_axis(scores, top, 1),
    )


def _untied(scores: np.ndarray, estimates: np.ndarray, k: int) -> np.ndarray:
    """`highest`, where estimates break the ties, also those for the last place."""
    last = np.partition(scores, -k, axis=1)[:, [-k]]
    claims = np.where(
        scores == last, estimates, np.where(scores > last, np.inf, -np.inf)
    )
    top = highest(claims, k)
    keys = [-np.take_along_axis(x, top, 1) for x in (estimates, scores)]
    return np.take_along_axis(top, np.lexsort(keys), 1)


def _pattern_rows(state: Ranked, i: np.ndarray) -> csr_array:
    """No key is negative, so the position −1 gets an empty row."""
    width = len(state.fitted.cols.ids)
    first, end = np.searchsorted(
        state.observed, np.stack([i, i + 1]).astype(np.int64) * width
    )
    starts = np.r_[0, np.cumsum(end - first)]
    at = np.arange(starts[-1]) + np.repeat(first - starts[:-1], end - first)
    ones = np.ones(len(at), np.float32)
    return csr_array((ones, state.observed[at] % width, starts), (len(i), width))
