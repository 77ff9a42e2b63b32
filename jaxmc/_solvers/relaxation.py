"""The augmented Lagrangian method, for problems whose smooth form is ill-conditioned.

That form is so wherever the loss's curvature dwarfs plain_lam. The factored solver's
steps then run on a softer problem, whose data are shifted by the multiplier so that it
has the same optimum, and each round updates the multiplier.

*Smoothing* softens all cells alike, by adding to plain_lam. It also removes the kink
where σ̂ collapses. Cells that remain *stiff*, through a large weight or a large count,
have their weight lowered.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._numerics.arrays import divide, squared
from jaxmc._numerics.backend import xp
from jaxmc._problems.objectives import Sensitivity
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import diagonal_curvature
from jaxmc._solvers.rank_update import Spectrum

# The largest ratio of the loss's curvature to the penalty's that the steps face. A
# larger one needs more steps for each multiplier, and a smaller one more multipliers.
_MAX_CONDITION = 100
# With features the diagonal overstates the curvature, so it counts only up to this
# share of ‖values‖ / ‖multiplier‖. More smooths noisy problems, whose multipliers then
# need many rounds or diverge. Less slows a σ̂ that collapses.
_MAX_CURVATURE_WITH_FEATURES = 0.1


class Multipliers(NamedTuple):
    cells: Array
    # That of the offsets' penalty. To derive it from the cells' would multiply the
    # error of a round by the offsets' condition number, and diverge.
    offsets: Any


class Relaxed(NamedTuple):
    problem: Problem
    smoothing: Array  # as `Objective.plain_lam` takes it
    shift: Any  # its offsets less those of the original problem
    estimate: Array  # with that shift
    has_stiff_cells: Array


def relax(
    problem: Problem, spectrum: Spectrum, estimate: Array, y: Multipliers, lam: Array
) -> Relaxed:
    """The problem for the next round, from the iterate and its plain_lam."""
    largest = _largest_curvature(problem, spectrum, estimate, y.cells)
    if problem.is_even:
        return _smoothed(problem, estimate, y, largest / _MAX_CONDITION - lam)
    if problem.datafit.is_squared:
        weights = problem.weighted(xp.ones_like(estimate))
        least = largest * xp.min(weights, where=weights > 0, initial=xp.inf)
        relaxed = _smoothed(problem, estimate, y, least / _MAX_CONDITION - lam)
    else:
        no_shift = jax.tree.map(xp.zeros_like, y.offsets)
        relaxed = Relaxed(problem, 0 * lam, no_shift, estimate, xp.array(False))
    lam = lam + relaxed.smoothing
    limit = xp.where(lam * largest > 0, _MAX_CONDITION * lam / largest, xp.inf)
    return _softened(relaxed, limit, y.cells, lam)


def next_plain_lam(
    problem: Problem, relaxed: Relaxed, y: Multipliers, old: Array, found: Array
) -> Array:
    """Given the one before the round, and the relaxed problem's at its end."""
    followed = xp.maximum(found - relaxed.smoothing, 0)
    if problem.is_even:
        return followed
    cells = y.cells * problem.unweighted(y.cells)
    offsets = problem.offsets.inner(y.offsets, y.offsets)
    square = cells.sum() + offsets
    decay = problem.unweighted(relaxed.problem.weighted(cells)).sum() + offsets
    sensitivity = Sensitivity(
        problem.n_observed, xp.sqrt(square), divide(decay, square * found)
    )
    stepped = problem.objective.next_lam(old, sensitivity)
    return xp.where(relaxed.has_stiff_cells, stepped, followed)


def _largest_curvature(
    problem: Problem, spectrum: Spectrum, estimate: Array, y: Array
) -> Array:
    """Along a column of a factor, if the loss had a curvature of 1 at each cell."""
    u, values, v, curvature, _ = spectrum
    if not problem.is_even:
        ones = problem.obs.restrict(xp.ones_like(estimate))
        curvature = diagonal_curvature(problem, u, v, ones)
    largest = xp.max(values * xp.diagonal(curvature.core))
    if any(problem.weighting.features):
        size = xp.sqrt(divide(squared(estimate), squared(y)))
        largest = xp.minimum(largest, _MAX_CURVATURE_WITH_FEATURES * size)
    # The offsets alone can meet stiff cells.
    return largest if problem.is_even else xp.maximum(largest, abs(estimate).max())


def _smoothed(
    problem: Problem, estimate: Array, y: Multipliers, lack: Array
) -> Relaxed:
    obs, smoothing = problem.obs, xp.maximum(lack, 0)
    shift = jax.tree.map(lambda x: smoothing * x, y.offsets)
    cells = obs.restrict(problem.offsets.at_cells(obs, shift))
    values = obs.values + problem.unweighted(smoothing * y.cells) + cells
    shifted = problem._replace(obs=obs.replace(values=values))
    return Relaxed(shifted, smoothing, shift, estimate + cells, xp.array(False))


def _softened(relaxed: Relaxed, limit: Array, y: Array, lam: Array) -> Relaxed:
    """With each cell's curvature held to ``limit``.

    The loss then no longer tells the scaled problem's plain_lam. So all of that is
    counted as smoothing, which holds it fixed for the round.
    """
    problem = relaxed.problem
    obs, weights = problem.obs, problem.weighted(xp.ones_like(y))
    slope = problem.unweighted(-lam * y)
    limits = xp.where(weights > 0, limit / weights, xp.inf)
    datafit, share = problem.datafit._relaxed(limits, slope, obs.values)
    is_stiff = xp.any(share < 1)
    softer = problem._replace(
        obs=obs.replace(values=obs.values - (1 / share - 1) * slope),
        objective=jax.tree.map(lambda x: xp.where(is_stiff, 0, x), problem.objective),
        datafit=datafit,
        cell_weights=share * weights,
    )
    smoothing = xp.where(is_stiff, lam, relaxed.smoothing)
    return Relaxed(softer, smoothing, relaxed.shift, relaxed.estimate, is_stiff)
