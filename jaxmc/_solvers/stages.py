"""Widen the block while the rank cap binds, so that a low rank is solved cheaply."""

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import when
from jaxmc._numerics.checks import concrete
from jaxmc._observations import DenseObservations, Observations
from jaxmc._solvers import driver
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution, Status
from jaxmc._solvers.start import zero_solution

SPARSE_MAX_RANK = 128
_FIRST_RANK = 20


def rank_caps(obs: Observations, max_rank: int | None) -> tuple[int, ...]:
    """The caps to try in turn. The last is the width of the solution's factors."""
    short = min(obs.shape)
    if max_rank is not None:
        return (min(max_rank, short),)
    dense = isinstance(obs, DenseObservations)
    last = short if dense else min(short, SPARSE_MAX_RANK)
    return *(cap for cap in (_FIRST_RANK, SPARSE_MAX_RANK) if 4 * cap <= last), last


def cold_start(obs: Observations, max_rank: int | None) -> Solution:
    """A start with the shapes of the solution, for a loop to carry."""
    return zero_solution(obs, rank_caps(obs, max_rank)[-1])


def solve(
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    tol: Array,
    max_steps: Array,
) -> Solution:
    """Solve under each cap in turn, until one does not bind.

    On concrete input, a stage that is not needed is not compiled either.
    """

    def run(sol: Solution, cap: int, budget: Array = max_steps) -> Solution:
        limits = driver.Limits(tol, budget - sol.steps, jnp.array(cap < caps[-1]))
        result = driver.solve(problem, sol._resized(cap), limits, cap)
        return result._replace(steps=sol.steps + result.steps)._resized(caps[-1])

    def run_if(needed: Array, sol: Solution, cap: int) -> Solution:
        if concrete(needed) is not None:
            return run(sol, cap) if needed else sol
        budget = jnp.where(needed, max_steps, sol.steps)
        return when(needed, lambda: run(sol, cap, budget), sol)

    if init is None:
        sol, caps_left = run(zero_solution(problem.obs, caps[0]), caps[0]), caps[1:]
    else:
        sol, caps_left = init._resized(caps[-1]), caps
        steps = jnp.zeros_like(sol.steps)
        sol = sol._replace(steps=steps, status=steps + Status.RANK_CAPPED)
    for cap in caps_left:
        if len(caps) == 1:
            return run(sol, cap)
        has_room = (sol.rank <= cap) | (cap == caps[-1])
        sol = run_if((sol.status == Status.RANK_CAPPED) & has_room, sol, cap)
    return sol
