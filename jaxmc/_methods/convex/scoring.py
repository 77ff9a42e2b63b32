"""Errors on held-out cells, for the report and for the intervals."""

from collections.abc import Iterable

import numpy as np

from jaxmc._methods.baselines import baseline_estimates
from jaxmc._methods.calibration import Calibration, calibrate
from jaxmc._methods.convex.encoding import Encoded
from jaxmc._methods.convex.losses import Loss
from jaxmc._methods.convex.uncompiled.offsets import Offsets, likely_ridge
from jaxmc._numerics.cells import Cells
from jaxmc._ranking.liking import Liking, fit_liking
from jaxmc._solvers.solution import Solution
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ColumnScaling

# With the mask of the entries that it was not trained on; None for a validation set.
Scored = tuple[np.ndarray | None, Solution]


def score(
    fits: list[Scored],
    data: Encoded,
    validation: Encoded | None,
    scaling: ColumnScaling,
    is_table: bool,
    loss: Loss,
) -> tuple[dict[str, float], Calibration, Liking]:
    """The held-out RMSE of the fit and of each baseline, and the calibrations."""
    unit, parts = data.unit, []
    for mask, sol in fits:
        known, wanted = data.entries, (validation or data).entries
        if mask is not None:
            known, wanted = known.subset(~mask), wanted.subset(mask)
        fit, offsets = (
            unit * _estimates(sol, wanted),
            _offsets_alone(known, wanted, unit),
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


def entry_losses(fits: Iterable[Scored], source: Encoded, loss: Loss) -> np.ndarray:
    """The squared error of each held-out entry; under Huber's loss, the absolute."""
    parts = []
    for mask, sol in fits:
        wanted = source.entries if mask is None else source.entries.subset(mask)
        errors = loss.mean(_estimates(sol, wanted)) - wanted.values / source.unit
        weights = 1 if wanted.weights is None else wanted.weights
        parts.append(weights * (np.abs(errors) if loss.name == "huber" else errors**2))
    return np.concatenate(parts)


def _estimates(sol: Solution, wanted: Entries) -> np.ndarray:
    rows, cols, rank = wanted.rows, wanted.cols, int(sol.rank)
    left, right = (np.asarray(x[:, :rank], float) for x in (sol.left, sol.right))
    offsets = sol.row_offsets[rows].astype(float) + sol.col_offsets[cols] + sol.mean
    return Cells(rows, cols, wanted.shape).sample(left, right) + offsets


def _offsets_alone(known: Entries, wanted: Entries, unit: float) -> np.ndarray:
    cells, values = Cells(known.rows, known.cols, known.shape), known.values / unit
    term = Offsets(cells, np.ones_like(values), likely_ridge(cells, values))
    there = term.on(Cells(wanted.rows, wanted.cols, wanted.shape))
    return unit * there.at_cells(term.fit(values))
