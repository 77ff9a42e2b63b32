"""Singular value thresholding, with a derivative that survives ties and zeros."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide, nan_unless
from jaxmc._numerics.checks import check_number, check_vector, concrete
from jaxmc._numerics.linalg import thin_svd
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import Weights, inverse


def svt(z: ArrayLike, tau: ArrayLike) -> Array:
    """U max(Σ − τ, 0) Vᵀ, the minimiser of ½‖X − Z‖² + τ‖X‖*.

    It is differentiable in both modes, also at repeated and zero singular values.
    Traced input that is not finite, or a negative traced τ, gives NaN.

    Example:
        >>> print(jaxmc.svt(jnp.diag(jnp.array([3.0, 1.0])), 2.0))
        [[1. 0.]
         [0. 0.]]
    """
    z = _checked_matrix(z)
    check_number("tau", tau)
    threshold = jnp.asarray(tau).astype(z.dtype)
    return _svt(z, jnp.where(threshold >= 0, threshold, jnp.nan))


def weighted_prox(z: ArrayLike, tau: ArrayLike, weights: Weights) -> Array:
    """R⁻¹ SVT_τ(RZC) C⁻¹, the minimiser of ½‖R(X − Z)C‖² + τ‖RXC‖*.

    This is not the Euclidean proximal step, which has no closed form: for that,
    call `solve_penalized` on a fully observed Z. Rows and columns of weight zero
    come out zero.

    Example:
        >>> w = jaxmc.Weights(jnp.array([2.0, 1.0]), jnp.ones(2))
        >>> print(jaxmc.weighted_prox(3 * jnp.eye(2), 2.0, w))
        [[2. 0.]
         [0. 1.]]
    """
    z = _checked_matrix(z)
    row, col = (as_float(side).astype(z.dtype) for side in weights)
    check_vector("The row weights", row, z.shape[0])
    check_vector("The column weights", col, z.shape[1])
    row, col = (jnp.where(side >= 0, side, jnp.nan) for side in (row, col))
    undo = inverse(Weights(row, col))
    return undo.row[:, None] * svt(row[:, None] * z * col, tau) * undo.col


def _checked_matrix(z: ArrayLike) -> Array:
    z = as_float(z)
    if z.ndim != 2:
        raise ValueError(f"z must be a matrix, but has shape {z.shape}.")
    if (known := concrete(z)) is not None and not jnp.isfinite(known).all():
        raise ValueError("z must be finite, but holds inf or NaN.")
    return z


@jax.custom_jvp
@core_settings
def _svt(z: Array, tau: Array) -> Array:
    u, s, vt = thin_svd(z)
    return (u * jnp.maximum(s - tau, 0)) @ vt


@_svt.defjvp
@core_settings
def _svt_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Divided differences of f(s) = max(s − τ, 0), in the singular bases."""
    (z, tau), (dz, dtau) = primals, tangents
    u, s, vt = thin_svd(z)
    # The bases have no derivative at repeated values, so a second one would be noise.
    gaps = -jnp.diff(s, append=0)
    is_apart = gaps.min() > jnp.finfo(s.dtype).eps ** (1 / 3) * s[0]
    u, s, vt = _differentiable_if(is_apart, (u, s, vt))
    f, kept = jnp.maximum(s - tau, 0), s > tau
    # At τ = 0 the map is the identity, also on zero singular values.
    passes = kept | (tau == 0)
    both = passes[:, None] & passes
    difference = jnp.where(both, 1, divide(f[:, None] - f, s[:, None] - s))
    total = jnp.where(tau == 0, 1, divide(f[:, None] + f, s[:, None] + s))
    ratio = jnp.diagonal(total)
    core = u.T @ dz @ vt.T
    inside = difference * (core + core.T) / 2 + total * (core - core.T) / 2
    inside -= jnp.diag(jnp.where(kept, dtau, 0))
    left_rest = (dz @ vt.T - u @ core) * ratio
    right_rest = ratio[:, None] * (u.T @ dz - core @ vt)
    return (u * f) @ vt, (u @ inside + left_rest) @ vt + u @ right_rest


@jax.custom_jvp
def _differentiable_if(condition: Array, arrays: tuple) -> tuple:
    return arrays


_differentiable_if.defjvp(lambda x, dx: (x[1], nan_unless(x[0], dx[1])))
