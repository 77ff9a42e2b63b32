"""The optimum at X = 0, where the offsets alone fit the data."""

from typing import Any

from jax import Array

from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.loops import fori_loop, while_loop
from jaxmc._problems.problem import Problem
from jaxmc._solvers.line_search import backtrack

# Smooth losses need about ten. More would serve a Huber loss with a very small δ, and
# take longer over data whose optimum is at infinity.
_MAX_NEWTON_STEPS = 200


def offsets_alone(problem: Problem, valid: Array) -> tuple[Any, Array]:
    """The variable of the offsets, and their estimate at the cells. Differentiable."""
    obs, term = problem.obs, problem.offsets
    x = term.constant(obs, problem.first_mean())
    if term.has_mean and not problem.datafit.is_squared:
        x = _minimiser(*stop_gradient((problem, x)), valid)

    def newton_step(_: Any, x: Any) -> Any:
        estimate = _estimate(problem, x)
        gradient = term.gradient(obs, problem.slope(estimate), x)
        return add(x, -1, term.solve(obs, problem.curvature(estimate), gradient))

    if problem.datafit.is_squared:
        x = newton_step(0, x)
    else:
        # From the optimum, two steps have its first and second derivatives.
        x = fori_loop(0, 2, newton_step, x)
    return x, _estimate(problem, x)


def _estimate(problem: Problem, x: Any) -> Array:
    cells = problem.obs.restrict(problem.offsets.at_cells(problem.obs, x))
    return cells.astype(problem.obs.values.dtype)


def _minimiser(problem: Problem, start: Any, valid: Array) -> Any:
    """By damped Newton steps."""
    obs, term = problem.obs, problem.offsets
    one = xp.ones((), obs.values.dtype)

    def loss(x: Any) -> Array:
        return problem.loss(_estimate(problem, x), x)

    def step(carry: tuple) -> tuple:
        x, _, count = carry
        estimate = _estimate(problem, x)
        gradient = term.gradient(obs, problem.slope(estimate), x)
        newton = term.solve(obs, problem.model_curvature(estimate), gradient)
        length = backtrack(problem, lambda t: loss(add(x, -t, newton)), one)
        is_far = inner(gradient, newton) > xp.finfo(one.dtype).eps * loss(x)
        return add(x, -length, newton), is_far, count + 1

    return while_loop(
        lambda carry: carry[1] & (carry[2] < _MAX_NEWTON_STEPS), step, (start, valid, 0)
    )[0]
