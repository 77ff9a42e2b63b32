"""The default fit of a million ratings, with and without a first search on a sample."""

import resource
import time

import instances
import numpy as np
from output import publish
from processes import in_new_process

import jaxmc
from jaxmc._methods.convex import selection


def fit(has_sample):
    if not has_sample:
        selection.sample_of = lambda *_: None
    entries = instances.power_law_ratings(1_100_000, (7000, 1000))
    is_test = np.arange(len(entries[0])) % 11 == 0
    *pairs, values = (x[is_test] for x in entries)
    entries = [x[~is_test] for x in entries]
    start = time.perf_counter()
    model = jaxmc.fit_entries(*entries)
    row = {"entries": len(entries[0]), "sample": has_sample}
    row["seconds"] = time.perf_counter() - start
    row["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row["RMSE"] = np.sqrt(np.mean((model.predict(*pairs) - values) ** 2))
    row |= {"rank": model.report.rank, "converged": model.report.converged}
    return row


def main():
    publish("benchmark_fits", [in_new_process(fit, x) for x in (True, False)])
