"""Any function of a matrix's singular values, with a derivative that survives ties."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.linalg import thin_svd
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings


class _Mapped(NamedTuple):
    """The SVD of Z, and what a function makes of its values."""

    u: Array
    s: Array
    vh: Array
    values: Array
    jacobian: Array


def spectral_map(f: Callable[[Array], Array], z: ArrayLike) -> Array:
    """U diag(f(s)) Vᴴ, for the thin SVD U diag(s) Vᴴ of a real or complex matrix.

    ``f`` is a function in JAX. It gets all the singular values, in descending order,
    and returns a real number for each. The result is differentiable in ``z``, and in
    whatever ``f`` closes over. The first derivative holds at repeated and zero singular
    values too, if ``f`` keeps them repeated or zero. Higher ones need distinct values.

    Example:
        >>> print(jaxmc.spectral_map(jnp.sqrt, jnp.diag(jnp.array([4.0, -9.0]))))
        [[ 2.  0.]
         [ 0. -3.]]
    """
    z = checked_matrix(z)
    u, s, vh = _svd(z)
    values = jnp.asarray(f(s))
    if values.shape != s.shape or jnp.iscomplexobj(values):
        raise ValueError(
            f"f must return a real number for each of the {len(s)} singular values, "
            f"but returned {values.dtype} of shape {values.shape}."
        )
    # Only a derivative needs it.
    jacobian = jnp.diag(s)
    if concrete(values) is None:
        jacobian = jax.jacfwd(lambda s: jnp.asarray(f(s), s.dtype))(s)
    return _assembled(z, _Mapped(u, s, vh, values.astype(s.dtype), jacobian))


def checked_matrix(z: ArrayLike) -> Array:
    """Return a real or complex matrix. A concrete one must be finite."""
    z = jnp.asarray(z) if np.iscomplexobj(z) else as_float(z)
    if z.ndim != 2:
        raise ValueError(
            f"z must be a matrix, but has shape {z.shape}. "
            "Use jax.vmap for a stack of matrices."
        )
    if (known := concrete(z)) is not None and not np.isfinite(known).all():
        raise ValueError("z must be finite, but holds inf or NaN.")
    return z


@program(is_small=True)
def _svd(z: Array) -> tuple[Array, Array, Array]:
    return thin_svd(z)


@program(is_small=True)
def _assembled(z: Array, mapped: _Mapped) -> Array:
    return _product(z, mapped)


@jax.custom_jvp
def _product(z: Array, mapped: _Mapped) -> Array:
    return (mapped.u * mapped.values) @ mapped.vh


@_product.defjvp
@core_settings
def _product_jvp(
    primals: tuple[Array, _Mapped], tangents: tuple[Array, _Mapped]
) -> tuple[Array, Array]:
    """It takes dZ in place of the singular vectors' tangents, which ties make NaN."""
    (u, s, vh, g, jacobian), (dz, d_mapped) = primals[1], tangents
    own = jnp.diagonal(jacobian)
    tied = (own[:, None] + own - jacobian - jacobian.T) / 2
    near = jnp.finfo(s.dtype).eps ** 0.5 * (s[:, None] + s)
    zero = (8 + len(s)) * jnp.finfo(s.dtype).eps * s[0]
    apart = _quotient(g[:, None] - g, s[:, None] - s, tied, near + zero)
    apart = jnp.where(jnp.eye(len(s), dtype=bool), 0, apart)
    together = _quotient(g[:, None] + g, s[:, None] + s, (own[:, None] + own) / 2, zero)
    uh, v = u.conj().T, vh.conj().T
    by_row, by_col = uh @ dz, dz @ v
    core = by_row @ v
    inside = apart * (core + core.conj().T) / 2 + together * (core - core.conj().T) / 2
    change = u @ (inside + jnp.diag(d_mapped.values)) @ vh
    ratios = jnp.diagonal(together)
    if len(u) > len(s):
        change = change + ((by_col - u @ core) * ratios) @ vh
    if len(v) > len(s):
        change = change + (u * ratios) @ (by_row - core @ vh)
    return _product(*primals), change


def _quotient(rise: Array, run: Array, limit: Array, near: Array) -> Array:
    """Return rise / run or, where both nearly vanish, its limit; NaN at a jump."""
    is_near = abs(run) <= near
    is_smooth = is_near & (abs(rise) <= 2 * near * (abs(limit) + 1))
    is_jump = (run == 0) & ~is_smooth
    quotient = rise / jnp.where(is_smooth | is_jump, 1, run)
    return jnp.where(is_smooth, limit, jnp.where(is_jump, jnp.nan, quotient))
