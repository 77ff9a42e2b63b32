"""The duality gap of a primal-dual pair: a cheap estimate, and a certificate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, dot, squared
from jaxmc._solvers.objectives import DualSizes, Gap, PrimalSizes
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solver import Pair


class Assessment(NamedTuple):
    primal: PrimalSizes
    y: Array
    offsets_square: Array  # the offsets' share of ‖y‖²
    norm: Array  # at least 1, and the dual norm of y as far as it is known
    gap: Gap  # if that norm is no underestimate


def assess(problem: Problem, pair: Pair) -> Assessment:
    """With the dual norm underestimated on the pair's basis."""
    obs, offsets = problem.obs, problem.offsets
    estimate = problem.estimate(pair.left, pair.basis, pair.offsets)
    primal = problem.sizes(estimate, pair.offsets, pair.singular_values.sum())
    # The residual is the dual point that a user can check without us. Where it
    # agrees with the multiplier to rounding error, the multiplier has more digits.
    residual, y = -problem.slope(estimate), pair.multiplier
    lam = problem.objective.residual_lam(primal, pair.plain_lam)
    eps = jnp.finfo(y.dtype).eps
    if problem.datafit.is_squared:
        differs = squared(residual - lam * y) > (64 * eps * primal.data_norm) ** 2
        y = jnp.where((lam > 0) & differs, residual * divide(1, lam), y)
        curvature = problem.curvature(estimate)
        y = offsets.dual_feasible(jnp.where(curvature > 0, y, 0), curvature)
    else:
        # Rounding must not carry a slope out of the conjugate's domain.
        y = offsets.dual_feasible(residual * divide(1 - 16 * eps, lam), None)
    optimal = offsets.from_dual(obs, y)
    square = jnp.asarray(offsets.inner(optimal, optimal), y.dtype)
    norm = jnp.maximum(problem.penalty.dual_norm_on(obs, y, pair.basis), 1)
    return _with_gap(problem, primal, y, square, norm)


def certify(
    problem: Problem, basis: Array, known: Assessment, tol: Array, is_last: Array
) -> Assessment:
    """Replace the estimate of the dual norm by an upper bound.

    Unless this is the last try, the bound is tight only if it brings the gap to tol.
    """
    # A relative error in the norm adds at most itself to the gap.
    estimate = jnp.minimum(known.gap.relative, 1)
    margin = jnp.maximum(estimate, tol / 64) / 64
    max_margin = jnp.where(is_last, jnp.inf, 0.9 * (tol - estimate))
    norm = problem.penalty.dual_norm_bound(
        problem.obs, known.y, basis, known.norm, margin, max_margin
    )
    return _with_gap(problem, known.primal, known.y, known.offsets_square, norm)


def _with_gap(
    problem: Problem, primal: PrimalSizes, y: Array, offsets_square: Array, norm: Array
) -> Assessment:
    obs = problem.obs

    def conjugate(factor: Array) -> Array:
        share = factor / norm
        return problem.conjugate(-share * y) + share**2 * offsets_square / 2

    length = jnp.sqrt(offsets_square + dot(y, problem.unweighted(y)))
    dual = DualSizes(dot(y, obs.values) / norm, length / norm, conjugate)
    objective, relative, scale = problem.objective.gap(primal, dual)
    rounding = jnp.where(objective > 0, 8 * jnp.finfo(y.dtype).eps, 0)
    gap = Gap(objective, jnp.maximum(relative, 0) + rounding, scale / norm)
    return Assessment(primal, y, offsets_square, norm, gap)
