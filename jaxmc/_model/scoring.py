"""Errors on held-out cells, for the report and for the intervals."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from threadpoolctl import threadpool_limits

from jaxmc._model.baselines import simple_guesses
from jaxmc._model.intervals import Calibration, calibrate
from jaxmc._model.units import Units
from jaxmc._observations import Observations
from jaxmc._observations.splitting import Split, partition, shuffled_positions
from jaxmc._solvers.api import MAX_STEPS
from jaxmc._solvers.solution import Solution
from jaxmc._terms.offsets import fit_offsets, likely_ridge
from jaxmc._tuning.growth import caps_for, solve_growing
from jaxmc._tuning.tune import Tuned
from jaxmc._tuning.validation import Params, problem_with


def in_quarters(key: Array, obs: Observations, held_out: Observations) -> list[Split]:
    """Hold out a quarter of those cells at a time.

    A fit to 95% of the data errs nearly as the final one does. On smooth tables a fit
    to 80% errs so much more that its 90% intervals would cover 93%.
    """
    quarters = shuffled_positions(key, obs) % 4
    return [partition(obs, held_out.observed & (quarters == k)) for k in range(4)]


def refit(tuned: Tuned, known: Observations, count: int, options: Any) -> Solution:
    """It starts from the tuner's fit, which has seen no held-out cell."""
    lam = tuned.lam * math.sqrt(int(known.count) / count)
    problem = problem_with(Params(lam, tuned.mix, tuned.offsets), known, False)
    caps = caps_for(known, options["max_rank"])
    with threadpool_limits(1, "blas"):
        return solve_growing(problem, tuned._fits[0], caps, options["tol"], MAX_STEPS)


def score(
    fits: list, splits: list, sources: Any, units: Units, unit: float, is_table: bool
) -> tuple[dict[str, float], Calibration]:
    """The held-out RMSE of the fit and of each baseline, and the calibration."""
    found = []
    for split, sol in zip(splits, fits, strict=True):
        known, wanted = (
            entries.subset(np.asarray(part.observed)[np.asarray(whole.observed)])
            for part, (entries, whole) in zip(split, sources, strict=True)
        )
        fit, offsets = (
            unit * np.asarray(x, float)[np.asarray(split[1].observed)]
            for x in _held_out_estimates(sol, *split)
        )
        guesses = {"fit": fit, "offsets alone": offsets}
        guesses |= simple_guesses(known, wanted, units, is_table)
        rows, cols = known.counts()
        errors = [guess - wanted.values for guess in guesses.values()]
        blind = known.values.mean() - wanted.values
        found.append([*errors, blind, rows[wanted.rows], cols[wanted.cols]])
    *errors, blind, rows, cols = np.concatenate(found, axis=1)
    rmse = {
        name: unit * float(np.sqrt(np.mean((x / unit) ** 2)))
        for name, x in zip(guesses, errors, strict=True)
    }
    return rmse, calibrate(errors[0], blind, rows, cols)


@jax.jit
def _held_out_estimates(sol: Any, known: Observations, wanted: Observations) -> tuple:
    offsets = fit_offsets(known, likely_ridge(known))
    return sol._at_cells(wanted), offsets.at_cells(wanted)
