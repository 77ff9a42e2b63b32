"""The noise level, and the landmarks of λ."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import (
    as_float,
    divide,
    norm,
    root,
    standard_normal,
)
from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights
from jaxmc._problems.making import Ridge, checked_problem
from jaxmc._problems.objectives import Penalized, Scaled
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._problems.units import standardise
from jaxmc._solvers.null_fit import offsets_alone
from jaxmc._solvers.uncompiled import in_quicker_library
from jaxmc._terms.datafits import DataFit
from jaxmc._terms.features import FeaturesLike
from jaxmc._terms.penalty import Penalty


def sigma_update(obs: Observations, x: ArrayLike | Solution) -> Array:
    """σ̂ = ‖r‖/√q: the root mean square error of a matrix or Solution on ``obs``.

    Example:
        >>> obs = jaxmc.observe([[3.0, float("nan")], [3.0, -3.0]])
        >>> round(float(jaxmc.sigma_update(obs, jnp.zeros((2, 2)))), 3)
        3.0
    """
    estimate = x if isinstance(x, Solution) else as_float(x)
    if estimate.shape != checked_observations(obs).shape:
        raise ValueError(
            f"The estimate has shape {estimate.shape}, but the observations have "
            f"shape {obs.shape}."
        )
    if isinstance(x, Solution) and x.left.ndim > 2:
        raise ValueError("x is a stack of solutions. Use jax.vmap to run over them.")
    return _rms_error(obs, estimate)


def shown(obs: Observations, x: Array | Solution) -> Array:
    """Return the values that a matrix or a solution would show."""
    return x._at_cells(obs) if isinstance(x, Solution) else obs.gather(x)


@program(is_small=True)
def _rms_error(obs: Observations, x: Array | Solution) -> Array:
    residual = obs.residual(shown(obs, x))
    return norm(residual) / xp.sqrt(obs.count.astype(residual.dtype))


def lambda_max(
    obs: Observations,
    *,
    weights: Weights | None = None,
    offsets: Ridge = None,
    scaled: bool = False,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
    penalty: Penalty | None = None,
) -> Array:
    """‖R⁻¹MC⁻¹‖₂ on the observed cells: the least λ at which X = 0.

    With ``offsets``, M is what the offsets alone leave over. With ``scaled``, the
    λ is that of `solve_scaled`. The other arguments are those of `solve_penalized`,
    and the result is the least such λ under them. Under a concave penalty X = 0 is
    then stationary, but for the values that go free. Invalid traced input gives NaN.

    Example:
        >>> round(float(jaxmc.lambda_max(jaxmc.observe(jnp.ones((2, 8))))), 3)
        4.0
    """
    problem = checked_problem(
        obs,
        Scaled if scaled else Penalized,
        0,
        weights=weights,
        offsets=offsets,
        features=features,
        cell_weights=cell_weights,
        datafit=datafit,
        penalty=penalty,
    )
    return in_quicker_library(_lambda_max, problem)


@program()
def _lambda_max(problem: Problem) -> Array:
    if problem.obs.shape[0] < problem.obs.shape[1]:
        problem = problem.transpose()
    valid = (problem := problem.packed()).is_valid()
    standard, units = standardise(problem)
    offsets, estimate = offsets_alone(standard, valid)
    residual = -standard.slope(estimate)
    size = standard.weighting.magnitude(standard.obs, residual)
    matrix, n = standard.dual_matrix(residual / size), standard.weighting.maps[1].width
    largest = size * xp.maximum(matrix.norm(n), 0)
    if isinstance(problem.objective, Scaled):
        loss = standard.loss(estimate, offsets)
        largest = divide(largest, root(problem.n_observed * loss / 2))
    else:
        largest = largest * units.data
    largest = xp.where(valid, largest / units.row / units.col / units.slope, xp.nan)
    return largest.astype(problem.obs.values.dtype)


@core_settings
def noise_free_lambda(
    key: Array,
    obs: Observations,
    *,
    weights: Weights | None = None,
    draws: int = 4,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
) -> Array:
    """A λ for `solve_scaled` from the pattern alone: 2‖R⁻¹EC⁻¹‖₂ / (√q ‖E‖).

    It is the mean, over ``draws`` Gaussian matrices E on the observed cells, of the
    λ that just keeps pure noise out of the estimate. The least error usually lies
    at 0.7 to 0.8 of it. A cell weight counts as the inverse of that cell's variance.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((50, 50)))
        >>> lam = jaxmc.noise_free_lambda(jax.random.key(0), obs)
        >>> round(float(lam), 3)  # 4 / 50^1.5, for large matrices
        0.011
    """

    def for_noise(key: Array) -> Array:
        return noise_lambda(
            problem, standard_normal(key, obs.values.shape, obs.values.dtype)
        )

    problem = checked_problem(
        obs, Scaled, 0, weights=weights, features=features, cell_weights=cell_weights
    )
    keys = jax.random.split(key, static_count("draws", draws))
    return jax.lax.map(for_noise, keys).mean()


def noise_lambda(problem: Problem, noise: Array) -> Array:
    """λ_max, with standard normal ``noise`` in place of the values."""
    noise = root(problem.unweighted(xp.ones_like(noise))) * problem.obs.restrict(noise)
    return _lambda_max(problem._replace(obs=problem.obs.replace(values=noise)))


@core_settings
def plain_lambda(obs: Observations, lam: ArrayLike, sigma: ArrayLike) -> Array:
    """λ q σ̂ / 2, at which `solve_penalized` gives the X of `solve_scaled` at λ.

    Example:
        >>> float(jaxmc.plain_lambda(jaxmc.observe(jnp.ones((4, 4))), 0.25, 0.5))
        1.0
    """
    check_number("lam", lam)
    check_number("sigma", sigma)
    return obs.count.astype(obs.values.dtype) / 2 * lam * sigma


@core_settings
def scaled_lambda(obs: Observations, lam: ArrayLike, sigma: ArrayLike) -> Array:
    """2λ / (q σ̂), the inverse of `plain_lambda`.

    Example:
        >>> float(jaxmc.scaled_lambda(jaxmc.observe(jnp.ones((4, 4))), 1.0, 0.5))
        0.25
    """
    check_number("lam", lam)
    check_number("sigma", sigma, positive=True)
    return 2 / obs.count.astype(obs.values.dtype) * lam / sigma
