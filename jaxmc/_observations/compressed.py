"""The layout on which NumPy solves: the observed entries alone, in SciPy's products."""

# Here, NumPy's arrays stand wherever a layout has JAX's.
# mypy: disable-error-code="arg-type, return-value"

import dataclasses
from typing import Self, TypeVar

import jax
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import LONG_SUM
from jaxmc._numerics.cells import Cells
from jaxmc._observations.base import Observations

T = TypeVar("T")

# SciPy sums a line in sequence. In float32 a longer one can keep the gap above 1e-4.
_MAX_FLOAT32_LINE = 4 * LONG_SUM


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class CompressedEntries(Observations):
    """For use within `in_numpy`. Every entry is observed, so nothing is masked."""

    cells: Cells = dataclasses.field(metadata={"static": True})
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self._in_order(*self.cells.shape)

    def describe(self, index: tuple[int, ...]) -> str:
        cell = self._in_order(int(self.cells.rows[index]), int(self.cells.cols[index]))
        return f"cell {cell}"

    def transpose(self) -> Self:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def restrict(self, cells: Array | float) -> Array:
        is_whole = np.shape(cells) == self.values.shape
        return cells if is_whole else np.full_like(self.values, cells)

    def gather(self, matrix: Array) -> Array:
        return matrix[self._in_order(self.cells.rows, self.cells.cols)]

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        rows, cols = self._in_order(self.cells.rows, self.cells.cols)
        return row.take(rows, mode="clip"), col.take(cols, mode="clip")

    def line_counts(self) -> tuple[Array, Array]:
        return self._in_order(*(x.astype(self.values.dtype) for x in self.cells.counts))

    def sample(self, left: Array, right: Array) -> Array:
        return self.cells.sample(*self._in_order(left, right))

    def matmul(self, cells: Array, thin: Array) -> Array:
        return self._product(cells, thin, self.is_transposed)

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self._product(cells, thin, not self.is_transposed)

    def gram(self, cells: Array) -> Array:
        matrix = self.cells.matrix(cells, self.is_transposed)
        gram = matrix.T @ matrix
        return gram if isinstance(gram, np.ndarray) else gram.toarray()

    def row_sums(self, cells: Array) -> Array:
        return self.cells.line_sums(int(self.is_transposed), cells)

    def col_sums(self, cells: Array) -> Array:
        return self.cells.line_sums(1 - self.is_transposed, cells)

    def _in_order(self, row: T, col: T) -> tuple[T, T]:
        return (col, row) if self.is_transposed else (row, col)

    def _product(self, cells: Array, thin: Array, is_transposed: bool) -> Array:
        if self.cells.longest[is_transposed] <= _MAX_FLOAT32_LINE:
            return self.cells.product(cells, thin, is_transposed)
        product = self.cells.product(cells.astype(float), thin, is_transposed)
        return product.astype(np.result_type(cells, thin))


def compressed(
    rows: np.ndarray,
    cols: np.ndarray,
    values: np.ndarray | Array,
    shape: tuple[int, int],
) -> tuple[CompressedEntries, np.ndarray]:
    """The observations, and the number among those given of each of their entries."""
    rows, cols = rows.astype(np.intp), cols.astype(np.intp)
    order = np.argsort(rows * shape[1] + cols, kind="stable")
    cells = Cells(rows[order], cols[order], shape)
    return CompressedEntries(values[order], np.ones(len(order), bool), cells), order
