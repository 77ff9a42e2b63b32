"""The mean and the offsets, as in `_terms.offsets`.

Their variable is one vector: the mean, the rows' coordinates, and the columns'.
"""

import copy
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from jaxmc._methods.convex.uncompiled.side import Features, Side
from jaxmc._numerics.cells import Cells

# The share of the dtype's digits to which the offsets alone are fitted. More would take
# more steps, for a fit that is only a start.
_DIGITS = 0.7


class Offsets:
    def __init__(
        self,
        cells: Cells,
        weights: np.ndarray,
        ridge: tuple[float, float],
        features: tuple[Features | None, Features | None] = (None, None),
    ) -> None:
        self.cells, self.weights, self.dtype = cells, weights, weights.dtype
        # An empty line has no offset of its own, whatever a warm start says.
        ones = ((counts > 0).astype(self.dtype) for counts in cells.counts)
        self.sides = row, col = tuple(map(Side, ones, features))
        self.size = 1 + row.width + col.width
        self.parts = slice(1, 1 + row.width), slice(1 + row.width, self.size)
        self.ridge = np.repeat([0, *ridge], [1, row.width, col.width]).astype(
            self.dtype
        )
        self._totals = [x.astype(self.dtype)[:, None] for x in cells.sums(weights)]
        self._inverses = list(map(Side.preconditioner, self.sides, self._totals, ridge))
        # The loss is flat where the mean moves against all the offsets of one side.
        self._flat = np.zeros((2, self.size), self.dtype)
        for k, (part, total) in enumerate(zip(self.parts, self._totals, strict=True)):
            share = (total / (total + ridge[k]))[:, 0]
            self._flat[k, 0], self._flat[k, part][: len(share)] = 1, -share
            self._flat[k] /= np.sqrt(ridge[k] * share.sum() or np.inf)

    def on(self, cells: Cells) -> Self:
        """Return the same offsets, with `at_cells` and `adjoint` on other cells."""
        other = copy.copy(self)
        other.cells = cells
        return other

    def expand(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the offsets of the rows and of the columns, as one column each."""
        pairs = zip(self.sides, self.parts, strict=True)
        return [side.matmul(x[part, None]) for side, part in pairs]

    def at_cells(self, x: np.ndarray) -> Any:
        row, col = self.expand(x)
        return (x[0] + row).take(self.cells.rows) + col.take(self.cells.cols)

    def adjoint(self, cells: np.ndarray) -> np.ndarray:
        """Apply the transpose of `at_cells`."""
        sums = self.cells.sums(cells)
        return self._from_sums(*(x[:, None].astype(cells.dtype) for x in sums))

    def precondition(self, x: np.ndarray) -> np.ndarray:
        result = (self._flat @ x) @ self._flat
        for part, inverse in zip(self.parts, self._inverses, strict=True):
            result[part] += inverse(x[part, None])[:, 0]
        return result

    def fit(self, values: np.ndarray) -> np.ndarray:
        """Return the variable that minimises the loss without a low-rank part."""
        matrix, (by_row, by_col) = self.cells.matrix(self.weights), self._totals
        transposed = matrix.T

        def hessian(x: np.ndarray) -> np.ndarray:
            row, col = self.expand(x)
            row += x[0]
            sums = by_row * row + matrix @ col, by_col * col + transposed @ row
            return self._from_sums(*sums) + self.ridge * x

        first, second = (
            LinearOperator((self.size,) * 2, function, dtype=self.dtype)
            for function in (hessian, self.precondition)
        )
        centre = np.average(values, weights=self.weights) if self.weights.any() else 0
        rhs = self.adjoint(self.weights * (values - centre)).astype(self.dtype)
        tol = np.finfo(self.dtype).eps ** _DIGITS
        x = cg(first, rhs, rtol=tol, M=second)[0].copy()
        x[0] += centre
        return x

    def _from_sums(self, row: np.ndarray, col: np.ndarray) -> np.ndarray:
        parts = (
            side.rmatmul(x)[:, 0]
            for side, x in zip(self.sides, (row, col), strict=True)
        )
        return np.concatenate([col.sum(axis=0), *parts])


class NoOffsets:
    """The operations of `Offsets` on an empty vector."""

    def __init__(self, dtype: Any) -> None:
        self.size, self.ridge = 0, np.zeros(0, dtype)

    def on(self, cells: Cells) -> Self:
        return self

    def at_cells(self, x: np.ndarray) -> Any:
        return 0.0

    def adjoint(self, cells: np.ndarray) -> np.ndarray:
        return self.ridge

    precondition = fit = adjoint
