"""The step length along a direction in the factors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, totals
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.loops import while_loop
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point, inner_products

# Preconditioned steps are near 1. A finer grid places them more exactly, and a wider
# one copes with a worse preconditioner.
_GRID = np.append(0, 2.0 ** np.arange(-24, 8, 0.125))
# Beyond this many halvings, what is left of the step changes nothing.
_MAX_HALVINGS = 40


class Line(NamedTuple):
    """A point and a direction, and both of them `expanded`."""

    point: Point
    direction: Point
    at: Point
    along: Point


def search(
    problem: Problem,
    line: Line,
    is_active: Array,
    slopes: Array | float,
    descent: Array,
    estimate: Array,
    smoothing: Array,
) -> tuple[Array, Array]:
    """The step to the first minimum along the direction, and the estimate there.

    The estimate is quadratic in the step, so a squared loss is quartic, and the
    minimum is exact. ``descent`` is the derivative along the direction. Only the active
    columns count, each with its ``slopes`` of the penalty.
    """
    objective, offsets, (point, direction, _, _) = (
        problem.objective,
        problem.offsets,
        line,
    )
    # The penalty's derivative is p1 + p2 t, and the loss's c1 + c2 t + c3 t² + c4 t³.
    pull = direction
    if not problem.penalty.is_linear:
        pull = Point(slopes * direction.a, slopes * direction.b, None)
    p0, p1, p2 = inner_products(
        is_active, (point, point), (point, pull), (direction, pull)
    )
    p0_all = p0 + inner(point.offsets, point.offsets)
    square = p2
    if pull is not direction:
        (square,) = inner_products(is_active, (direction, direction))
    far = xp.sqrt(divide(p0_all, square + inner(direction.offsets, direction.offsets)))
    linear, quadratic = _expansion(problem, line, is_active, estimate, far)
    slope, curvature = problem.slope(estimate), problem.model_curvature(estimate)
    fit, c2, c3, c4 = totals(
        problem.losses(estimate),
        curvature * linear**2 + 2 * slope * quadratic,
        3 * curvature * linear * quadratic,
        2 * curvature * quadratic**2,
    )
    loss = fit + offsets.inner(point.offsets, point.offsets) / 2
    lam = objective.plain_lam(loss, problem.n_observed, smoothing)
    c1 = descent - lam * p1
    c2 = c2 + offsets.inner(direction.offsets, direction.offsets)
    t = xp.asarray(_GRID, loss.dtype)
    losses = loss + t * (c1 + t * (c2 / 2 + t * (c3 / 3 + t * c4 / 4)))
    lams = objective.plain_lam(xp.maximum(losses, 0), problem.n_observed, smoothing)
    # Written so that the small derivative at zero is not a difference of large ones.
    derivative = descent + (lams - lam) * p1 + t * (lams * p2 + c2 + t * (c3 + t * c4))
    step = _first_root(t, derivative)

    def moved(step: Array) -> Array:
        return problem.obs.restrict(estimate + step * (linear + step * quadratic))

    def value(step: Array) -> Array:
        shifted = add(point.offsets, step, direction.offsets)
        return problem.loss(moved(step), shifted) + lam * step * (p1 + step * p2 / 2)

    step = backtrack(problem, value, step)
    return step, moved(step)


def backtrack(problem: Problem, value: Callable[[Array], Array], step: Array) -> Array:
    """Halve a step from the quadratic model until the value does not rise."""
    if problem.datafit.is_squared:
        return step
    allowed = value(0 * step) * (1 + 16 * xp.finfo(step.dtype).eps)
    least = step * 2.0**-_MAX_HALVINGS
    return while_loop(
        lambda t: ~(value(t) <= allowed) & (t > least), lambda t: t / 2, step
    )


def _expansion(
    problem: Problem, line: Line, is_active: Array, estimate: Array, far: Array
) -> tuple[Array, Array]:
    """The estimate's coefficients of t and of t², from two products and not three.

    The first comes from a point at the step ``far``. If that doubles the point's size,
    the difference loses no digits.
    """
    obs, far = problem.obs, xp.maximum(far, 4)
    quadratic = obs.sample(line.along.a, xp.where(is_active, line.along.b, 0))
    left, right, offsets = add(line.at, far, line.along)
    there = obs.sample(left, xp.where(is_active, right, 0))
    there = there + offsets.at_cells(obs) if problem.offsets.has_mean else there
    change = obs.restrict(there) - estimate
    return change / far - far * quadratic, quadratic


def _first_root(t: Array, values: Array) -> Array:
    """Where the values first stop being negative, by the secant between grid points."""
    rises = (values >= 0) | (t == t[-1])
    upper = xp.argmax(rises)
    lower = xp.maximum(upper - 1, 0)
    share = xp.clip(divide(values[lower], values[lower] - values[upper]), 0, 1)
    return t[lower] + share * (t[upper] - t[lower])
