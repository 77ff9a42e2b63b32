"""Up to 100 million synthetic ratings, with 143 a row and 1,000 a column.

Each solve has a process of its own, for its peak memory.
"""

import functools
import resource
import tempfile
from pathlib import Path

import instances
import jax
import jax.numpy as jnp
import numpy as np
import rivals
from output import publish
from processes import in_new_process
from timing import cold_seconds, compiled_for, seconds, warm_seconds

import jaxmc

TOL, MAX_RANK = 1e-4, 20
# By mix: just above the noise, so that the optimum has the planted rank.
LAMBDAS = {1.0: 30.0, 0.0: 100.0}
# A peer is stopped once it has taken this many times our time.
PATIENCE = 5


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
    obs = compiled_for(obs)
    options = {"weights": weights, "tol": TOL, "max_rank": MAX_RANK}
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


def passes(path, dtype):
    """Each product with the entries, against the time to stream what it must touch.

    That is the indices and the value of each entry, and each factor once.
    """
    jax.config.update("jax_enable_x64", dtype == "float64")
    obs = jaxmc.observe_entries(*read_ratings(path)).packed()
    cells, size = obs.values, np.dtype(dtype).itemsize
    left, right = (jnp.ones((n, MAX_RANK + 4), dtype) for n in obs.shape)
    # In place, since new pages cost more than reading and writing them.
    scale, array = jax.jit(jnp.negative, donate_argnums=0), jnp.ones(2**27, dtype)
    times = []
    for _ in range(6):
        took, array = seconds(functools.partial(scale, array))
        times.append(took)
    bandwidth = 2 * array.nbytes / min(times)
    for name, product, operands, indices in (
        ("sample", type(obs).sample, (left, right), 1),
        ("matmul", type(obs).matmul, (cells, right), 1),
        ("rmatmul", type(obs).rmatmul, (cells, left), 2),
    ):
        took, _, _ = warm_seconds(
            functools.partial(jax.jit(product), obs, *operands), 3
        )
        streamed = cells.size * (4 * indices + size) + left.nbytes + right.nbytes
        gathered = cells.size * left[0].nbytes
        row = {"entries": int(obs.count), "dtype": dtype, "pass": name, "seconds": took}
        row |= {"GB/s": bandwidth / 1e9, "streaming": streamed / bandwidth}
        yield row | {"with the gathers": (streamed + gathered) / bandwidth}


def timed_passes(path, dtype):
    return list(passes(path, dtype))


def main():
    # The mix and the dtype of each solve, by millions of entries.
    runs = {
        1: [(1.0, "float64")],
        10: [(1.0, "float64"), (1.0, "float32"), (0.0, "float64")],
        100: [(1.0, "float32")],
    }
    rows, costs = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.npz")
        for millions, settings in runs.items():
            in_new_process(write_ratings, path, millions)
            for mix, dtype in settings:
                rows.append(in_new_process(solve, path, mix, dtype))
                if mix and millions > 1:
                    costs += in_new_process(timed_passes, path, dtype)
                    publish("benchmark_passes", costs)
            publish("benchmark_scale", rows)
            if millions == 10:
                publish(
                    "benchmark_scale_peers", against_peers(path, rows[-1]["seconds"])
                )
