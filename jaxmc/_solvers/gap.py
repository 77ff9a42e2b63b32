"""The duality gap of a primal-dual pair: an estimate, and the proof of it.

Under a concave penalty it is the gap of the convex problem in which the penalty's bend
is replaced by its tangent at the pair. That is zero where the pair is stationary.
"""

from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import divide, squared, total
from jaxmc._numerics.backend import xp
from jaxmc._problems.objectives import DualSizes, Gap, PrimalSizes
from jaxmc._problems.problem import Problem
from jaxmc._solvers import gains, rounding
from jaxmc._solvers.algorithm import Pair
from jaxmc._solvers.rounding import Precision
from jaxmc._terms import spectral
from jaxmc._terms.spectral import Matrix


class Assessment(NamedTuple):
    """What a pair is worth if y's dual norm is as guessed."""

    primal: PrimalSizes
    y: Array
    guess: Array  # at least 1; from the pair's basis, so it may be too low
    norm: Array  # the guess with any rounding errors, which y has been divided by
    gap: Gap


class _Point(NamedTuple):
    """A pair under the true features, and the problem without its outliers."""

    problem: Problem
    pair: Pair
    low_rank: Array  # X at the cells
    estimate: Array


def _point(problem: Problem, found: Pair, gain: gains.Gains) -> _Point:
    obs, pair = problem.obs, gains.undone(gain, found)
    low_rank = obs.sample(*problem.weighting.expand(pair.left, pair.basis))
    estimate = obs.restrict(low_rank + problem.offsets.at_cells(obs, pair.offsets))
    clean = problem.objective.cleaned(obs, estimate, pair.multiplier, pair.plain_lam)
    return _Point(problem._replace(obs=clean), pair, low_rank, estimate)


def outliers(problem: Problem, pair: Pair) -> Array | None:
    """Return what the gap has left out of the data, if the objective has outliers."""
    if not problem.objective.has_outliers:
        return None
    return problem.obs.values - _point(problem, pair, None).problem.obs.values


def assess(
    problem: Problem, found: Pair, gain: gains.Gains, precision: Precision | None
) -> Assessment:
    """Given a precision, rounding is allowed for."""
    problem, pair, _, estimate = point = _point(problem, found, gain)
    primal = problem.sizes(estimate, pair.offsets, pair.singular_values.sum())
    y = problem.objective.limited(_dual_point(problem, pair, estimate, primal))
    guess = xp.maximum(_dual_matrix(problem, found, gain, y).norm_on(found.basis), 1)
    known = Assessment(primal, y, guess, guess, Gap(guess, guess))
    known, sides = _sides(point, gain, known, precision)
    return known._replace(gap=_gap(sides, known))


def certify(
    problem: Problem,
    found: Pair,
    gain: gains.Gains,
    known: Assessment,
    precision: Precision | None,
    tol: Array,
    is_last: Array,
) -> Gap:
    """The gap, once the dual norm is bounded from above.

    It needs the precision unless `assess` had it. Unless this is the last try, the
    bound is tight only if it brings the gap to tol.
    """
    sides, growth = None, _growth(problem)
    if precision is not None:
        known, sides = _sides(_point(problem, found, gain), gain, known, precision)
        known = known._replace(gap=_gap(sides, known))
    (estimate, scale), size = known.gap, xp.minimum(known.gap.relative, 1)
    # A relative error in the norm adds at most itself to the gap.
    max_margin = 0.9 * (tol - size)
    if sides is not None:
        # It adds about the penalty's share of that, and its square.
        room = xp.maximum(tol - size, 0)
        wider = 0.6 * room / problem.objective.penalty_share(known.primal)
        max_margin = xp.fmax(max_margin, xp.fmin(wider, xp.sqrt(0.3 * room)))
    max_margin = xp.where(is_last, xp.inf, growth - 1 + max_margin)
    margins = xp.maximum(size, tol / 64) / 64, max_margin
    matrix = _dual_matrix(problem, found, gain, known.y)
    level = matrix.bound(found.basis, known.guess, *margins)
    excess = xp.maximum(level - known.guess * growth, 0) * growth
    if sides is not None:
        return _gap(sides, known._replace(norm=known.norm + excess))
    # The dual objective is concave, and not negative at zero. So to take a share off
    # the dual point takes no more than that share off its value.
    share = xp.nan_to_num(excess / (known.norm + excess), nan=1)
    added = xp.where((scale > 0) & (estimate > 0), share * (1 - size), 0)
    return Gap(estimate + added, scale * (known.norm / (known.norm + excess)))


def _dual_matrix(problem: Problem, found: Pair, gain: gains.Gains, y: Array) -> Matrix:
    matrix = gains.applied(gains.for_the_proof(gain), problem).dual_matrix(y)
    return problem.penalty._with_tangent(matrix, found.left, found.basis)


def _sides(
    point: _Point, gain: gains.Gains, known: Assessment, precision: Precision | None
) -> tuple[Assessment, rounding.Sides]:
    """Find both sides. Given a precision, raise them and the norm by their errors."""
    (problem, pair, low_rank, _), y = point, known.y
    if precision is None:
        optimal = problem.offsets.from_dual(problem.obs, y)
        square = problem.offsets.inner(optimal, optimal)
        sides = rounding.Sides(problem, known.primal, square, 0, 0, 0)
    else:
        error = rounding.norm_error(problem, y, gains.for_the_proof(gain))
        known = known._replace(norm=known.guess * _growth(problem) ** 2 + error)
        sides = rounding.sides(problem, pair, low_rank, known.primal, y, precision)
    tangent = problem.penalty._tangent_gain(pair.left)
    return known, sides._replace(addend=sides.addend + tangent)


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


def _gap(sides: rounding.Sides, known: Assessment) -> Gap:
    """The sums go by trees, which lose few digits."""
    problem, objective, y, norm = (
        sides.problem,
        sides.problem.objective,
        known.y,
        known.norm,
    )
    addend = sides.addend - (norm - 1) * sides.shared

    def conjugate(factor: Array) -> Array:
        share = factor / norm
        offsets = share**2 * sides.offsets_square / 2
        return problem.conjugate(-share * y) + offsets - share * addend

    length = xp.sqrt(sides.offsets_square + total(y * problem.unweighted(y)))
    inner = total(y * problem.obs.values) + addend
    dual = DualSizes(inner / norm, length / norm, conjugate, norm)
    relative, scale = objective.gap(sides.primal, dual)
    relative = xp.maximum(relative, 0) + sides.sums
    relative = xp.where(xp.isnan(relative), xp.inf, relative)  # by overflow
    # Nothing is below an objective of zero, if the point is feasible.
    is_zero = (objective.value(known.primal) == 0) & objective.is_feasible(known.primal)
    return Gap(xp.where(is_zero, 0, relative), scale / norm)
