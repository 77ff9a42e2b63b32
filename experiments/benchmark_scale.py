"""Up to 100 million synthetic ratings, with 143 a row and 1,000 a column.

Each solve has a process of its own, for its peak memory.
"""

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import instances
import jax
import numpy as np
import rivals
from output import publish
from timing import cold_seconds, seconds

import jaxmc

TOL, MAX_RANK = 1e-4, 20
# By mix: just above the noise, so that the optimum has the planted rank.
LAMBDAS = {1.0: 30.0, 0.0: 100.0}
# A peer is stopped once it has taken this many times our time.
PATIENCE = 5
# The largest problem is there for its time per step and its memory.
MAX_STEPS = {1: 1000, 10: 1000, 100: 100}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_ratings(path, millions):
    shape = (7000 * millions, 1000 * millions)
    np.savez(path, *instances.power_law_ratings(millions * 10**6, shape), shape)


def read_ratings(path):
    *columns, shape = np.load(path).values()
    return *columns, tuple(shape.tolist())


def solve(path, mix, dtype):
    jax.config.update("jax_enable_x64", dtype == "float64")
    preparing, obs = seconds(lambda: jaxmc.observe_entries(*read_ratings(path)))
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), mix)
    options = {"weights": weights, "tol": TOL, "max_rank": MAX_RANK}
    options["max_steps"] = MAX_STEPS[obs.values.size // 10**6]
    took, compiling, sol = cold_seconds(
        lambda: jaxmc.solve_penalized(obs, LAMBDAS[mix], **options)
    )
    row = {"entries": obs.values.size, "dtype": dtype, "mix": mix}
    row |= {"prepare": preparing, "compile": compiling, "seconds": took}
    row |= {"steps": int(sol.steps), "a step": took / int(sol.steps)}
    row["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row |= {"rank": int(sol.rank), "gap": float(sol.gap)}
    row["converged"] = bool(sol.converged)
    print(row, flush=True)
    return row


def against_peers(path, ours):
    entries, budget = read_ratings(path), PATIENCE * ours
    for name, variant in (("softImpute", "als-sparse"), ("cmfrec", "cg")):
        race = (name, variant, entries, LAMBDAS[0.0], MAX_RANK)
        first, _ = rivals.run_peer(*race, 2)
        sweeps = int(2 * budget / first)
        took, gap = rivals.run_peer(*race, sweeps)
        if gap <= TOL:
            took, gap = rivals.peer_seconds(*race, TOL, sweeps // 3), TOL
        yield {"peer": name, "seconds": took, "gap": gap, "ratio": took / ours}


def main():
    runs = {
        1: [(1.0, "float64")],
        10: [(1.0, "float64"), (1.0, "float32"), (0.0, "float64")],
        100: [(1.0, "float32")],
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.npz")
        for millions, settings in runs.items():
            in_new_process(write_ratings, path, millions)
            rows += [in_new_process(solve, path, *setting) for setting in settings]
            publish("benchmark_scale", rows)
            if millions == 10:
                publish(
                    "benchmark_scale_peers", against_peers(path, rows[-1]["seconds"])
                )
