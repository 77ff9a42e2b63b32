"""The error of a fit, estimated from its degrees of freedom with no held-out cells."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import norm
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._observations import Observations, checked_observations
from jaxmc._problems.solution import Solution

# Each costs a linear solve. With these, the degrees of freedom have a standard error of
# at most half of their root.
PROBES = 8


class Risk(NamedTuple):
    """The result of `estimate_risk`. Below, q counts the cells and r is the residual.

    Attributes:
        degrees_of_freedom: d, the sum over the observed cells of the derivative of each
            cell's estimate in its own value.
        sure: Stein's unbiased estimate of the mean squared error against the noiseless
            matrix, at the observed cells: (‖r‖² + 2σ²d)/q − σ². None without ``sigma``.
        gcv: Generalised cross-validation, q‖r‖²/(q − d)². It estimates the mean squared
            error against a new value at a cell that was not observed, and needs no σ.
        noise: The estimate ‖r‖/√(q − d) of σ. It holds near the best λ: a much larger
            one leaves signal in the residual.
        solution: The fit.

    Example:
        >>> solve = lambda obs: jaxmc.solve_rank(obs, 1)
        >>> obs = jaxmc.observe(jnp.ones((24, 16)))
        >>> risk = jaxmc.estimate_risk(jax.random.key(0), solve, obs)
        >>> bool(abs(risk.degrees_of_freedom - (24 + 16 - 1)) < 10)
        True
    """

    degrees_of_freedom: Array
    sure: Array | None
    gcv: Array
    noise: Array
    solution: Solution


def estimate_risk(
    key: Array,
    solve: Callable[[Observations], Solution],
    obs: Observations,
    *,
    sigma: ArrayLike | None = None,
    probes: int = PROBES,
) -> Risk:
    """Degrees of freedom, SURE and GCV of a fit under the squared loss.

    It is pure, and differentiable in whatever ``solve`` closes over. Where the solve
    has no derivative, the estimates are NaN.

    Args:
        key: Draws the random signs along which the solve is differentiated. Keep it
            fixed while you compare fits.
        solve: Takes observations, and calls any solver on them.
        obs: The observations.
        sigma: The standard deviation of the noise, if it is known.
        probes: The number of sets of signs. It is static.

    Example:
        >>> noise = jax.random.normal(jax.random.key(1), (24, 16))
        >>> def sure(lam):
        ...     solve = lambda obs: jaxmc.solve_penalized(obs, lam)
        ...     obs = jaxmc.observe(3 + noise)
        ...     return jaxmc.estimate_risk(jax.random.key(0), solve, obs, sigma=1).sure
        >>> bool(sure(7.0) < sure(2.0))
        True
    """
    if sigma is not None:
        check_number("sigma", sigma)
    shape = static_count("probes", probes), *checked_observations(obs).values.shape
    signs = jax.random.rademacher(key, shape, obs.values.dtype)
    return risk_along(signs, solve, obs, sigma)


def risk_along(
    signs: Array,
    solve: Callable[[Observations], Solution],
    obs: Observations,
    sigma: ArrayLike | None,
) -> Risk:
    def fitted(values: Array) -> tuple[Array, Solution]:
        sol = solve(obs.replace(values=obs.restrict(values)))
        return obs.restrict(sol._at_cells(obs)), sol

    def own_share(signs: Array) -> tuple[Array, tuple[Array, Solution]]:
        estimate, change, sol = jax.jvp(fitted, (obs.values,), (signs,), has_aux=True)
        return jnp.sum(signs * change), (estimate, sol)

    shares, (estimate, sol) = jax.vmap(own_share, out_axes=(0, None))(signs)
    freedom, count = shares.mean(), jnp.sum(obs.observed, dtype=estimate.dtype)
    length, rest = norm(obs.residual(estimate)), count - freedom
    sure = None
    if sigma is not None:
        variance = jnp.asarray(sigma, estimate.dtype) ** 2
        sure = (length**2 + 2 * variance * freedom) / count - variance
    return Risk(
        freedom, sure, count * (length / rest) ** 2, length / jnp.sqrt(rest), sol
    )
