"""Solving on the host, where the rank cap can grow until the gap certifies it."""

import jax.numpy as jnp

from jaxmc._observations import DenseObservations, Observations
from jaxmc._solvers import driver
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution, Status

_CAPS = (20, 60, 124, 252, 508)
_SMALL_PROBLEM = 1_000_000


def caps_for(obs: Observations, max_rank: int | None) -> list[int]:
    """The caps to go through. Each costs a compilation, so cheap ones are skipped."""
    dense = isinstance(obs, DenseObservations)
    last = min(*obs.shape, max_rank or (max(obs.shape) if dense else _CAPS[-1]))
    skips_first = not dense and obs.values.size <= _SMALL_PROBLEM
    return [cap for cap in _CAPS[skips_first:] if 2 * cap <= last] + [last]


def solve_growing(
    problem: Problem,
    init: Solution,
    caps: list[int],
    tol: float,
    max_steps: int,
    thrifty: bool = False,
) -> Solution:
    """Solve under the first cap that holds ``init``, and the next while they bind.

    A ``thrifty`` solve is a mere try, and gives up sooner than compile a wide solver.
    """
    sol, steps, rank = init, 0, int(init.rank)
    tolerance = jnp.asarray(tol, problem.obs.values.dtype)
    for cap in (cap for cap in caps if cap >= rank):
        provisional = jnp.array(cap < caps[-1])
        limits = driver.Limits(tolerance, jnp.int32(max_steps), provisional)
        sol = driver.solve(problem, sol._resized(cap), limits, cap)
        steps += int(sol.steps)
        if int(sol.status) != Status.RANK_CAPPED or (thrifty and cap >= _CAPS[1]):
            break
    return sol._replace(steps=jnp.int32(steps))
