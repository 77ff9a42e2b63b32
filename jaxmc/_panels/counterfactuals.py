"""An assignment's estimates without treatment, by TROP and by SDID."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmc._panels.assignments import Assignment
from jaxmc._panels.sdid import Balance, balance
from jaxmc._panels.trop import BlockFit, Frame, Kernel
from jaxmc._solvers.stages import Effort


class Counterfactuals(NamedTuple):
    """Estimates and weights, with TROP's and then SDID's along their first axis."""

    estimates: np.ndarray  # NaN for the units that are not treated
    of_units: np.ndarray  # weights, summed over the treated cells
    of_periods: np.ndarray
    gap: float  # the largest


def counterfactuals(
    frame: Frame,
    kernel: Kernel,
    needs_sdid: bool,
    on_fit: Callable[[], object],
    given: Assignment,
    effort: Effort,
) -> Counterfactuals:
    """Fit each block of an assignment, and return both methods' estimates.

    A unit's untreated periods get the estimates of the fit for its first block.
    """
    units, periods = given.treated.shape
    estimates = np.full((2, units, periods), np.nan)
    of_units, of_periods = np.zeros((2, units)), np.zeros((2, periods))
    gap = 0.0
    for block in reversed(given.blocks):
        fit = BlockFit(frame, given, block)
        sol = fit.solve(kernel, effort)
        gap = float(np.maximum(gap, sol.gap))
        whole, (by_unit, by_period) = fit.estimate(sol), fit.weights(kernel)
        can_lend = fit.known[:, block.cols].any(axis=1)
        by_period = by_period * fit.known[block.rows].any(axis=0)
        trop = Balance(whole[block.rows], by_unit * can_lend, by_period)
        sdid = balance(fit, whole) if needs_sdid else None
        is_own = ~given.treated[block.rows]
        is_own[:, block.cols] = True
        for k, part in enumerate((trop, sdid or trop)):
            old = estimates[k, block.rows]
            estimates[k, block.rows] = np.where(is_own, part.estimate, old)
            of_units[k] += fit.wanted.sum() * part.of_units / part.of_units.sum()
            of_periods[k] += fit.wanted.sum() * part.of_periods / part.of_periods.sum()
        on_fit()
    return Counterfactuals(estimates, of_units, of_periods, gap)
