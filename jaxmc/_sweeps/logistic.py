"""Where a logistic curve in the logarithm of the rate passes one half.

The posterior is tabulated over the curve's centre and width. Unlike a fit by maximum
likelihood, it has an interval also while no rate has both a success and a failure.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit

# The widths, in the logarithm of the rate, from a step to a curve that rises from 27%
# to 73% over a factor of 20. A finer table gives smoother intervals, more slowly.
_WIDTHS, _CENTRES = np.geomspace(0.003, 1.5, 28), 1500
# How far beyond the range of rates the centre is sought, in the logarithm. More makes
# it clearer that a centre lies outside, and the table coarser.
_OVERHANG = 0.5
# Entries of less mass are skipped in choosing a rate, which needs little accuracy.
_NEGLIGIBLE = 1e-7


class Posterior:
    def __init__(self, least: float, most: float) -> None:
        self._range = np.log([least, most])
        ends = self._range + [-_OVERHANG, _OVERHANG]
        self._centres = np.linspace(ends[0], ends[1], _CENTRES)
        # The prior is flat in the width. One flat in its logarithm would believe in a
        # step too soon, and give intervals that miss more often than they say.
        self._log = np.tile(np.log(_WIDTHS)[:, None], _CENTRES)

    def add(self, rate: float, recovered: int, others: int) -> None:
        logits = (np.log(rate) - self._centres) / _WIDTHS[:, None]
        self._log += recovered * log_expit(logits) + others * log_expit(-logits)

    def centre(self) -> np.ndarray:
        """The median of the 50% point, and the ends of its 95% interval."""
        mass = self._mass().sum(axis=0)
        found = np.interp([0.5, 0.025, 0.975], mass.cumsum() - mass / 2, self._centres)
        return np.exp(found)

    def rate_for(self, chance: float) -> float:
        """The rate in the range where the next trial has this chance of recovery."""
        mass = self._mass()
        widths, centres = np.nonzero(mass > _NEGLIGIBLE)
        mass = mass[widths, centres]

        def excess(x: float) -> float:
            return mass @ expit((x - self._centres[centres]) / _WIDTHS[widths]) - chance

        least, most = self._range
        if excess(least) >= 0 or excess(most) <= 0:
            return float(np.exp(least if excess(least) >= 0 else most))
        return float(np.exp(brentq(excess, least, most, xtol=1e-3)))

    def _mass(self) -> np.ndarray:
        mass = np.exp(self._log - self._log.max())
        return mass / mass.sum()
