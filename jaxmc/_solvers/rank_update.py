"""The factored solver's convex step, which lets singular values enter and leave.

Columns in use are *active*. The others are *candidates*: unit vectors that track the
largest singular values of the gradient, and add nothing to the estimate.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import cross, divide, squared
from jaxmc._numerics.linalg import qr, thin_svd, whitening
from jaxmc._solvers.line_search import backtrack
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.smooth import Curvature, Point, diagonal_curvature


class Spectrum(NamedTuple):
    """Y = u diag(values) vᵀ, where candidates have the value zero."""

    u: Array
    values: Array
    v: Array
    curvature: Curvature
    ritz_values: Array  # of minus the loss's gradient in Y, along each u_j v_jᵀ

    def point(self, offsets: Any) -> Point:
        lengths = jnp.where(self.values > 0, jnp.sqrt(self.values), 1)
        return Point(self.u * lengths, self.v * lengths, offsets)


class Update(NamedTuple):
    spectrum: Spectrum
    rotation: Array  # takes the old active columns nearest to the new ones
    movement: Array  # of the singular values
    overflow: Array


def update(
    problem: Problem,
    point: Point,
    is_active: Array,
    estimate: Array,
    lam: Array,
    max_rank: int,
) -> Update:
    """Rebalance the factors, and take a Newton step in the singular values."""
    u, old, v, ritz_values, overlap = _diagonalise(problem, point, is_active, estimate)
    cells = problem.model_curvature(estimate)
    curvature = diagonal_curvature(problem, u, v, cells)
    newton = divide(ritz_values - lam, jnp.diagonal(curvature.core))
    is_allowed = jnp.arange(len(old)) < max_rank

    def moved(step: Array | float) -> Array:
        return jnp.where(is_allowed, jnp.maximum(old + step * newton, 0), 0)

    # Each value's step ignores the others, which matters if they share cells.
    change = moved(1) - old
    along = problem.obs.sample(*problem.penalty.expand(u * change, v))
    descent = change @ (ritz_values - lam)
    step = jnp.clip(divide(descent, jnp.vdot(cells * along, along)), 0, 1)

    def value(step: Array) -> Array:
        loss = problem.loss(estimate + step * along, point.offsets)
        return loss + lam * jnp.sum(old + step * change)

    values = moved(backtrack(problem, value, step))
    left, _, right = thin_svd(overlap * jnp.sqrt(values))
    return Update(
        Spectrum(u, values, v, curvature, ritz_values),
        is_active[:, None] * (left @ right) * (values > 0),
        jnp.sqrt(squared(values - old)),
        jnp.max(jnp.where(is_allowed, 0, newton), initial=0),
    )


def _diagonalise(
    problem: Problem, point: Point, is_active: Array, estimate: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """u, Y's values, v, the Ritz values, and the overlap of the active b with v.

    They come from the SVD of Y minus a trace of the gradient, on the span of b. The
    trace leaves the active columns as they are, and orders the candidates.
    """
    basis, triangle = qr(point.b)
    overlap = jnp.where(is_active[:, None], triangle.T, 0)
    low_rank = point.keep(is_active).a @ overlap
    descent = -problem.penalty.matmul(problem.obs, problem.slope(estimate), basis)
    trace = divide(jnp.finfo(basis.dtype).eps * squared(low_rank), squared(descent))
    trace = jnp.where(trace > 0, jnp.sqrt(trace), 1)
    image = low_rank + trace * descent
    gram = cross(image, image)
    rotation = thin_svd(whitening(gram).T @ gram)[2].T
    low_rank, descent = low_rank @ rotation, descent @ rotation
    u = low_rank + trace * descent
    u *= divide(1, jnp.linalg.norm(u, axis=0))
    values, ritz_values = jnp.sum(u * low_rank, axis=0), jnp.sum(u * descent, axis=0)
    # What is left of Y beyond its rank is rounding error.
    values = jnp.where(jnp.arange(len(values)) < is_active.sum(), values, 0)
    return u, jnp.maximum(values, 0), basis @ rotation, ritz_values, overlap @ rotation
