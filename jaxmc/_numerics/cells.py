"""Sums and products over the observed cells in NumPy, as in `_observations.layout`."""

import copy
import functools
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from jaxmc._host import threads

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

# Up to this many cells for each entry, BLAS on all of them is faster than gathering.
# The limit in all is on their memory.
_MAX_DENSE_CELLS_PER_ENTRY, _MAX_DENSE_CELLS = 12, 2**22
# The numbers gathered at once. They stay in the cache; fewer take more Python calls.
# Threads take more, since they wait for each other at each call.
_CHUNK, _THREADS_CHUNK = 2**16, 2**18
# The fewest columns for a thread, since each one passes over all the indices.
_MIN_SLAB = 12

Matrix: TypeAlias = "np.ndarray | csr_array"


class Cells:
    """Distinct cells of a matrix, in row-major order.

    Large sparse products are shared among the cores. Each sum keeps its order,
    so that no digit depends on the number of cores.
    """

    def __init__(
        self, rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.rows, self.cols, self.shape = rows, cols, shape
        self.counts = self.sums(None)
        self.longest = [counts.max(initial=0) for counts in self.counts]
        limit = min(_MAX_DENSE_CELLS_PER_ENTRY * len(rows), _MAX_DENSE_CELLS)
        self._is_dense = shape[0] * shape[1] <= limit
        if self._is_dense:
            self._flat = rows * shape[1] + cols

    @classmethod
    def of(cls, mask: np.ndarray) -> Self:
        """Return the cells at which a boolean matrix is true."""
        rows, cols = np.nonzero(mask)
        return cls(rows, cols, (len(mask), mask.shape[1]))

    def sums(self, cells: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Sum a number for each cell by row and by column. None counts the cells."""
        return (
            np.bincount(self.rows, cells, self.shape[0]),
            np.bincount(self.cols, cells, self.shape[1]),
        )

    def line_sums(self, axis: int, cells: np.ndarray) -> np.ndarray:
        """Return one of the `sums`, in the dtype of ``cells``."""
        lines = self.cols if axis else self.rows
        return np.bincount(lines, cells, self.shape[axis]).astype(cells.dtype)

    def matrix(self, cells: np.ndarray, is_transposed: bool = False) -> Matrix:
        """Return a dense or sparse matrix with these numbers at the cells."""
        if not self._is_dense:
            # SciPy's constructor checks the indices, in the time of a narrow product.
            sparse = copy.copy(self._templates[is_transposed])
            sparse.data = np.ascontiguousarray(cells)
            return sparse
        matrix = np.zeros(self.shape[0] * self.shape[1], cells.dtype)
        matrix[self._flat] = cells
        return (
            matrix.reshape(self.shape).T
            if is_transposed
            else matrix.reshape(self.shape)
        )

    def product(
        self, cells: np.ndarray, thin: np.ndarray, is_transposed: bool
    ) -> np.ndarray:
        """Return the `matrix` times ``thin``."""
        matrix, width = self.matrix(cells, is_transposed), thin[:1].size
        count = min(threads.count_for(len(cells) * width), width // _MIN_SLAB)
        if count < 2 or self._is_dense:
            return matrix @ thin
        result = np.empty((matrix.shape[0], width), np.result_type(cells, thin))

        def multiply(k: int) -> None:
            slab = slice(k * width // count, (k + 1) * width // count)
            result[:, slab] = matrix @ thin[:, slab]

        threads.in_parallel(multiply, count)
        return result

    def sample(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return ``left @ right.T`` at the cells."""
        if self._is_dense:
            return (left @ right.T).take(self._flat)
        # A solver's spare columns are zero, and would be gathered all the same.
        width = 1 + np.flatnonzero(right.any(axis=0)).max(initial=0)
        left, right = left[:, :width], right[:, :width]
        if self.shape[0] > self.shape[1]:
            left, right = right, left
        owners, partners, places = self._tiles
        left, right = map(np.ascontiguousarray, (left[:, :, None], right))
        result = np.empty((*partners.shape, 1), np.result_type(left, right))
        count = threads.count_for(len(places) * width)
        chunk = _CHUNK if count == 1 else _THREADS_CHUNK
        step = max(chunk // (width * partners.shape[1]), 1)

        def multiply(k: int) -> None:
            for start in range(k * step, len(owners), count * step):
                part = slice(start, start + step)
                gathered = right.take(partners[part], 0, mode="clip")
                np.matmul(gathered, left.take(owners[part], 0), out=result[part])

        threads.in_parallel(multiply, count)
        return result.take(places)

    @functools.cached_property
    def _templates(self) -> "tuple[csr_array, csc_array]":
        from scipy.sparse import csr_array  # slow to load, for a small first solve

        starts = np.append(0, self.counts[0].cumsum()).astype(np.int32)
        parts = np.ones(len(self.cols), bool), self.cols.astype(np.int32), starts
        return (matrix := csr_array(parts, self.shape)), matrix.T

    @functools.cached_property
    def _tiles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cut the short side's lines into tiles, each of which is one BLAS product.

        Return the tiles' lines, their cells' other indices, and each cell's place.
        """
        axis = int(self.shape[0] > self.shape[1])
        lines, others = (self.cols, self.rows) if axis else (self.rows, self.cols)
        counts, order = self.counts[axis], np.argsort(lines, kind="stable")
        size = int(
            np.clip(len(lines) // max(2 * int(np.count_nonzero(counts)), 1), 4, 32)
        )
        tiles = -(-counts // size)
        padding = tiles * size - counts
        places = np.empty_like(order)
        places[order] = (
            np.arange(len(order)) + (padding.cumsum() - padding)[lines[order]]
        )
        partners = np.zeros((tiles.sum(), size), np.intp)
        np.put(partners, places, others)
        return np.repeat(np.arange(len(counts)), tiles), partners, places
