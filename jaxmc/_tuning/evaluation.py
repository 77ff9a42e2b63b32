"""The held-out loss at a point of a search, with a rough gradient."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmc._derivative.adjoint import first_order_changes, slopes_along
from jaxmc._derivative.implicit import Method, differentiable
from jaxmc._derivative.optimum import Accuracy
from jaxmc._numerics.arrays import norm
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._tuning.search import Evaluation
from jaxmc._tuning.space import Space
from jaxmc._tuning.terms import Terms, Values
from jaxmc._tuning.validation import Loss, held_out_loss, held_out_slope, problem_with

# The gradient's tolerance over the solver's. A search needs only a rough gradient, and
# this halves the linear solve.
_GRADIENT_TOL_RATIO = 4


class Fold(NamedTuple):
    train: Observations
    held_out: Observations
    terms: Terms | None


@program(is_small=True)
def params_at(space: Space, point: Array) -> Values:
    return space.values(point)


def is_free(space: Space) -> bool:
    """Whether there may be anything to tune."""
    lower, upper = map(concrete, (space.coordinates.lower, space.coordinates.upper))
    return lower is None or upper is None or bool((lower < upper).any())


@program("scaled", "loss", "needs_gradient")
def evaluate(
    scaled: bool,
    loss: Loss | None,
    needs_gradient: bool,
    space: Space,
    point: Array,
    fold: Fold,
    sol: Solution,
    tol: float,
) -> Evaluation:
    accuracy = Accuracy(xp.asarray(_GRADIENT_TOL_RATIO * tol, point.dtype))

    def loss_at(x: Array) -> Array:
        problem, weights = problem_with(space.values(x), fold.train, scaled, fold.terms)
        method = Method(widths=(sol.left.shape[1],), is_rough=True)
        fit = sol if is_numpy() else differentiable(method, problem, accuracy, sol)
        return held_out_loss(fit, fold.held_out, loss, problem.datafit, weights)

    if needs_gradient and not is_numpy():
        value, gradient = jax.value_and_grad(loss_at)(point)
        strength = penalty_strength(scaled, space, point, fold, sol)
    else:
        value, gradient = loss_at(point), xp.zeros_like(point)
        strength = gradient
    if needs_gradient and is_numpy():
        gradient, strength = _by_adjoint(scaled, space, point, fold, sol, accuracy)
    return Evaluation(
        value.astype(point.dtype), gradient, sol.rank, sol.converged, strength
    )


def penalty_strength(
    scaled: bool, space: Space, point: Array, fold: Fold, sol: Solution
) -> Array:
    def at(x: Array) -> Array:
        return _log_penalty(
            problem_with(space.values(x), fold.train, scaled, fold.terms)[0], sol
        )

    return xp.nan_to_num(jax.grad(at)(point), posinf=0, neginf=0)


def _log_penalty(problem: Problem, sol: Solution) -> Array:
    a, b, _ = problem.variables(sol)
    return xp.log(problem.objective.lam) + xp.log(norm(a)) + xp.log(norm(b))


def _by_adjoint(
    scaled: bool,
    space: Space,
    point: Array,
    fold: Fold,
    sol: Solution,
    accuracy: Accuracy,
) -> tuple[Array, Array]:
    """The gradient and the strength, from a short step along each free coordinate."""
    if not sol.converged:
        return xp.full_like(point, np.nan), xp.zeros_like(point)
    (train, held_out, terms), box = fold, space.coordinates
    problem, weights = problem_with(space.values(point), train, scaled, terms)
    slope = held_out_slope(sol, held_out, problem.datafit, weights)
    change = first_order_changes(problem, sol, accuracy, held_out, slope)
    penalty = _log_penalty(problem, sol)

    def changes(x: Array) -> Array:
        nearby = problem_with(space.values(x), train, scaled, terms)[0]
        return xp.stack([change(nearby), _log_penalty(nearby, sol) - penalty])

    steps = xp.where(point + box.step / 100 > box.upper, -box.step, box.step)
    gradient, strength = slopes_along(changes, point, steps, box.free)
    return gradient, xp.nan_to_num(strength, posinf=0, neginf=0)
