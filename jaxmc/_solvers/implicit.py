"""The derivative of a solution, from the conditions that hold at the optimum.

The gradient g(θ, problem) of the objective's smooth form vanishes at the balanced
factors θ, so H dθ = −∂g. That needs the solution alone, and neither the solver nor the
steps that led to it. A constraint adds its multiplier to θ, and its equation to g.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import cross, divide, is_float, nan_unless
from jaxmc._numerics.cg import linear_solve
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._solvers.conditions import Stationary, Unknowns
from jaxmc._solvers.derivative_status import DerivativeStatus
from jaxmc._solvers.optimum import Accuracy, Optimum
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution
from jaxmc._solvers.units import from_standard, standardise


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
@core_settings
def differentiable(
    solve: Callable[[Problem, Any], Solution],
    widths: tuple[int, ...],
    rough: bool,
    problem: Problem,
    accuracy: Accuracy,
    extra: Any,
) -> Solution:
    """``solve(problem, extra)``, with the derivative of the optimum in ``problem``.

    The linear system is solved at the first of ``widths`` that holds the rank. If
    that runs out of steps the derivative is NaN, unless a ``rough`` one will do.
    """
    return solve(problem, extra)


@differentiable.defjvp
@core_settings
def _differentiable_jvp(
    solve: Callable,
    widths: tuple[int, ...],
    rough: bool,
    primals: tuple,
    tangents: tuple,
) -> tuple[Solution, Solution]:
    problem, accuracy, _ = primals
    sol = differentiable(solve, widths, rough, *primals)
    d_floats, widths = _floats(tangents[0]), _needed(widths, sol)
    change = _tangent(problem, d_floats, sol, accuracy, widths, rough)
    return sol, _with_floats(sol, change, np.zeros((), jax.dtypes.float0))


def with_derivative_status(
    problem: Problem, sol: Solution, accuracy: Accuracy, widths: tuple[int, ...]
) -> Solution:
    inputs = jax.lax.stop_gradient((problem, sol, accuracy))
    return sol._replace(derivative_status=_status(*inputs, _needed(widths, sol)))


@program("widths")
def _status(
    problem: Problem, sol: Solution, accuracy: Accuracy, widths: tuple[int, ...]
) -> Array:
    return Optimum(problem, sol, accuracy, widths, False).checked_status()


def _needed(widths: tuple[int, ...], sol: Solution) -> tuple[int, ...]:
    if (rank := concrete(sol.rank)) is None:
        return widths
    return (min(width for width in widths if width >= rank),)


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def _with_floats(tree: Any, floats: list[Array], other: Any = None) -> Any:
    """``tree`` with new float leaves, and the rest kept unless ``other`` is given."""
    supply = iter(floats)
    return jax.tree.map(
        lambda x: next(supply) if is_float(x) else x if other is None else other, tree
    )


@program("widths", "rough")
def _tangent(
    problem: Problem,
    d_floats: list[Array],
    sol: Solution,
    accuracy: Accuracy,
    widths: tuple[int, ...],
    rough: bool,
) -> list[Array]:
    """The tangent of the solution's float leaves, for one of the problem's."""
    system = Optimum(problem, sol, accuracy, widths, rough).conditions
    # A second derivative passes through the system, and never through its solver.
    optimum = Optimum(*jax.lax.stop_gradient((problem, sol, accuracy)), widths, rough)
    status, floats = optimum.status, _floats(problem)

    def at(floats: list[Array]) -> Problem:
        return standardise(_with_floats(problem, floats).packed())[0]

    def outputs(floats: list[Array], x: Unknowns) -> Solution:
        result = _solution(at(floats), system, x, sol)
        result = result._replace(dual=problem.obs.unpack(result.dual))
        result = from_standard(result, problem.objective, optimum.units)
        return result._replace(steps=None, status=None)

    # The values are the first float leaf.
    d_values = _if_unique(optimum, d_floats[0], transposed_only=True)
    _, rhs = jax.jvp(
        lambda x: system.equations(at(x)), (floats,), ([d_values, *d_floats[1:]],)
    )
    change = linear_solve(system.matvec, rhs, optimum.solve)
    _, result = jax.jvp(outputs, (floats, system.at), (d_floats, change))
    # Under a constraint the objective has a slope wherever there is a dual point.
    has_slope = status == DerivativeStatus.EXISTS
    if problem.objective.is_constrained:
        has_slope = status != DerivativeStatus.NOT_CONVERGED
    slope = nan_unless(has_slope, result.objective)
    result = nan_unless(status == DerivativeStatus.EXISTS, result)
    dual = _if_unique(optimum, result.dual, transposed_only=False)
    return _floats(result._replace(objective=slope, dual=dual))


def _if_unique(optimum: Optimum, cells: Array, transposed_only: bool) -> Array:
    """``cells``, or NaN where the exact problem's multiplier is not unique.

    Its system then has a solution only for some changes of the values. The forward
    solve finds that out, but the transposed one would return one gradient of many.
    """
    if not optimum.is_exact:
        return cells

    def checked(_: Any, x: Array) -> Array:
        return nan_unless(optimum.follows_any_values(x.any()), x)

    forward = (lambda _, x: x) if transposed_only else checked
    return jax.lax.custom_linear_solve(lambda x: x, cells, forward, checked)


def _solution(
    problem: Problem, system: Stationary, x: Unknowns, sol: Solution
) -> Solution:
    """``sol`` as a function of the problem and the unknowns, in standard units."""
    point, sol = x.point, jax.lax.stop_gradient(sol)
    values = _eigenvalues(cross(point.a, point.a))
    sizes = problem.sizes(problem.estimate(*point), point.offsets, values.sum())
    return sol._replace(
        **problem.fields(*point),
        singular_values=values,
        dual=system.dual_at(problem, x),
        objective=system.objective(problem),
        sigma=problem.objective.smooth_sigma(sizes),
    )._resized(sol.left.shape[1])


def _eigenvalues(matrix: Array) -> Array:
    """Of a symmetric matrix, to second order about a diagonal one."""
    diagonal = jnp.diagonal(matrix)
    gaps = diagonal[:, None] - diagonal
    is_apart = jnp.abs(gaps) > jnp.finfo(gaps.dtype).eps ** 0.5 * diagonal[:, None]
    return diagonal + divide(matrix**2, jnp.where(is_apart, gaps, 0)).sum(axis=1)
