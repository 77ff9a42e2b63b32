"""What `effects` returns, and its summary."""

import dataclasses
import math
from typing import TypeVar

import numpy as np
import pandas as pd
import scipy.special

from jaxmc._methods.calibration import check_level

T = TypeVar("T", float, np.ndarray)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Effects:
    """The result of `effects`. Printing it gives a summary.

    An *effect* is an outcome less the estimate of what it would have been without
    treatment. The *event time* counts the periods since a unit's treatment began.

    Attributes:
        average: The mean effect over the treated cells.
        standard_error: That of the average; NaN if there are too few units to tell.
        by_time: The mean ``effect`` at each event time, with its ``standard_error``,
            its 95% interval from ``low`` to ``high``, the number of ``units``, and the
            means of the ``outcome`` and the ``counterfactual``. Before 0 the effect is
            the misfit, and ``backdated`` is the effect found with an earlier start.
        counterfactual: The estimates without treatment, as treated units by times.
        cells: The treated units' rows of the long table, with ``event_time``,
            ``outcome``, ``counterfactual`` and ``effect``.
        backdated: The average that the method finds if the treatment is dated back to
            periods that were untreated. It should be near zero. NaN if there are none.
        misfit, placebo_misfit: The root mean square of the effects before treatment,
            and its median over the placebos.
        placebos: The averages that it finds for untreated units.
        coefficients: Those of the covariates.
        unit_weights, time_weights: How much each unit and each time counts in the
            comparison, on average over the treated cells. Each sums to 1.
        lam, time_decay, unit_decay: The hyperparameters of TROP.
        sdid_share: The share of SDID in the estimates; the rest is TROP's.
        gap: The largest proved relative duality gap of the TROP fits behind them.
        degrees_of_freedom: Those of Student's t, for the intervals.
    """

    average: float
    standard_error: float
    by_time: pd.DataFrame
    counterfactual: pd.DataFrame
    cells: pd.DataFrame
    backdated: float
    misfit: float
    placebo_misfit: float
    placebos: np.ndarray
    coefficients: pd.Series
    unit_weights: pd.Series
    time_weights: pd.Series
    lam: float
    time_decay: float
    unit_decay: float
    sdid_share: float
    gap: float
    degrees_of_freedom: int

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval of the average."""
        check_level(level)
        half = half_width(self.standard_error, self.degrees_of_freedom, level)
        return self.average - half, self.average + half

    def __repr__(self) -> str:
        error, (low, high) = self.standard_error, self.interval()
        shown = self._shown
        count = int(self.by_time.loc[0:, "units"].sum())
        lines = {
            "average effect": shown(self.average),
            "standard error": f"{shown(error)}, from {len(self.placebos)} placebos",
            "95% interval": f"{shown(low)} to {shown(high)}",
            "treated": f"{len(self.counterfactual):,} of {len(self.unit_weights):,} "
            f"units, in {count:,} cells, over {len(self.time_weights):,} periods",
            "misfit before treatment": f"{shown(self.misfit)}; for the median placebo, "
            f"{shown(self.placebo_misfit)}",
            "effect if dated back": self._backdating(),
            "method": self._method(),
        }
        lines |= {
            f"coefficient of {k}": f"{x:.4g}" for k, x in self.coefficients.items()
        }
        width = max(map(len, lines))
        return "\n".join(f"{key:{width}}  {text}" for key, text in lines.items())

    def _shown(self, x: float) -> str:
        """Round to two digits of the standard error, or else six of the average."""
        size = np.nanmax([self.standard_error, 1e-4 * abs(self.average)]) or 1.0
        digits = max(1 - math.floor(math.log10(size)), 0)
        return "unknown" if math.isnan(x) else f"{x:z,.{digits}f}"

    def _backdating(self) -> str:
        if math.isnan(self.backdated):
            return "unknown: there are too few periods before the treatment"
        half = self.interval()[1] - self.average
        is_doubtful = abs(self.backdated) > max(half, 1e-6 * abs(self.average))
        doubt = ". That is beyond the noise, so doubt the average" * is_doubtful
        return f"{self._shown(self.backdated)}, where the truth is 0{doubt}"

    def _method(self) -> str:
        if self.sdid_share == 1:
            return "SDID"
        trop = (
            f"TROP (lam {self.lam:.3g}, time_decay {self.time_decay:.3g}, unit_decay "
            f"{self.unit_decay:.3g}, gap {self.gap:.0e})"
        )
        share = self.sdid_share
        return f"{share:.0%} SDID, {1 - share:.0%} {trop}" if share else trop


def half_width(standard_error: T, freedom: int, level: float) -> T:
    return standard_error * float(scipy.special.stdtrit(freedom, (1 + level) / 2))
