"""The sparse layout: a list of entries that is never densified."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.checks import concrete
from jaxmc._observations import kernels
from jaxmc._observations.base import Observations

_GRAM_BLOCK = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseObservations(Observations):
    rows: Array
    cols: Array
    _by_row: kernels.Tiles = dataclasses.field(repr=False)
    _by_col: kernels.Tiles = dataclasses.field(repr=False)
    _shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def describe(self, index: tuple[int, ...]) -> str:
        rows, cols = concrete(self.rows), concrete(self.cols)
        if rows is None or cols is None:
            return f"entry {index[-1]}"
        return f"entry {index[-1]}, cell ({rows[index]}, {cols[index]}),"

    def transpose(self) -> Self:
        return dataclasses.replace(
            self,
            rows=self.cols,
            cols=self.rows,
            _by_row=self._by_col,
            _by_col=self._by_row,
            _shape=self._shape[::-1],
        )

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        return kernels.take(row, self.rows), kernels.take(col, self.cols)

    def gather(self, matrix: Array) -> Array:
        return matrix[self.rows, self.cols]

    def sample(self, left: Array, right: Array) -> Array:
        return kernels.sample_product(left, right, self.rows, self.cols)

    def matmul(self, cells: Array, thin: Array) -> Array:
        return self._by_owner(kernels.tile_matmul, 0, cells, thin)

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self._by_owner(kernels.tile_matmul, 1, cells, thin)

    def gram(self, cells: Array) -> Array:
        n = self.shape[1]
        block = min(n, _GRAM_BLOCK)

        def gram_rows(start: Array) -> Array:
            units = jax.nn.one_hot(start + jnp.arange(block), n, dtype=cells.dtype)
            return self.rmatmul(cells, self.matmul(cells, units.T)).T

        return jax.lax.map(gram_rows, jnp.arange(0, n, block)).reshape(-1, n)[:n]

    def row_sums(self, cells: Array) -> Array:
        return self._by_owner(kernels.tile_sums, 0, cells)

    def col_sums(self, cells: Array) -> Array:
        return self._by_owner(kernels.tile_sums, 1, cells)

    def _by_owner(
        self, kernel: Callable[..., Array], axis: int, cells: Array, *thin: Array
    ) -> Array:
        tiles = (self._by_row, self._by_col)[axis]
        return kernel(tiles, cells, *thin, self.shape[axis])
