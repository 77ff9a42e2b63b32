"""The loss's curvature within each row of a factor: one small matrix for each line."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.loops import fori_loop


class LineBlocks(NamedTuple):
    """A stack of symmetric matrices, or of their diagonals alone."""

    blocks: Array

    def times(self, thin: Array) -> Array:
        """Each row of ``thin`` times its block."""
        if self.blocks.ndim == 2:
            return self.blocks * thin
        return jnp.sum(self.blocks * thin[:, None, :], axis=2)

    def inverse(self, ridge: Array) -> "LineBlocks":
        """With ``ridge`` added to each diagonal. It is zero where a diagonal is."""
        if self.blocks.ndim == 2:
            return LineBlocks(divide(1, self.blocks + ridge))
        identity = jnp.eye(self.blocks.shape[1], dtype=self.blocks.dtype)
        blocks = self.blocks + ridge * identity
        unit = divide(1, jnp.sqrt(jnp.diagonal(blocks, axis1=1, axis2=2)))
        units = unit[:, :, None] * unit[:, None, :]
        # It keeps a singular block invertible. More would lose the weakest directions.
        jitter = jnp.finfo(blocks.dtype).eps ** 0.6
        return LineBlocks(_inverses(blocks * units + jitter * identity) * units)


def line_blocks(
    line_sums: Callable[[Array], Array], other: Array, is_diagonal: bool = False
) -> LineBlocks:
    """Σ_j c_ij o_j o_jᵀ for each line i, where the o_j are the rows of ``other``.

    ``line_sums(thin)`` is the product of the cells' curvatures c with a thin matrix.
    """
    if is_diagonal:
        return LineBlocks(line_sums(other**2))
    width = other.shape[1]
    i, j = np.triu_indices(width)
    place = np.zeros((width, width), int)
    place[i, j] = place[j, i] = np.arange(len(i))
    return LineBlocks(line_sums(other[:, i] * other[:, j])[:, place])


def _inverses(blocks: Array) -> Array:
    """Of many small definite matrices at once; LAPACK would take them one by one.

    It is Gauss–Jordan elimination in the form that keeps them symmetric.
    """

    def eliminate(k: Array, x: Array) -> Array:
        is_pivot = jnp.arange(x.shape[1]) == k
        pivot, row = x[:, k, k, None, None], jnp.where(is_pivot, -1, x[:, k])
        rest = jnp.where(is_pivot[:, None] | is_pivot, 0, x)
        return rest - row[:, :, None] * row[:, None, :] / pivot

    return -fori_loop(0, blocks.shape[1], eliminate, blocks)
