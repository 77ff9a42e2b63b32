"""What turns a nearly exact certificate Y into a proof that M is the only optimum."""

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import fixed_noise, squared
from jaxmc._numerics.linalg import eigh, qr
from jaxmc._recovery.tangent import Factors, Tangent, outer_rows
from jaxmc._terms.spectral import is_below

# The chance that the Lanczos test overlooks a direction in T that is not observed.
_FALSE_PASS = 1e-9
# `distance_to_optimum` factorises a matrix of side rank².
MAX_DEGENERATE_RANK = 32


def _least_eigenvalue(space: Tangent) -> float:
    """What `is_injective` shows of the whitened least-squares matrix."""
    return float(jnp.finfo(space.doubt.dtype).eps) ** (1 / 3)


def is_injective(space: Tangent) -> Array:
    """Whether the observed cells determine a matrix in T, with room to spare.

    The r² pairs (UQ, −VQᵀ) all stand for the zero matrix, and give S singular values
    of 1. Subtracting any term of rank r² leaves the next one below the top, so the
    term here need only be near the projection on those pairs.
    """
    floor, cols = _least_eigenvalue(space), space.cols
    pairs = qr(jnp.sqrt(cols.trace)[:, None] * cols.basis)[0]

    def deflated(flat: Array) -> Array:
        b = flat.reshape(pairs.shape)
        return (space.couple_back(space.couple(b)) - pairs @ (pairs.T @ b)).ravel()

    regular = jnp.array(True)
    for side in (space.rows, cols):
        gains = side.gains()
        regular &= jnp.all(side.ridge * gains + space.doubt**2 * gains < floor / 2)
    start = fixed_noise((pairs.size,), pairs.dtype, seed=2)
    return is_below(deflated, start, 1 - 4 * floor, _FALSE_PASS, regular)


def repair_cost(space: Tangent, y: Array) -> Array:
    """The most that making Y exact can add to its norm, if `is_injective` holds."""
    by_row, by_col = space.residuals(y)
    whitened = squared(space.rows.whiten(by_row)) + squared(space.cols.whiten(by_col))
    gain = jnp.maximum(space.rows.gains().max(), space.cols.gains().max())
    unseen = 2 * space.doubt * jnp.sqrt(gain)
    return (jnp.sqrt(whitened) + unseen) / _least_eigenvalue(space) ** 0.5


def distance_to_optimum(
    space: Tangent, factors: Factors, y: Array, norm: Array
) -> Array:
    """A bound on ‖RXC − RMC‖ for every optimum X, which needs no injectivity on T.

    A certificate with residual E and ‖Y − UVᵀ‖₂ ≤ t < 1 holds every optimum near
    {UΣ'Vᵀ : Σ' symmetric}. If the observed cells keep a share κ² of the energy of
    any such matrix, the distance is at most 2 ‖RMC‖* (1 + 1/κ²) ‖E‖ / (1 − t).
    """
    u, v, rank = factors.u, factors.v, factors.values.size
    gram = outer_rows(u).T @ space.obs.observed.astype(u.dtype) @ outer_rows(v)
    gram = gram.reshape((rank,) * 4).transpose(0, 2, 1, 3)
    gram += gram.transpose(1, 0, 2, 3)
    gram += gram.transpose(0, 1, 3, 2)
    i, j = jnp.triu_indices(rank)
    unit = jnp.where(i == j, 0.5, 0.5**0.5).astype(u.dtype)
    symmetric = gram[i, j][:, i, j] * unit[:, None] * unit
    kept = eigh(symmetric)[0][0] - 4 * rank * space.doubt
    residual = jnp.sqrt(sum(map(squared, space.residuals(y)))) + 2 * space.doubt
    bound = 2 * factors.values.sum() * (1 + 1 / kept) * residual / (1 - norm)
    return jnp.where((kept > 0) & (norm < 1), bound, jnp.inf)
