"""The penalty ‖Y‖*, where X = Φ₁YΦ₂ᵀ. With weights, Φ₁ = R⁻¹ and Φ₂ = C⁻¹.

Solvers hold thin factors of Y. For a dual point y on the cells, the dual norm is the
spectral norm of Φ₁ᵀyΦ₂.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import magnitude
from jaxmc._observations import Layout, Observations
from jaxmc._observations.weights import Weights, at_cells, inverse, usable
from jaxmc._terms import spectral


class WeightedNuclearNorm(NamedTuple):
    weights: Weights

    def transpose(self) -> "WeightedNuclearNorm":
        return WeightedNuclearNorm(Weights(*self.weights[::-1]))

    def is_valid(self, obs: Layout) -> Array:
        return usable(self.weights, obs)

    def standardise(self, obs: Layout) -> tuple["WeightedNuclearNorm", Array, Array]:
        """With weights near 1, and zero on empty lines; and the unit of each side."""
        row, col = (
            jnp.where(count > 0, side, 0)
            for side, count in zip(self.weights, obs.line_counts(), strict=True)
        )
        units = magnitude(row), magnitude(col)
        return WeightedNuclearNorm(Weights(row / units[0], col / units[1])), *units

    def expand(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Φ₁a and Φ₂b: from factors of Y to factors of X."""
        return _scale_rows(inverse(self.weights), a, b)

    def adjoint(self, left: Array, right: Array) -> tuple[Array, Array]:
        """Φ₁ᵀ left and Φ₂ᵀ right."""
        return _scale_rows(inverse(self.weights), left, right)

    def coordinates(self, left: Array, right: Array) -> tuple[Array, Array]:
        """The inverse of `expand`."""
        return _scale_rows(self.weights, left, right)

    def diagonal(self, left: Array, right: Array) -> tuple[Array, Array]:
        """The diagonal of Φᵀ diag(d) Φ, for each column d of each side."""
        return self.adjoint(*self.adjoint(left, right))

    def matmul(self, obs: Layout, y: Array, b: Array) -> Array:
        """Φ₁ᵀyΦ₂ b."""
        row, col = inverse(self.weights)
        return row[:, None] * obs.matmul(y, col[:, None] * b)

    def rmatmul(self, obs: Layout, y: Array, a: Array) -> Array:
        """Φ₂ᵀyᵀΦ₁ a."""
        row, col = inverse(self.weights)
        return col[:, None] * obs.rmatmul(y, row[:, None] * a)

    def bound_on_cells(self, obs: Layout, cells: Array) -> Array:
        """A bound on the penalty of the matrix that holds ``cells``.

        A matrix is the sum of its columns, each of rank one.
        """
        return jnp.sqrt(obs.col_sums((at_cells(self.weights, obs) * cells) ** 2)).sum()

    def dual_norm(self, obs: Observations, y: Array) -> Array:
        """To rounding error. Differentiable."""
        return spectral.spectral_norm(obs, self._adjoint_cells(obs, y))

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
        cells = self._adjoint_cells(obs, y)
        return spectral.upper_bound(obs, cells, basis, guess, margin, max_margin)

    def _adjoint_cells(self, obs: Layout, y: Array) -> Array:
        return y * at_cells(inverse(self.weights), obs)


def _scale_rows(weights: Weights, a: Array, b: Array) -> tuple[Array, Array]:
    return weights.row[:, None] * a, weights.col[:, None] * b
