"""ADMM against the factored solver, on both sides of the sizes that pick one."""

import functools

import benchmark_scale
import benchmark_solvers
import instances
import numpy as np
from output import publish
from timing import compiled_for, warm_seconds

import jaxmc


def ratings(name, count, shape, mix, is_dense=False):
    rows, cols, values = instances.power_law_ratings(count, shape)
    obs = jaxmc.observe_entries(rows, cols, values, shape)
    if is_dense:
        matrix = np.full(shape, np.nan)
        matrix[rows, cols] = values
        obs = jaxmc.observe(matrix)
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), mix)
    options = {"weights": weights, "tol": 1e-4, "max_rank": 20}
    return name, obs, benchmark_scale.LAMBDAS[mix], options


def problems():
    for work, _, obs, lam, options in benchmark_solvers.noisy_problems():
        yield work, obs, lam, options
    yield ratings("1 million, weighted", 10**6, (7000, 1000), 1.0)
    yield ratings("1 million, unweighted", 10**6, (7000, 1000), 0.0)
    yield ratings("the weighted million, dense", 10**6, (7000, 1000), 1.0, True)


def main():
    rows = []
    for work, obs, lam, options in problems():
        solve = functools.partial(
            jaxmc.solve_penalized, compiled_for(obs), lam, **options
        )
        rows.append(row := {"work": work})
        for solver in ("admm", "factored"):
            took, compiling, sol = warm_seconds(
                functools.partial(solve, solver=solver), 3
            )
            assert sol.converged
            row |= {solver: took, f"{solver} steps": int(sol.steps)}
            row[f"{solver} compile"] = compiling
    publish("benchmark_choice", rows)
