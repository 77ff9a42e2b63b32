"""The tangent space T = {AVᵀ + UBᵀ} at RMC = UΣVᵀ, as the observed cells see it.

Least squares over T has one small block for each row, G_i = Σ_{j ∈ Ω_i} v_j v_jᵀ, and
one for each column. With those whitened, its matrix is [[I, S], [Sᵀ, I]].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, squared
from jaxmc._numerics.cg import conjugate_gradients
from jaxmc._numerics.linalg import inverse_factor, qr, thin_svd
from jaxmc._observations import Observations

_CG_STEPS = 200


class Factors(NamedTuple):
    """U, Σ and V, and the norm of what they leave of the matrix."""

    u: Array
    values: Array
    v: Array
    tail: Array

    @property
    def doubt(self) -> Array:
        """How far rounding may have moved U and V."""
        rounding = 2 * jnp.finfo(self.u.dtype).eps * jnp.linalg.norm(self.values)
        return (self.tail + rounding) / self.values[-1]


class Side(NamedTuple):
    """What belongs to the rows, or to the columns."""

    basis: Array  # U
    whitener: Array  # L_i, with L_i (G_i + ridge_i I) L_iᵀ = I
    trace: Array  # of G_i
    ridge: Array

    def whiten(self, thin: Array) -> Array:
        return jnp.einsum("iab,ib->ia", self.whitener, thin)

    def unwhiten(self, thin: Array) -> Array:
        return jnp.einsum("iab,ia->ib", self.whitener, thin)

    def gains(self) -> Array:
        """Bounds on ‖L_i‖²."""
        return jnp.einsum("iab,iab->i", self.whitener, self.whitener)


class Tangent(NamedTuple):
    obs: Observations
    rows: Side
    cols: Side
    doubt: Array

    @property
    def polar(self) -> Array:
        """UVᵀ."""
        return self.rows.basis @ self.cols.basis.T

    def normal_part(self, x: Array) -> Array:
        """The projection of a matrix on the complement of T."""
        u, v = self.rows.basis, self.cols.basis
        x -= u @ self.obs.rmatmul(x, u).T
        return x - (x @ v) @ v.T

    def residuals(self, y: Array) -> tuple[Array, Array]:
        """U − YV and V − YᵀU, which vanish for a certificate Y."""
        u, v = self.rows.basis, self.cols.basis
        return u - y @ v, v - self.obs.rmatmul(y, u)

    def couple(self, b: Array) -> Array:
        """S b."""
        cells = self.obs.restrict(self.rows.basis @ self.cols.unwhiten(b).T)
        return self.rows.whiten(cells @ self.cols.basis)

    def couple_back(self, a: Array) -> Array:
        """Sᵀ a."""
        cells = self.obs.restrict(self.rows.unwhiten(a) @ self.cols.basis.T)
        return self.cols.whiten(self.obs.rmatmul(cells, self.rows.basis))

    def corrected(self, full: Array, tol: Array | float) -> Array:
        """Add the matrix in T that brings the observed part's residuals to ``tol``."""
        by_row, by_col = self.residuals(self.obs.restrict(full))
        a = self.rows.whiten(by_row)
        rhs = self.cols.whiten(by_col) - self.couple_back(a)
        b, _ = conjugate_gradients(
            lambda b: b - self.couple_back(self.couple(b)),
            rhs,
            lambda b: b,
            divide(tol, jnp.sqrt(squared(rhs))),
            _CG_STEPS,
        )
        left = jnp.hstack([self.rows.unwhiten(a - self.couple(b)), self.rows.basis])
        return full + left @ jnp.hstack([self.cols.basis, self.cols.unwhiten(b)]).T


def factorise(matrix: Array, rank: int) -> Factors:
    """The thin SVD of a matrix of this rank, from products with thin matrices."""
    v = fixed_noise((matrix.shape[1], rank), matrix.dtype)
    for _ in range(2):
        u = qr(matrix @ v)[0]
        v, core = qr((u.T @ matrix).T)
    turn_right, values, turn_left = thin_svd(core)
    u, v = u @ turn_left.T, v @ turn_right
    return Factors(u, values, v, jnp.sqrt(squared(matrix - (u * values) @ v.T)))


def tangent_space(obs: Observations, factors: Factors) -> Tangent:
    mask = obs.observed.astype(factors.u.dtype)
    rows = _side(factors.u, mask @ outer_rows(factors.v))
    cols = _side(factors.v, obs.rmatmul(mask, outer_rows(factors.u)))
    return Tangent(obs, rows, cols, factors.doubt)


def outer_rows(thin: Array) -> Array:
    """Each row's outer product with itself, flattened."""
    return (thin[:, :, None] * thin[:, None, :]).reshape(len(thin), -1)


def _side(basis: Array, grams: Array) -> Side:
    rank, eps = basis.shape[1], jnp.finfo(basis.dtype).eps
    grams = grams.reshape(-1, rank, rank)
    trace = jnp.trace(grams, axis1=1, axis2=2)
    # The ridge covers the rounding in G_i, and keeps a singular one invertible.
    ridge = 8 * eps * jnp.where(trace > 0, trace, 1)
    identity = jnp.eye(rank, dtype=basis.dtype)
    whitener = jax.vmap(inverse_factor)(grams + ridge[:, None, None] * identity)
    return Side(basis, whitener, trace, ridge)
