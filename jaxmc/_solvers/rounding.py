"""How far rounding can move each side of a duality gap.

A sum is wrong by a few roundings of the size of its terms, however much they cancel.
The allowances hold for the solution as it is returned, after its change of units.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._solvers.gains import Gains
from jaxmc._solvers.objectives import PrimalSizes
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solver import Pair

# The error of one cell, in units of eps times its terms. Fewer would let a solve come
# nearer to the limits of its dtype, but fail where all cells round alike.
_ROUNDINGS = 2


class Precision(NamedTuple):
    """Of the solution as it is returned."""

    eps: Array
    centre: Array  # what is added to its mean, in the problem's units


class Errors(NamedTuple):
    primal: PrimalSizes  # no less than the true ones
    dual: Array  # of ⟨y, M⟩, or of the conjugate at y
    offsets_square: Array  # of the offsets' share of ‖y‖²
    sums: Array  # of the relative gap, from the sums over the cells


def errors(
    problem: Problem, pair: Pair, primal: PrimalSizes, y: Array, precision: Precision
) -> Errors:
    obs, penalty, unit = problem.obs, problem.penalty, _ROUNDINGS * precision.eps
    estimate = problem.estimate(pair.left, pair.basis, pair.offsets)
    left, right = (
        side.term_sizes(x) for side, x in zip(penalty.maps, pair[:2], strict=True)
    )
    terms = obs.sample(left, right) + problem.offsets.term_sizes(obs, pair.offsets)
    cells, shift = obs.restrict(unit * terms), precision.eps / 2 * abs(precision.centre)
    slope, curvature = problem.slope(estimate), problem.curvature(estimate)
    loss = jnp.sum(abs(slope) * cells + curvature * (cells + shift) ** 2 / 2)
    loss += abs(slope.sum()) * shift
    own = (
        jnp.linalg.norm(weights[:, None] * x, axis=0)
        for weights, x in zip(penalty.weights, (left, right), strict=True)
    )
    values, lengths = pair.singular_values, jnp.linalg.norm(pair.basis, axis=0)
    nuclear = values * lengths + unit / 2 * (next(own) * lengths + values * next(own))
    residual_nuclear = primal.residual_nuclear
    if problem.objective.is_constrained:
        residual_nuclear += penalty.bound_on_cells(obs, cells)
    scale = terms + problem.datafit._rounding_scale(obs.values)
    # The dual point is always checked in the problem's own dtype.
    eps = jnp.finfo(y.dtype).eps
    return Errors(
        primal._replace(
            loss=primal.loss + loss,
            nuclear=nuclear.sum(),
            residual_nuclear=residual_nuclear,
        ),
        unit * jnp.sum(abs(y) * scale),
        eps**2 * problem.offsets.dual_term_sizes(obs, y),
        (8 + math.log2(y.size)) * precision.eps,
    )


def norm_error(problem: Problem, y: Array, gains: Gains) -> Array | float:
    """That of a dual norm near 1, from the products with features, which cancel.

    An error E in the rows C of some features is of second order if they have a gain g:
    (C + E)ᵀ(C + E) is at most g² CᵀC + EᵀE · g² / (g² − 1).
    """
    if not any(problem.penalty.features):
        return 0.0
    obs, maps, eps = problem.obs, problem.penalty.maps, jnp.finfo(y.dtype).eps
    # The size of the terms of each line, for a unit vector of the other side.
    row, col = (side.own**2 + side.shared_squares() for side in maps)
    by_row, by_col = (
        obs.matmul(y**2, col[:, None])[:, 0],
        obs.rmatmul(y**2, row[:, None])[:, 0],
    )
    total = 0 * eps
    for k, cells in enumerate((by_row, by_col)):
        squares = (eps / 2) ** 2 * maps[k].squares(cells)
        first = 2 * jnp.sqrt(squares / obs.shape[1 - k])
        if gains is not None:
            second = squares / 2 * divide(gains[k] ** 2, gains[k] ** 2 - 1)
            first = jnp.where(gains[k] > 1, jnp.minimum(first, second), first)
        total += jnp.max(first, initial=0)
    return total
