"""The duality gap of a primal-dual pair: a cheap estimate, and a certificate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, squared, total
from jaxmc._solvers import gains, rounding
from jaxmc._solvers.objectives import DualSizes, Gap, PrimalSizes
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solver import Pair


class Assessment(NamedTuple):
    primal: PrimalSizes
    y: Array
    norm: Array  # at least 1, and the dual norm of y as far as it is known
    gap: Gap  # if that norm is no underestimate


def assess(problem: Problem, found: Pair, gain: gains.Gains) -> Assessment:
    """With the dual norm underestimated on the pair's basis, and no rounding."""
    obs, offsets, pair = problem.obs, problem.offsets, gains.undone(gain, found)
    penalty = gains.applied(gains.for_the_proof(gain), problem).penalty
    estimate = problem.estimate(pair.left, pair.basis, pair.offsets)
    primal = problem.sizes(estimate, pair.offsets, pair.singular_values.sum())
    y = _dual_point(problem, pair, estimate, primal)
    optimal = offsets.from_dual(obs, y)
    square = jnp.asarray(offsets.inner(optimal, optimal), y.dtype)
    norm = jnp.maximum(penalty.dual_norm_on(obs, y, found.basis), 1)
    return Assessment(primal, y, norm, _gap(problem, primal, y, square, norm))


def certify(
    problem: Problem,
    found: Pair,
    gain: gains.Gains,
    known: Assessment,
    precision: rounding.Precision,
    tol: Array,
    is_last: Array,
) -> Assessment:
    """Bound the dual norm from above, and allow for rounding.

    Unless this is the last try, the bound is tight only if it brings the gap to tol.
    """
    pair, proof = gains.undone(gain, found), gains.for_the_proof(gain)
    sides = rounding.sides(problem, pair, known.primal, known.y, precision)
    norm_error = rounding.norm_error(problem, known.y, proof)
    # Nothing is below an objective of zero, if the point is feasible.
    is_zero = (known.gap.objective == 0) & (known.gap.relative == 0)

    def gap_at(norm: Array) -> Gap:
        addend = sides.addend - (norm - 1) * sides.shared
        gap = _gap(*sides[:2], known.y, sides.offsets_square, norm, addend)
        relative = jnp.where(is_zero, 0, gap.relative + sides.sums)
        relative = jnp.where(jnp.isnan(relative), jnp.inf, relative)  # by overflow
        return Gap(known.gap.objective, relative, gap.dual_scale)

    # A relative error in the norm adds at most itself to the gap.
    estimate = jnp.minimum(gap_at(known.norm + norm_error).relative, 1)
    margin = jnp.maximum(estimate, tol / 64) / 64
    max_margin = jnp.where(is_last, jnp.inf, 0.9 * (tol - estimate))
    norm = norm_error + gains.applied(proof, problem).penalty.dual_norm_bound(
        problem.obs, known.y, found.basis, known.norm, margin, max_margin
    )
    return known._replace(norm=norm, gap=gap_at(norm))


def _dual_point(
    problem: Problem, pair: Pair, estimate: Array, primal: PrimalSizes
) -> Array:
    """The residual over λ, which a user can check without us, or else the multiplier.

    That has more digits where the two agree to rounding error, and at stiff cells.
    """
    residual, y = -problem.slope(estimate), pair.multiplier
    lam = problem.objective.residual_lam(primal, pair.plain_lam)
    eps = jnp.finfo(y.dtype).eps
    takes_residual = jnp.array(True)
    if problem.datafit.is_squared:
        differs = squared(residual - lam * y) > (64 * eps * primal.data_norm) ** 2
        takes_residual = (lam > 0) & differs
    if pair.has_stiff_cells is not None:
        takes_residual &= ~pair.has_stiff_cells
    y = jnp.where(takes_residual, residual * divide(1, lam), y)
    if problem.is_even:
        curvature = problem.curvature(estimate)
        return problem.offsets.dual_feasible(problem.obs.restrict(y), curvature)
    # Rounding must not carry a slope out of the conjugate's domain.
    inside = jnp.where(problem.weighted(jnp.ones_like(y)) > 0, (1 - 16 * eps) * y, 0)
    return problem.offsets.dual_feasible(inside, None)


def _gap(
    problem: Problem,
    primal: PrimalSizes,
    y: Array,
    offsets_square: Array,
    norm: Array,
    addend: Array | float = 0,
) -> Gap:
    """``addend`` joins ⟨y, M⟩. The sums go by trees, which lose few digits."""

    def conjugate(factor: Array) -> Array:
        share = factor / norm
        offsets = share**2 * offsets_square / 2
        return problem.conjugate(-share * y) + offsets - share * addend

    length = jnp.sqrt(offsets_square + total(y * problem.unweighted(y)))
    inner = total(y * problem.obs.values) + addend
    dual = DualSizes(inner / norm, length / norm, conjugate)
    objective, relative, scale = problem.objective.gap(primal, dual)
    return Gap(objective, jnp.maximum(relative, 0), scale / norm)
