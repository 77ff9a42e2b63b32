"""How far rounding can move each side of a duality gap.

A sum is wrong by a few roundings of the size of its terms, however much they cancel.
The allowances hold for the solution as it is returned, after its change of units.
"""

import math
from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import divide, total
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add
from jaxmc._problems.objectives import PrimalSizes
from jaxmc._problems.problem import Problem
from jaxmc._solvers.algorithm import Pair
from jaxmc._solvers.gains import Gains
from jaxmc._terms.feature_map import FeatureMap

# The error of one cell, in units of eps times its terms. Fewer would let a solve come
# nearer to the limits of its dtype, but fail where all cells round alike.
_ROUNDINGS = 2


class Precision(NamedTuple):
    """Of the solution as it is returned."""

    eps: Array
    centre: Array  # what is added to its mean, in the problem's units


class Sides(NamedTuple):
    """What the two sides of the gap are made from, each erring against the solution."""

    problem: Problem  # with the offsets moved into its data, if its loss allows that
    primal: PrimalSizes
    offsets_square: Array | float  # the offsets' share of ‖y‖²
    addend: Array | float  # to ⟨y, M⟩ on those data
    # The error in ⟨y, M⟩ that the loss shares, unless y is scaled down.
    shared: Array | float
    sums: Array | float  # the error of the relative gap from the sums over the cells


def sides(
    problem: Problem,
    pair: Pair,
    estimate: Array,
    primal: PrimalSizes,
    y: Array,
    precision: Precision,
) -> Sides:
    """Given the ``estimate`` at the cells without its offsets.

    The offsets move into the data, so that both sides share their rounding.
    """
    obs, term, unit = problem.obs, problem.offsets, _ROUNDINGS * precision.eps
    left, right = map(FeatureMap.term_sizes, problem.weighting.maps, pair[:2])
    terms, shared = obs.term_sizes(left, right), term.term_sizes(obs, pair.offsets)
    shift, optimal = term.at_cells(obs, pair.offsets), term.from_dual(obs, y)
    addend = -unit * xp.sum(abs(y)) * abs(term.expand(obs, pair.offsets).mean) / 4
    shift = xp.asarray(shift, y.dtype)
    moved = problem.datafit._moved(shift, obs.values) if term.has_mean else None
    if moved is None:
        estimate, terms, shared = estimate + shift, terms + shared, 0
    else:
        problem = problem._replace(
            obs=obs.replace(values=obs.restrict(moved[1])),
            cell_weights=problem.weighted(moved[0]),
        )
        addend = addend + term.inner(optimal, pair.offsets)
    estimate, cells = obs.restrict(estimate), obs.restrict(unit * terms)
    scale = terms + problem.datafit._rounding_scale(problem.obs.values)
    addend = addend - unit * xp.sum(obs.restrict(abs(y) * scale))
    # The error of the moved data, and that of the mean once the centre is added to it.
    shared = unit * shared + precision.eps / 2 * abs(precision.centre)
    slope = problem.slope(estimate)
    lam = problem.objective.residual_lam(primal, pair.plain_lam)
    unshared = slope + lam * y
    errors = abs(slope) * cells + abs(unshared) * shared
    errors = errors + problem.curvature(estimate) * (cells + shared) ** 2 / 2
    # Masked again, since XLA's library for sums is slow to take in the whole formula.
    loss = total(obs.restrict(problem.losses(estimate) + errors))
    loss = loss + term.inner(pair.offsets, pair.offsets) / 2
    residual_nuclear = primal.residual_nuclear
    if problem.objective.is_constrained:
        residual_nuclear = residual_nuclear + problem.weighting.bound_on_cells(
            obs, cells
        )
    nuclear = _nuclear(problem, pair, left, right, unit)
    # The dual point keeps the problem's own dtype. Its entries round independently,
    # and all move one way as far as their sum misses zero.
    drift = term.from_dual(obs, abs(y) / 2)
    noise = term.dual_term_sizes(obs, y) + term.inner(drift, drift)
    noise = noise * xp.finfo(y.dtype).eps ** 2
    square, apart = term.inner(optimal, optimal), add(pair.offsets, -lam, optimal)
    addend = addend - xp.sqrt(noise * term.inner(apart, apart))
    return Sides(
        problem,
        primal._replace(loss=loss, nuclear=nuclear, residual_nuclear=residual_nuclear),
        square + noise,
        addend,
        xp.sum(abs(y) * shared) + lam * xp.sqrt(noise * square),
        (8 + math.log2(y.size)) * precision.eps,
    )


def _nuclear(
    problem: Problem, pair: Pair, left: Array, right: Array, unit: Array
) -> Array:
    """Given the sizes of the terms of X's factors, whose errors fall on Y."""
    row, col = (
        xp.linalg.norm(weights[:, None] * x, axis=0)
        for weights, x in zip(problem.weighting.weights, (left, right), strict=True)
    )
    values, lengths = pair.singular_values, xp.linalg.norm(pair.basis, axis=0)
    return xp.sum(values * lengths + unit / 2 * (row * lengths + values * col))


def norm_error(problem: Problem, y: Array, gains: Gains) -> Array | float:
    """That of a dual norm near 1, from the products with features, which cancel.

    An error E in the rows C of some features is of second order if they have a gain g:
    (C + E)ᵀ(C + E) is at most g² CᵀC + EᵀE · g² / (g² − 1).
    """
    if not any(problem.weighting.features):
        return 0.0
    obs, maps, eps = problem.obs, problem.weighting.maps, xp.finfo(y.dtype).eps
    # The size of the terms of each line, for a unit vector of the other side.
    row, col = (side.own**2 + side.shared_squares() for side in maps)
    by_row, by_col = (
        obs.matmul(y**2, col[:, None])[:, 0],
        obs.rmatmul(y**2, row[:, None])[:, 0],
    )
    total = 0 * eps
    for k, cells in enumerate((by_row, by_col)):
        squares = (eps / 2) ** 2 * maps[k].squares(cells)
        first = 2 * xp.sqrt(squares / obs.shape[1 - k])
        if gains is not None:
            second = squares / 2 * divide(gains[k] ** 2, gains[k] ** 2 - 1)
            first = xp.where(gains[k] > 1, xp.minimum(first, second), first)
        total = total + xp.max(first, initial=0)
    return total
