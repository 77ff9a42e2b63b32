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
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, squared
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.rank_update import Spectrum
from jaxmc._solvers.smooth import diagonal_curvature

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
    smoothing: Array
    shift: Any  # its offsets less those of the original problem
    estimate: Array  # with that shift
    has_stiff_cells: Array


def relax(
    problem: Problem, spectrum: Spectrum, estimate: Array, y: Multipliers, lam: Array
) -> Relaxed:
    """The problem for the next round, from the iterate and its plain_lam."""
    largest = _largest_curvature(problem, spectrum, estimate, y.cells)
    if problem.datafit.is_squared:
        weights = problem.weighted(jnp.ones_like(estimate))
        least = jnp.min(weights, where=weights > 0, initial=jnp.inf)
        smoothing = jnp.maximum(least * largest / _MAX_CONDITION - lam, 0)
        relaxed = _smoothed(problem, estimate, y, smoothing)
    else:
        no_shift = jax.tree.map(jnp.zeros_like, y.offsets)
        relaxed = Relaxed(problem, 0 * lam, no_shift, estimate, jnp.array(False))
    if problem.is_even:
        return relaxed
    lam += relaxed.smoothing
    limit = jnp.where(lam * largest > 0, _MAX_CONDITION * lam / largest, jnp.inf)
    softer, has_stiff_cells = _softened(relaxed.problem, limit, -lam * y.cells)
    return relaxed._replace(problem=softer, has_stiff_cells=has_stiff_cells)


def _largest_curvature(
    problem: Problem, spectrum: Spectrum, estimate: Array, y: Array
) -> Array:
    """Along a column of a factor, if the loss had a curvature of 1 at each cell."""
    u, values, v, curvature, _ = spectrum
    if not problem.is_even:
        ones = problem.obs.restrict(jnp.ones_like(estimate))
        curvature = diagonal_curvature(problem, u, v, ones)
    largest = jnp.max(values * jnp.diagonal(curvature.core))
    if any(problem.penalty.features):
        size = jnp.sqrt(divide(squared(estimate), squared(y)))
        largest = jnp.minimum(largest, _MAX_CURVATURE_WITH_FEATURES * size)
    return largest if problem.is_even else jnp.maximum(largest, abs(estimate).max())


def _smoothed(
    problem: Problem, estimate: Array, y: Multipliers, smoothing: Array
) -> Relaxed:
    obs, shift = problem.obs, jax.tree.map(lambda x: smoothing * x, y.offsets)
    cells = obs.restrict(problem.offsets.at_cells(obs, shift))
    values = obs.values + problem.unweighted(smoothing * y.cells) + cells
    shifted = problem._replace(obs=obs.replace(values=values))
    return Relaxed(shifted, smoothing, shift, estimate + cells, jnp.array(False))


def _softened(problem: Problem, limit: Array, slope: Array) -> tuple[Problem, Array]:
    """With each cell's curvature held to ``limit``, and whether any exceeded it."""
    obs, weights = problem.obs, problem.weighted(jnp.ones_like(slope))
    slope = problem.unweighted(slope)
    limits = jnp.where(weights > 0, limit / weights, jnp.inf)
    datafit, share = problem.datafit._relaxed(limits, slope, obs.values)
    shift = (1 / share - 1) * slope
    softer = problem._replace(
        obs=obs.replace(values=obs.values - shift),
        datafit=datafit,
        cell_weights=share * weights,
        # The scaled problem's plain_lam follows the loss, so that must stay the same.
        constant=-jnp.sum(weights * slope * shift) / 2 if datafit.is_squared else None,
    )
    return softer, jnp.any(share < 1)
