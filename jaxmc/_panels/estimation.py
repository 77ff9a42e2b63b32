"""From a checked panel to its effects: tune, fit, run the placebos, and tabulate."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host.warnings import warn
from jaxmc._panels import assignments, trop
from jaxmc._panels.assignments import Assignment, event_times
from jaxmc._panels.counterfactuals import Counterfactuals, counterfactuals
from jaxmc._panels.covariates import coefficients
from jaxmc._panels.panel import Panel
from jaxmc._panels.result import Effects, half_width
from jaxmc._panels.tuning import tuned_kernel
from jaxmc._panels.uncertainty import Totals, excess_noise, standard_errors, totals

# By default there are as many placebos as take this many fits, within these bounds.
_PLACEBO_FITS, _FEWEST_PLACEBOS, _MOST_PLACEBOS = 400, 20, 50
# This catches a mistake before it runs for hours.
_MAX_BLOCKS = 2000
# Rounding can stop a fit short of its target. Up to this gap that shows in no result.
_MAX_GAP = 1e-6


class Options(NamedTuple):
    sdid_share: float | None  # None lets the placebos choose
    is_by_cell: bool
    fixed: Mapping[str, float]  # fields of the kernel
    placebos: int | None
    seed: int


def estimate(
    panel: Panel,
    covariates: Sequence[Hashable],
    options: Options,
    on_fit: Callable[[], object],
) -> Effects:
    share, is_by_cell, fixed, count, seed = options
    actual = assignments.assignment(panel, panel.treated, is_by_cell)
    affordable = _affordable_placebos(len(actual.blocks))
    slopes = _coefficients(panel, covariates, actual)
    explained = np.tensordot(slopes.fillna(0).to_numpy(), panel.covariates, 1)
    frame = trop.frame(panel._replace(outcome=panel.outcome - explained), is_by_cell)
    since = event_times(panel, panel.treated)
    steps = np.unique(since[actual.scored & ~np.isnan(since)])

    def drawn(count: int) -> Iterable[Assignment]:
        rng = np.random.default_rng(seed)
        return assignments.placebos(panel, count, rng, is_by_cell)

    def summed(
        x: Assignment, found: Counterfactuals, since: np.ndarray
    ) -> list[Totals]:
        errors = np.where(x.scored, frame.panel.outcome - found.estimates, np.nan)
        return [totals(of_method, since, steps) for of_method in errors]

    # SDID needs TROP only to fill the missing outcomes.
    to_tune = drawn(_MOST_PLACEBOS * (share != 1))
    kernel = tuned_kernel(frame, to_tune, fixed, share is None, on_fit)
    fit = functools.partial(counterfactuals, frame, kernel, share != 0, on_fit)
    found = fit(actual, trop.PROVED)
    if not found.gap <= _MAX_GAP:
        warn(
            f"A fit stopped at a duality gap of {found.gap:.1e}, since its weights "
            "span too many digits. Pass a larger lam, or smaller decays."
        )
    both = [
        summed(x, fit(x, trop.ROUGH), event_times(panel, x.treated))
        for x in drawn(affordable if count is None else count)
    ]
    share = _sdid_share(both, steps) if share is None else share
    # SDID's misfit shows the noise best, since TROP can fit a unit's own.
    own = summed(actual, found, since)
    excess = excess_noise(own[1], [x[1] for x in both], steps)
    early = assignments.backdated(panel, is_by_cell)
    effect, backdated, *placebos = (
        of_trop.blended(of_sdid, share)
        for of_trop, of_sdid in (
            own,
            summed(
                early, fit(early, trop.ROUGH), np.where(early.treated, since, np.nan)
            ),
            *both,
        )
    )
    controls = len(assignments.controls(panel))
    errors, freedom = standard_errors(effect, placebos, steps, controls, excess)

    estimates, of_units, of_periods = (
        (1 - share) * x[0] + share * x[1] for x in found[:3]
    )
    # Without its covariates, a cell has no counterfactual.
    estimates = np.where(
        panel.observed | (not covariates), estimates + explained, np.nan
    )
    rows = np.flatnonzero(actual.scored.any(axis=1))
    cells = _cells(panel, actual, since, estimates)
    return Effects(
        average=float(effect.means[-1]),
        standard_error=float(errors[-1]),
        by_time=_by_time(cells, errors[:-1], freedom, backdated.means[:-1]),
        counterfactual=pd.DataFrame(estimates[rows], panel.units[rows], panel.times),
        cells=cells,
        backdated=float(backdated.sums.sum() / backdated.counts.sum()),
        misfit=_misfit(effect, steps),
        placebo_misfit=pd.Series(
            [_misfit(x, steps) for x in placebos], dtype=float
        ).median(),
        placebos=np.array([x.means[-1] for x in placebos]),
        coefficients=slopes,
        unit_weights=pd.Series(of_units / of_units.sum(), panel.units, name="weight"),
        time_weights=pd.Series(
            of_periods / of_periods.sum(), panel.times, name="weight"
        ),
        sdid_share=share,
        gap=found.gap,
        degrees_of_freedom=freedom,
        **kernel._asdict(),
    )


def _affordable_placebos(blocks: int) -> int:
    if blocks > _MAX_BLOCKS:
        raise ValueError(
            f"The treatment needs {blocks:,} fits, and the most is {_MAX_BLOCKS:,}. "
            "Use per='cohort', which takes one for each spell of the units that are "
            "treated together, or longer periods."
        )
    return min(max(_PLACEBO_FITS // blocks, _FEWEST_PLACEBOS), _MOST_PLACEBOS)


def _coefficients(
    panel: Panel, names: Sequence[Hashable], actual: Assignment
) -> pd.Series:
    found = coefficients(panel, actual) if names else np.zeros(0)
    slopes = pd.Series(
        found, pd.Index(list(names), tupleize_cols=False), name="coefficient"
    )
    if unused := slopes.index[slopes.isna()].tolist():
        warn(
            f"The covariates {unused} are left out. Over the untreated cells they only "
            "repeat the levels of the units and the periods, or other covariates."
        )
    return slopes


def _sdid_share(placebos: list[list[Totals]], steps: np.ndarray) -> float:
    """Weigh each method by the inverse of its placebos' squares, in all and by time."""
    is_used = np.append(steps >= 0, True)
    of_trop, of_sdid = (
        sum(np.sum(x[k].sums.sum(axis=0)[is_used] ** 2) for x in placebos)
        for k in (0, 1)
    )
    return float(of_trop / (of_trop + of_sdid)) if of_trop + of_sdid > 0 else 0.5


def _misfit(effect: Totals, steps: np.ndarray) -> float:
    counts = effect.counts.sum(axis=0)[:-1] * (steps < 0)
    return float(np.sqrt(np.nansum(counts * effect.means[:-1] ** 2) / counts.sum()))


def _cells(
    panel: Panel, actual: Assignment, since: np.ndarray, estimates: np.ndarray
) -> pd.DataFrame:
    """Return the cells of the treated units as a long table."""
    rows, cols = np.nonzero(
        actual.scored.any(axis=1, keepdims=True) & ~np.isnan(estimates)
    )
    outcome, estimate = panel.outcome[rows, cols], estimates[rows, cols]
    columns = {
        "event_time": pd.array(since[rows, cols], "Int64"),
        "outcome": outcome,
        "counterfactual": estimate,
        "effect": outcome - estimate,
    }
    ids = pd.MultiIndex.from_arrays([panel.units[rows], panel.times[cols]])
    return pd.DataFrame(columns, ids)


def _by_time(
    cells: pd.DataFrame, errors: np.ndarray, freedom: int, backdated: np.ndarray
) -> pd.DataFrame:
    groups = cells.dropna().astype({"event_time": int}).groupby("event_time")
    means, half = groups.mean(), half_width(errors, freedom, 0.95)
    return means[["effect"]].assign(
        standard_error=errors,
        low=means.effect - half,
        high=means.effect + half,
        units=groups.size(),
        outcome=means.outcome,
        counterfactual=means.counterfactual,
        backdated=backdated,
    )
