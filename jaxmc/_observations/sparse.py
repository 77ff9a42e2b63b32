"""The sparse layout: a list of entries, in the user's order or packed into tiles."""

import dataclasses
from typing import Self

import jax
from jax import Array

from jaxmc._numerics.checks import concrete
from jaxmc._observations import kernels
from jaxmc._observations.base import Observations
from jaxmc._observations.layout import Layout
from jaxmc._observations.pattern import Pattern


@dataclasses.dataclass(frozen=True, eq=False)
class _OnPattern(Layout):
    _pattern: Pattern = dataclasses.field(repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self._pattern.shape

    def matmul(self, cells: Array, thin: Array) -> Array:
        return self._pattern.product(0, self.pack(cells), thin)

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self._pattern.product(1, self.pack(cells), thin)

    def gram(self, cells: Array) -> Array:
        return self._pattern.gram(self.pack(cells))

    def row_sums(self, cells: Array) -> Array:
        return self._pattern.sums(0, self.pack(cells))

    def col_sums(self, cells: Array) -> Array:
        return self._pattern.sums(1, self.pack(cells))

    def sample(self, left: Array, right: Array) -> Array:
        return self.unpack(self._pattern.sample(left, right))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedEntries(_OnPattern):
    """The entries in the order of the tiles, whose padding is unobserved."""

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        return self._pattern.broadcast(row, col)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseObservations(_OnPattern, Observations):
    rows: Array
    cols: Array

    def describe(self, index: tuple[int, ...]) -> str:
        rows, cols = concrete(self.rows), concrete(self.cols)
        if rows is None or cols is None:
            return f"entry {index[-1]}"
        return f"entry {index[-1]}, cell ({rows[index]}, {cols[index]}),"

    def transpose(self) -> Self:
        return dataclasses.replace(
            self, rows=self.cols, cols=self.rows, _pattern=self._pattern.transpose()
        )

    def gather(self, matrix: Array) -> Array:
        return matrix[self.rows, self.cols]

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        return kernels.take(row, self.rows), kernels.take(col, self.cols)

    def packed(self) -> Layout:
        values, observed = self.pack(self.values), self.pack(self.observed)
        return PackedEntries(values, observed, self._pattern)

    def pack(self, cells: Array) -> Array:
        return self._pattern.pack(cells)

    def unpack(self, cells: Array) -> Array:
        return self._pattern.unpack(cells)
