"""How unevenly a matrix is spread over its rows and columns."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import magnitude
from jaxmc._numerics.checks import check_number, concrete, static_rank
from jaxmc._numerics.linalg import thin_svd
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.dense import checked_matrix


@core_settings
def leverage_scores(matrix: ArrayLike, rank: int) -> tuple[Array, Array]:
    """μ_i = n1 ‖u_i‖² / r and ν_j = n2 ‖v_j‖² / r, from the top r singular vectors.

    Each side has mean 1.

    Example:
        >>> mu, nu = jaxmc.theory.leverage_scores(jnp.array([[1, 1], [0, 0]]), 1)
        >>> print(mu.round(), nu.round())
        [2. 0.] [1. 1.]
    """
    matrix = checked_matrix(matrix)
    rank = static_rank(rank, matrix.shape)
    finite = jnp.isfinite(matrix).all()
    if concrete(finite) is not None and not finite:
        raise ValueError("Leverage scores need the whole matrix, without NaN or inf.")
    u, _, vt = thin_svd(jnp.where(finite, matrix / magnitude(matrix), 0))
    row, col = (
        jnp.where(finite, len(side) * jnp.mean(side[:, :rank] ** 2, axis=1), jnp.nan)
        for side in (u, vt.T)
    )
    return row, col


def coherence(matrix: ArrayLike, rank: int) -> Array:
    """μ₀, the largest of the `leverage_scores`. It is at least 1.

    Example:
        >>> round(float(jaxmc.theory.coherence(jnp.array([[1, 1], [0, 0]]), 1)), 3)
        2.0
    """
    return jnp.concatenate(leverage_scores(matrix, rank)).max()


def checked_mu_r(rank: ArrayLike, mu: ArrayLike, shape: tuple[int, ...]) -> Array:
    """μ₀ r. It is NaN for traced arguments out of range."""
    check_number("rank", rank, positive=True)
    check_number("coherence", mu, positive=True)
    mu_r = jnp.multiply(rank, mu)
    check_number("rank · coherence", mu_r, at_most=min(shape))
    return jnp.where((mu_r > 0) & (mu_r <= min(shape)), mu_r, jnp.nan)


def least_sum(x: Array, mu_r: Array) -> Array:
    """The sum of the ⌊n / (μ₀ r)⌋ least entries along the last axis."""
    n = x.shape[-1]
    # Rounding must not take a whole quotient just below its integer.
    is_least = jnp.arange(1, n + 1) <= n / mu_r * (1 + 4 * jnp.finfo(x.dtype).eps)
    return jnp.sum(jnp.sort(x), axis=-1, where=is_least) + 0 * mu_r
