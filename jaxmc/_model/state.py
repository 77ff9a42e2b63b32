"""All that a model holds, and what follows from it for cells given by position.

``i`` and ``j`` are vectors of one length or, for a whole table, a column and a row.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._host.warnings import warn
from jaxmc._methods.axes import NO_BLOCK, FittedAxis
from jaxmc._methods.calibration import Calibration
from jaxmc._methods.losses import Loss
from jaxmc._methods.convex.priors import RowPrior
from jaxmc._methods.gaussian.categories import Categories
from jaxmc._methods.gaussian.model import SolvedRows, TableModel
from jaxmc._numerics.checks import static_count
from jaxmc._ranking.liking import Liking
from jaxmc._tables.domains import Grid
from jaxmc._tables.scaling import ColumnScaling

# Pairs whose factors are gathered at once: memory, for fewer Python calls.
_CHUNK = 2**15
_STATUSES = np.array(["undetermined", "filled", "observed"], object)


class RowPenalty(NamedTuple):
    """A row with c entries has λR² = intercept + slope · c."""

    intercept: float
    slope: float
    offset_variance: float  # 1 / γ; zero where there are no offsets


class State(NamedTuple):
    rows: FittedAxis
    cols: FittedAxis  # their offsets include the mean
    scaling: ColumnScaling
    penalty: RowPenalty
    calibration: Calibration
    observed: np.ndarray  # the observed cells, as ascending `keys`
    loss: Loss = Loss()
    prior: RowPrior = RowPrior()
    liking: Liking | None = None  # files of version 1 have none
    cell_weights: np.ndarray | None = None  # of the observed cells
    grid: Grid | None = None  # if the fills are to be discrete
    # Of the Gaussian method:
    table_model: TableModel | None = None
    solved: SolvedRows | None = None

    @property
    def categories(self) -> Categories:
        return Categories() if self.table_model is None else self.table_model.categories

    def keys(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return i.astype(np.int64) * len(self.cols.ids) + j

    def standardised(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The low-rank part plus the offsets."""
        left, right = self.rows.factors, self.cols.factors
        if i.ndim == 2:
            product = left[i[:, 0]] @ right[j].T
        else:
            parts = np.array_split(np.stack([i, j]), len(i) // _CHUNK + 1, axis=1)
            product = np.concatenate([np.vecdot(left[a], right[b]) for a, b in parts])
        return product + (self.rows.offsets[i] + self.cols.offsets[j])

    def unclipped(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return self.on_data_scale(self.standardised(i, j), j)

    def on_data_scale(self, standardised: np.ndarray, j: np.ndarray) -> np.ndarray:
        return self.scaling.centre[j] + self.scaling.scale[j] * self.loss.mean(
            standardised
        )

    def is_observed(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        keys = np.where((i >= 0) & (j >= 0), self.keys(i, j), -1)
        first = np.searchsorted(self.observed, keys)
        return np.searchsorted(self.observed, keys, "right") > first

    def is_determined(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        least = static_count("min_count", min_count, least=0)
        block = np.where(self.rows.counts[i] >= least, self.rows.blocks[i], NO_BLOCK)
        is_linked = (block != NO_BLOCK) & (block == self.cols.blocks[j])
        return is_linked & (self.cols.counts[j] >= least)

    def status(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        is_filled = self.is_determined(i, j, min_count)
        return _STATUSES[np.where(self.is_observed(i, j), 2, is_filled)]

    def estimate(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        """Undetermined cells are NaN or, if ``min_count`` is 0, bring a warning."""
        return self.checked(self.valid(self.continuous(i, j, min_count), j), i, j)

    def checked(self, values: np.ndarray, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The values, after a warning of any negative fill that is not expected."""
        floor = self.scaling.floor
        if floor is None or not (is_low := values < floor[j]).any():
            return values
        i, j = (np.broadcast_to(x, values.shape)[is_low] for x in (i, j))
        if (is_fill := ~self.is_observed(i, j) & (j >= 0)).any():
            lows, j = values[is_low][is_fill], j[is_fill]
            label = self.cols.ids[j[lows.argmin()] :][:1].tolist()[0]
            more = len(np.unique(j)) - 1
            warn(
                f"Column {label!r} was never negative, but gets fills as low as "
                f"{lows.min():.3g}{f' ({more:,} more get some too)' * (more > 0)}. "
                f"bounds={{{label!r}: (0, None)}} or --bounds rules them out, and "
                "bounds=None accepts them.",
                kind="negative fills",
            )
        return values

    def valid(self, values: np.ndarray, j: np.ndarray) -> np.ndarray:
        values = self.scaling.clip(values, j)
        return values if self.grid is None else self.grid.nearest(values, j)

    def continuous(self, i: np.ndarray, j: np.ndarray, min_count: int) -> np.ndarray:
        estimates = self.scaling.clip(self.unclipped(i, j), j)
        undetermined = ~self.is_determined(i, j, min_count)
        if min_count > 0:
            estimates[undetermined] = np.nan
        # Unknown ids have had a warning of their own.
        elif (cells := undetermined & (i >= 0) & (j >= 0)).any():
            row, col = (
                axis.ids[np.broadcast_to(at, cells.shape).flat[cells.argmax()]]
                for axis, at in ((self.rows, i), (self.cols, j))
            )
            warn(
                f"{cells.sum():,} cells, such as ({row}, {col}), are undetermined: "
                "their row or column is empty, or the two lie in disconnected blocks. "
                "They were filled from means and offsets; min_count=1 (--min-count 1) "
                "leaves them empty."
            )
        return estimates

    def interval(
        self, i: np.ndarray, j: np.ndarray, level: float, min_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        counts, scale = (
            (self.rows.counts[i], self.cols.counts[j]),
            self.scaling.scale[j],
        )
        is_undetermined = ~self.is_determined(i, j, 0)
        middle = self.continuous(i, j, min_count)
        spread = np.sqrt(self.loss.variance(middle))
        if self.solved is not None:
            spread = self.solved.spreads[i, j]
        width = self.calibration.half_width(level, counts, is_undetermined, spread)
        # A column without spread is its own calibration set, if it is long enough.
        constant = np.where(counts[1] >= level * (counts[1] + 1), 0, np.inf)
        width = np.where(scale > 0, width * np.where(scale > 0, scale, 1), constant)
        low, high = (self.scaling.clip(middle + x, j) for x in (-width, width))
        return (
            (low, high)
            if self.grid is None
            else self.grid.interval(low, middle, high, j)
        )
