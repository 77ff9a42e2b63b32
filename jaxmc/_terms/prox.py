"""Singular value thresholding, with derivatives that survive ties and zeros.

The singular vectors have no derivative at repeated values, but X = svt(Z, τ) has. With
the subgradient W = U min(Σ/τ, 1) Vᵀ, it is the root of two polynomial equations,

    X + τW = Z  and  W XᵀW = X,

whose Jacobian is regular unless a singular value equals τ. Every derivative comes from
them. The singular vectors only serve to invert that Jacobian, and stay constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide, nan_unless, on_device
from jaxmc._numerics.checks import check_number, check_vector
from jaxmc._numerics.derivatives import solve_identity, with_derivatives_of
from jaxmc._numerics.linalg import thin_svd
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, checked_weights, inverse
from jaxmc._terms.spectral_map import checked_matrix, spectral_map

# A singular value within this many rounding errors of τ may lie on either side of it.
_KINK_WIDTH = 16
# dZ, the shift and dτ, as `_tangent` takes them.
_Unknowns = tuple[Array, Array, Array]


class _Root(NamedTuple):
    """X, W and τ, or their tangents."""

    x: Array
    w: Array
    tau: Array


class _SVD(NamedTuple):
    u: Array
    s: Array
    vt: Array


def svt(z: ArrayLike, tau: ArrayLike) -> Array:
    """U max(Σ − τ, 0) Vᴴ, the minimiser of ½‖X − Z‖² + τ‖X‖*.

    For a real Z and one τ it has derivatives of every order in both modes, also at
    repeated and zero singular values. Where a singular value equals τ, the first is
    one-sided and the others are NaN. Otherwise they are those of `spectral_map`. Traced
    input that is not finite, or a negative traced τ, gives NaN.

    Args:
        z: A real or complex matrix.
        tau: One threshold, or one for each singular value from the largest down. If
            those never fall, the result minimises ½‖X − Z‖² + Σ τᵢsᵢ.

    Example:
        >>> print(jaxmc.svt(jnp.diag(jnp.array([3.0, 1.0])), 2.0))
        [[1. 0.]
         [0. 0.]]
    """
    z = checked_matrix(z)
    return _svt(z, _checked_tau(tau, z))


def weighted_prox(z: ArrayLike, tau: ArrayLike, weights: Weights | None) -> Array:
    """R⁻¹ SVT_τ(RZC) C⁻¹, the minimiser of ½‖R(X − Z)C‖² + τ‖RXC‖*.

    This is not the Euclidean proximal step, which has no closed form: for that,
    call `solve_penalized` on a fully observed Z. Rows and columns of weight zero
    come out zero. As in the solvers, None stands for weights of 1. For ``z`` and
    ``tau``, see `svt`.

    Example:
        >>> w = jaxmc.Weights(jnp.array([2.0, 1.0]), jnp.ones(2))
        >>> print(jaxmc.weighted_prox(3 * jnp.eye(2), 2.0, w))
        [[2. 0.]
         [0. 1.]]
    """
    if weights is None:
        return svt(z, tau)
    z = checked_matrix(z)
    row, col = (as_float(side).astype(jnp.finfo(z.dtype).dtype) for side in weights)
    check_vector("The row weights", row, z.shape[0])
    check_vector("The column weights", col, z.shape[1])
    return _weighted_prox(z, _checked_tau(tau, z), Weights(row, col))


@core_settings
def proximal_step(
    x: ArrayLike, obs: Observations, lam: ArrayLike, weights: Weights | None = None
) -> Array:
    """One proximal gradient step on ½‖r‖² + λ‖RXC‖*, which never raises that.

    With W = RᵢCⱼ at each cell, and t the least W² of an observed one, it is
    ``weighted_prox(x + t * r / W**2, t * lam, weights)``. Repeated from any start, it
    converges to the optimum of `solve_penalized`; without weights, it is soft-impute.
    For linear measurements r is their adjoint's image, and t allows for their norm.

    Example:
        >>> obs = jaxmc.observe(jnp.diag(jnp.array([3.0, 1.0])))
        >>> print(jaxmc.proximal_step(jnp.zeros((2, 2)), obs, 2.0))
        [[1. 0.]
         [0. 0.]]
    """
    x, dtype = checked_matrix(as_float(x)), checked_observations(obs).values.dtype
    if x.shape != obs.shape:
        raise ValueError(
            f"x has shape {x.shape}, but the observations have shape {obs.shape}."
        )
    check_number("lam", lam)
    given = x.astype(dtype), obs, on_device(lam, dtype), checked_weights(weights, obs)
    return _proximal_step(*given)


@program(is_small=True)
def _proximal_step(x: Array, obs: Observations, lam: Array, weights: Weights) -> Array:
    norm = jax.lax.stop_gradient(obs).norm_under(*jax.lax.stop_gradient(weights))
    w = obs.contraction(*weights, norm)[1]
    length = jnp.min(jnp.where(obs.observed & (w > 0), w, jnp.inf)) ** 2
    residual, (row, col) = obs.scatter(obs.residual(obs.gather(x))), inverse(weights)
    z = x + length * (row[:, None] * col) ** 2 * residual
    return _weighted_prox(z, length * lam, weights)


def _checked_tau(tau: ArrayLike, z: Array) -> Array:
    if np.ndim(tau) == 1:
        check_vector("The thresholds, one for each singular value,", tau, min(z.shape))
    else:
        check_number("tau", tau)
    return on_device(tau, jnp.finfo(z.dtype).dtype)


@program(is_small=True)
def _svt(z: Array, tau: Array) -> Array:
    tau = jnp.where(tau >= 0, tau, jnp.nan)
    if tau.ndim or jnp.iscomplexobj(z):
        # At τ = 0 it is the identity, also on zero singular values.
        return spectral_map(lambda s: jnp.where((s <= tau) & (tau > 0), 0, s - tau), z)
    is_wide = z.shape[0] < z.shape[1]
    x = _root(z.T if is_wide else z, tau).x
    return x.T if is_wide else x


@program(is_small=True)
def _weighted_prox(z: Array, tau: Array, weights: Weights) -> Array:
    row, col = (jnp.where(side >= 0, side, jnp.nan) for side in weights)
    undo = inverse(Weights(row, col))
    return undo.row[:, None] * _svt(row[:, None] * z * col, tau) * undo.col


@jax.custom_jvp
@core_settings
def _root(z: Array, tau: Array) -> _Root:
    """Solve the equations for a Z that is not wide."""
    return _assembled(_SVD(*thin_svd(z)), tau)


@_root.defjvp
@core_settings
def _root_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[_Root, _Root]:
    (z, tau), (dz, dtau) = jax.lax.stop_gradient(primals), tangents
    svd = _SVD(*thin_svd(z))
    root = with_derivatives_of(lambda: _root(*primals), _assembled(svd, tau))
    unknowns = dz, jnp.zeros_like(dz), dtau
    unknowns = solve_identity(_linearised, (svd, tau, root), unknowns)
    return root, _tangent(svd, tau, *unknowns)


def _assembled(svd: _SVD, tau: Array) -> _Root:
    u, s, vt = svd
    x, w = _spectra(s, tau)
    return _Root((u * x) @ vt, (u * w) @ vt, tau)


def _spectra(s: Array, tau: Array) -> tuple[Array, Array]:
    """The singular values of X and of W."""
    return jnp.maximum(s - tau, 0), jnp.where(s > tau, 1, divide(s, tau))


def _pivots(s: Array, tau: Array) -> tuple[Array, Array, Array]:
    """The factors a, b and a + τb, for each of the three `_scaled_parts`.

    At a fixed τ, the second equation changes by a · dW − b · dX.
    """
    x, w = _spectra(s, tau)
    a = x + np.array([1, 1, 0], s.dtype)[:, None, None] * x[:, None]
    b = 1 - np.array([1, -1, 0], s.dtype)[:, None, None] * (w[:, None] * w)
    return a, b, a + tau * b


def _tangent(svd: _SVD, tau: Array, dz: Array, shift: Array, dtau: Array) -> _Root:
    """The root's tangent for dZ and dτ, with ``shift`` then moved from dX to dW."""
    u, s, vt = svd
    (a, b, pivots), is_kept = _pivots(s, tau), s > tau
    # At τ = 0 the map is the identity, also on zero singular values.
    dx = _scaled_parts(svd, dz, jnp.where(tau == 0, 1, divide(a, pivots)))
    dw = _scaled_parts(svd, dz, divide(b, pivots))
    dx -= dtau * ((u * is_kept) @ vt)
    dw -= dtau * ((u * jnp.where(is_kept, 0, divide(divide(s, tau), tau))) @ vt)
    return _Root(dx - tau * shift, dw + shift, dtau)


def _linearised(point: tuple[_SVD, Array, _Root], unknowns: _Unknowns) -> _Unknowns:
    """The Jacobian of the equations, in unknowns that make it the identity here."""

    def equations(x: Array, w: Array, tau: Array) -> tuple[Array, Array]:
        return x + tau * w, w @ (x.T @ w) - x

    (svd, tau), root = jax.lax.stop_gradient(point[:2]), point[2]
    rounding = _KINK_WIDTH * jnp.finfo(tau.dtype).eps * svd.s[0]
    root = nan_unless(jnp.all(abs(svd.s - tau) > rounding), root)
    change = _tangent(svd, tau, *unknowns)
    _, (dz, excess) = jax.jvp(equations, tuple(root), tuple(change))
    shift = _scaled_parts(svd, excess, divide(1, _pivots(svd.s, tau)[2]))
    return dz, shift, change.tau


def _scaled_parts(svd: _SVD, matrix: Array, factors: Array) -> Array:
    """Scale three parts of a matrix, cell by cell in the singular bases.

    They are the symmetric part, the antisymmetric one, and what lies outside U's span.
    """
    u, _, vt = svd
    symmetric, antisymmetric, outside = factors
    rotated = matrix @ vt.T
    core = u.T @ rotated
    inside = symmetric * (core + core.T) / 2 + antisymmetric * (core - core.T) / 2
    return (u @ (inside - outside * core) + outside[0] * rotated) @ vt
