"""Public panels, and the placebo design of Arkhangelsky and others (2021).

The folder that JAXMC_PANELS names holds california_prop99.csv, CPS.csv and PENN.csv
from the R package synthdid, and hangzhou.mat, which is tensor.mat from transdim.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import rivals
import scipy.io
import scipy.linalg
import statsmodels.api as sm

NAMES = {name: name for name in ("unit", "time", "outcome", "treated")}
TREATED_UNITS = TREATED_PERIODS = 10


def folder():
    if "JAXMC_PANELS" not in os.environ:
        raise SystemExit(f"Set JAXMC_PANELS to a folder with the files.\n\n{__doc__}")
    return Path(os.environ["JAXMC_PANELS"]).absolute()


def wide(file, column):
    table = pd.read_csv(folder() / file, sep=";")
    return table.pivot(index=table.columns[0], columns=table.columns[1], values=column)


def long(outcome, treated):
    units, times = np.indices(np.shape(outcome)).reshape(2, -1)
    cells = np.ravel(outcome), np.ravel(treated).astype(int)
    return pd.DataFrame(dict(zip(NAMES, (units, times, *cells), strict=True)))


def prop99():
    return long(
        *(wide("california_prop99.csv", x) for x in ("PacksPerCapita", "treated"))
    )


def hangzhou(rate):
    """The table with holes, and the values that were hidden, as transdim draws them."""
    tensor = scipy.io.loadmat(folder() / "hangzhou.mat")["tensor"].transpose(0, 2, 1)
    is_kept = (
        np.round(np.random.RandomState(1000).rand(*tensor.shape) + 0.5 - rate) == 1
    )
    truth, is_kept = (
        x.transpose(0, 2, 1).reshape(len(x), -1).T for x in (tensor, is_kept)
    )
    return (np.where((truth > 0) & x, truth, np.nan) for x in (is_kept, ~is_kept))


class Design(NamedTuple):
    signal: np.ndarray
    noise: np.ndarray  # its covariance over time
    chances: np.ndarray

    def draw(self, rng):
        """A panel whose treatment has no effect."""
        count = len(self.chances)
        units = np.flatnonzero(rng.random(count) < self.chances)
        units = rng.permutation(units if len(units) else count)[:TREATED_UNITS]
        treated = np.zeros(self.signal.shape, bool)
        treated[units, -TREATED_PERIODS:] = True
        noise = rng.standard_normal(treated.shape) @ np.linalg.cholesky(self.noise).T
        return long(self.signal + noise, treated)


def design(outcome, policy):
    """Rank 4 plus AR(2) noise, where units like those with the policy are treated."""
    y = (
        (outcome - np.mean(outcome.to_numpy())) / np.std(outcome.to_numpy())
    ).to_numpy()
    u, s, vt = np.linalg.svd(y, full_matrices=False)
    rest = y - (signal := u[:, :4] * s[:4] @ vt[:4])
    lagged = np.c_[rest[:, 1:-1].ravel(), rest[:, :-2].ravel()]
    first, second = np.linalg.lstsq(lagged, rest[:, 2:].ravel())[0].round(2)
    lags = [1, first / (1 - second)]
    while len(lags) < y.shape[1]:
        lags.append(first * lags[-1] + second * lags[-2])
    noise = scipy.linalg.toeplitz(lags)
    noise *= np.linalg.norm(rest.T @ rest / len(y)) / np.linalg.norm(noise)
    has_policy = policy.iloc[:, -1].to_numpy(float)
    logit = sm.GLM(has_policy, sm.add_constant(u[:, :4]), sm.families.Binomial())
    return Design(signal, noise, logit.fit().fittedvalues)


def diff_diff(estimator, panels, timeout=None, **options):
    """The peer's average effect for each panel."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        pd.concat(dict(enumerate(panels)), names=["panel", "row"]).to_csv(file.name)
        command = [
            *rivals.COMMANDS["panels"],
            file.name,
            estimator,
            json.dumps(options),
        ]
        output = subprocess.check_output(command, timeout=timeout)
    return np.array(output.split(), float)
