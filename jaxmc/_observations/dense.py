"""The dense layout: a matrix and a mask."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier as barrier
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, cross, on_device
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.base import (
    Observations,
    checked_observations,
    warn_of_rounding,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DenseObservations(Observations):
    cell_axes: ClassVar[int] = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1]

    def describe(self, index: tuple[int, ...]) -> str:
        return f"cell {index}"

    def transpose(self) -> Self:
        return self.replace(values=self.values.mT, observed=self.observed.mT)

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        return row[:, None], col[None, :]

    def gather(self, matrix: Array) -> Array:
        return matrix

    def sample(self, left: Array, right: Array) -> Array:
        return left @ right.T

    def matmul(self, cells: Array, thin: Array) -> Array:
        return cells @ thin

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        # Without the barriers XLA transposes the large operand, at thrice the cost.
        return barrier(cross(thin, cells)).T

    def gram(self, cells: Array) -> Array:
        return cross(cells, cells)

    def row_sums(self, cells: Array) -> Array:
        return cells.sum(axis=1)

    def col_sums(self, cells: Array) -> Array:
        return cells.sum(axis=0)


@core_settings
def observe(matrix: ArrayLike, observed: ArrayLike | None = None) -> Observations:
    """Observations on the dense layout. Traceable.

    Args:
        matrix: The data. Without ``observed``, NaN marks a missing cell, and so
            does the mask of a NumPy masked array.
        observed: True marks an observed cell; the other cells are never read.

    Example:
        >>> obs = jaxmc.observe([[1.0, float("nan")], [2.0, 4.0]])
        >>> obs.shape, int(obs.count)
        ((2, 2), 3)
    """
    if isinstance(matrix, np.ma.MaskedArray):
        matrix = np.where(matrix.mask, np.nan, matrix.data)
    given, matrix = matrix, checked_matrix(matrix)
    mask = None if observed is None else checked_mask(observed, matrix.shape)
    warn_of_rounding(given, True if mask is None else mask)
    return checked_observations(_masked(matrix, mask))


@program(is_small=True)
def _masked(matrix: Array, mask: Array | None) -> DenseObservations:
    mask = ~jnp.isnan(matrix) if mask is None else mask
    return DenseObservations(jnp.where(mask, matrix, 0), mask)


def checked_matrix(matrix: ArrayLike) -> Array:
    matrix = as_float(matrix)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(
            f"The matrix must have two axes, neither empty, but has shape "
            f"{matrix.shape}. Use jax.vmap for a stack of matrices."
        )
    return matrix


def checked_mask(observed: ArrayLike, shape: tuple[int, ...]) -> Array:
    mask = observed if type(observed) is np.ndarray else jnp.asarray(observed)
    if mask.shape != shape:
        raise ValueError(
            f"The mask has shape {mask.shape}, but the matrix has shape {shape}."
        )
    if mask.dtype != bool:
        marks = concrete(mask)
        if marks is not None and not np.isin(marks, (0, 1)).all():
            raise ValueError(
                "The mask must hold True and False, or 1 and 0. "
                "For counts of draws, pass counts > 0."
            )
    return on_device(mask, bool)
