"""The change of variables X = Φ₁YΦ₂ᵀ, for Φ₁ = [R⁻¹, F₁] and Φ₂ = [C⁻¹, F₂].

The penalty acts on Y, of which solvers hold thin factors. For a dual point y on the
cells, the dual norm is the spectral norm of Φ₁ᵀyΦ₂.
"""

import math
from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import cross, magnitude, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import cholesky
from jaxmc._observations import Layout
from jaxmc._observations.weights import Weights, at_cells, inverse
from jaxmc._terms.feature_map import FeatureMap
from jaxmc._terms.features import NO_FEATURES, Features
from jaxmc._terms.spectral import Matrix, by_blocks

# Of the observations in each row and in each column.
Counts = tuple[Array, Array]


class Weighting(NamedTuple):
    weights: Weights
    features: Features = NO_FEATURES

    @property
    def maps(self) -> tuple[FeatureMap, FeatureMap]:
        row, col = map(FeatureMap, inverse(self.weights), self.features)
        return row, col

    def transpose(self) -> "Weighting":
        return Weighting(Weights(*self.weights[::-1]), Features(*self.features[::-1]))

    def units(self, counts: Counts) -> tuple[Array, Array]:
        """A power of two near the largest weight of each side."""
        row, col = map(magnitude, self._in_use(counts))
        return row, col

    def standardise(self, counts: Counts, row: Array, col: Array) -> "Weighting":
        """With the weights over these units, and zero on empty lines."""
        features = (
            tuple(block.scaled(unit) for block in side)
            for side, unit in zip(self.features, (row, col), strict=True)
        )
        weights = map(xp.divide, self._in_use(counts), (row, col))
        return Weighting(Weights(*weights), Features(*features))

    def _in_use(self, counts: Counts) -> Weights:
        pairs = zip(self.weights, counts, strict=True)
        return Weights(*(xp.where(count > 0, side, 0) for side, count in pairs))

    def expand(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Φ₁a and Φ₂b: from factors of Y to factors of X."""
        row, col = self.maps
        return row.matmul(a), col.matmul(b)

    def matrix(self, obs: Layout, y: Array) -> Matrix:
        """Return Φ₁ᵀyΦ₂."""
        layout, cells = obs.on_cells(y)
        return Matrix(_Mapped(layout, *self.maps), cells)

    def magnitude(self, obs: Layout, y: Array) -> Array:
        """Return a power of two near the largest entry of R⁻¹yC⁻¹."""
        layout, cells = obs.on_cells(y)
        return magnitude(cells * at_cells(inverse(self.weights), layout))

    def bound_on_cells(self, obs: Layout, values: Array) -> Array:
        """Bound the nuclear norm of Y for the least X that shows these values.

        A matrix is the sum of its columns, each of rank one.
        """
        layout, cells = obs.least_matrix(values)
        squares = (at_cells(self.weights, layout) * cells) ** 2
        return xp.sqrt(layout.col_sums(squares)).sum()


class _Mapped(NamedTuple):
    """Products with Φ₁ᵀSΦ₂, for the matrix S that holds the cells."""

    obs: Layout
    row: FeatureMap
    col: FeatureMap

    @property
    def shape(self) -> tuple[int, int]:
        return self.obs.shape

    def matmul(self, cells: Array, thin: Array) -> Array:
        return self.row.rmatmul(self.obs.matmul(cells, self.col.matmul(thin)))

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self.col.rmatmul(self.obs.rmatmul(cells, self.row.matmul(thin)))

    def ceiling(self, cells: Array) -> Array:
        if not self._has_features:
            return xp.sqrt(squared(self._scaled(cells)))
        return self.row.norm_bound() * self.col.norm_bound() * xp.sqrt(squared(cells))

    def gram(self, cells: Array) -> Array:
        """LᵀSᵀΦ₁Φ₁ᵀSL, where LLᵀ is no less than Φ₂Φ₂ᵀ."""
        obs, row = self.obs, self.row
        if not self._has_features:
            return obs.gram(self._scaled(cells))

        def product(thin: Array) -> Array:
            return obs.rmatmul(cells, row.matmul(row.rmatmul(obs.matmul(cells, thin))))

        root = self._kernel_root()
        return cross(root, by_blocks(product, root))

    @property
    def _has_features(self) -> bool:
        return bool(self.row.blocks or self.col.blocks)

    def _scaled(self, cells: Array) -> Array:
        return cells * at_cells(Weights(self.row.own, self.col.own), self.obs)

    def _kernel_root(self) -> Array:
        """Narrow blocks stand beside it, lest their size swamp the kernel's digits."""
        n, blocks = self.shape[1], self.col.blocks
        wide = self.col._replace(blocks=tuple(x for x in blocks if not x.is_narrow))
        narrow = [s.left for x in blocks if x.is_narrow and (s := x.sketch())]
        return xp.hstack([_cholesky_root(wide, n), *narrow])


def _cholesky_root(col: FeatureMap, n: int) -> Array:
    if not col.blocks:
        return xp.diag(col.own)
    identity = xp.eye(n, dtype=col.own.dtype)
    kernel = by_blocks(lambda thin: col.matmul(col.rmatmul(thin)), identity)
    # The first term covers rounding. The second keeps the kernel definite, and is
    # only on empty columns, where S is zero.
    rounding = 2 * math.sqrt(n) * xp.finfo(kernel.dtype).eps
    extra = (rounding + (col.own == 0)) * xp.diagonal(kernel) + (col.own == 0)
    return cholesky(kernel + xp.diag(extra))
