"""Accuracy on real tables with a fifth of their cells hidden, over five masks.

The peers get standardised columns, and jaxmc the table as it is. The peers' errors do
not change, and take half an hour, so they are kept in build/ for the next run.
"""

import json
import warnings
from pathlib import Path

import movielens
import numpy as np
import pandas as pd
import real_tables
import rivals
from output import publish
from sklearn.ensemble import RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import jaxmc

SEEDS = range(5)
KEPT = Path(__file__).parents[1] / "build" / "peer_errors.jsonl"


def miss_forest(table):
    forest = RandomForestRegressor(50, max_features="sqrt", random_state=0)
    return IterativeImputer(forest, max_iter=5, random_state=0).fit_transform(table)


def row_and_column_means(table):
    known, rows = ~np.isnan(table), np.zeros((len(table), 1))
    for _ in range(50):
        columns = np.nanmean(table - rows, 0)
        sums = np.nansum(table - columns, 1, keepdims=True)
        rows = sums / np.maximum(known.sum(1, keepdims=True), 1)
    return np.where(known, table, rows + columns)


PEERS = {
    "KNNImputer": lambda table: KNNImputer().fit_transform(table),
    "IterativeImputer": lambda table: IterativeImputer().fit_transform(table),
    "means": row_and_column_means,
}
ON_RANDOM_MASKS = {
    "missForest": miss_forest,
    "SoftImpute": lambda table: rivals.fancyimpute(table)[1],
}


def rmse(filled, full, hidden):
    spread = np.nanstd(full, axis=0)
    errors = (filled - full) / np.where(spread > 0, spread, 1)
    return float(np.sqrt(np.mean(errors[hidden & (spread > 0)] ** 2)))


def of_peers(name, full, mask, seed):
    KEPT.parent.mkdir(exist_ok=True)
    KEPT.touch()
    for key, errors in map(json.loads, KEPT.read_text().splitlines()):
        if key == [name, mask, seed]:
            return errors
    hidden = real_tables.hidden_cells(full, mask, seed)
    table = np.where(hidden, np.nan, full)
    centre, scale = np.nanmean(table, axis=0), np.nanstd(table, axis=0)
    scale[scale == 0] = 1
    errors = {
        peer: rmse(centre + scale * fill((table - centre) / scale), full, hidden)
        for peer, fill in (
            PEERS | ON_RANDOM_MASKS if mask == "random" else PEERS
        ).items()
    }
    with KEPT.open("a") as file:
        print(json.dumps([[name, mask, seed], errors]), file=file)
    return errors


def of_jaxmc(full, mask, seed):
    hidden = real_tables.hidden_cells(full, mask, seed)
    model = jaxmc.fit(table := np.where(hidden, np.nan, full))
    low, high = model.transform_interval(table, 0.9)
    covered = np.mean(((low <= full) & (full <= high))[hidden])
    return {"jaxmc": rmse(model.transform(table), full, hidden), "90% covers": covered}


def of_ratings():
    train, test = movielens.train_and_test()
    model = jaxmc.fit_entries(*(train[name] for name in train))
    low, high = model.predict_interval(test.userId, test.movieId, 0.9)
    return {"table": "MovieLens", "90% covers": test.rating.between(low, high).mean()}


def main():
    # IterativeImputer stops early at its defaults, and a mask can empty a row.
    warnings.filterwarnings("ignore", ".*(Early stopping|undetermined|not in the data)")
    rows = []
    for mask in real_tables.MASKS:
        for name, full in real_tables.all_ten():
            each = (
                of_jaxmc(full, mask, k) | of_peers(name, full, mask, k) for k in SEEDS
            )
            row = {"mask": mask, "table": name, "shape": "{} x {}".format(*full.shape)}
            rows.append(row | pd.DataFrame(each).mean().to_dict())
    publish("benchmark_tables", [*rows, of_ratings()])
