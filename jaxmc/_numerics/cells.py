"""Sums and products over the observed cells in NumPy, as in `_observations.layout`."""

from collections.abc import Iterator
from typing import Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array

# Up to this many cells for each entry, BLAS on all of them is faster than gathering.
# The limit in all is on their memory.
_MAX_DENSE_CELLS_PER_ENTRY, _MAX_DENSE_CELLS = 12, 2**22
# The numbers gathered at once. They stay in the cache; fewer take more Python calls.
_CHUNK = 2**15

Matrix: TypeAlias = np.ndarray | csr_array


class Cells:
    """Distinct cells of a matrix, in row-major order."""

    def __init__(
        self, rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.rows, self.cols, self.shape = rows, cols, shape
        self.counts = self.sums(None)
        limit = min(_MAX_DENSE_CELLS_PER_ENTRY * len(rows), _MAX_DENSE_CELLS)
        self._is_dense = shape[0] * shape[1] <= limit
        if self._is_dense:
            self._flat = rows * shape[1] + cols
        else:
            starts = np.append(0, self.counts[0].cumsum())
            self._indices = cols.astype(np.int32), starts.astype(np.int32)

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

    def matrix(self, cells: np.ndarray) -> Matrix:
        """Return a dense or sparse matrix with these numbers at the cells."""
        if not self._is_dense:
            return csr_array((cells, *self._indices), self.shape)
        matrix = np.zeros(self.shape[0] * self.shape[1], cells.dtype)
        matrix[self._flat] = cells
        return matrix.reshape(self.shape)

    def sample(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return ``left @ right.T`` at the cells."""
        if self._is_dense:
            return (left @ right.T).take(self._flat)
        return np.concatenate([_dots(a, b) for a, b in self._gathered([left], [right])])

    def expansion(
        self, left: np.ndarray, right: np.ndarray, dl: np.ndarray, dr: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms in t and t² of ``sample(left + t * dl, right + t * dr)``."""
        if self._is_dense:
            return (dl @ right.T + left @ dr.T).take(self._flat), self.sample(dl, dr)
        parts = [
            (_dots(da, b) + _dots(a, db), _dots(da, db))
            for a, da, b, db in self._gathered([left, dl], [right, dr])
        ]
        linear, quadratic = map(np.concatenate, zip(*parts, strict=True))
        return linear, quadratic

    def _gathered(
        self, by_row: list[np.ndarray], by_col: list[np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """Yield each matrix's lines at the cells, for a chunk of cells at a time."""
        length = _CHUNK // max(by_row[0].shape[1], 1)
        sides = [(x, self.rows) for x in by_row] + [(x, self.cols) for x in by_col]
        sides = [(np.ascontiguousarray(x), at) for x, at in sides]
        for k in range(0, len(self.rows), length):
            yield [x.take(at[k : k + length], 0, mode="clip") for x, at in sides]


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)
