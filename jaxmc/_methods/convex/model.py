"""A model by the convex method, and new rows solved against its columns' factors.

At the optimum, λ‖RXC‖* is ½λ(‖RA‖² + ‖CB‖²) with X = ABᵀ. So each row of A, with its
offset, solves a ridge regression on B, around the mean that its features give it. A
training row gets its own fit back.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._methods.axes import NO_BLOCK, make_axis
from jaxmc._methods.base import NO_ROW_FEATURES, Fitted, NewRows, Rows, digest
from jaxmc._methods.convex import forecast
from jaxmc._methods.convex.priors import OrderPrior, RowPrior
from jaxmc._methods.convex.regression import Regression
from jaxmc._methods.convex.short_rows import ShortRows
from jaxmc._methods.gaps import distances
from jaxmc._methods.pattern import pattern_features
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling

# Reweighting ends at a smaller move, in logits, log rates or Huber's δ. That loss gains
# a digit in a few steps, and the others converge quadratically.
_TOL, _MAX_STEPS = 1e-7, 500
# A logit or a log rate moves at most this far in a step. More would reach large counts
# sooner, but can overshoot without end.
_MAX_MOVE = 1.5
# Entries whose factors are gathered at once: memory, for fewer Python calls.
_CHUNK = 2**15


class RowPenalty(NamedTuple):
    """A row with c entries has λR² = intercept + slope · c."""

    intercept: float
    slope: float
    offset_variance: float  # 1 / γ; zero where there are no offsets


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Convex(Fitted):
    penalty: RowPenalty
    prior: RowPrior = RowPrior()
    short_rows: ShortRows | None = None  # ordered rows have their neighbours instead
    col_order: OrderPrior | None = None

    @one_thread()
    def solve(self, new: NewRows, known: Rows) -> Rows:
        prior, ids = self.prior, new.entries.row_ids
        if new.features is not None and prior.table is None:
            raise ValueError(NO_ROW_FEATURES)
        self.loss.check(new.entries)
        places = prior.order and prior.order.places_of(new.table)
        # Ordered rows are solved together, which can take as long as their fit.
        is_own = new.features is None and ids.equals(known.axis.ids)
        if is_own and known.digest == ordered_digest(new.entries, places) != b"":
            return known
        entries, counts, blocks = self.placed(new.entries)
        standard = self.scaling.standardised(entries)

        unknown = np.append(known.axis.factors[-1], known.axis.offsets[-1])
        means = np.tile(unknown, (len(ids), 1))
        is_described = np.full(len(ids), prior.order is not None and counts.any())
        if prior.table is not None:
            from_table = prior.table.of(ids, new.features)
            is_described |= ~np.isnan(from_table[:, -1])
            means += np.nan_to_num(from_table)
        if prior.pattern is not None:
            means += pattern_features(standard, 0) @ prior.pattern
        if (short := self.short_rows) is not None:
            means += np.outer(short.share(standard.counts()[0]), short.shift)
        solved = means
        if len(standard.values):
            solved = _reweighted(standard, self, means, places)
        blocks = np.where(is_described & (blocks == NO_BLOCK), 0, blocks)
        axis = make_axis(ids, np.vstack([solved, unknown]), counts, blocks)
        return Rows(axis, places=places)

    def estimate(self, rows: Rows, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        means = self.on_data_scale(self.standardised(rows, i, j), j)
        if not self.domain.is_soft.any():
            return self.domain.clip(means, j)
        spreads = self.calibration.spread((rows.axis.counts[i], self.cols.counts[j]))
        return self.domain.bent(means, self.scaling.scale[j] * spreads, j)

    def interval(
        self,
        rows: Rows,
        i: np.ndarray,
        j: np.ndarray,
        middle: np.ndarray,
        level: float,
        observed: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        seen = np.divmod(observed, len(self.cols.ids))
        spread = np.sqrt(self.loss.variance(middle)) * self.widening(rows, seen, i, j)
        width = self.half_width(rows, i, j, level, spread)
        width = width * np.where(self.scaling.scale[j] > 0, self.scaling.scale[j], 1)
        return middle - width, middle + width

    def widening(
        self,
        rows: Rows,
        seen: tuple[np.ndarray, np.ndarray],
        i: np.ndarray,
        j: np.ndarray,
    ) -> np.ndarray | float:
        """Return the factor of each cell's error, for its distance from seen cells."""
        if (widening := self.calibration.widening) is None:
            return 1.0
        axis = int(widening.along)
        places = np.append(self.places(axis, rows), 0)
        known, wanted = ((x[1 - axis], places[x[axis]]) for x in (seen, (i, j)))
        return widening.of(distances(known, wanted))

    def places(self, axis: int, rows: Rows) -> np.ndarray:
        ids = (rows.axis, self.cols)[axis].ids
        if (order := (self.prior.order, self.col_order)[axis]) is None:
            return np.arange(len(ids))
        return order.timeline.places(ids) if rows.places is None else rows.places

    def with_times(
        self, rows: Rows, row_ids: pd.Index, col_ids: pd.Index
    ) -> tuple[Self, Rows]:
        order = self.prior.order
        if order and (found := forecast.with_times(rows.axis, order, row_ids)):
            return self, Rows(found[0], places=found[1])
        order = self.col_order
        if not (order and (found := forecast.with_times(self.cols, order, col_ids))):
            return self, rows
        like = np.minimum(np.arange(len(found[0].counts)), len(self.cols.ids))
        return dataclasses.replace(
            self,
            cols=found[0],
            scaling=ColumnScaling(*(x[like] for x in self.scaling)),
            domain=self.domain.take(like),
        ), rows._replace(places=found[1])

    @property
    def orders_rows(self) -> bool:
        return self.prior.order is not None

    def with_ids(self, respelled: Callable[[Any], Any]) -> Self:
        model = super().with_ids(respelled)
        if (table := self.prior.table) is None:
            return model
        table = table._replace(ids=table.ids.map(respelled))
        return dataclasses.replace(model, prior=self.prior._replace(table=table))

    def without_rows(self) -> Self:
        """Return the model without the ids and the features of the fit's rows."""
        if (table := self.prior.table) is None:
            return self
        table = table._replace(ids=table.ids[:0], means=table.means[:0])
        return dataclasses.replace(self, prior=self.prior._replace(table=table))


class ConvexReplicate(NamedTuple):
    """A refit under the weights of a Bayesian bootstrap, with the fit's calibration."""

    model: Convex
    rows: Rows

    def draw(
        self, new: NewRows, rows: Rows, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the loss's noise if it is a likelihood, and else held-out errors."""
        model, rows = self.model, self.model.solve(new, self.rows)
        i, j = np.arange(len(rows.axis.ids))[:, None], np.arange(len(model.cols.counts))
        means, no_levels = np.nan_to_num(model.estimate(rows, i, j)), model.levels(new)
        if model.loss.name == "logistic":
            return (rng.random(means.shape) < means).astype(float), no_levels
        if model.loss.name == "poisson":
            return rng.poisson(means).astype(float), no_levels
        if (widening := model.calibration.widening) is None:
            noise = rng.standard_normal(means.shape)
        else:
            axis = int(widening.along)
            places = model.places(axis, rows)
            noise = widening.noise(places, means.shape, rng)
        factors = model.widening(rows, new.entries[:2], i, j)
        return model.with_held_out_errors(rows, i, j, means, noise, factors), no_levels


def ordered_digest(entries: Entries, places: np.ndarray | None) -> bytes:
    """Return the digest of rows at these places, if they have any."""
    cells = (x.astype(float) for x in entries[:3])
    return b"" if places is None else digest(places, *cells)


def _reweighted(
    entries: Entries, model: Convex, means: np.ndarray, places: np.ndarray | None
) -> np.ndarray:
    """Solve the rows by reweighted least squares. For squares, one step is exact."""
    loss, cols = model.loss, model.cols
    design = np.column_stack([cols.factors, np.ones(len(cols.factors))])

    def products(x: np.ndarray) -> np.ndarray:
        parts = np.array_split(
            np.stack(entries[:2]), len(entries.rows) // _CHUNK + 1, 1
        )
        return np.concatenate([np.vecdot(x[i], design[j]) for i, j in parts])

    estimates = at_means = products(means) + cols.offsets[entries.cols]
    given, x = 1 if entries.weights is None else entries.weights, means
    unit = loss.unit_of_steps(entries.values)
    for _ in range(_MAX_STEPS):
        weights, targets = loss.linearised(estimates, entries.values)
        working = entries._replace(values=targets - at_means, weights=given * weights)
        step = means + _regressed(working, design, model, places) - x
        if loss.name == "squared":
            return x + step
        moves, largest = products(step), np.zeros(len(x))
        np.maximum.at(largest, entries.rows, np.abs(moves))
        share = _MAX_MOVE / np.maximum(largest * loss.has_link, _MAX_MOVE)
        x, estimates = (
            x + share[:, None] * step,
            estimates + share[entries.rows] * moves,
        )
        if largest.max() <= _TOL * unit:
            return x
    if largest.max() > _TOL**0.5 * unit:
        warn("Some new rows did not settle under the loss. Check them for wild values.")
    return x


def _regressed(
    entries: Entries, design: np.ndarray, model: Convex, places: np.ndarray | None
) -> np.ndarray:
    """Return each row's departure from its prior mean, by weighted ridge regression."""
    penalty, order, counts = model.penalty, model.prior.order, entries.counts()[0]
    ridges = np.where(counts > 0, penalty.intercept + penalty.slope * counts, np.inf)
    is_factor = np.arange(design.shape[1]) < design.shape[1] - 1
    variances = np.where(is_factor, 1 / ridges[:, None], penalty.offset_variance)
    if (short := model.short_rows) is not None:
        variances[:, -1] /= 1 + short.share(counts) * short.excess
    if order is None or places is None:
        return Regression(entries, design, np.sqrt(variances)).row_by_row()
    waves = order.waves(places)
    own = np.zeros((len(waves.amplitudes), design.shape[1]))
    own[places] = np.sqrt(variances)
    regression = Regression(entries._replace(rows=places[entries.rows]), design, own)
    std = np.sqrt(np.where(is_factor, 1 / order.lam, penalty.offset_variance))
    return regression.jointly(waves, std)[places]
