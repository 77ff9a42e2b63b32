"""The factored solver's convex step, which lets singular values enter and leave.

Columns in use are *active*. The others are *candidates*: unit vectors that track the
largest singular values of the gradient, and add nothing to the estimate.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxmc._numerics.arrays import cross, divide, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import eigh, qr, thin_svd, whitening
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Curvature, Point, diagonal_curvature
from jaxmc._solvers.line_search import backtrack


class Spectrum(NamedTuple):
    """Y = u diag(values) vᵀ, where candidates have the value zero."""

    u: Array
    values: Array
    v: Array
    curvature: Curvature
    ritz_values: Array  # of minus the loss's gradient in Y, along each u_j v_jᵀ

    def point(self, offsets: Any) -> Point:
        lengths = xp.where(self.values > 0, xp.sqrt(self.values), 1)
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
    lam = lam * problem.penalty._slopes(old)
    newton = divide(ritz_values - lam, xp.diagonal(curvature.core))
    is_allowed = xp.arange(len(old)) < max_rank

    def moved(step: Array | float) -> Array:
        return xp.where(is_allowed, xp.maximum(old + step * newton, 0), 0)

    # Each value's step ignores the others, which matters if they share cells.
    change = moved(1) - old
    along = problem.obs.sample(*problem.weighting.expand(u * change, v))
    descent = change @ (ritz_values - lam)
    step = xp.clip(divide(descent, xp.vdot(cells * along, along)), 0, 1)

    def value(step: Array) -> Array:
        loss = problem.loss(estimate + step * along, point.offsets)
        return loss + xp.sum(lam * (old + step * change))

    values = moved(backtrack(problem, value, step))
    left, _, right = thin_svd(overlap * xp.sqrt(values))
    return Update(
        Spectrum(u, values, v, curvature, ritz_values),
        is_active[:, None] * (left @ right) * (values > 0),
        xp.sqrt(squared(values - old)),
        xp.max(xp.where(is_allowed, 0, newton), initial=0),
    )


def _diagonalise(
    problem: Problem, point: Point, is_active: Array, estimate: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """u, Y's values, v, the Ritz values, and the overlap of the active b with v.

    The active columns come first, from the SVD of Y. The candidates follow, from that
    of the gradient beyond them. A common SVD would let the gradient into Y, where large
    features and stiff cells would magnify it.
    """
    order = xp.argsort(~is_active, stable=True)
    is_first, identity = is_active[order], xp.eye(len(order), dtype=estimate.dtype)
    basis, triangle = qr(point.b[:, order])
    overlap = xp.where(is_first[:, None], triangle.T, 0)[xp.argsort(order)]
    low_rank = point.keep(is_active).a @ overlap
    gram = cross(low_rank, low_rank)
    rotation = thin_svd(whitening(gram).T @ gram)[2].T
    rotation = xp.where(is_first[:, None] & is_first, rotation, identity * ~is_first)
    # Orthogonal to the last digit of its small entries, which large features magnify.
    rotation = rotation - rotation @ (rotation.T @ rotation - identity) / 2
    low_rank = low_rank @ rotation
    values = xp.linalg.norm(low_rank, axis=0)
    u = low_rank * divide(1, values)
    gradient = problem.dual_matrix(-problem.slope(estimate))
    descent = gradient.times(basis)
    along = cross(u, descent)
    rest = (descent - u @ along) * ~is_first
    gram = cross(rest, rest)
    ahead = 2 * xp.trace(gram) + xp.finfo(gram.dtype).tiny
    others = eigh(gram + ahead * identity * is_first)[1][:, ::-1]
    others = xp.where(~is_first[:, None] & ~is_first, others, 0)
    rest = rest @ others
    lengths = xp.linalg.norm(rest, axis=0)
    ritz_values = xp.diagonal(along @ rotation) + lengths - gradient.shift
    rotation = rotation * is_first + others
    v = basis @ rotation
    u = problem.penalty._left(u + rest * divide(1, lengths), v)
    return u, values, v, ritz_values, overlap @ rotation
