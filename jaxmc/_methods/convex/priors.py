"""What a row's features say of its factors and offset before any of its values do.

Each matrix here has a column for each factor, and a last one for the offset.
"""

from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._methods.convex.regression import Waves
from jaxmc._tables.features import Encoding, labelled_features, positions_in
from jaxmc._tables.seasons import grid_size
from jaxmc._tables.table import Table
from jaxmc._tables.timelines import Timeline, row_times


class TablePrior(NamedTuple):
    encoding: Encoding
    coefficients: np.ndarray
    ids: pd.Index  # of the fit, and the others in its table
    means: np.ndarray  # their features times the coefficients; NaN if they have none

    def of(self, ids: pd.Index, given: Any) -> np.ndarray:
        """Return the ids' prior means, from the given features or else the fit's."""
        means = np.full((len(ids), self.means.shape[1]), np.nan)
        is_new = np.ones(len(ids), bool)
        if given is not None:
            table = labelled_features("row_features", given, ids)
            at = (
                np.arange(len(ids))
                if table.index.equals(ids)
                else table.index.get_indexer(ids)
            )
            if len(ids) and (at < 0).all() and not ids.isin(self.ids).all():
                positions_in("row_features", table, ids)  # names the cause
            is_new = at < 0
            encoded = self.encoding.apply("row_features", table)
            means[~is_new] = encoded[at[~is_new]] @ self.coefficients
        at = self._positions(ids)
        means[is_new & (at >= 0)] = self.means[at[is_new & (at >= 0)]]
        if len(unknown := ids[is_new & (at < 0)]):
            warn(
                f"{len(unknown):,} of {len(ids):,} new rows, such as "
                f"{unknown[:1].tolist()[0]!r}, have no features, though the model uses "
                "them. Give them as row_features (--row-features)."
            )
        return means

    def _positions(self, ids: pd.Index) -> np.ndarray:
        if self.ids[: len(ids)].equals(ids):
            return np.arange(len(ids))
        return (
            self.ids.get_indexer(ids) if self.ids.is_unique else np.full(len(ids), -1)
        )


class OrderPrior(NamedTuple):
    """The arguments of `features.smooth`, and the λ that penalises its coefficients."""

    scale: float
    length: float
    smoothness: float
    lam: float
    calendar: str = Timeline().calendar
    step: float = Timeline().step
    seasons: np.ndarray | None = None
    column: tuple = ()  # the label of the one that holds the times, if the ids do not

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.calendar, self.step)

    def places_of(self, table: Table) -> np.ndarray:
        """Return the places of a table's rows."""
        return self.timeline.places(row_times(table, self.column))

    def waves(self, places: np.ndarray) -> Waves:
        """Return the features on a grid that holds these places."""
        # Here, since they load JAX.
        from jaxmc._numerics.backend import in_numpy
        from jaxmc._terms.blocks import waves

        periods = () if self.seasons is None else self.seasons[:, 0].tolist()
        numbers: Any = self.length, self.scale, self.smoothness, self.seasons
        with in_numpy():
            block = waves(grid_size(places, periods), *numbers)
        products = (in_numpy()(x) for x in (block.matmul, block.rmatmul))
        return Waves(np.asarray(block.amplitudes), *cast(Any, products))


class RowPrior(NamedTuple):
    """A row's prior mean is that of an unknown row, plus a term for each part."""

    table: TablePrior | None = None
    pattern: np.ndarray | None = None  # the coefficient of each column
    order: OrderPrior | None = None
