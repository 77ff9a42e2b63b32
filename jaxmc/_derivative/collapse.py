"""The scaled problem where σ̂ has collapsed, as the exact problem that it then is.

The estimate interpolates every cell that has a weight. Offsets are zero, since their
penalty is part of σ̂, but the mean is still free.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._problems.objectives import Exact
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status
from jaxmc._terms.offsets import RidgeOffsets


def holds(problem: Problem, sol: Solution) -> Array:
    return sol.collapsed & (problem.objective.lam > 0)


def exact_problem(problem: Problem) -> Problem:
    obs, offsets = problem.obs, problem.offsets
    if problem.cell_weights is not None:
        obs = obs.subset(problem.cell_weights > 0)
    if isinstance(offsets, RidgeOffsets):
        # Under this penalty the offsets move by less than a rounding error.
        rigid = jnp.full_like(offsets.ridge, jnp.finfo(offsets.ridge.dtype).eps ** -2)
        offsets = offsets._replace(ridge=rigid)
    return Problem(obs, Exact(), problem.weighting, offsets, penalty=problem.penalty)


def exact_solution(problem: Problem, sol: Solution) -> Solution:
    """It counts as unsolved unless σ̂ has collapsed, so that no system is solved."""
    lam, known = problem.objective.lam, sol.coefficients
    row, col, of_row, of_col = jax.tree.map(
        jnp.zeros_like, (sol.row_offsets, sol.col_offsets, *known[2:])
    )
    return sol._replace(
        row_offsets=row,
        col_offsets=col,
        coefficients=known._replace(row_offsets=of_row, col_offsets=of_col),
        dual=divide(sol.dual, lam),
        objective=divide(sol.objective, lam),
        gap=jnp.where(holds(problem, sol), sol.gap, jnp.inf),
        status=jnp.where(holds(problem, sol), sol.status, Status.MAX_STEPS.value),
    )


def scaled_solution(problem: Problem, exact: Solution) -> Solution:
    """The inverse of `exact_solution`."""
    lam = problem.objective.lam
    return exact._replace(dual=lam * exact.dual, objective=lam * exact.objective)
