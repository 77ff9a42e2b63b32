"""The operations that every layout of observations offers to the rest of the package.

Solvers, terms and certificates are written in these alone, so they run on any layout.
Users' programs see only what `Observations` documents.

``cells`` is an array shaped like ``values``, and zero where nothing is observed. S is
the matrix that holds it or, for linear measurements, their adjoint's image of it, and
``thin`` is a matrix of few columns.
"""

import abc
import dataclasses
from typing import ClassVar, Self

import numpy as np
from jax import Array

from jaxmc._numerics.backend import in_numpy, xp
from jaxmc._numerics.programs import program


@dataclasses.dataclass(frozen=True, eq=False)
class Layout(abc.ABC):
    values: Array
    observed: Array

    # Whether each value is a cell of the matrix, as offsets and features need.
    holds_cells: ClassVar[bool] = True
    # Whether it has a compressed form, on which NumPy can solve.
    suits_numpy: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @program(is_small=True)
    def count(self) -> Array:
        return xp.sum(self.observed)

    def replace(self, **changes: Array) -> Self:
        return dataclasses.replace(self, **changes)

    def subset(self, keep: Array) -> Self:
        """With only the observed cells that a mask keeps."""
        keep = keep & self.observed
        return self.replace(values=xp.where(keep, self.values, 0), observed=keep)

    def restrict(self, cells: Array | float) -> Array:
        """With zeros where nothing is observed."""
        return xp.where(self.observed, cells, 0)

    def residual(self, estimate: Array | float) -> Array:
        return self.restrict(self.values - estimate)

    def packed(self) -> "Layout":
        """The same observations, in the order in which products are fastest."""
        return self

    def pack(self, cells: Array) -> Array:
        """Cells of this layout as cells of `packed`."""
        return cells

    def unpack(self, cells: Array) -> Array:
        """The inverse of `pack`."""
        return cells

    @program(is_small=True)
    def line_counts(self) -> tuple[Array, Array]:
        """The number of observed cells in each row and in each column."""
        ones = self.observed.astype(self.values.dtype)
        return self.row_sums(ones), self.col_sums(ones)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each of the ``values``, if those are NumPy's."""
        with in_numpy():
            both = self.broadcast(*map(xp.arange, self.shape))
        rows, cols = (np.broadcast_to(x, self.values.shape) for x in both)
        return rows, cols

    def outer_sum(self, row: Array, col: Array) -> Array:
        """``row[:, None] + col`` at the cells, not yet restricted to observed ones."""
        row, col = self.broadcast(row, col)
        return row + col

    def on_cells(self, cells: Array) -> tuple["Layout", Array]:
        """Return S, as the cells of a layout that holds cells."""
        return self, cells

    def least_matrix(self, cells: Array) -> tuple["Layout", Array]:
        """Return the least matrix that shows these values, in the same form."""
        return self, cells

    def squared_on_cells(self, cells: Array) -> tuple["Layout", Array]:
        """Return a loss's curvature along each cell, given that in each value."""
        return self, cells

    def term_sizes(self, left: Array, right: Array) -> Array:
        """Return the size of the terms of `sample`, given those of the factors."""
        return self.sample(left, right)

    def norm_under(self, row: Array, col: Array) -> Array | None:
        """Return what `contraction` needs to know for these weights, if anything."""
        return None

    def contraction(
        self, row: Array, col: Array, norm: Array | None
    ) -> tuple[Self, Array]:
        """Return w, after a layout of norm at most 1 that takes RXC to w · values."""
        row, col = self.broadcast(row, col)
        return self, row * col

    @abc.abstractmethod
    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        """``row[i]`` and ``col[j]`` at each cell (i, j), ready to broadcast."""

    @abc.abstractmethod
    def sample(self, left: Array, right: Array) -> Array:
        """``left @ right.T`` at the cells, not yet restricted to the observed ones."""

    @abc.abstractmethod
    def matmul(self, cells: Array, thin: Array) -> Array:
        """``S @ thin``."""

    @abc.abstractmethod
    def rmatmul(self, cells: Array, thin: Array) -> Array:
        """``S.T @ thin``."""

    @abc.abstractmethod
    def gram(self, cells: Array) -> Array:
        """``S.T @ S``."""

    @abc.abstractmethod
    def row_sums(self, cells: Array) -> Array: ...

    @abc.abstractmethod
    def col_sums(self, cells: Array) -> Array: ...
