"""The objective in factors, and its derivatives, as in `_solvers.smooth`.

A point is one vector: the factors a and b of Y, and the variable of the offsets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmc._methods.convex.uncompiled.offsets import NoOffsets, Offsets
from jaxmc._methods.convex.uncompiled.side import Side, Solve
from jaxmc._numerics.cells import Cells


class Problem(NamedTuple):
    """Its columns are the short side."""

    cells: Cells
    values: np.ndarray
    weights: np.ndarray
    lam: float
    row: Side
    col: Side
    offsets: Offsets | NoOffsets

    def parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of a, b and the offsets."""
        m, n = self.row.width, self.col.width
        end = len(x) - self.offsets.size
        factors = x[:end].reshape(m + n, end // (m + n))
        return factors[:m], factors[m:], x[end:]

    def expand(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the left and right factors of X at a point."""
        a, b, _ = self.parts(x)
        return self.row.matmul(a), self.col.matmul(b)

    def errors(self, left: np.ndarray, right: np.ndarray, offsets: np.ndarray) -> Any:
        """Return the estimate less the value, for each observed cell."""
        estimate = self.cells.sample(left, right) + self.offsets.at_cells(offsets)
        return estimate - self.values

    def penalised(self, x: np.ndarray) -> np.ndarray:
        """Return the gradient of the penalties."""
        result, end = self.lam * x, len(x) - self.offsets.size
        result[end:] = self.offsets.ridge * x[end:]
        return result

    def adjoint(self, cells: np.ndarray, left: np.ndarray, right: np.ndarray) -> Any:
        """Return the gradient of ⟨cells, estimate⟩, given the factors of X."""
        matrix = self.cells.matrix(cells)
        a, b = self.row.rmatmul(matrix @ right), self.col.rmatmul(matrix.T @ left)
        return joined(a, b, self.offsets.adjoint(cells))

    def operator(self, cells: np.ndarray) -> tuple[Solve, Solve]:
        """Return functions that multiply by Φ₁ᵀSΦ₂ and by its transpose."""
        matrix, row, col = self.cells.matrix(cells), self.row, self.col
        transposed = matrix.T
        return (
            lambda thin: row.rmatmul(matrix @ col.matmul(thin)),
            lambda thin: col.rmatmul(transposed @ row.matmul(thin)),
        )

    def core_curvature(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the loss's curvature along each left column times each right one."""
        return (self.cells.matrix(self.weights).T @ left**2).T @ right**2

    def preconditioner(
        self, x: np.ndarray, core: np.ndarray, core_weight: float
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Approximate the inverse Hessian at balanced factors.

        ``core`` is the `core_curvature` of their columns, scaled to length 1.
        """
        (a, b, _), (left, right) = self.parts(x), self.expand(x)
        matrix = self.cells.matrix(self.weights)
        by_row = self._side_inverse(self.row, matrix, right, self.cells.counts[1])
        by_col = self._side_inverse(self.col, matrix.T, left, self.cells.counts[0])
        values = np.sum(b**2, axis=0, dtype=float)
        ratio = np.sqrt(values / values[:, None])
        curvature = (values[:, None] + values) ** 2 * (core + core.T)
        gains = core_weight * ratio / np.where(curvature > 0, curvature, np.inf)

        def apply(gradient: np.ndarray) -> np.ndarray:
            ga, gb, offsets = self.parts(gradient)
            rhs = ratio * (a.T @ ga + b.T @ gb)
            step = (gains * (rhs + rhs.T)).astype(x.dtype)
            result = joined(by_row(ga), by_col(gb), self.offsets.precondition(offsets))
            da, db, _ = self.parts(result)
            da += a @ step
            db += b @ step
            return result

        return apply

    def _side_inverse(
        self, side: Side, matrix: Any, other: np.ndarray, counts: np.ndarray
    ) -> Solve:
        """Features couple the columns, so it then works along their principal axes."""
        if not (self.row.features or self.col.features):
            return side.preconditioner(matrix @ other**2, self.lam)
        axes = np.linalg.eigh(other.T * counts.astype(other.dtype) @ other)[1]
        solve = side.preconditioner(matrix @ (other @ axes) ** 2, self.lam)
        return lambda rhs: solve(rhs @ axes) @ axes.T


def joined(a: np.ndarray, b: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.concatenate([a.ravel(), b.ravel(), offsets])
