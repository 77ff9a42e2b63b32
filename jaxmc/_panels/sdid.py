"""Synthetic difference in differences (SDID) of Arkhangelsky and others (2021).

It is the two-way fit under weights that balance: donors whose mix follows the treated
units before the treatment, and periods whose mix is like the donors' treated periods.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from jaxmc._panels.trop import BlockFit


class Balance(NamedTuple):
    estimate: np.ndarray  # of the block's units, in every period
    of_units: np.ndarray
    of_periods: np.ndarray


def balance(fit: BlockFit, fills: np.ndarray) -> Balance | None:
    """Return the estimate for a fit's block; None if no unit can be a donor.

    The weights need whole rows, so ``fills`` stand in for missing outcomes.
    """
    known, hidden, block = fit.known, fit.hidden, fit.block
    values = np.where(known, fit.frame.panel.outcome, fills)
    base = known[block.rows].any(axis=0) & ~hidden[block.rows].any(axis=0)
    donors = ~hidden[:, base].any(axis=1) & ~hidden[:, block.cols].any(axis=1)
    donors &= known[:, base].any(axis=1) & known[:, block.cols].any(axis=1)
    if not donors.any():
        return None
    pool, own = values[donors], values[block.rows]
    before, changes = pool[:, base], np.diff(pool[:, base])
    noise = changes.std(ddof=1) if changes.size > 1 else 0.0
    ridge = np.sqrt(len(block.rows) * len(block.cols)) * noise**2 * base.sum()
    of_units, of_periods = np.zeros(len(values)), np.zeros(len(base))
    of_units[donors] = _ridged_mix(before.T, own[:, base].mean(axis=0), ridge)
    of_periods[base] = _plain_mix(before, pool[:, block.cols].mean(axis=1))
    path = of_units[donors] @ pool
    estimate = path + ((own - path) @ of_periods)[:, None]
    return Balance(estimate, of_units, of_periods)


def _differences(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the matrix that takes a mix to its misfit, after a free constant."""
    differences = columns - target[:, None]
    return differences - differences.mean(axis=0)


def _plain_mix(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the mix of the columns that is nearest to the target, up to a constant."""
    misfit = _differences(columns, target)
    if (size := np.abs(misfit).max()) == 0:
        return np.full(misfit.shape[1], 1 / misfit.shape[1])
    system = np.vstack([misfit / size, np.ones(misfit.shape[1])])
    # The misfit is homogeneous, so any positive sum gives the same mix.
    sums = np.r_[np.zeros(len(misfit)), 1.0]
    mix = scipy.optimize.nnls(system, sums, maxiter=100 * system.shape[1])[0]
    return mix / mix.sum()


def _ridged_mix(columns: np.ndarray, target: np.ndarray, ridge: float) -> np.ndarray:
    """Return the mix of the columns nearest to the target, under a ridge penalty.

    It solves the dual problem, whose size does not grow with the number of columns.
    """
    misfit = _differences(columns, target)
    misfit = misfit / (np.sqrt(max(ridge, 1e-8 * np.sum(misfit**2))) or 1)

    def dual(u: np.ndarray) -> tuple[float, np.ndarray]:
        mix = _onto_simplex(u @ misfit)
        return u @ (u / 2 + misfit @ mix) - mix @ mix / 2, u + misfit @ mix

    options = {"ftol": 0, "gtol": 1e-9, "maxcor": 30}
    start = np.zeros(len(misfit))
    u = scipy.optimize.minimize(dual, start, (), "L-BFGS-B", True, options=options).x
    return _onto_simplex(u @ misfit)


def _onto_simplex(x: np.ndarray) -> np.ndarray:
    sums = np.cumsum(np.sort(x)[::-1]) - 1
    return np.maximum(x - np.max(sums / np.arange(1, len(x) + 1)), 0)
