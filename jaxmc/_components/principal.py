"""The principal components that stand above the noise, by position and by id."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._components.search import quick_limit, separate
from jaxmc._host.threads import one_thread
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling


class Signal(NamedTuple):
    """The noise level and the principal components, in standardised units.

    The arrays have a line for each row or column of the fit, NaN if it took no part.
    """

    noise: float
    ids: pd.Index  # of the rows of the fit, which `Model.with_rows` leaves as they are
    scores: np.ndarray
    loadings: np.ndarray
    means: np.ndarray
    column_noise: np.ndarray  # each in the unit of its data
    spread: float  # the root of the columns' summed variances
    is_cut: bool  # whether the search ended early, so that the noise is only a bound
    variances: np.ndarray | None = None  # of the scores, if those have been dropped

    def noiseless_share(
        self,
        deviations: np.ndarray,
        cols: np.ndarray,
        counts: tuple[np.ndarray, np.ndarray],
    ) -> np.ndarray:
        """Return the share of cells' errors, in standard deviations, that is not noise.

        The difference of two estimated variances is unsteady. So it counts as at least
        the variance of least squares in a row and a column with these counts.
        """
        levels = np.append(self.column_noise, 0)
        noise = (
            np.nan_to_num(levels[np.minimum(cols, len(levels) - 1)] / deviations) ** 2
        )
        least = (self.loadings.shape[1] + 1) * sum(1 / (x + 1) for x in counts)
        return np.sqrt(np.minimum(np.maximum(1 - noise, noise * least), 1))

    def without_rows(self) -> "Signal":
        """Drop the rows' ids and scores, and keep the scores' variances."""
        if self.variances is not None:
            return self
        variances = np.nanvar(self.scores, axis=0)
        return self._replace(
            ids=self.ids[:0], scores=self.scores[:0], variances=variances
        )


class LazySignal:
    """A `Signal` or the reason why there is none, found when it is first wanted."""

    def __init__(self, source: Signal | str | Callable[[bool], Signal | str]) -> None:
        self._source = source

    def get(self, is_quick: bool = False) -> Signal | str:
        """Return the signal. A quick search may end early, and is then not kept."""
        if not callable(source := self._source):
            return source
        found = source(is_quick)
        if not is_quick or isinstance(found, str) or not found.is_cut:
            self._source = found
        return found

    def __reduce__(self) -> tuple:
        """Pickle the result, and not the data."""
        return LazySignal, (self.get(),)


class Components(NamedTuple):
    """Principal components, the largest first. Without its noise, cell (i, j) is near

    ``means[j] + scales[j] * (scores.loc[i] @ loadings.loc[j])``.

    A row or column without an observation has NaN.

    Attributes:
        scores: For each row. Their columns have mean 0, and are orthogonal.
        loadings: For each column. Their columns are orthonormal.
        variances: Those of the scores.
        shares: Those over the summed variances of the columns, noise included.
        means, scales: Of each column. The scales are 1 unless the fit was ``scaled``.
        noise: Each column's noise level, in its own unit. They differ only if the fit
            was ``scaled``.

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> model.components().shares.round(2).tolist()
        [1.0]
    """

    scores: pd.DataFrame
    loadings: pd.DataFrame
    variances: pd.Series
    shares: pd.Series
    means: pd.Series
    scales: pd.Series
    noise: pd.Series


def lazy_signal(
    entries: Entries, scaling: ColumnScaling, scaled: bool, loss: str
) -> LazySignal:
    """Prepare the search for the components. Weights count as inverse variances.

    Columns that are ``scaled`` have no unit in common, so each has its own noise level.
    """
    if loss != "squared":
        return LazySignal(f"the {loss} loss has no single noise level")
    return LazySignal(functools.partial(_signal, entries, scaling, scaled))


@one_thread()
def _signal(
    entries: Entries, scaling: ColumnScaling, scaled: bool, is_quick: bool
) -> Signal | str:
    """Search for the components of the entries, or return why there are none."""
    used = scaling.standardised(entries)
    has_row, has_col = (counts > 0 for counts in used.counts())
    found = len(used.values) and separate(
        used._replace(
            rows=has_row.cumsum()[used.rows] - 1,
            cols=has_col.cumsum()[used.cols] - 1,
            row_ids=used.row_ids[has_row],
            col_ids=used.col_ids[has_col],
        ),
        not scaled,
        quick_limit((has_row.sum(), has_col.sum())) if is_quick else np.inf,
    )
    if not found:
        return "there are too few entries to tell it from the signal"
    centre = found.left.mean(0)
    (left, first), (right, second) = map(
        np.linalg.qr, (found.left - centre, found.right)
    )
    u, values, vt = np.linalg.svd(first @ second.T)
    scores, loadings = left @ u * values, right @ vt.T
    signs = np.sign(loadings[np.abs(loadings).argmax(0), np.arange(len(values))])
    # A constant column has no part in any component.
    absent = np.where(entries.counts()[1] * (scaling.scale[:-1] == 0), 0, np.nan)
    signal = Signal(
        found.noise,
        entries.row_ids,
        np.full((len(has_row), len(values)), np.nan),
        np.outer(absent, np.ones(len(values))),
        absent.copy(),
        absent.copy(),
        found.spread,
        found.is_cut,
    )
    signal.scores[has_row], signal.loadings[has_col] = signs * scores, signs * loadings
    signal.means[has_col] = found.means + found.right @ centre
    signal.column_noise[has_col] = found.levels * scaling.scale[:-1][has_col]
    return signal


def labelled(signal: Signal, columns: pd.Index, scaling: ColumnScaling) -> Components:
    """Return a signal by id, with its means in the units of the data."""
    names = pd.RangeIndex(1, signal.scores.shape[1] + 1, name="component")
    scores = pd.DataFrame(signal.scores, signal.ids, names, copy=True)
    centre, scale = scaling.centre[:-1], scaling.scale[:-1]
    variances, shares = scores.var(ddof=0), (scores / signal.spread).var(ddof=0)
    if signal.variances is not None:
        variances = pd.Series(signal.variances, names)
        shares = variances / signal.spread**2
    return Components(
        scores,
        pd.DataFrame(signal.loadings, columns, names, copy=True),
        variances,
        shares,
        pd.Series(centre + scale * signal.means, columns),
        pd.Series(scale, columns, copy=True),
        pd.Series(signal.column_noise, columns, copy=True),
    )
