"""The derivative of a solution, from the conditions that hold at the optimum.

The gradient g(θ, problem) of the objective's smooth form vanishes at the balanced
factors θ, so H dθ = −∂g. That needs the solution alone, and neither the solver nor the
steps that led to it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, full_precision, is_float, squared
from jaxmc._numerics.cg import linear_solve
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.programs import program
from jaxmc._solvers import hessian, smooth
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.smooth import Point
from jaxmc._solvers.solution import Solution, default_tol
from jaxmc._solvers.units import from_standard, standardise, to_standard


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def differentiable(
    solve: Callable[[Problem, Any], Solution],
    widths: tuple[int, ...],
    rough: bool,
    problem: Problem,
    tol: Array,
    extra: Any,
) -> Solution:
    """``solve(problem, extra)``, with the derivative of the optimum in ``problem``.

    The linear system is solved at the first of ``widths`` that holds the rank. If
    that runs out of steps the derivative is NaN, unless a ``rough`` one will do.
    """
    return solve(problem, extra)


@differentiable.defjvp
def _differentiable_jvp(
    solve: Callable,
    widths: tuple[int, ...],
    rough: bool,
    primals: tuple,
    tangents: tuple,
) -> tuple[Solution, Solution]:
    problem, tol, _ = primals
    if problem.objective.is_constrained:
        raise TypeError(
            "solve_exact and solve_bounded have no derivative. Use solve_penalized or "
            "solve_scaled, or put jax.lax.stop_gradient around their arguments."
        )
    sol = differentiable(solve, widths, rough, *primals)
    if (rank := concrete(sol.rank)) is not None:
        widths = (min(width for width in widths if width >= rank),)
    change = _tangent(problem, _floats(tangents[0]), sol, tol, widths, rough)
    codes = np.zeros((), jax.dtypes.float0)
    return sol, _with_floats(sol, change, codes)


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def _with_floats(tree: Any, floats: list[Array], other: Any = None) -> Any:
    """``tree`` with new float leaves, and the rest kept unless ``other`` is given."""
    supply = iter(floats)
    return jax.tree.map(
        lambda x: next(supply) if is_float(x) else x if other is None else other, tree
    )


@program("widths", "rough")
@full_precision
def _tangent(
    problem: Problem,
    d_floats: list[Array],
    sol: Solution,
    tol: Array,
    widths: tuple[int, ...],
    rough: bool,
) -> list[Array]:
    """The tangent of the solution's float leaves, for one of the problem's."""
    standard, units = standardise(problem.packed())
    floats = _floats(problem)

    def at(floats: list[Array]) -> Problem:
        return standardise(_with_floats(problem, floats).packed())[0]

    start = to_standard(sol._resized(widths[-1]), units)
    optimum = Point(*standard.variables(start))
    is_optimal = sol.gap <= jnp.maximum(tol, default_tol(tol.dtype))
    exists = is_optimal & standard.objective.is_differentiable(sol.sigma)

    def outputs(floats: list[Array], point: Point) -> list[Array]:
        result = _solution(at(floats), point, optimum, sol)
        result = result._replace(dual=problem.obs.unpack(result.dual))
        return _floats(from_standard(result, problem.objective, units))

    _, rhs = jax.jvp(lambda x: _minus_gradient(at(x), optimum), (floats,), (d_floats,))
    d_point = linear_solve(
        lambda x: hessian.Hessian(standard, optimum).matvec(x),
        rhs,
        hessian.solver_at(standard, optimum, widths, exists, tol, rough),
    )
    _, result = jax.jvp(outputs, (floats, optimum), (d_floats, d_point))
    return [x * jnp.where(exists, 1, jnp.nan).astype(x.dtype) for x in result]


def _minus_gradient(problem: Problem, point: Point) -> Point:
    estimate = problem.estimate(*point)
    loss = problem.loss(estimate, point.offsets)
    lam = problem.objective.plain_lam(loss, problem.n_observed, 0)
    gradient = smooth.gradient(problem, point, problem.slope(estimate), lam)
    return jax.tree.map(jnp.negative, gradient)


def _solution(
    problem: Problem, point: Point, optimum: Point, sol: Solution
) -> Solution:
    """``sol`` as a function of the problem and the point, in standard units."""
    objective, estimate = problem.objective, problem.estimate(*point)
    nuclear = (squared(optimum.a) + squared(optimum.b)) / 2
    sizes = problem.sizes(estimate, point.offsets, nuclear)
    lam = objective.plain_lam(sizes.loss, sizes.n_observed, 0)
    # The objective is stationary in the point, so it needs no linear solve.
    stationary = problem.sizes(problem.estimate(*optimum), optimum.offsets, nuclear)
    return (
        jax.lax.stop_gradient(sol)
        ._replace(
            **problem.fields(*point),
            singular_values=jnp.sum(point.a**2, axis=0),
            dual=-divide(objective.lam, lam) * problem.slope(estimate),
            objective=objective.value(stationary),
            sigma=objective.sigma(sizes, lam),
        )
        ._resized(sol.left.shape[1])
    )
