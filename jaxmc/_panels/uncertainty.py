"""Mean effects by time since treatment, and their standard errors from placebos."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# With fewer controls, the treated units may tell more about the noise than they do.
_FEW_CONTROLS = 10


class Totals(NamedTuple):
    """Each treated unit's sum and count of effects, by event time and then in all."""

    sums: np.ndarray
    counts: np.ndarray

    @property
    def means(self) -> np.ndarray:
        return self.sums.sum(axis=0) / self.counts.sum(axis=0)

    @property
    def inverse_units(self) -> np.ndarray:
        """The variance of each mean, if each unit's own had a variance of 1."""
        return np.sum(self.counts**2, axis=0) / self.counts.sum(axis=0) ** 2

    def blended(self, other: "Totals", share: float) -> "Totals":
        return self._replace(sums=(1 - share) * self.sums + share * other.sums)


def totals(effects: np.ndarray, since: np.ndarray, steps: np.ndarray) -> Totals:
    """Sum the effects that are not NaN, at the ascending event times ``steps``."""
    is_used = ~np.isnan(effects) & np.isin(since, steps)
    rows = np.unique(np.nonzero(is_used)[0], return_inverse=True)[1]
    cells = rows, np.searchsorted(steps, since[is_used])
    sums, counts = np.zeros((2, rows.max(initial=-1) + 1, len(steps)))
    np.add.at(sums, cells, effects[is_used])
    np.add.at(counts, cells, 1)
    return Totals(*(np.c_[x, x[:, steps >= 0].sum(axis=1)] for x in (sums, counts)))


def standard_errors(
    actual: Totals,
    placebos: Sequence[Totals],
    steps: np.ndarray,
    controls: int,
    excess: float,
) -> tuple[np.ndarray, int]:
    """Return the mean effects' standard errors, or NaN, and degrees of freedom.

    A mean of n treated units against c controls has the variance v/n + v/c. Placebos
    give v. The first term is multiplied by the `excess_noise`, and is at least the
    spread between the treated units' effects.
    """
    each = [
        x.means**2 / (x.inverse_units + 1 / (controls - len(x.sums))) for x in placebos
    ]
    found = np.reshape(each, (len(each), len(steps) + 1))
    v = np.nansum(found, axis=0) / np.isfinite(found).sum(axis=0)
    spread, treated = _spread(actual, steps), len(actual.sums)
    freedom = min(controls - 1, len(placebos))
    if max(freedom + 1, 1) < min(treated, _FEW_CONTROLS):
        v, freedom = np.fmax(v, spread / actual.inverse_units), treated - 1
    if excess > 1:  # the relative errors of two estimated variances add up
        changes = int(actual.counts[:, :-1][:, steps < 0].sum()) - treated
        freedom = max(freedom * changes // max(freedom + changes, 1), 1)
    own = np.fmax(excess * v * actual.inverse_units, spread)
    return np.sqrt(own + v / max(controls, 1)), max(freedom, 0)


def excess_noise(
    actual: Totals, placebos: Sequence[Totals], steps: np.ndarray
) -> float:
    """Return the factor, at least 1, for treated units noisier than the placebos."""
    usual = np.nansum([_roughness(x, steps) for x in placebos]) / max(len(placebos), 1)
    # Up to twice the usual variance may be chance.
    return (
        float(np.fmax(_roughness(actual, steps) / usual - 1, 1)) if usual > 0 else 1.0
    )


def _roughness(totals: Totals, steps: np.ndarray) -> float:
    """The mean square change of the units' misfit from one period to the next."""
    changes = np.diff((totals.sums / totals.counts)[:, :-1][:, steps < 0])
    return np.nansum(changes**2) / np.isfinite(changes).sum()


def _spread(actual: Totals, steps: np.ndarray) -> np.ndarray:
    """The variance of each mean, from how the units differ at equal event times."""
    sums, counts = (x[:, :-1] for x in actual)
    units = (counts > 0).sum(axis=0)
    rest = (sums - counts * actual.means[:-1]) * np.sqrt(
        units / np.maximum(units - 1, 1)
    )
    rest = np.c_[rest, rest[:, steps >= 0].sum(axis=1)]
    spread = np.sum(rest**2, axis=0) / actual.counts.sum(axis=0) ** 2
    return np.where(np.r_[units, units[steps >= 0].max()] > 1, spread, np.nan)
