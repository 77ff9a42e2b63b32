"""The sparse layout: a list of entries that is never densified."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._arrays import as_float
from jaxmc._checks import check_indices, concrete, static_count
from jaxmc._observations import kernels
from jaxmc._observations.base import Observations

_GRAM_BLOCK = 64
_MAX_INDEX = 2**31 - 1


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

    def _describe(self, index: tuple[int, ...]) -> str:
        rows, cols = concrete(self.rows), concrete(self.cols)
        if rows is None or cols is None:
            return f"entry {index[-1]}"
        return f"entry {index[-1]}, cell ({rows[index]}, {cols[index]}),"

    def _transpose(self) -> Self:
        return dataclasses.replace(
            self,
            rows=self.cols,
            cols=self.rows,
            _by_row=self._by_col,
            _by_col=self._by_row,
            _shape=self._shape[::-1],
        )

    def _spread(self, row: Array, col: Array) -> tuple[Array, Array]:
        return kernels.take(row, self.rows), kernels.take(col, self.cols)

    def _gather(self, matrix: Array) -> Array:
        return matrix[self.rows, self.cols]

    def _sample(self, left: Array, right: Array) -> Array:
        return kernels.sample_product(left, right, self.rows, self.cols)

    def _matmul(self, cells: Array, thin: Array) -> Array:
        return kernels.tile_matmul(self._by_row, cells, thin, self.shape[0])

    def _rmatmul(self, cells: Array, thin: Array) -> Array:
        return kernels.tile_matmul(self._by_col, cells, thin, self.shape[1])

    def _gram(self, cells: Array) -> Array:
        n = self.shape[1]
        block = min(n, _GRAM_BLOCK)

        def gram_rows(start: Array) -> Array:
            units = jax.nn.one_hot(start + jnp.arange(block), n, dtype=cells.dtype)
            return self._rmatmul(cells, self._matmul(cells, units.T)).T

        return jax.lax.map(gram_rows, jnp.arange(0, n, block)).reshape(-1, n)[:n]

    def _row_sums(self, cells: Array) -> Array:
        return kernels.tile_sums(self._by_row, cells, self.shape[0])

    def _col_sums(self, cells: Array) -> Array:
        return kernels.tile_sums(self._by_col, cells, self.shape[1])


def observe_entries(
    rows: ArrayLike, cols: ArrayLike, values: ArrayLike, shape: tuple[int, int]
) -> Observations:
    """Observations on the sparse layout: ``values[k]`` is at ``rows[k], cols[k]``.

    The pattern is prepared once, on the host, so the indices must be concrete.
    The values may be traced, and ``with_values`` replaces them in the same order.

    Example:
        >>> obs = jaxmc.observe_entries([0, 1, 1], [0, 0, 1], [1.0, 2.0, 4.0], (2, 2))
        >>> obs.shape, int(obs.count)
        ((2, 2), 3)
    """
    if len(shape) != 2:
        raise ValueError(f"The shape must be (rows, columns), but is {shape}.")
    n_rows, n_cols = (static_count("Each side of the shape", n) for n in shape)
    i, j, values = concrete(rows), concrete(cols), as_float(values)
    if i is None or j is None:
        raise TypeError(
            "observe_entries prepares the pattern on the host, so rows and cols "
            "cannot be traced. Call it outside jit or vmap, and with_values inside."
        )
    if not (i.ndim == 1 and i.shape == j.shape == values.shape):
        raise ValueError(
            "rows, cols and values must be vectors of one length, but their shapes "
            f"are {i.shape}, {j.shape} and {values.shape}."
        )
    if i.size == 0:
        raise ValueError("There are no observations: at least one is needed.")
    if max(n_rows, n_cols, i.size) >= _MAX_INDEX:
        raise ValueError(
            f"Rows, columns and entries must each number less than {_MAX_INDEX:,}. "
            "If the indices are ids, jaxmc.fit_entries renumbers them."
        )
    check_indices("rows", i, n_rows)
    check_indices("cols", j, n_cols)
    i, j = i.astype(np.int32), j.astype(np.int32)
    _check_distinct(i, j, n_cols)
    obs = SparseObservations(
        values=values,
        observed=jnp.asarray(np.ones(i.size, bool)),
        rows=jnp.asarray(i),
        cols=jnp.asarray(j),
        _by_row=kernels.make_tiles(i, j),
        _by_col=kernels.make_tiles(j, i),
        _shape=(n_rows, n_cols),
    )
    obs._check()
    return obs


def _check_distinct(rows: np.ndarray, cols: np.ndarray, n_cols: int) -> None:
    cells = np.sort(rows.astype(np.int64) * n_cols + cols)
    repeats = cells[1:][cells[1:] == cells[:-1]]
    if repeats.size:
        raise ValueError(
            f"Cell {divmod(int(repeats[0]), n_cols)} is repeated ({repeats.size} "
            "repeats in all). Give each cell once, for example as the mean of its "
            "values; jaxmc.marginals_from_draws counts the repeats."
        )
