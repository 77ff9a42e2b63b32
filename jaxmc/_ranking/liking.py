"""The chance that a row likes a column, as a function of the estimate."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jaxmc._numerics.logistic import increasing_logistic

# Φ(x) is close to expit(1.702·x).
_PROBIT_SLOPE = 1.702


class Liking(NamedTuple):
    """The chance that a value is in the upper half, as a logistic curve."""

    slope: float
    intercept: float

    def chance(self, standardised_estimates: np.ndarray) -> np.ndarray:
        return expit(self.slope * standardised_estimates + self.intercept)


def fit_liking(estimates: np.ndarray, values: np.ndarray) -> Liking:
    """Fit the curve to the standardised estimates and values of held-out cells."""
    if len(estimates) != len(values):
        raise ValueError(
            f"There are {len(estimates)} estimates, but {len(values)} values. Give one "
            "of each for every held-out cell."
        )
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2:
        return Liking(0.0, 0.0)
    # Ratings tie at their median, so take the cut that comes nearest to halving them.
    cut = levels[np.abs(counts.cumsum()[:-1] - len(values) / 2).argmin()]
    # In this unit their squares neither overflow nor vanish.
    unit = float(np.abs(estimates).max()) or 1.0
    slopes, intercept = increasing_logistic(
        np.c_[estimates] / unit, np.asarray(values) > cut
    )
    return Liking(float(slopes[0]) / unit, intercept)


def liking_from_estimates(estimates: np.ndarray) -> Liking:
    """Guess the curve without values, for normal errors as spread as the estimates."""
    if not len(estimates) or np.ptp(estimates) == 0:
        return Liking(0.0, 0.0)
    slope = _PROBIT_SLOPE / float(np.std(estimates, dtype=float))
    return Liking(slope, -slope * float(np.median(estimates)))
