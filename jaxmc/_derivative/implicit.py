"""The derivative of a solution, from the conditions that hold at the optimum.

The gradient g(θ, problem) of the objective's smooth form vanishes at the balanced
factors θ, so H dθ = −∂g. That needs the solution alone, and neither the solver nor the
steps that led to it. A constraint adds its multiplier to θ, and its equation to g.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._derivative import collapse
from jaxmc._derivative.conditions import Stationary, Unknowns
from jaxmc._derivative.optimum import Accuracy, Optimum
from jaxmc._derivative.status import DerivativeStatus
from jaxmc._numerics.arrays import cross, divide, is_float, nan_unless, select
from jaxmc._numerics.cg import linear_solve
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.derivatives import undefined_unless, with_rule
from jaxmc._numerics.meshes import varying_axes, varying_over
from jaxmc._numerics.programs import program
from jaxmc._problems.objectives import Scaled
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._problems.units import from_standard, standardise


class Method(NamedTuple):
    """How a derivative is taken. It is static."""

    # The linear system is solved at the first of these that holds the rank.
    widths: tuple[int, ...]
    # Whether a system that runs out of steps gives what it has, and not NaN.
    is_rough: bool = False
    # Whether a σ̂ that has collapsed has a derivative, for a second system to compile.
    takes_collapse: bool = False


def differentiable(
    method: Method, problem: Problem, accuracy: Accuracy, sol: Solution
) -> Solution:
    """Give ``sol`` the derivative of the optimum in ``problem``, and no other."""
    sol = jax.lax.stop_gradient(sol)
    method = _narrowed(method, problem, sol)

    def tangent(inputs: tuple, tangents: tuple, floats: list[Array]) -> list[Array]:
        problem, accuracy, sol = inputs
        at = _with_floats(sol, floats)
        return _tangent(problem, _floats(tangents[0]), at, accuracy, method)

    return _with_floats(sol, with_rule(tangent, (problem, accuracy, sol), _floats(sol)))


def with_derivative_status(
    method: Method, problem: Problem, accuracy: Accuracy, sol: Solution
) -> Solution:
    inputs = jax.lax.stop_gradient((problem, sol, accuracy))
    status = _status(*inputs, _narrowed(method, problem, inputs[1]))
    return sol._replace(derivative_status=status)


@program("method")
def _status(
    problem: Problem, sol: Solution, accuracy: Accuracy, method: Method
) -> Array:
    status = Optimum(problem, sol, accuracy, method.widths, False).checked_status()
    if not method.takes_collapse:
        return status
    exact = collapse.exact_problem(problem), collapse.exact_solution(problem, sol)
    in_collapse = Optimum(*exact, accuracy, method.widths[-1:], False).checked_status()
    return jnp.where(collapse.holds(problem, sol), in_collapse, status)


def _narrowed(method: Method, problem: Problem, sol: Solution) -> Method:
    """Without the systems that the problem, or a concrete solution, does not need."""
    widths, takes_collapse = method.widths, isinstance(problem.objective, Scaled)
    if (values := concrete(sol.singular_values)) is not None:
        widths = (min(width for width in widths if width >= np.sum(values > 0)),)
        takes_collapse &= bool(concrete(sol.sigma) == 0)
    return Method(widths, method.is_rough, method.takes_collapse and takes_collapse)


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def _with_floats(tree: Any, floats: list[Array]) -> Any:
    supply = iter(floats)
    return jax.tree.map(lambda x: next(supply) if is_float(x) else x, tree)


@program("method")
def _tangent(
    problem: Problem,
    d_floats: list[Array],
    sol: Solution,
    accuracy: Accuracy,
    method: Method,
) -> list[Array]:
    """The tangent of the solution's float leaves, for one of the problem's."""
    change, exists = _smooth_tangent(problem, d_floats, sol, accuracy, *method[:2])
    if method.takes_collapse:
        other = _collapsed_tangent(problem, d_floats, sol, accuracy, method.widths[-1:])
        change, exists = select(collapse.holds(problem, sol), other, (change, exists))
    return varying_over(varying_axes(sol), list(map(undefined_unless, exists, change)))


def _collapsed_tangent(
    problem: Problem,
    d_floats: list[Array],
    sol: Solution,
    accuracy: Accuracy,
    widths: tuple[int, ...],
) -> tuple[list[Array], list[Array]]:
    """`_smooth_tangent` by way of the exact problem, whose optimum it then is."""
    floats, exact = _floats(problem), collapse.exact_problem(problem)
    exact_sol = collapse.exact_solution(problem, sol)
    _, d_exact = jax.jvp(
        lambda x: _floats(collapse.exact_problem(_with_floats(problem, x))),
        (floats,),
        (d_floats,),
    )
    change, exists = _smooth_tangent(exact, d_exact, exact_sol, accuracy, widths, False)

    def scaled(floats: list[Array], of_exact: list[Array]) -> list[Array]:
        at = _with_floats(problem, floats), _with_floats(exact_sol, of_exact)
        return _floats(collapse.scaled_solution(*at))

    return jax.jvp(scaled, (floats, _floats(exact_sol)), (d_floats, change))[1], exists


def _smooth_tangent(
    problem: Problem,
    d_floats: list[Array],
    sol: Solution,
    accuracy: Accuracy,
    widths: tuple[int, ...],
    rough: bool,
) -> tuple[list[Array], list[Array]]:
    """The tangent of each float leaf of the solution, and whether it exists."""
    system = Optimum(problem, sol, accuracy, widths, rough).conditions
    # A second derivative passes through the system, and never through its solver.
    optimum = Optimum(*jax.lax.stop_gradient((problem, sol, accuracy)), widths, rough)
    status, floats = optimum.status, _floats(problem)

    def at(floats: list[Array]) -> Problem:
        return standardise(_with_floats(problem, floats).packed())[0]

    def outputs(floats: list[Array], x: Unknowns) -> Solution:
        result = _solution(at(floats), system, x, sol)
        result = result._with_cells(problem.obs.unpack)
        result = from_standard(result, problem.objective, optimum.units)
        return result._replace(steps=None, status=None)

    # Under a constraint the objective has a slope wherever there is a dual point.
    exists = has_slope = status == DerivativeStatus.EXISTS
    if problem.objective.is_constrained:
        has_slope = status != DerivativeStatus.NOT_CONVERGED
    # Without one, the system may hold NaN. The tangents then go round it.
    detour = sum(x.sum() for x in d_floats)
    d_floats = [jnp.where(has_slope, x, 0) for x in d_floats]
    # The values are the first float leaf.
    d_values = _if_unique(optimum, d_floats[0], transposed_only=True)
    _, rhs = jax.jvp(
        lambda x: system.equations(at(x)), (floats,), ([d_values, *d_floats[1:]],)
    )
    change = linear_solve(system.matvec, rhs, optimum.solve)
    _, result = jax.jvp(outputs, (floats, system.at), (d_floats, change))
    result = result._replace(
        dual=_if_unique(optimum, result.dual, transposed_only=False)
    )
    flags = jax.tree.map(lambda _: exists, result)._replace(objective=has_slope)
    changes = [jnp.where(has_slope, x, detour) for x in _floats(result)]
    return changes, jax.tree.leaves(flags)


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
    sigma, outliers = system.noise_at(problem, x)
    return sol._replace(
        **problem.fields(*point),
        singular_values=values,
        dual=system.dual_at(problem, x),
        objective=system.objective(problem),
        sigma=sigma,
        outliers=outliers,
    )._resized(sol.left.shape[1])


def _eigenvalues(matrix: Array) -> Array:
    """Of a symmetric matrix, to second order about a diagonal one."""
    diagonal = jnp.diagonal(matrix)
    gaps = diagonal[:, None] - diagonal
    is_apart = jnp.abs(gaps) > jnp.finfo(gaps.dtype).eps ** 0.5 * diagonal[:, None]
    return diagonal + divide(matrix**2, jnp.where(is_apart, gaps, 0)).sum(axis=1)
