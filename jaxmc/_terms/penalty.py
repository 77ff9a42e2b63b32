"""The penalty ‖Y‖*, where X = Φ₁YΦ₂ᵀ, for Φ₁ = [R⁻¹, F₁] and Φ₂ = [C⁻¹, F₂].

Solvers hold thin factors of Y. For a dual point y on the cells, the dual norm is the
spectral norm of Φ₁ᵀyΦ₂.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import cross, magnitude
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import cholesky
from jaxmc._numerics.loops import one_by_one
from jaxmc._observations import Layout
from jaxmc._observations.weights import Weights, at_cells, inverse, usable
from jaxmc._terms import spectral
from jaxmc._terms.feature_map import FeatureMap
from jaxmc._terms.features import NO_FEATURES, Features

# The columns of a square formed at once: more take fewer passes, and more memory.
_BLOCK = 64


class WeightedNuclearNorm(NamedTuple):
    weights: Weights
    features: Features = NO_FEATURES

    @property
    def maps(self) -> tuple[FeatureMap, FeatureMap]:
        row, col = map(FeatureMap, inverse(self.weights), self.features)
        return row, col

    def transpose(self) -> "WeightedNuclearNorm":
        return WeightedNuclearNorm(
            Weights(*self.weights[::-1]), Features(*self.features[::-1])
        )

    def is_valid(self, obs: Layout) -> Array:
        return usable(self.weights, obs)

    def units(self, obs: Layout) -> tuple[Array, Array]:
        """A power of two near the largest weight of each side."""
        row, col = map(magnitude, self._in_use(obs))
        return row, col

    def standardise(self, obs: Layout, row: Array, col: Array) -> "WeightedNuclearNorm":
        """With the weights over these units, and zero on empty lines."""
        features = (
            tuple(block.scaled(unit) for block in side)
            for side, unit in zip(self.features, (row, col), strict=True)
        )
        weights = map(xp.divide, self._in_use(obs), (row, col))
        return WeightedNuclearNorm(Weights(*weights), Features(*features))

    def _in_use(self, obs: Layout) -> Weights:
        pairs = zip(self.weights, obs.line_counts(), strict=True)
        return Weights(*(xp.where(count > 0, side, 0) for side, count in pairs))

    def expand(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Φ₁a and Φ₂b: from factors of Y to factors of X."""
        row, col = self.maps
        return row.matmul(a), col.matmul(b)

    def matmul(self, obs: Layout, y: Array, b: Array) -> Array:
        """Φ₁ᵀyΦ₂ b."""
        return _Mapped(obs, *self.maps).matmul(y, b)

    def rmatmul(self, obs: Layout, y: Array, a: Array) -> Array:
        """Φ₂ᵀyᵀΦ₁ a."""
        return _Mapped(obs, *self.maps).rmatmul(y, a)

    def bound_on_cells(self, obs: Layout, cells: Array) -> Array:
        """A bound on the penalty of the matrix that holds ``cells``.

        A matrix is the sum of its columns, each of rank one.
        """
        return xp.sqrt(obs.col_sums((at_cells(self.weights, obs) * cells) ** 2)).sum()

    def dual_norm(self, obs: Layout, y: Array) -> Array:
        """To rounding error. Differentiable."""
        products, cells, _ = self._adjoint(obs, y)
        return spectral.spectral_norm(products, cells, self.maps[1].width)

    def dual_norm_on(self, obs: Layout, y: Array, basis: Array) -> Array:
        """An underestimate, from orthonormal right vectors."""
        return spectral.thin_norm(self.matmul(obs, y, basis))

    def dual_norm_bound(
        self,
        obs: Layout,
        y: Array,
        basis: Array,
        guess: Array,
        margin: Array,
        max_margin: Array,
    ) -> Array:
        """See `spectral.upper_bound`."""
        products, cells, gain = self._adjoint(obs, y)
        return spectral.upper_bound(
            products, cells, basis, guess, margin, max_margin, gain
        )

    def _adjoint(
        self, obs: Layout, y: Array
    ) -> tuple[spectral.Products, Array, Array | float]:
        """Φ₁ᵀyΦ₂ as products with cells, and a bound on its norm over theirs."""
        if not any(self.features):
            return obs, y * at_cells(inverse(self.weights), obs), 1
        row, col = self.maps
        return _Mapped(obs, row, col), y, row.norm_bound() * col.norm_bound()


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

    def gram(self, cells: Array) -> Array:
        """LᵀSᵀΦ₁Φ₁ᵀSL, where LLᵀ is no less than Φ₂Φ₂ᵀ."""
        obs, row = self.obs, self.row

        def product(thin: Array) -> Array:
            return obs.rmatmul(cells, row.matmul(row.rmatmul(obs.matmul(cells, thin))))

        root = self._kernel_root()
        return cross(root, _by_blocks(product, root))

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
    kernel = _by_blocks(lambda thin: col.matmul(col.rmatmul(thin)), identity)
    # The first term covers rounding. The second keeps the kernel definite, and is
    # only on empty columns, where S is zero.
    rounding = 2 * math.sqrt(n) * xp.finfo(kernel.dtype).eps
    extra = (rounding + (col.own == 0)) * xp.diagonal(kernel) + (col.own == 0)
    return cholesky(kernel + xp.diag(extra))


def _by_blocks(product: Callable[[Array], Array], matrix: Array) -> Array:
    """``product(matrix)``, without a long matrix of as many columns."""
    (n, width), block = matrix.shape, min(matrix.shape[1], _BLOCK)
    parts = xp.pad(matrix.T, ((0, -width % block), (0, 0))).reshape(-1, block, n)
    images = one_by_one(lambda part: product(part.T).T, parts)
    return images.reshape(-1, n)[:width].T
