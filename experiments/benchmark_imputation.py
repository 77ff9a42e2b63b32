"""How often Rubin's 95% intervals from `impute` hold the true coefficients."""

import warnings

import numpy as np
import scipy.special
import scipy.stats
from output import publish

import jaxmc

COEFFICIENTS, DRAWS, SIMULATIONS = np.array([1, 0.5, -0.5]), 20, 200


def simulate(seed, count, correlation, mask):
    """Three predictors and the response, with 30% of some of the columns missing."""
    rng = np.random.default_rng(seed)
    covariance = correlation + (1 - correlation) * np.eye(3)
    x = rng.multivariate_normal(np.zeros(3), covariance, count)
    table = np.column_stack([x, x @ COEFFICIENTS + rng.normal(size=count)])
    if mask == "all columns, by chance":
        table[rng.random(table.shape) < 0.3] = np.nan
        return table
    for column, cause in ((0, table[:, 3]), (1, table[:, 2])):
        chances = scipy.special.expit(cause / cause.std() - 1.02)
        table[rng.random(count) < chances, column] = np.nan
    return table


def pooled(tables):
    """The coefficients and their half-widths, with Barnard and Rubin's freedom."""
    estimates, variances, freedom = [], [], len(tables[0]) - 4
    for table in tables:
        design = np.column_stack([table[:, :3], np.ones(len(table))])
        estimate, (squares,), *_ = np.linalg.lstsq(design, table[:, 3])
        estimates.append(estimate)
        variances.append(np.diag(np.linalg.inv(design.T @ design)) * squares / freedom)
    between = (1 + 1 / len(tables)) * np.var(estimates, axis=0, ddof=1)
    total = np.mean(variances, axis=0) + between
    share = between / total
    observed = (freedom + 1) / (freedom + 3) * freedom * (1 - share)
    degrees = 1 / (share**2 / (len(tables) - 1) + 1 / observed)
    widths = scipy.stats.t.ppf(0.975, degrees) * np.sqrt(total)
    return np.mean(estimates, axis=0)[:3], widths[:3]


def main():
    warnings.filterwarnings("ignore", ".*undetermined")
    rows = []
    for setting in (
        (200, 0.5, "two predictors, by other columns"),
        (200, 0.5, "all columns, by chance"),
        (60, 0.2, "two predictors, by other columns"),
    ):
        tables = (
            jaxmc.impute(simulate(k, *setting), DRAWS, k) for k in range(SIMULATIONS)
        )
        estimates, widths = np.transpose(list(map(pooled, tables)), (1, 0, 2))
        covered = np.mean(np.abs(estimates - COEFFICIENTS) <= widths, axis=0)
        row = dict(zip(("rows", "correlation", "missing"), setting, strict=True))
        row |= {f"covers {k + 1}": x for k, x in enumerate(covered)}
        rows.append(
            row | {"largest bias": np.abs(estimates.mean(0) - COEFFICIENTS).max()}
        )
    publish("benchmark_imputation", rows)
