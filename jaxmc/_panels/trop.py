"""The triply robust estimator (TROP) of Athey, Imbens, Qu and Viviano (2025).

For a block it minimises Σ w (Y − α_unit − β_period − L)² + λ‖L‖* over the untreated
cells, where w falls with their distance from the block in time and between units. That
is twice the core's penalized problem with cell weights. It runs within `in_numpy`.
"""

# Here, NumPy's arrays stand wherever the core has JAX's.
# mypy: disable-error-code="arg-type, return-value"

from typing import NamedTuple

import numpy as np

from jaxmc._numerics.arrays import divide
from jaxmc._observations.compressed import CompressedEntries, compressed
from jaxmc._panels.assignments import Assignment, Block, assignment
from jaxmc._panels.panel import Panel
from jaxmc._problems.making import penalized
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.admm import ADMM
from jaxmc._solvers.stages import Effort, search_caps, solve_unpadded
from jaxmc._terms.offsets import fit_offsets

# Above λ_max for data of any likely range, over their `Frame.scale`.
NO_LOW_RANK = 1e12
# Of the largest outcome.
_ROUNDING = 1e-11
# A unit's or a period's weight falls by at most this exponent. Beyond, a far outlier or
# a long gap would leave a level without any weight.
_MAX_FALL = 25.0
# Over the weight of the last period before a block. A ridge that followed a line with
# less weight than this would keep the gap from its tolerance.
_LEAST_TOTAL = 1e-2
# The exponent at the last period before a block. The weights' squares must be floats.
_MAX_EDGE = 200.0
# For placebos, whose solves then err by about a hundredth of the noise.
ROUGH = Effort(np.float64(5e-4), np.int32(1000), is_rough=np.True_)
PROVED = Effort(np.float64(1e-8), np.int32(20_000))


class Kernel(NamedTuple):
    """TROP's hyperparameters, in the units of the data."""

    lam: float
    time_decay: float
    unit_decay: float


class Frame(NamedTuple):
    """What all fits to a panel share."""

    panel: Panel
    levels: np.ndarray  # the two-way fit, which the free offsets would take out anyway
    scale: float  # of the rest's changes from one period to the next
    is_by_cell: bool
    length: float  # of a treatment, on average over the units, in periods

    @property
    def reach(self) -> float:
        """The lag of the last period before a block."""
        return self.length / 2 + 1


def frame(panel: Panel, is_by_cell: bool) -> Frame:
    known = panel.observed & ~panel.treated
    levels = np.zeros(known.shape)
    for _ in range(2):  # the second takes what the ridge has left
        obs = entries(panel.outcome - levels, known)
        mean, row, col = fit_offsets(obs, np.full(2, 1e-7))
        levels = levels + mean + row[:, None] + col
    rest = np.where(known, panel.outcome - levels, np.nan)
    rounding = _ROUNDING * np.abs(panel.outcome[known]).max()
    if np.nanmax(np.abs(rest)) <= rounding:  # no gap could be proved on that alone
        levels = np.where(known, panel.outcome, levels)
    changes = np.diff(rest)
    changes = rest if np.isnan(changes).all() else changes
    scale = max(np.sqrt(np.nanmean(changes**2)), rounding)
    spells = assignment(panel, panel.treated, False).blocks
    spans, sizes = [_span(panel, x) for x in spells], [len(x.rows) for x in spells]
    length = float(np.average(spans, weights=sizes))
    return Frame(panel, levels, float(scale) or 1.0, is_by_cell, length)


def entries(values: np.ndarray, cells: np.ndarray) -> CompressedEntries:
    """Return these cells of a matrix as observations, in the order of the mask."""
    rows, cols = np.nonzero(cells)
    return compressed(rows, cols, values[cells], cells.shape)[0]


def _span(panel: Panel, block: Block) -> float:
    return float(panel.places[block.cols[-1]] - panel.places[block.cols[0]] + 1)


class BlockFit:
    """The fit for one block, as a function of the kernel."""

    def __init__(self, frame: Frame, given: Assignment, block: Block) -> None:
        panel, self.frame, self.block = frame.panel, frame, block
        self.hidden, self.known = given.hidden, panel.observed & ~given.hidden
        self.values = (panel.outcome - frame.levels) / frame.scale
        self.obs = entries(self.values, self.known)
        self.wanted = np.zeros_like(self.known)
        self.wanted[np.ix_(*block)] = given.scored[np.ix_(*block)]
        half = 0 if frame.is_by_cell else _span(panel, block) / 2
        lags = np.abs(panel.places - panel.places[block.cols[0]] - half)
        # All cohorts' edges get the same weight, so that one λ suits any length.
        self.lags = lags if frame.is_by_cell else lags - half + frame.length / 2
        self.distances = _distances(panel.outcome, self.known, block.rows)

    def weights(self, kernel: Kernel) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights of the units and of the periods."""
        if (edge := kernel.time_decay * self.frame.reach) > _MAX_EDGE:
            raise ValueError(
                f"Under a time_decay of {kernel.time_decay:g}, the periods before the "
                "treatment have next to no weight. Pass a smaller one."
            )
        of_units = np.minimum(kernel.unit_decay * self.distances, _MAX_FALL)
        of_periods = np.minimum(kernel.time_decay * self.lags, edge + _MAX_FALL)
        return np.exp(-of_units), np.exp(-of_periods)

    def problem(self, kernel: Kernel, effort: Effort) -> Problem:
        weights = np.outer(*self.weights(kernel)) * self.known
        lam = min(kernel.lam / self.frame.scale / 2, NO_LOW_RANK)
        # The core's offsets bear a ridge. This one moves them less than the gap does.
        totals = (weights.sum(k)[self.wanted.any(k)].min() for k in (0, 1))
        least = _LEAST_TOTAL * np.exp(-kernel.time_decay * self.frame.reach)
        ridge = float(effort.tol) ** 0.8 * min(lam, max(min(totals), least)) / 4
        return penalized(self.obs, lam, cell_weights=weights[self.known], offsets=ridge)

    def solve(
        self, kernel: Kernel, effort: Effort, init: Solution | None = None
    ) -> Solution:
        problem, caps = self.problem(kernel, effort), search_caps(self.obs, None)
        return solve_unpadded(ADMM, caps, problem, init, effort)

    def estimate(self, sol: Solution) -> np.ndarray:
        return self.frame.levels + self.frame.scale * sol.to_dense()


def _distances(outcome: np.ndarray, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each unit's root mean square difference from the mean of these rows."""
    values = np.where(known, outcome, 0)
    path = divide(values[rows].sum(axis=0), known[rows].sum(axis=0))
    shared = known & known[rows].any(axis=0)
    squares = np.sum((values - path) ** 2, axis=1, where=shared)
    distances = np.sqrt(divide(squares, shared.sum(axis=1)))
    return np.where(shared.any(axis=1), distances, distances.max())
