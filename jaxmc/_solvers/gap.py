"""The duality gap of an iterate: a cheap estimate, and a certificate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, squared
from jaxmc._observations.weights import at_cells, inverse
from jaxmc._solvers.admm import Iterate
from jaxmc._solvers.objectives import Bounded, Bounds, Exact, Fit, Witness
from jaxmc._solvers.problem import Problem
from jaxmc._terms.spectral import norm_on, upper_bound


class Assessment(NamedTuple):
    """A primal and a dual point, with all that the gap needs but one spectral norm."""

    fit: Fit
    y: Array
    witness: Witness
    norm: Array  # the larger of 1 and an underestimate of ‖R⁻¹yC⁻¹‖₂


def measure(problem: Problem, x: Iterate) -> tuple[Fit, Array]:
    """The sizes of the primal point, and its residual."""
    obs = problem.obs
    unweighted = obs.sample(x.left, x.basis) * at_cells(inverse(problem.weights), obs)
    residual = obs.values - unweighted
    penalty = repair = jnp.zeros_like(x.slack)
    if problem.ridge is not None:
        residual -= x.offsets.at_cells(obs)
        penalty = x.offsets.penalty(problem.ridge)
    residual = obs.restrict(residual)
    if isinstance(problem.objective, Exact | Bounded):
        # A matrix is the sum of its columns, each of rank one.
        squares = (at_cells(problem.weights, obs) * residual) ** 2
        repair = jnp.sqrt(obs.col_sums(squares)).sum()
    fit = Fit(
        q=obs.count.astype(residual.dtype),
        data_norm=jnp.sqrt(squared(obs.values)),
        residual=jnp.sqrt(squared(residual)),
        misfit=jnp.sqrt(squared(residual) + penalty),
        nuclear=jnp.linalg.norm(x.left, axis=0).sum(),
        repair=repair,
    )
    return fit, residual


def assess(problem: Problem, x: Iterate) -> Assessment:
    obs = problem.obs
    fit, residual = measure(problem, x)
    y = x.multiplier * at_cells(problem.weights, obs)
    # The residual is the dual point that a user can check without us. Where it
    # agrees with the multiplier to rounding error, the multiplier has more digits.
    slack = problem.objective.residual_slack(fit, x.slack)
    noise = 64 * jnp.finfo(y.dtype).eps * fit.data_norm
    differs = squared(residual - slack * y) > noise**2
    y = jnp.where((slack > 0) & differs, residual * divide(1, slack), y)
    square = jnp.zeros_like(slack)
    if problem.ridge is not None:
        y = obs.restrict(y - y.sum() / fit.q)
        square += jnp.sum(obs.row_sums(y) ** 2) / problem.ridge[0]
        square += jnp.sum(obs.col_sums(y) ** 2) / problem.ridge[1]
    witness = Witness(jnp.vdot(y, obs.values), jnp.sqrt(square + squared(y)))
    norm = norm_on(obs, _unweighted(problem, y), x.basis)
    return Assessment(fit, y, witness, jnp.maximum(norm, 1))


def bounds(problem: Problem, seen: Assessment) -> Bounds:
    """The gap, if ``seen.norm`` is no underestimate."""
    feasible = Witness(*(size / seen.norm for size in seen.witness))
    objective, gap, scale = problem.objective.bounds(seen.fit, feasible)
    rounding = jnp.where(objective > 0, 8 * jnp.finfo(gap.dtype).eps, 0)
    return Bounds(objective, jnp.maximum(gap, 0) + rounding, scale / seen.norm)


def certify(
    problem: Problem, x: Iterate, seen: Assessment, tol: Array, is_last: Array
) -> Assessment:
    """Replace the estimate of the spectral norm by an upper bound.

    Unless this is the last try, the bound is tight only if it brings the gap to tol.
    """
    # A relative error in the norm adds at most itself to the gap.
    estimate = bounds(problem, seen).gap
    margin = jnp.maximum(estimate, tol / 64) / 64
    useful = jnp.where(is_last, jnp.inf, 0.9 * (tol - estimate))
    cells = _unweighted(problem, seen.y)
    norm = upper_bound(problem.obs, cells, x.basis, seen.norm, margin, useful)
    return seen._replace(norm=norm)


def _unweighted(problem: Problem, y: Array) -> Array:
    return y * at_cells(inverse(problem.weights), problem.obs)
