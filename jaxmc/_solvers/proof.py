"""How near anyone's matrix is to the optimum of a problem."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import divide, norm
from jaxmc._numerics.linalg import as_factors, factored_svd
from jaxmc._numerics.programs import program
from jaxmc._problems.making import check_problem
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.api import solve
from jaxmc._solvers.calls import MAX_STEPS, checked_estimate
from jaxmc._solvers.scales import shown


class Proof(NamedTuple):
    """The result of `certify`.

    Attributes:
        gap: A bound on (objective − optimum) / objective; NaN under a concave penalty.
            It also bounds any violation of a constraint, relative to the data.
        objective: The objective at the matrix.
        dual: The feasible dual point that proves the gap, shaped like ``obs.values``.
    """

    gap: Array
    objective: Array
    dual: Array


def certify(
    problem: Problem,
    x: ArrayLike | Solution,
    *,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
) -> Proof:
    """Prove how near a matrix is to the optimum, whoever found it. Traceable.

    It solves the problem for a dual point, so the gap is within ``tol`` of the true
    one, and it takes as long as `solve`. It has no derivative.

    Args:
        problem: From `jaxmc.problems`.
        x: The whole estimate, as ``to_dense`` gives it, or a `Solution` of any problem
            of this shape. If the problem has offsets or features, a matrix is taken to
            have the optimum's offsets and coefficients.
        tol, max_steps, max_rank: For that solve. The gap holds if it ends early too.

    Example:
        >>> problem = jaxmc.problems.penalized(jaxmc.observe(jnp.ones((2, 2))), 1.0)
        >>> proof = jaxmc.certify(problem, jnp.ones((2, 2)))  # the optimum is 1.5
        >>> round(float(proof.objective), 3), round(float(proof.gap), 3)
        (2.0, 0.25)
    """
    check_problem(problem)
    problem, x = jax.lax.stop_gradient((problem, checked_estimate("x", x, problem.obs)))
    best = solve(problem, tol=tol, max_steps=max_steps, max_rank=max_rank)
    dual, best = best.dual, best._replace(dual=None)
    if isinstance(x, Solution):
        x = x._for_features(problem.weighting.features)
    gap, objective = _gap_and_objective(problem, best, x)
    return Proof(gap, objective, dual)


@program(is_small=True)
def _gap_and_objective(
    problem: Problem, best: Solution, x: Array | Solution
) -> tuple[Array, Array]:
    point = x if isinstance(x, Solution) else _beside(best, x)
    if isinstance(x, Solution) and not problem.offsets.has_mean:
        point = _with_offsets_as_factors(x)
    a, b, offsets = problem.variables(point)
    u, values, v = factored_svd(a, b, is_exact=True)
    estimate = shown(problem.obs, x)
    penalty = problem.penalty.value(values).sum()
    sizes = problem.sizes(problem.obs.restrict(estimate), offsets, penalty)
    lower = best.objective * (1 - jnp.minimum(best.gap, 1))
    gap = problem.objective.relative_gap(sizes, lower)
    # How far Y is from the matrices that the penalty allows.
    outside = norm(u * values - problem.penalty._left(u * values, v))
    gap = jnp.maximum(gap, divide(outside, norm(values)))
    rounding = (16 + math.log2(estimate.size)) * jnp.finfo(gap.dtype).eps
    return gap + rounding, problem.objective.value(sizes)


def _beside(best: Solution, x: Array) -> Solution:
    """Return x as the optimum, with more columns for the difference."""
    return _with_columns(best, *as_factors(x - best.to_dense()))


def _with_offsets_as_factors(x: Solution) -> Solution:
    """Return the solution for a problem in which offsets are a part of X."""
    row, col = x.mean + x.row_offsets, x.col_offsets
    left = jnp.stack([row, jnp.ones_like(row)], axis=1)
    return _with_columns(x, left, jnp.stack([jnp.ones_like(col), col], axis=1))


def _with_columns(sol: Solution, left: Array, right: Array) -> Solution:
    wider = sol._resized(sol.left.shape[1] + left.shape[1])
    return wider._replace(
        left=jnp.hstack([sol.left, left]), right=jnp.hstack([sol.right, right])
    )
