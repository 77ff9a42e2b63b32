"""Errors on held-out cells, for the report and for the intervals."""

from collections.abc import Iterable

import numpy as np

from jaxmc._methods.calibration import Calibration, calibrate
from jaxmc._methods.convex.encoding import Encoded
from jaxmc._methods.losses import Loss
from jaxmc._methods.scoring import HeldOutErrors
from jaxmc._numerics.cells import Cells
from jaxmc._solvers.solution import Solution
from jaxmc._tables.entries import Entries

# With the mask of the entries that it was not trained on; None for a validation set.
Scored = tuple[np.ndarray | None, Solution]


def held_out_errors(
    fits: list[Scored], data: Encoded, validation: Encoded | None, loss: Loss
) -> tuple[HeldOutErrors, Calibration]:
    """Return what the fits estimate for the cells that they did not see."""
    parts, columns = [], []
    for mask, sol in fits:
        known, wanted = data.entries, (validation or data).entries
        if mask is not None:
            known, wanted = known.subset(~mask), wanted.subset(mask)
        parts.append((known, wanted))
        rows, cols = known.counts()
        null_errors = known.values.mean() - wanted.values
        fit = data.unit * _estimates(sol, wanted)
        columns.append([fit, null_errors, rows[wanted.rows], cols[wanted.cols]])
    fit, null_errors, rows, cols = np.concatenate(columns, axis=1)
    held_out = HeldOutErrors(parts, fit, np.ones(len(fit)))
    scores = (loss.mean(fit) - held_out.values) / np.sqrt(loss.variance(loss.mean(fit)))
    return held_out, calibrate(scores, null_errors, rows, cols)


def entry_losses(fits: Iterable[Scored], source: Encoded, loss: Loss) -> np.ndarray:
    """Return each held-out entry's squared error; under Huber's loss, the absolute."""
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
