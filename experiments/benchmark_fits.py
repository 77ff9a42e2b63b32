"""The default fit of a million ratings, with and without a first search on a sample."""

import resource
import time

import instances
import numpy as np
from output import publish
from processes import in_new_process

import jaxmc
from jaxmc._methods.convex import selection


def chosen_stars():
    """Ratings of 1 to 5, by users who more often rate what they like."""
    rng, (users, items) = np.random.default_rng(0), (12_000, 3000)
    left = rng.normal(size=(users, 20)) / np.arange(1, 21)
    taste = 0.45 * left @ rng.normal(size=(20, items))
    activity, fame = rng.normal(size=(users, 1)), rng.normal(size=items)
    chance = 0.01 * np.exp(0.8 * activity + 1.1 * fame + taste)
    rows, cols = np.nonzero(rng.random(chance.shape) < chance)
    offsets = 3.4 + 0.3 * (rng.normal(size=users)[rows] + fame[cols])
    stars = offsets + taste[rows, cols] + 0.8 * rng.normal(size=len(rows))
    return rows, cols, np.clip(stars.round(), 1, 5)


DATA = {
    "chosen stars": chosen_stars,
    "power law": lambda: instances.power_law_ratings(1_100_000, (7000, 1000)),
}


def fit(data, has_sample):
    if not has_sample:
        selection.sample_of = lambda *_: None
    entries = DATA[data]()
    is_test = np.arange(len(entries[0])) % 11 == 0
    *pairs, values = (x[is_test] for x in entries)
    entries = [x[~is_test] for x in entries]
    start = time.perf_counter()
    model = jaxmc.fit_entries(*entries)
    row = {"data": data, "entries": len(entries[0]), "sample": has_sample}
    row["seconds"] = time.perf_counter() - start
    row["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row["method"] = model.report.method
    row["RMSE"] = np.sqrt(np.mean((model.predict(*pairs) - values) ** 2))
    row |= {"rank": model.report.rank, "converged": model.report.converged}
    return row


def main():
    rows = [in_new_process(fit, data, x) for data in DATA for x in (True, False)]
    publish("benchmark_fits", rows)
