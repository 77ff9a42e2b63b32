"""Each row's best unseen columns.

Observed cells come as ascending keys: row · number of columns + column.
"""

import dataclasses

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jaxmc._host import memory
from jaxmc._methods.base import Fitted, Rows
from jaxmc._numerics.checks import concrete_real, static_count
from jaxmc._ranking.liking import Liking
from jaxmc._ranking.picks import ChoiceModel, fit_choice, highest
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import are_on_one_scale

# Cells that are scored at once: memory, for fewer Python calls.
_CHUNK = 2**21


def default_order(entries: Entries, is_table: bool) -> str:
    """Return "choice" for ratings and clicks, and "estimate" for other tables."""
    return "choice" if not is_table or are_on_one_scale(entries) else "estimate"


@dataclasses.dataclass(eq=False)
class LazyChoice:
    """The `ChoiceModel` of a fit's own rows, fitted when it is first wanted."""

    observed: np.ndarray
    shape: tuple[int, int]
    model: ChoiceModel | None = None

    def get(self) -> ChoiceModel:
        height, width = self.shape
        if self.model is None and not height:
            raise ValueError(
                "The order by choice is learnt from the rows of the fit, but the model "
                'was saved without them. Use by="estimate", or save it with rows=True '
                "(--save-rows)."
            )
        if self.model is None:
            self.model = fit_choice(_pattern(self.observed, width, np.arange(height)))
        return self.model


def top_k(
    fitted: Fitted,
    rows: Rows,
    observed: np.ndarray,
    wanted: pd.Index,
    k: int,
    min_count: int,
    choice: tuple[ChoiceModel, Liking] | None,
) -> pd.DataFrame:
    """Rank by estimate or, with ``choice``, by the chance of a pick that is liked."""
    positions, width = rows.axis.positions("row", wanted), len(fitted.cols.ids)
    concrete_real("min_count", min_count)
    j = np.flatnonzero(fitted.cols.counts[:-1] >= min_count)
    k = min(static_count("k", k), len(j))
    memory.require(64 * len(wanted) * k, "That list", "Ask for fewer rows at a time.")

    def ranked(i: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return these rows' best columns and their scores, which are −∞ if seen."""
        seen = _pattern(observed, width, i)
        standardised = fitted.standardised(rows, i[:, None], j)
        scores = means = fitted.on_data_scale(standardised, j)
        if choice is not None:
            picking, liking = choice
            scores = picking.scores(seen)[:, j] * liking.chance(standardised)
        scores = np.where(seen.astype(bool).toarray()[:, j], -np.inf, scores)
        top = highest(scores, k) if choice is None else _untied(scores, means, k)
        return j[top], np.take_along_axis(scores, top, 1)

    best, scores = np.zeros((len(wanted), k), int), np.zeros((len(wanted), k))
    step = _CHUNK // (width + 1) + 1
    for start in range(0, len(wanted) if k else 0, step):
        part = slice(start, start + step)
        best[part], scores[part] = ranked(positions[part])
    which, place = np.nonzero(scores > -np.inf)
    i, best = positions[which], best[which, place]
    columns = {
        "row": wanted[which],
        "place": place + 1,
        "column": fitted.cols.ids[best],
        "prediction": fitted.domain.valid(fitted.estimate(rows, i, best), best),
    }
    if choice is not None:
        columns["score"] = scores[which, place]
    return pd.DataFrame(columns)


def _untied(scores: np.ndarray, estimates: np.ndarray, k: int) -> np.ndarray:
    """Return the positions of each row's k highest scores. Estimates break all ties."""
    last = np.partition(scores, -k, axis=1)[:, [-k]]
    claims = np.where(
        scores == last, estimates, np.where(scores > last, np.inf, -np.inf)
    )
    top = highest(claims, k)
    keys = [-np.take_along_axis(x, top, 1) for x in (estimates, scores)]
    return np.take_along_axis(top, np.lexsort(keys), 1)


def _pattern(observed: np.ndarray, width: int, i: np.ndarray) -> csr_array:
    """Return rows with ones at their observed cells. Position −1 gets an empty row."""
    first, end = np.searchsorted(
        observed, np.stack([i, i + 1]).astype(np.int64) * width
    )
    starts = np.r_[0, np.cumsum(end - first)]
    at = np.arange(starts[-1]) + np.repeat(first - starts[:-1], end - first)
    ones = np.ones(len(at), np.float32)
    return csr_array((ones, observed[at] % width, starts), (len(i), width))
