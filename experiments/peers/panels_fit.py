"""diff-diff on each panel of a CSV file. It prints the average effects."""

import json
import sys
import warnings

import pandas as pd
from diff_diff import TROP, SyntheticDiD

NAMES = {"outcome": "outcome", "unit": "unit", "time": "time"}


def sdid(table):
    periods = sorted(table.time[table.treated == 1].unique())
    table = table.assign(group=table.groupby("unit").treated.transform("max"))
    method = SyntheticDiD(variance_method="placebo", n_bootstrap=2, seed=0)
    return method.fit(table, treatment="group", post_periods=periods, **NAMES).att


def tuned_trop(table, **options):
    return TROP(seed=0, **options).fit(table, treatment="treated", **NAMES).att


def fixed_trop(table, per, lam, time_decay, unit_decay):
    """One fit, run to convergence. The public call would cross-validate even so."""
    method, kernel = TROP(max_iter=50_000, tol=1e-9), (time_decay, unit_decay, lam)
    given = table, "outcome", "treated", "unit", "time", kernel
    if per == "cell":
        return method._fit_with_fixed_lambda(*given)
    periods = table.time[table.treated == 1].nunique()
    return method._fit_global_with_fixed_lambda(*given, periods)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    estimate = {"sdid": sdid, "tuned trop": tuned_trop, "fixed trop": fixed_trop}
    for _, table in pd.read_csv(sys.argv[1]).groupby("panel"):
        print(float(estimate[sys.argv[2]](table, **json.loads(sys.argv[3]))))
