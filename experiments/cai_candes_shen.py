"""Recover the three 1000 x 1000 matrices of Cai, Candès and Shen (2010) to 1e-6."""

import functools

import instances
import jax
import numpy as np
from output import publish
from timing import warm_seconds

import jaxmc


def recover(rank, share):
    rng = np.random.default_rng(rank)
    matrix = instances.planted(rng, (1000, 1000), rank)
    obs = jaxmc.observe(matrix, rng.random(matrix.shape) < share)
    solve = functools.partial(jaxmc.solve_exact, obs, max_rank=rank + 10)
    seconds, _, sol = warm_seconds(solve, 1)
    error = np.linalg.norm(sol.to_dense() - matrix) / np.linalg.norm(matrix)
    assert sol.converged and error <= 1e-6, (sol.message, error)
    return {
        "rank": rank,
        "observed": share,
        "relative error": error,
        "gap": float(sol.gap),
        "steps": int(sol.steps),
        "seconds": seconds,
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    problems = [(10, 0.12), (50, 0.39), (100, 0.57)]
    publish("cai_candes_shen", [recover(*problem) for problem in problems])
