"""`solve_rank` on 1000 x 1000 of rank 5, near the information limit."""

import functools

import numpy as np
from output import publish
from timing import seconds

import jaxmc

SIZE, RANK, TRIALS = 1000, 5, 12


def instance(seed, oversampling, condition):
    """Uniform cells, drawn again until each line has as many as the rank."""
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((SIZE, RANK)))[0] for _ in range(2))
    matrix = (u * np.geomspace(condition, 1, RANK)) @ v.T
    count = int(oversampling * RANK * (2 * SIZE - RANK))
    while True:
        cells = np.divmod(rng.choice(matrix.size, count, replace=False), SIZE)
        if min(np.bincount(x, minlength=SIZE).min() for x in cells) >= RANK:
            return matrix, cells


def solved(matrix, cells):
    return jaxmc.solve_rank(
        jaxmc.observe_entries(*cells, matrix[cells], matrix.shape), RANK
    )


def trials(oversampling, condition):
    rows = []
    for seed in range(TRIALS):
        matrix, cells = instance(seed, oversampling, condition)
        trial = functools.partial(solved, matrix, cells)
        took, sol = seconds(trial)
        if seed == 0:
            first, (took, _) = took, seconds(trial)
            compiling = first - took
        error = np.linalg.norm(sol.to_dense() - matrix) / np.linalg.norm(matrix)
        rows.append((error < 1e-6, sol.converged and error >= 1e-6, took, sol.steps))
    recovered, wrong, times, steps = np.array(rows).T
    return {
        "samples a degree of freedom": oversampling,
        "condition number": condition,
        "trials": TRIALS,
        "recovered": recovered.sum(),
        "converged but not recovered": wrong.sum(),
        "median steps": np.median(steps),
        "median seconds": np.median(times),
        "longest": times.max(),
        "compile": compiling,
    }


def main():
    cases = (1.4, 10), (1.6, 10), (2.5, 10), (1.6, 1e5), (2.0, 1e5)
    publish("benchmark_rank", [trials(*case) for case in cases])
