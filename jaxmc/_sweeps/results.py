"""Tables of trials, and what they add up to."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression
from scipy.special import betaincinv

from jaxmc._sweeps.columns import axes, curve_axes


def tidy(trials: pd.DataFrame, settings: Mapping[str, object]) -> pd.DataFrame:
    """Drop repeated trials, and sort the rest whatever the order they ran in."""
    place = [*axes(trials), "trial"]
    outcomes = sorted(set(trials.columns) - {*place, "revealed"})
    trials = trials[[*place, "revealed", *outcomes]].drop_duplicates(place)
    # A column of truth values has holes where another method does not return it.
    holed = [x for x in outcomes if trials[x].dtype.kind not in "iuf"]
    for name in holed:
        column = trials[name]
        is_truth = pd.api.types.infer_dtype(column) in ("boolean", "empty")
        kind = pd.BooleanDtype() if column.hasnans else np.dtype(bool)
        trials = trials.assign(**{name: column.astype(kind if is_truth else float)})
    trials = trials.sort_values(place, ignore_index=True)
    trials.attrs = dict(settings.items())
    return trials


def summarize(trials: pd.DataFrame) -> pd.DataFrame:
    """One row for each point of the grid, weighting and method.

    It has the number of ``trials``, how many were ``recovered``, ``failed`` and
    ``undecided``, and the mean of every other column. ``low`` and ``high`` are the
    95% Clopper–Pearson interval of the chance of recovery, wide enough for the
    undecided trials to go either way. What a method does not return is NaN.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.sweeps.summarize(trials).trials.tolist()
        [8, 8]
    """
    names = axes(trials)
    trials = trials.astype({x: float for x in trials if trials[x].dtype == "boolean"})
    groups = trials.groupby(names)
    summary = groups.size().to_frame("trials")
    if "recovered" in trials:
        n, recovered = summary.trials, groups.recovered.sum(min_count=1)
        failed = n - recovered
        if "failed" in trials:
            failed = groups.failed.sum(min_count=1).fillna(failed)
        low = betaincinv(recovered, n - recovered + 1, 0.025)
        high = betaincinv(n - failed + 1, failed, 0.975)
        summary = summary.assign(
            recovered=recovered,
            failed=failed,
            undecided=n - recovered - failed,
            low=np.where(recovered == 0, 0, low),
            high=np.where(failed == 0, 1, high),
        )
    skipped = [*names, "trial", *summary, "evidence", "proved_at"]
    others = trials.columns.difference(skipped, sort=False)
    # A NaN in one trial should show in the mean, not drop out of it.
    rest = groups[list(others)]
    means = rest.mean().where(rest.count().eq(groups.size(), axis=0))
    return summary.join(means).reset_index()


def as_summary(results: pd.DataFrame) -> pd.DataFrame:
    """The summary of those methods that return a verdict."""
    summary = results if "trials" in results else summarize(results)
    if "recovered" not in summary or (len(summary) and summary.recovered.isna().all()):
        raise ValueError(
            "These results have no column recovered, so no transition. "
            "jaxmc.plots.error_curves draws any other column."
        )
    return summary[summary.recovered.notna()].sort_values(axes(summary))


def transitions(results: pd.DataFrame) -> pd.DataFrame:
    """Where half of the trials are recovered, for each curve over the rates.

    The shares recovered are made to rise with the rate, by isotonic regression, and
    are interpolated in its logarithm. The columns ``rate`` and ``revealed`` give the
    point, and are NaN if the rates do not bracket it. Undecided trials count as not
    recovered. ``results`` are trials or their summary.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> bool(0.5 < jaxmc.sweeps.transitions(trials).rate[0] < 8)
        True
    """
    summary, rows = as_summary(results), []
    names = curve_axes(summary)
    for coordinates, curve in summary.groupby(names):
        shares = curve.recovered / curve.trials
        shares = isotonic_regression(shares, weights=curve.trials).x
        above = int(np.searchsorted(shares, 0.5))
        point = np.full(2, np.nan)
        if 0 < above < len(shares):
            pair = slice(above - 1, above + 1)
            logs = np.log(curve[["rate", "revealed"]].to_numpy()[pair].T)
            point = np.exp([np.interp(0.5, shares[pair], x) for x in logs])
        rows.append((*coordinates, *point))
    return pd.DataFrame(rows, columns=[*names, "rate", "revealed"])
