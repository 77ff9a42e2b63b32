"""The noise level, and the landmarks of λ."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide, full_precision, norm
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, checked_weights
from jaxmc._solvers.api import Ridge
from jaxmc._solvers.solution import Solution
from jaxmc._terms.offsets import OffsetTerm, checked_offsets
from jaxmc._terms.penalty import WeightedNuclearNorm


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
    return _rms_error(obs, estimate)


@jax.jit
def _rms_error(obs: Observations, x: Array | Solution) -> Array:
    cells = x._at_cells(obs) if isinstance(x, Solution) else obs.gather(x)
    residual = obs.residual(cells)
    return norm(residual) / jnp.sqrt(obs.count.astype(residual.dtype))


def lambda_max(
    obs: Observations,
    *,
    weights: Weights | None = None,
    offsets: Ridge = None,
    scaled: bool = False,
) -> Array:
    """‖R⁻¹MC⁻¹‖₂ on the observed cells: the least λ at which X = 0.

    With ``offsets``, M is what the offsets alone leave over. With ``scaled``, the
    λ is that of `solve_scaled`. Invalid traced input gives NaN.

    Example:
        >>> round(float(jaxmc.lambda_max(jaxmc.observe(jnp.ones((2, 8))))), 3)
        4.0
    """
    penalty = WeightedNuclearNorm(checked_weights(weights, checked_observations(obs)))
    plain, sigma = _lambda_max(obs, penalty, checked_offsets(offsets, obs))
    return divide(2 * plain / obs.count.astype(plain.dtype), sigma) if scaled else plain


@jax.jit
@full_precision
def _lambda_max(
    obs: Observations, penalty: WeightedNuclearNorm, offsets: OffsetTerm
) -> tuple[Array, Array]:
    """λ_max, and the scaled problem's σ̂ at X = 0."""
    fitted = offsets.fit(obs)
    residual = obs.residual(offsets.at_cells(obs, fitted))
    sides = offsets.sides(obs)
    parts = [jnp.sqrt(side.ridge) * norm(getattr(fitted, side.name)) for side in sides]
    misfit = norm(jnp.stack([norm(residual), *parts]))
    largest = penalty.dual_norm(obs, residual)
    valid = penalty.is_valid(obs) & obs.observed.any()
    sigma = misfit / jnp.sqrt(obs.count.astype(misfit.dtype))
    return jnp.where(valid, largest, jnp.nan), sigma


def noise_free_lambda(
    key: Array, obs: Observations, *, weights: Weights | None = None, draws: int = 4
) -> Array:
    """A λ for `solve_scaled` from the pattern alone: 2‖R⁻¹EC⁻¹‖₂ / (√q ‖E‖).

    It is the mean, over ``draws`` Gaussian matrices E on the observed cells, of the
    λ that just keeps pure noise out of the estimate. The least error usually lies
    at 0.7 to 0.8 of it.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((50, 50)))
        >>> lam = jaxmc.noise_free_lambda(jax.random.key(0), obs)
        >>> round(float(lam), 3)  # 4 / 50^1.5, for large matrices
        0.011
    """

    def for_noise(key: Array) -> Array:
        noise = jax.random.normal(key, obs.values.shape, obs.values.dtype)
        return lambda_max(obs.with_values(noise), weights=weights, scaled=True)

    weights = checked_weights(weights, checked_observations(obs))
    keys = jax.random.split(key, static_count("draws", draws))
    return jax.lax.map(for_noise, keys).mean()


def plain_lambda(obs: Observations, lam: ArrayLike, sigma: ArrayLike) -> Array:
    """λ q σ̂ / 2, at which `solve_penalized` gives the X of `solve_scaled` at λ.

    Example:
        >>> float(jaxmc.plain_lambda(jaxmc.observe(jnp.ones((4, 4))), 0.25, 0.5))
        1.0
    """
    check_number("lam", lam)
    check_number("sigma", sigma)
    return obs.count.astype(obs.values.dtype) / 2 * lam * sigma


def scaled_lambda(obs: Observations, lam: ArrayLike, sigma: ArrayLike) -> Array:
    """2λ / (q σ̂), the inverse of `plain_lambda`.

    Example:
        >>> float(jaxmc.scaled_lambda(jaxmc.observe(jnp.ones((4, 4))), 1.0, 0.5))
        0.25
    """
    check_number("lam", lam)
    check_number("sigma", sigma, positive=True)
    return 2 / obs.count.astype(obs.values.dtype) * lam / sigma
