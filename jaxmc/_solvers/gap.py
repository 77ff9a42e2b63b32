"""The duality gap of a primal-dual pair: an estimate, and the proof of it."""

from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import divide, squared, total
from jaxmc._numerics.backend import xp
from jaxmc._problems.objectives import DualSizes, Gap, PrimalSizes
from jaxmc._problems.problem import Problem
from jaxmc._solvers import gains, rounding
from jaxmc._solvers.solver import Pair
from jaxmc._terms import spectral


class Assessment(NamedTuple):
    """What a pair is worth, with rounding allowed for, if y's dual norm is as guessed."""

    objective: Array
    sigma: Array
    y: Array
    guess: Array  # at least 1; from the pair's basis, so it may be too low
    norm: Array  # the guess with its rounding errors, which y has been divided by
    gap: Gap


def assess(
    problem: Problem, found: Pair, gain: gains.Gains, precision: rounding.Precision
) -> Assessment:
    obs, objective, pair = problem.obs, problem.objective, gains.undone(gain, found)
    low_rank = obs.sample(*problem.penalty.expand(pair.left, pair.basis))
    estimate = obs.restrict(low_rank + problem.offsets.at_cells(obs, pair.offsets))
    primal = problem.sizes(estimate, pair.offsets, pair.singular_values.sum())
    y, proof = _dual_point(problem, pair, estimate, primal), gains.for_the_proof(gain)
    penalty = gains.applied(proof, problem).penalty
    guess = xp.maximum(penalty.dual_norm_on(obs, y, found.basis), 1)
    norm = guess * _growth(problem) ** 2 + rounding.norm_error(problem, y, proof)
    sides = rounding.sides(problem, pair, low_rank, primal, y, precision)
    relative, scale = _gap(sides, y, norm)
    value = objective.value(primal)
    # Nothing is below an objective of zero, if the point is feasible.
    is_zero = (value == 0) & objective.is_feasible(primal)
    relative = xp.where(xp.isnan(relative), xp.inf, relative)  # by overflow
    gap = Gap(xp.where(is_zero, 0, relative), scale)
    sigma = objective.sigma(primal, pair.plain_lam)
    return Assessment(value, sigma, y, guess, norm, gap)


def certify(
    problem: Problem,
    basis: Array,
    gain: gains.Gains,
    known: Assessment,
    tol: Array,
    is_last: Array,
) -> Gap:
    """The gap, once the dual norm is bounded from above.

    Unless this is the last try, the bound is tight only if it brings the gap to tol.
    """
    estimate, scale = known.gap
    growth, size = _growth(problem), xp.minimum(estimate, 1)
    margin = xp.maximum(size, tol / 64) / 64
    max_margin = xp.where(is_last, xp.inf, growth - 1 + 0.9 * (tol - size))
    penalty = gains.applied(gains.for_the_proof(gain), problem).penalty
    level = penalty.dual_norm_bound(
        problem.obs, known.y, basis, known.guess, margin, max_margin
    )
    excess = xp.maximum(level - known.guess * growth, 0) * growth
    # The dual objective is concave, and not negative at zero. So to take a share off
    # the dual point takes no more than that share off its value.
    share = xp.nan_to_num(excess / (known.norm + excess), nan=1)
    added = xp.where((scale > 0) & (estimate > 0), share * (1 - size), 0)
    return Gap(estimate + added, scale * (known.norm / (known.norm + excess)))


def _growth(problem: Problem) -> float:
    return 1 + spectral.rounding(problem.obs.shape, problem.obs.values.dtype)


def _dual_point(
    problem: Problem, pair: Pair, estimate: Array, primal: PrimalSizes
) -> Array:
    """The residual over λ, which a user can check without us, or else the multiplier.

    That has more digits where the two agree to rounding error, and at stiff cells.
    """
    residual, y = -problem.slope(estimate), pair.multiplier
    lam = problem.objective.residual_lam(primal, pair.plain_lam)
    eps = xp.finfo(y.dtype).eps
    takes_residual = xp.array(True)
    if problem.datafit.is_squared:
        differs = squared(residual - lam * y) > (64 * eps * primal.data_norm) ** 2
        takes_residual = (lam > 0) & differs
    if pair.has_stiff_cells is not None:
        takes_residual = takes_residual & ~pair.has_stiff_cells
    y = xp.where(takes_residual, residual * divide(1, lam), y)
    if problem.is_even:
        curvature = problem.curvature(estimate)
        return problem.offsets.dual_feasible(problem.obs.restrict(y), curvature)
    # Rounding must not carry a slope out of the conjugate's domain.
    inside = xp.where(problem.weighted(xp.ones_like(y)) > 0, (1 - 16 * eps) * y, 0)
    return problem.offsets.dual_feasible(inside, None)


def _gap(sides: rounding.Sides, y: Array, norm: Array) -> Gap:
    """At y over this norm. The sums go by trees, which lose few digits."""
    problem, addend = sides.problem, sides.addend - (norm - 1) * sides.shared

    def conjugate(factor: Array) -> Array:
        share = factor / norm
        offsets = share**2 * sides.offsets_square / 2
        return problem.conjugate(-share * y) + offsets - share * addend

    length = xp.sqrt(sides.offsets_square + total(y * problem.unweighted(y)))
    inner = total(y * problem.obs.values) + addend
    dual = DualSizes(inner / norm, length / norm, conjugate)
    relative, scale = problem.objective.gap(sides.primal, dual)
    return Gap(xp.maximum(relative, 0) + sides.sums, scale / norm)
