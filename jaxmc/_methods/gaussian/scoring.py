"""The Gaussian method's errors on held-out cells, for the report and the intervals."""

import numpy as np
import pandas as pd
import scipy.special

from jaxmc._methods.base import pattern_summary
from jaxmc._methods.baselines import baseline_estimates
from jaxmc._methods.calibration import Calibration
from jaxmc._methods.gaussian.held_out import HeldOut
from jaxmc._methods.gaussian.leverage import Leverage
from jaxmc._methods.gaussian.model import WorkingUnits
from jaxmc._methods.gaussian.selection import Selection
from jaxmc._methods.gaussian.soft_impute import OFFSETS
from jaxmc._model.report import Report
from jaxmc._model.state import State
from jaxmc._ranking.liking import Liking, fit_liking
from jaxmc._tables.entries import Entries

# All columns together count as this many held-out cells in each one's ratio of errors.
# Fewer let the ratios follow the columns more closely, and their noise too.
_POOLED_CELLS = 30
# A held-out row's leverage h was computed with the row, so its variance has the factor
# 1 / (1 − h). A limit nearer to 1 would trust that formula where it is least exact.
_MAX_LEVERAGE = 0.9
# The baselines lose at most this share of the cells at a time, as a fold does.
_BASELINE_SHARE = 0.2
# The penalty of the rows' offsets in the baseline. More suits rows that differ less.
_BASELINE_RIDGE = 2.0


def calibrated(
    selection: Selection,
    leverage: Leverage,
    filled: np.ndarray,
    units: WorkingUnits,
    freedom: np.ndarray,
) -> tuple[np.ndarray, Calibration, Liking]:
    """Each column's errors over their forecasts, and the calibrations.

    ``freedom``: the degrees of freedom with which each column's variance is known.
    """
    cells, count = selection.held_out, len(units.columns)
    columns = cells.columns
    leverages = leverage.of(filled[cells.rows])[np.arange(len(columns)), columns]
    variances = selection.variances / (1 - np.minimum(leverages, _MAX_LEVERAGE))
    scores = np.abs(selection.means - cells.values) / np.sqrt(variances)
    # Roots, so that one wild error does not widen its column.
    roots = np.sqrt(scores) + 1e-9
    sums = np.bincount(columns, roots, count) + _POOLED_CELLS * roots.mean()
    counts = np.bincount(columns, minlength=count) + _POOLED_CELLS
    # Each score is divided by the ratio that the other cells give.
    scores /= ((sums[columns] - roots) / (counts[columns] - 1)) ** 2
    means, values = (
        units.centre[columns] + units.unit[columns] * x
        for x in (selection.means, cells.values)
    )
    null_errors = np.abs(values - units.centre[:count].mean())
    standing = (_as_holes(x, cells.importance) for x in (scores, null_errors))
    calibration = Calibration(np.zeros(2), next(standing), next(standing), True)
    student = scipy.special.stdtrit(np.maximum(freedom, 1), 0.95)
    ratios = (sums / counts) ** 2 * np.maximum(student / np.median(student), 1)
    return ratios, calibration, fit_liking(means, values)


def _as_holes(sizes: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """As many again, ascending, in which each is repeated as its importance says."""
    order = np.argsort(sizes)
    return sizes[order][
        np.searchsorted(importance[order].cumsum(), np.arange(len(sizes)) + 0.5)
    ]


def table_report(
    state: State,
    standard: Entries,
    selection: Selection,
    is_scaled: bool,
    text_columns: tuple | None,
) -> Report:
    assert state.table_model is not None
    units, cells = state.table_model.units, selection.held_out
    unit = units.unit[cells.columns]
    largest = float(unit.max())

    def rmse(errors: np.ndarray) -> float:
        """Of standardised errors."""
        squares = (errors / largest) ** 2
        return largest * float(np.sqrt(np.mean(cells.importance * squares)))

    errors: dict[str, float] = {}
    shares: dict[str, float] = {}
    by_column = np.bincount(cells.columns, cells.importance, len(units.unit))
    for candidate, weights in zip(selection.candidates, selection.weights, strict=True):
        error = rmse(unit * (candidate.means - cells.values))
        errors[candidate.family] = min(error, errors.get(candidate.family, np.inf))
        share = float(weights @ by_column / by_column.sum())
        shares[candidate.family] = share + shares.get(candidate.family, 0)
    lams = (x.parameter for x in selection.candidates if x.family == "weighted")
    tuned = "shrinkage" if selection.factors is None else "factors"
    keys = state.keys(cells.rows, units.columns[cells.columns])
    wanted = np.searchsorted(state.keys(standard.rows, standard.cols), keys)
    baselines = _baselines(state, standard, wanted, text_columns is not None)
    baselines |= _row_baselines(state, standard, cells, text_columns is not None)
    whole = state.standardised(
        np.arange(standard.shape[0])[:, None], np.arange(standard.shape[1])
    )
    residuals = (whole[standard.rows, standard.cols] - standard.values) / largest
    return Report(
        shape=standard.shape,
        count=len(state.observed),
        scaled=is_scaled,
        lam=next(lams, np.nan) * float(np.median(units.unit[: len(units.columns)])),
        mix=0.0,
        offsets=OFFSETS,
        rank=state.rows.factors.shape[1],
        sigma=largest * float(np.sqrt(np.mean(residuals**2))),
        gap=np.nan,
        converged=selection.is_settled,
        held_out_rmse=rmse(unit * (selection.means - cells.values)),
        baselines={k: rmse(x - standard.values[wanted]) for k, x in baselines.items()},
        text_columns=text_columns or (),
        **pattern_summary(state.rows, state.cols),
        method="gaussian",
        hyperparameters={tuned: selection.candidates[0].parameter},
        candidates=errors,
        shares=shares,
        categories=state.table_model.categories.labels,
    )


def _baselines(
    state: State, standard: Entries, wanted: np.ndarray, is_table: bool
) -> dict[str, np.ndarray]:
    """The estimates of those entries, each made without it."""
    count = len(standard.values)
    parts = min(int(np.ceil(len(wanted) / (_BASELINE_SHARE * count))), len(wanted))
    estimates: dict[str, np.ndarray] = {}
    for part in range(parts):
        is_hidden = np.zeros(count, bool)
        is_hidden[wanted[part::parts]] = True
        train, hidden = standard.subset(~is_hidden), standard.subset(is_hidden)
        found = baseline_estimates(train, hidden, state.scaling, is_table)
        ranks = np.argsort(np.argsort(wanted[part::parts]))
        for name, x in found.items():
            estimates.setdefault(name, np.empty(len(wanted)))[part::parts] = x[ranks]
    return estimates


def _row_baselines(
    state: State, standard: Entries, cells: HeldOut, is_table: bool
) -> dict[str, np.ndarray]:
    """Those that read a cell's row see it as the models did, with the same holes."""
    assert state.table_model is not None
    units = state.table_model.units
    numbers, centre = units.split(cells.copies)[0], units.centre[: len(units.columns)]
    (i, j), ids = np.nonzero(~np.isnan(numbers)), pd.RangeIndex(len(numbers))
    counts = np.bincount(i, minlength=len(numbers)) + _BASELINE_RIDGE
    levels = np.nansum(numbers - centre, 1) / counts
    found = {"offsets alone": centre[cells.columns] + levels[cells.places]}
    if len(i):
        train = Entries(i, units.columns[j], numbers[i, j], ids, standard.col_ids)
        wanted = train._replace(rows=cells.places, cols=units.columns[cells.columns])
        estimates = baseline_estimates(train, wanted, state.scaling, is_table)
        found |= {k: x for k, x in estimates.items() if "row" in k}
    return found
