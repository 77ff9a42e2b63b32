"""Real tables with a fifth of their cells hidden, and every method at its defaults.

The peers get standardised columns, and jaxmc the table as it is.
"""

import functools
import warnings

import movielens
import numpy as np
import rivals
from output import publish
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from statsmodels.datasets import fertility
from timing import seconds, warm_seconds

import jaxmc


def tables():
    rates = fertility.load_pandas().data.filter(regex=r"^\d+$")
    # scikit-learn's imputers drop empty columns.
    yield "fertility", rates.dropna(how="all").dropna(how="all", axis=1).to_numpy()
    for name in ("wine", "diabetes", "breast_cancer", "digits"):
        yield name.replace("_", " "), getattr(datasets, f"load_{name}")().data


def by_sklearn(imputer, table):
    return seconds(lambda: imputer().fit_transform(table))


PEERS = {
    "SoftImpute": rivals.fancyimpute,
    "KNNImputer": functools.partial(by_sklearn, KNNImputer),
    "IterativeImputer": functools.partial(by_sklearn, IterativeImputer),
    "column means": functools.partial(by_sklearn, SimpleImputer),
}


def hidden_cells(full):
    return ~np.isnan(full) & (np.random.default_rng(0).random(full.shape) < 0.2)


def compare(name, full):
    hidden = hidden_cells(full)
    table, spread = np.where(hidden, np.nan, full), np.nanstd(full, axis=0)

    def rmse(filled):
        errors = (filled - full) / np.where(spread > 0, spread, 1)
        return np.sqrt(np.mean(errors[hidden & (spread > 0)] ** 2))

    warm, compiling, filled = warm_seconds(lambda: jaxmc.complete(table), 1)
    low, high = jaxmc.fit(table).transform_interval(table, 0.9)
    covered = np.mean(((low <= full) & (full <= high))[hidden])
    row = {"table": name, "method": "jaxmc", "RMSE": rmse(filled), "seconds": warm}
    yield row | {"compile": compiling, "90% covers": covered}
    centre, scale = np.nanmean(table, axis=0), np.nanstd(table, axis=0)
    scale[scale == 0] = 1
    for method, fill in PEERS.items():
        took, filled = fill((table - centre) / scale)
        error = rmse(centre + scale * filled)
        yield {"table": name, "method": method, "RMSE": error, "seconds": took}


def ratings():
    train, test = movielens.train_and_test()
    fit = functools.partial(jaxmc.fit_entries, *(train[name] for name in train))
    warm, compiling, model = warm_seconds(fit, 1)
    errors = model.predict(test.userId, test.movieId) - test.rating
    low, high = model.predict_interval(test.userId, test.movieId, 0.9)
    row = {"table": "MovieLens", "method": "jaxmc", "RMSE": np.mean(errors**2) ** 0.5}
    row |= {"seconds": warm, "compile": compiling}
    return row | {"90% covers": test.rating.between(low, high).mean()}


def main():
    # IterativeImputer stops early at its defaults, and some test films are unknown.
    warnings.filterwarnings("ignore", ".*(Early stopping|not in the data)")
    rows = [row for table in tables() for row in compare(*table)]
    publish("benchmark_tables", [*rows, ratings()])
