"""Certified trials against textbook solves, and what vmap gains over a loop."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import rivals
from output import publish
from paper_figures import RANKS, RATES, SIZE, WEIGHTS
from threadpoolctl import threadpool_limits
from timing import seconds, warm_seconds

from jaxmc import sweeps

CORES, SAMPLE = min(os.cpu_count(), 8), 16


def textbook_trial(trial):
    matrix, sample = sweeps.instance(SIZE, trial.rank, trial.rate, trial.trial)
    p = sample.true if trial.weights == "true" else sample.empirical
    weights = {
        "uniform": np.ones((2, SIZE)),
        "paper-smoothed": np.sqrt(p) / 2 + 1 / (2 * SIZE),
    }.get(trial.weights, np.sqrt(p))
    return rivals.textbook_exact(matrix, sample.observed, *weights, 1e-5, 16)


def against_the_textbook():
    """Both sides keep every core busy with a trial of its own."""
    grid = functools.partial(sweeps.run, SIZE, RANKS, RATES, weights=WEIGHTS, trials=1)
    warm, compiling, trials = warm_seconds(grid, 1)
    some = list(trials.sample(SAMPLE, random_state=0).itertuples())
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(CORES) as pool:
        took, _, recovered = np.array(list(pool.map(textbook_trial, some))).T
    assert not any(t.failed and found for t, found in zip(some, recovered, strict=True))

    def alone(trial):
        return sweeps.run(SIZE, trial.rank, trial.rate, weights=trial.weights, trials=1)

    same, _, _ = warm_seconds(lambda: [alone(trial) for trial in some], 1)
    decided = (trials.recovered | trials.failed).mean()
    textbook = took.mean() / CORES
    for work, count, each, first, share in (
        ("textbook, the sample", SAMPLE, textbook, 0, recovered.mean()),
        ("jaxmc, the sample in turn", SAMPLE, same / SAMPLE, compiling, decided),
        ("jaxmc, the grid", len(trials), warm / len(trials), compiling, decided),
    ):
        row = {"work": work, "trials": count, "an hour": 3600 / each, "compile": first}
        yield row | {"decided": share, "ratio": textbook / each}


def vmap_gain():
    for size, rank, trials, chunks in (
        (20, 2, 128, (1, 8, 32)),
        (50, 3, 64, (1, 4, 16)),
        (500, 10, 4, (1, 4)),
    ):
        rates = []
        for chunk in chunks:
            grid = (size, rank, [0.5, 1, 2, 4, 8, 16])
            sweeps.run(*grid[:2], 0.5, trials=CORES * chunk, chunk=chunk)
            run = functools.partial(sweeps.run, *grid, trials=trials, chunk=chunk)
            took, table = seconds(run)
            rates.append(len(table) / took)
            row = {"size": size, "chunk": chunk, "trials a second": rates[-1]}
            yield row | {"gain": rates[-1] / rates[0]}


def main():
    jax.config.update("jax_num_cpu_devices", CORES)
    publish("benchmark_sweeps", list(against_the_textbook()))
    publish("benchmark_vmap", list(vmap_gain()))
