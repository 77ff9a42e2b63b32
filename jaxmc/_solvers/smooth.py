"""The smooth form of the objective, in factors: its gradient and its curvature.

With Y = abᵀ the nuclear norm is the least ½‖a‖² + ½‖b‖². The optimum is therefore a
stationary point of loss + plain_lam · (½‖a‖² + ½‖b‖²), at balanced factors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import cross, divide, totals
from jaxmc._solvers.problem import Problem


class Point(NamedTuple):
    a: Array
    b: Array
    offsets: Any

    def keep(self, columns: Array) -> "Point":
        """With zeros in the other columns."""
        a, b = (jnp.where(columns, x, 0) for x in (self.a, self.b))
        return Point(a, b, self.offsets)


class Curvature(NamedTuple):
    """Of the loss, at factors whose columns u and v have length 1."""

    a: Array  # along each entry of a
    b: Array
    core: Array  # along each u_i v_jᵀ


def inner_products(*pairs: tuple[Point, Point]) -> list[Array]:
    """Of the factors alone, in one pass over each side."""
    by_row = totals(*(x.a * z.a for x, z in pairs))
    by_col = totals(*(x.b * z.b for x, z in pairs))
    return [row + col for row, col in zip(by_row, by_col, strict=True)]


def gradient(problem: Problem, point: Point, slope: Array, lam: Array) -> Point:
    """Given the loss's ``slope`` at the cells. ``lam`` may differ between columns."""
    obs, penalty = problem.obs, problem.penalty
    return Point(
        lam * point.a + penalty.matmul(obs, slope, point.b),
        lam * point.b + penalty.rmatmul(obs, slope, point.a),
        problem.offsets.gradient(obs, slope, point.offsets),
    )


def diagonal_curvature(problem: Problem, u: Array, v: Array, cells: Array) -> Curvature:
    """Given the curvature of the loss at the ``cells``."""
    obs, (left, right) = problem.obs, problem.penalty.expand(u, v)
    by_row, by_col = obs.matmul(cells, right**2), obs.rmatmul(cells, left**2)
    return Curvature(*problem.penalty.diagonal(by_row, by_col), (right**2).T @ by_col)


def precondition(
    point: Point,
    values: Array,
    curvature: Curvature,
    lam: Array,
    core_weight: float,
    offsets: Callable[[Any], Any],
    gradient: Point,
) -> Point:
    """The inverse of the Hessian's diagonal, plus a share of `_core_step`."""
    core = core_weight * _core_step(point, values, curvature, gradient)
    return Point(
        divide(gradient.a, values * curvature.a + lam) + point.a @ core,
        divide(gradient.b, values * curvature.b + lam) + point.b @ core,
        offsets(gradient.offsets),
    )


def _core_step(
    point: Point, values: Array, curvature: Curvature, gradient: Point
) -> Array:
    """The K for which aK and bK are a Newton step among the changes U S Vᵀ of Y.

    Along those, with S symmetric, the nuclear norm is linear. So λ drops out of their
    curvature, which the Hessian's diagonal overstates for small singular ``values``.
    """
    sums, core = values[:, None] + values, curvature.core + curvature.core.T
    ratio = jnp.sqrt(divide(values, values[:, None]))
    rhs = ratio * (cross(point.a, gradient.a) + cross(point.b, gradient.b))
    return ratio * divide(rhs + rhs.T, sums**2 * core)
