"""The Gaussian method's errors on held-out cells, for the report and the intervals."""

import numpy as np
import pandas as pd
import scipy.special

from jaxmc._methods.calibration import Calibration, coarsened
from jaxmc._methods.gaussian.folds import HeldOut
from jaxmc._methods.gaussian.model import Gaussian
from jaxmc._methods.gaussian.selection import Selection
from jaxmc._methods.scoring import HeldOutErrors
from jaxmc._tables.entries import Entries

# All columns together count as this many held-out cells in each one's ratio of errors.
# Fewer let the ratios follow the columns more closely, and their noise too.
_POOLED_CELLS = 30
# A held-out row's leverage h was computed with the row, so its variance has the factor
# 1 / (1 − h). A limit nearer to 1 would trust that formula where it is least exact.
_MAX_LEVERAGE = 0.9
# The baselines lose at most this share of the cells at a time, as a fold does.
_BASELINE_SHARE = 0.2


def estimates_of(
    model: Gaussian, cells: HeldOut, means: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return held-out cells' standardised estimates, given their working moments."""
    centre, unit = (x[cells.columns] for x in model.units[1:])
    return model.unwarped(centre + unit * means, unit * variances**0.5, cells.columns)


def calibrated(
    model: Gaussian, selection: Selection, filled: np.ndarray, freedom: np.ndarray
) -> tuple[np.ndarray, Calibration]:
    """Return each column's errors over their forecasts, and the calibration.

    ``freedom``: the degrees of freedom with which each column's variance is known.
    """
    cells, units = selection.held_out, model.units
    columns, count = cells.columns, len(units.columns)
    leverages = model.leverage.of(filled[cells.rows])[np.arange(len(columns)), columns]
    variances = selection.variances / (1 - np.minimum(leverages, _MAX_LEVERAGE))
    estimates = estimates_of(model, cells, selection.means, selection.variances)
    values = units.centre[columns] + units.unit[columns] * cells.values
    errors = model.warps.forward(estimates, columns) - values
    scores = np.abs(errors) / units.unit[columns] / np.sqrt(variances)
    # Roots, so that one wild error does not widen its column.
    roots = np.sqrt(scores) + 1e-9
    sums = np.bincount(columns, roots, count) + _POOLED_CELLS * roots.mean()
    counts = np.bincount(columns, minlength=count) + _POOLED_CELLS
    # Each score is divided by the ratio that the other cells give.
    scores /= ((sums[columns] - roots) / (counts[columns] - 1)) ** 2
    is_plain = ~model.warps.is_used
    overall = units.centre[:count][is_plain].mean() if is_plain.any() else 0
    null_errors = np.abs(
        values - np.where(is_plain, overall, units.centre[:count])[columns]
    )
    scores, null_errors = (
        _resampled(x, cells.importance) for x in (scores, null_errors)
    )
    calibration = Calibration(np.zeros(2), scores, coarsened(null_errors), True)
    student = scipy.special.stdtrit(np.maximum(freedom, 1), 0.95)
    ratios = (sums / counts) ** 2 * np.maximum(student / np.median(student), 1)
    return ratios, calibration


def _resampled(sizes: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Resample the held-out errors by their importance, and return them sorted."""
    order = np.argsort(sizes)
    return sizes[order][
        np.searchsorted(importance[order].cumsum(), np.arange(len(sizes)) + 0.5)
    ]


def held_out_errors(
    model: Gaussian, selection: Selection, standard: Entries
) -> tuple[HeldOutErrors, dict[str, float]]:
    """Return the ensemble's held-out estimates, and each family's best error."""
    cells, units, width = selection.held_out, model.units, standard.shape[1]
    keys = cells.rows * width + units.columns[cells.columns]
    wanted = np.searchsorted(standard.rows * width + standard.cols, keys)
    count = min(
        len(keys), int(np.ceil(len(keys) / _BASELINE_SHARE / len(standard.rows)))
    )
    # The cells are dealt into parts, and each part is in the order of the entries.
    labels = np.arange(len(keys)) % count
    order, parts = np.lexsort((wanted, labels)), []
    for part in range(count):
        is_hidden = np.zeros(len(standard.rows), bool)
        is_hidden[wanted[labels == part]] = True
        parts.append((standard.subset(~is_hidden), standard.subset(is_hidden)))

    copies = units.split(cells.copies)[0]
    copies = model.warps.backward(copies, np.arange(len(units.columns)))
    (i, j), ids = np.nonzero(~np.isnan(copies)), pd.RangeIndex(len(copies))
    known = Entries(i, units.columns[j], copies[i, j], ids, standard.col_ids)
    hidden = known._replace(
        rows=cells.places[order], cols=units.columns[cells.columns][order]
    )
    estimates = estimates_of(model, cells, selection.means, selection.variances)
    errors = HeldOutErrors(
        parts, estimates[order], cells.importance[order], (known, hidden)
    )
    by_family: dict[str, float] = {}
    for x in selection.candidates:
        error = errors.rmse(estimates_of(model, cells, x.means, x.variances)[order])
        by_family[x.family] = min(error, by_family.get(x.family, np.inf))
    return errors, by_family
