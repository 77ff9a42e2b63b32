"""The loss's curvature within each row of a factor: one small matrix for each line."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import inverse_factors


class LineBlocks(NamedTuple):
    """A stack of symmetric matrices, or of their diagonals alone."""

    blocks: Array

    def times(self, thin: Array) -> Array:
        """Each row of ``thin`` times its block."""
        if self.blocks.ndim == 2:
            return self.blocks * thin
        return xp.sum(self.blocks * thin[:, None, :], axis=2)

    def inverse(self, ridge: Array) -> "LineBlocks":
        """With ``ridge`` added to each diagonal. It is zero where a diagonal is."""
        if self.blocks.ndim == 2:
            return LineBlocks(divide(1, self.blocks + ridge))
        identity = xp.eye(self.blocks.shape[1], dtype=self.blocks.dtype)
        blocks = self.blocks + ridge * identity
        unit = divide(1, xp.sqrt(xp.diagonal(blocks, axis1=1, axis2=2)))
        units = unit[:, :, None] * unit[:, None, :]
        # It keeps a singular block invertible. More would lose the weakest directions.
        jitter = xp.finfo(blocks.dtype).eps ** 0.6
        factors = inverse_factors(blocks * units + jitter * identity)
        return LineBlocks(factors.mT @ factors * units)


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
