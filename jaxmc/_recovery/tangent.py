"""The tangent space T = {AVᵀ + UBᵀ} at RMC = UΣVᵀ, as the observed cells see it.

Least squares over T has one small block for each row, G_i = Σ_{j ∈ Ω_i} v_j v_jᵀ, and
one for each column. With those whitened, its matrix is [[I, S], [Sᵀ, I]].
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, squared
from jaxmc._numerics.cg import conjugate_gradients
from jaxmc._numerics.linalg import inverse_factors, qr, thin_svd
from jaxmc._observations import Observations

# More steps serve nearly singular patterns, and cost time on singular ones. Stopping
# early is safe, since the bounds allow for the residual that is left.
_CG_STEPS = 200


class TruncatedSVD(NamedTuple):
    """U, Σ and V, and the norm of the matrix less UΣVᵀ."""

    u: Array
    values: Array
    v: Array
    residual_norm: Array

    @property
    def basis_error(self) -> Array:
        """A perturbation bound on U and V: the backward error over the least Σ_i."""
        rounding = 2 * jnp.finfo(self.u.dtype).eps * jnp.linalg.norm(self.values)
        return (self.residual_norm + rounding) / self.values[-1]


class GramBlocks(NamedTuple):
    """The blocks G_i of the rows, or those of the columns, in factored form."""

    basis: Array  # U
    whitener: Array  # L_i, with L_i (G_i + ridge_i I) L_iᵀ = I
    trace: Array  # of G_i
    ridge: Array

    def whiten(self, thin: Array) -> Array:
        return jnp.einsum("iab,ib->ia", self.whitener, thin)

    def unwhiten(self, thin: Array) -> Array:
        return jnp.einsum("iab,ia->ib", self.whitener, thin)

    def inverse_bounds(self) -> Array:
        """Bounds on ‖L_i‖², the norm of the inverse of each block."""
        return jnp.einsum("iab,iab->i", self.whitener, self.whitener)


class TangentSpace(NamedTuple):
    obs: Observations
    rows: GramBlocks
    cols: GramBlocks
    basis_error: Array
    cell_weights: Array | None = None  # what divides the squares of Y; None for ones

    @property
    def polar(self) -> Array:
        """UVᵀ."""
        return self.rows.basis @ self.cols.basis.T

    def on_cells(self, x: Array) -> Array:
        weights = self.cell_weights
        return self.obs.restrict(x if weights is None else weights * x)

    def normal_part(self, x: Array) -> Array:
        """The projection of a matrix on the complement of T."""
        u, v = self.rows.basis, self.cols.basis
        x -= u @ self.obs.rmatmul(x, u).T
        return x - (x @ v) @ v.T

    def residuals(self, y: Array) -> tuple[Array, Array]:
        """U − YV and V − YᵀU, which vanish for a certificate Y."""
        u, v = self.rows.basis, self.cols.basis
        return u - y @ v, v - self.obs.rmatmul(y, u)

    def apply_coupling(self, b: Array) -> Array:
        """S b."""
        cells = self.on_cells(self.rows.basis @ self.cols.unwhiten(b).T)
        return self.rows.whiten(cells @ self.cols.basis)

    def apply_adjoint(self, a: Array) -> Array:
        """Sᵀ a."""
        cells = self.on_cells(self.rows.unwhiten(a) @ self.cols.basis.T)
        return self.cols.whiten(self.obs.rmatmul(cells, self.rows.basis))

    def deflated_square(self) -> Callable[[Array], Array]:
        """SᵀS, less a term near the projection on the pairs (UQ, −VQᵀ).

        Those r² pairs all stand for the zero matrix, and give S singular values of 1.
        """
        cols = jax.lax.stop_gradient(self.cols)
        null = qr(jnp.sqrt(cols.trace)[:, None] * cols.basis)[0]
        return lambda b: (
            self.apply_adjoint(self.apply_coupling(b)) - null @ (null.T @ b)
        )

    def correction(
        self, residuals: tuple[Array, Array], solve: Callable[[Array], Array]
    ) -> Array:
        """The matrix in T that removes these `residuals` once it is `on_cells`.

        ``solve`` inverts I − SᵀS.
        """
        a = self.rows.whiten(residuals[0])
        b = solve(self.cols.whiten(residuals[1]) - self.apply_adjoint(a))
        left = self.rows.unwhiten(a - self.apply_coupling(b)), self.rows.basis
        return jnp.hstack(left) @ jnp.hstack([self.cols.basis, self.cols.unwhiten(b)]).T

    def corrected(self, iterate: Array, tol: Array | float) -> Array:
        """Add the matrix in T that brings the observed part's residuals to ``tol``."""

        def solve(rhs: Array) -> Array:
            return conjugate_gradients(
                lambda b: b - self.apply_adjoint(self.apply_coupling(b)),
                rhs,
                lambda b: b,
                divide(tol, jnp.sqrt(squared(rhs))),
                _CG_STEPS,
            )[0]

        residuals = self.residuals(self.obs.restrict(iterate))
        return iterate + self.correction(residuals, solve)


def truncated_svd(matrix: Array, rank: int) -> TruncatedSVD:
    """The thin SVD of a matrix of this rank, from products with thin matrices."""
    v = fixed_noise((matrix.shape[1], rank), matrix.dtype)
    # One pass finds the range; a second removes the start's ill conditioning.
    for _ in range(2):
        u = qr(matrix @ v)[0]
        v, core = qr((u.T @ matrix).T)
    right_rotation, values, left_rotation = thin_svd(core)
    u, v = u @ left_rotation.T, v @ right_rotation
    return TruncatedSVD(u, values, v, jnp.sqrt(squared(matrix - (u * values) @ v.T)))


def tangent_space(
    obs: Observations, svd: TruncatedSVD, cell_weights: Array | None = None
) -> TangentSpace:
    mask = obs.observed.astype(svd.u.dtype) if cell_weights is None else cell_weights
    rows = _gram_blocks(svd.u, mask @ outer_rows(svd.v))
    cols = _gram_blocks(svd.v, obs.rmatmul(mask, outer_rows(svd.u)))
    return TangentSpace(obs, rows, cols, svd.basis_error, cell_weights)


def outer_rows(thin: Array) -> Array:
    """Each row's outer product with itself, flattened."""
    return (thin[:, :, None] * thin[:, None, :]).reshape(len(thin), -1)


def _gram_blocks(basis: Array, grams: Array) -> GramBlocks:
    rank, eps = basis.shape[1], jnp.finfo(basis.dtype).eps
    grams = grams.reshape(-1, rank, rank)
    trace = jnp.trace(grams, axis1=1, axis2=2)
    # The ridge covers the rounding in G_i, and keeps a singular one invertible. A
    # larger one would make more well-posed blocks count as singular.
    ridge = 8 * eps * jnp.where(trace > 0, trace, 1)
    identity = jnp.eye(rank, dtype=basis.dtype)
    whitener = inverse_factors(grams + ridge[:, None, None] * identity)
    return GramBlocks(basis, whitener, trace, ridge)
