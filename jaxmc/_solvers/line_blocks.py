"""The Hessian's block for each row or column of a factor, as a preconditioner."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide


def block_inverse(
    line_sums: Callable[[Array], Array], other: Array, ridge: Array
) -> Callable[[Array], Array]:
    """Applies (Σ_j c_ij o_j o_jᵀ + diag(ridge))⁻¹ to row i, for the rows o of ``other``.

    ``line_sums(thin)`` is the product of the cells c with a thin matrix.
    """
    width = other.shape[1]
    i, j = np.triu_indices(width)
    place = np.zeros((width, width), int)
    place[i, j] = place[j, i] = np.arange(len(i))
    blocks = line_sums(other[:, i] * other[:, j])[:, place] + jnp.diag(ridge)
    unit = divide(1, jnp.sqrt(jnp.diagonal(blocks, axis1=1, axis2=2)))
    units = unit[:, :, None] * unit[:, None, :]
    # It keeps a singular block invertible. More would lose the weakest directions.
    jitter = jnp.finfo(other.dtype).eps ** 0.6 * jnp.eye(width, dtype=other.dtype)
    inverses = _inverses(blocks * units + jitter) * units
    return lambda thin: jnp.sum(inverses * thin[:, None, :], axis=2)


def diagonal_inverse(
    line_sums: Callable[[Array], Array], other: Array, ridge: Array
) -> Callable[[Array], Array]:
    """`block_inverse` with the diagonal of each block alone."""
    inverse = divide(1, line_sums(other**2) + ridge)
    return lambda thin: inverse * thin


def _inverses(blocks: Array) -> Array:
    """Of many small definite matrices at once; LAPACK would take them one by one.

    It is Gauss–Jordan elimination in the form that keeps them symmetric.
    """

    def eliminate(k: Array, x: Array) -> Array:
        is_pivot = jnp.arange(x.shape[1]) == k
        pivot, row = x[:, k, k, None, None], jnp.where(is_pivot, -1, x[:, k])
        rest = jnp.where(is_pivot[:, None] | is_pivot, 0, x)
        return rest - row[:, :, None] * row[:, None, :] / pivot

    return -jax.lax.fori_loop(0, blocks.shape[1], eliminate, blocks)
