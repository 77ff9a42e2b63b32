"""Tables of trials, and what they add up to."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression
from scipy.stats import beta

from jaxmc._sweeps.grid import POINT, TRIAL

CURVE = [name for name in POINT if name != "rate"]


def tidy(trials: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    """Each trial once, in an order that does not depend on how they were run."""
    trials = trials.drop_duplicates(TRIAL).sort_values(TRIAL, ignore_index=True)
    trials.attrs = dict(settings.items())
    return trials


def summarize(trials: pd.DataFrame) -> pd.DataFrame:
    """One row for each point of the grid and each weighting.

    It has the number of ``trials``, how many were ``recovered``, ``failed`` and
    ``undecided``, and the mean of every other column. ``low`` and ``high`` are the
    95% Clopper–Pearson interval of the chance of recovery, wide enough for the
    undecided trials to go either way.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> jaxmc.sweeps.summarize(trials).trials.tolist()
        [8, 8]
    """
    groups = trials.groupby(POINT)
    summary = groups.size().to_frame("trials")
    if "recovered" in trials:
        n, recovered = summary.trials, groups.recovered.sum()
        failed = groups.failed.sum() if "failed" in trials else n - recovered
        summary = summary.assign(
            recovered=recovered,
            failed=failed,
            undecided=n - recovered - failed,
            low=np.nan_to_num(beta.ppf(0.025, recovered, n - recovered + 1)),
            high=np.nan_to_num(beta.ppf(0.975, n - failed + 1, failed), nan=1),
        )
    others = trials.columns.difference([*TRIAL, *summary, "evidence"], sort=False)
    # A NaN in one trial should show in the mean, not drop out of it.
    rest = groups[list(others)]
    means = rest.mean().where(rest.count().eq(groups.size(), axis=0))
    return summary.join(means).reset_index()


def as_summary(results: pd.DataFrame) -> pd.DataFrame:
    summary = results if "trials" in results else summarize(results)
    if "recovered" not in summary:
        raise ValueError("These results have no column recovered, so no transition.")
    return summary.sort_values(POINT)


def transitions(results: pd.DataFrame) -> pd.DataFrame:
    """Where half of the trials are recovered, for each shape, rank and weighting.

    The shares recovered are made to rise with the rate, by isotonic regression, and
    are interpolated in its logarithm. The columns ``rate`` and ``revealed`` give the
    point, and are NaN if the rates do not bracket it. Undecided trials count as not
    recovered. ``results`` are trials or their summary.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> bool(0.5 < jaxmc.sweeps.transitions(trials).rate[0] < 8)
        True
    """
    rows = []
    for coordinates, curve in as_summary(results).groupby(CURVE):
        shares = curve.recovered / curve.trials
        shares = isotonic_regression(shares, weights=curve.trials).x
        above = int(np.searchsorted(shares, 0.5))
        point = np.full(2, np.nan)
        if 0 < above < len(shares):
            pair = slice(above - 1, above + 1)
            logs = np.log(curve[["rate", "revealed"]].to_numpy()[pair].T)
            point = np.exp([np.interp(0.5, shares[pair], x) for x in logs])
        rows.append((*coordinates, *point))
    return pd.DataFrame(rows, columns=[*CURVE, "rate", "revealed"])
