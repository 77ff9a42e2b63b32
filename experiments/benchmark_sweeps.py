"""Sweeps: against textbook solves, from a cold start, adaptive, and in chunks."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import rivals
from output import publish
from paper_figures import RANKS, RATES, SIZE, WEIGHTS
from threadpoolctl import threadpool_limits
from timing import seconds, warm_seconds

import jaxmc
from jaxmc import sweeps

CORES, SAMPLE = os.cpu_count(), 8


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


def first_result():
    """From the start of the command, with no cache, until it has stored a trial."""
    for name, grid in (
        ("the paper's grid", (SIZE, RANKS, RATES)),
        ("50 x 50", (50, 3, RATES)),
    ):
        command = [sys.executable, "-m", "jaxmc", "sweep", "--no-cache", "--quiet"]
        flags = ("--size", "--ranks", "--rates", "--weights")
        for flag, values in zip(flags, (*grid, WEIGHTS), strict=True):
            command += [flag, ",".join(map(str, np.ravel(values)))]
        with tempfile.TemporaryDirectory() as folder:
            start, stored = time.perf_counter(), Path(folder, "trials.csv")
            with subprocess.Popen([*command, "-o", folder]) as process:
                while not stored.exists() and process.poll() is None:
                    time.sleep(0.05)
                took = time.perf_counter() - start
                process.kill()
            assert stored.exists()
        yield {"sweep": name, "seconds to the first result": took}


def adaptive_against_grid():
    """The grid has the paper's rates and trials. The reference is a closer search."""
    for size, rank in ((100, 3), (SIZE, 5)):
        locate = functools.partial(sweeps.locate, size, rank, RATES)
        reference = locate(precision=0.015, trials=20_000, seed=1).points.rate[0]
        took, trials = seconds(
            functools.partial(sweeps.run, size, rank, RATES, trials=100)
        )
        grid = sweeps.transitions(trials).assign(trials=len(trials))
        searched, (found, _) = seconds(locate)
        for way, points, spent in (("grid", grid, took), ("adaptive", found, searched)):
            (point,) = points.filter(["trials", "rate", "low", "high"]).to_dict(
                "records"
            )
            row = {"size": size, "way": way, "seconds": spent} | point
            yield row | {"error": point["rate"] / reference - 1}


def certified_alone(key, matrix, sample, weights, rank):
    verdict = jaxmc.certify_recovery(
        matrix, sample.observed, weights=weights, rank=rank
    )
    return {"recovered": verdict.recovered, "failed": verdict.failed}


def batched_against_looped():
    """With empirical weights no proof serves two rates, so all do the same work."""
    for size, rank, trials in ((20, 2, 256), (50, 3, 208)):
        rates = []
        for way, options in (
            ("a loop over certify_recovery", {"method": certified_alone, "chunk": 1}),
            ("in stages, one trial a call", {"chunk": 1}),
            ("in stages, in chunks", {}),
        ):
            grid = size, rank, [0.5, 1, 2, 4, 8, 16]
            run = functools.partial(sweeps.run, *grid, trials=trials, **options)
            took, _, table = warm_seconds(run, 1)
            rates.append(len(table) / took)
            row = {"size": size, "way": way, "trials a second": rates[-1]}
            yield row | {"gain": rates[-1] / rates[0]}


def main():
    publish("benchmark_sweep_start", list(first_result()))
    publish("benchmark_vmap", list(batched_against_looped()))
    publish("benchmark_adaptive", list(adaptive_against_grid()))
    publish("benchmark_sweeps", list(against_the_textbook()))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
