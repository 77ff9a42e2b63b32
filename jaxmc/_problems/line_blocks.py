"""The loss's curvature within each row of a factor: one small matrix for each line."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import inverse_factors
from jaxmc._problems.problem import Problem

Factors = tuple[Array, Array]


class LineBlocks(NamedTuple):
    """The rows' symmetric matrices and then the columns', or their diagonals alone."""

    blocks: Array

    def times(self, a: Array, b: Array) -> Factors:
        """Each row of the factors times its block."""
        both = xp.concatenate([a, b])
        if self.blocks.ndim == 2:
            both = self.blocks * both
        else:
            both = xp.sum(self.blocks * both[:, None, :], axis=2)
        return both[: len(a)], both[len(a) :]

    def inverse(self, ridge: Array, rank: Array | None = None) -> "LineBlocks":
        """With ``ridge`` added to each diagonal. It is zero where a diagonal is.

        If a ``rank`` is given, the blocks must be zero beyond that many columns.
        """
        if self.blocks.ndim == 2:
            return LineBlocks(divide(1, self.blocks + ridge))
        identity = np.eye(self.blocks.shape[1], dtype=self.blocks.dtype)
        blocks = self.blocks + ridge * identity
        unit = divide(1, xp.sqrt(xp.sum(blocks * identity, axis=2)))
        # It keeps a singular block invertible. More would lose the weakest directions.
        jitter = xp.finfo(blocks.dtype).eps ** 0.6
        scaled = blocks * unit[:, :, None] * unit[:, None, :] + jitter * identity
        factors = inverse_factors(scaled, rank) * unit[:, None, :]
        return LineBlocks(factors.mT @ factors)


def line_blocks(
    problem: Problem, at: Factors, cells: Array, is_diagonal: bool = False
) -> LineBlocks:
    """Given the factors of X, and the loss's curvature at the ``cells``.

    A row's block is Σ_j c_ij o_j o_jᵀ over its weight squared, for the rows o_j of the
    other factor. The problem has no features.
    """
    obs, cells = problem.obs.squared_on_cells(cells)
    (row, col), width = problem.weighting.maps, at[0].shape[1]

    def sums(products: Callable[[Array], Array]) -> Array:
        by_row = row.own[:, None] ** 2 * obs.matmul(cells, products(at[1]))
        by_col = col.own[:, None] ** 2 * obs.rmatmul(cells, products(at[0]))
        return xp.concatenate(problem.penalty._tied(by_row, by_col))

    if is_diagonal:
        return LineBlocks(sums(xp.square))
    i, j = np.triu_indices(width)
    place = np.zeros((width, width), int)
    place[i, j] = place[j, i] = np.arange(len(i))
    return LineBlocks(sums(lambda x: x[:, i] * x[:, j])[:, place])
