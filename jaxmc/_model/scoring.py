"""Errors on held-out cells, for the report and for the intervals."""

import jax
import numpy as np
from jax import Array

from jaxmc._model.baselines import baseline_estimates
from jaxmc._model.encoding import Encoded
from jaxmc._model.intervals import Calibration, calibrate
from jaxmc._model.liking import Liking, fit_liking
from jaxmc._model.losses import Loss
from jaxmc._model.scaling import ColumnScaling
from jaxmc._observations import Observations
from jaxmc._observations.splitting import Split
from jaxmc._solvers.solution import Solution
from jaxmc._terms.offsets import fit_offsets, likely_ridge


def score(
    fits: list[tuple[Split, Solution]],
    data: Encoded,
    validation: Encoded | None,
    scaling: ColumnScaling,
    is_table: bool,
    loss: Loss,
) -> tuple[dict[str, float], Calibration, Liking]:
    """The held-out RMSE of the fit and of each baseline, and the calibrations."""
    unit, parts = data.unit, []
    for (train, held_out), sol in fits:
        known, wanted = (
            data.entries_in(train),
            (validation or data).entries_in(held_out),
        )
        fit, offsets = (
            unit * np.asarray(x, float)[np.asarray(held_out.observed)]
            for x in _held_out_estimates(sol, train, held_out)
        )
        estimates = {"fit": loss.mean(fit), "offsets alone": offsets}
        estimates |= baseline_estimates(known, wanted, scaling, is_table)
        rows, cols = known.counts()
        errors = [estimate - wanted.values for estimate in estimates.values()]
        null_errors = known.values.mean() - wanted.values
        counts = rows[wanted.rows], cols[wanted.cols]
        part = np.array([*errors, null_errors, *counts, fit, wanted.values])
        parts.append(part if wanted.weights is None else part[:, wanted.weights > 0])
    *errors, null_errors, rows, cols, fit, values = np.concatenate(parts, axis=1)
    rmse = {
        name: unit * float(np.sqrt(np.mean((x / unit) ** 2)))
        for name, x in zip(estimates, errors, strict=True)
    }
    scores = errors[0] / np.sqrt(loss.variance(loss.mean(fit)))
    return rmse, calibrate(scores, null_errors, rows, cols), fit_liking(fit, values)


@jax.jit
def _held_out_estimates(
    sol: Solution, train: Observations, held_out: Observations
) -> tuple[Array, Array]:
    offsets = fit_offsets(train, likely_ridge(train))
    return sol._at_cells(held_out), offsets.at_cells(held_out)
