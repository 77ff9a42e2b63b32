"""What turns a nearly exact certificate Y into a proof that M is the only optimum."""

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import fixed_noise, squared
from jaxmc._numerics.lanczos import is_below
from jaxmc._numerics.linalg import eigh
from jaxmc._recovery.tangent import TangentSpace, TruncatedSVD, outer_rows

# The chance that the Lanczos test overlooks a direction in T that is not observed.
# A smaller one costs more Lanczos steps.
_FAILURE_PROBABILITY = 1e-9
# `distance_to_optimum` factorises a matrix of side rank². A higher limit decides
# more degenerate trials, at a cost that grows as rank⁶.
MAX_DEGENERATE_RANK = 32


def _least_eigenvalue(space: TangentSpace) -> float:
    """The bound that `is_injective` proves for the whitened least-squares matrix.

    A smaller one passes worse-conditioned patterns, but enlarges `correction_bound`.
    """
    return float(jnp.finfo(space.basis_error.dtype).eps) ** (1 / 3)


def is_injective(space: TangentSpace) -> Array:
    """Whether the observed cells determine a matrix in T, by a margin over rounding.

    Subtracting any term of rank r² from SᵀS leaves the next eigenvalue below the top,
    so that of `deflated_square` need not be exact.
    """
    floor, cols, square = _least_eigenvalue(space), space.cols, space.deflated_square()

    def deflated(flat: Array) -> Array:
        return square(flat.reshape(cols.basis.shape)).ravel()

    is_regular = jnp.array(True)
    for blocks in (space.rows, cols):
        inverse = blocks.inverse_bounds()
        error = blocks.ridge * inverse + space.basis_error**2 * inverse
        is_regular &= jnp.all(error < floor / 2)
    start = fixed_noise((cols.basis.size,), cols.basis.dtype, seed=2)
    return is_below(deflated, start, 1 - 4 * floor, _FAILURE_PROBABILITY, is_regular)


def correction_bound(space: TangentSpace, y: Array) -> Array:
    """The most that making Y exact can add to its norm, if `is_injective` holds."""
    by_row, by_col = space.residuals(y)
    whitened = squared(space.rows.whiten(by_row)) + squared(space.cols.whiten(by_col))
    inverse = jnp.maximum(*(x.inverse_bounds().max() for x in (space.rows, space.cols)))
    rounding = 2 * space.basis_error * jnp.sqrt(inverse)
    return (jnp.sqrt(whitened) + rounding) / _least_eigenvalue(space) ** 0.5


def distance_to_optimum(
    space: TangentSpace, svd: TruncatedSVD, y: Array, norm: Array
) -> Array:
    """A bound on ‖RXC − RMC‖ for every optimum X, which needs no injectivity on T.

    A certificate with residual E and ‖Y − UVᵀ‖₂ ≤ t < 1 holds every optimum near
    {UΣ'Vᵀ : Σ' symmetric}. If the observed cells hold a share κ² of the squared norm
    of any such matrix, the distance is at most 2 ‖RMC‖* (1 + 1/κ²) ‖E‖ / (1 − t).
    """
    u, v, rank = svd.u, svd.v, svd.values.size
    gram = outer_rows(u).T @ space.obs.observed.astype(u.dtype) @ outer_rows(v)
    gram = gram.reshape((rank,) * 4).transpose(0, 2, 1, 3)
    gram += gram.transpose(1, 0, 2, 3)
    gram += gram.transpose(0, 1, 3, 2)
    i, j = jnp.triu_indices(rank)
    unit = jnp.where(i == j, 0.5, 0.5**0.5).astype(u.dtype)
    symmetric = gram[i, j][:, i, j] * unit[:, None] * unit
    kappa_squared = eigh(symmetric)[0][0] - 4 * rank * space.basis_error
    residual = jnp.sqrt(sum(map(squared, space.residuals(y)))) + 2 * space.basis_error
    bound = 2 * svd.values.sum() * (1 + 1 / kappa_squared) * residual / (1 - norm)
    return jnp.where((kappa_squared > 0) & (norm < 1), bound, jnp.inf)
