"""The trace of a positive semidefinite matrix, as a penalty.

Both factors of Y are then the same, and a direction may enter only if it has a large
positive eigenvalue in the symmetric part of the multiplier's matrix S. A multiple of
the identity, the *shift*, makes those eigenvalues the largest singular values. So the
solvers and the proof find them as they find singular values.
"""

import dataclasses
from typing import ClassVar, NamedTuple

from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, root
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.settings import under_core_settings
from jaxmc._observations.weights import Weights
from jaxmc._terms.penalty import Penalty
from jaxmc._terms.spectral import Matrix, Products, by_blocks

# They estimate ‖S‖₂ for the shift, which need only be above half of that. The gap is
# true whatever the shift, but too small a one would keep it from closing.
_POWER_STEPS = 8


@under_core_settings
@dataclasses.dataclass(frozen=True)
class PSD(Penalty):
    """tr(RXR), for a square X that must be symmetric and positive semidefinite.

    It is convex, so it has a gap. If the rows' and the columns' weights differ, R² is
    the mean of their squares. The data need not be symmetric.

    Example:
        >>> obs = jaxmc.observe(jnp.diag(jnp.array([3.0, -3.0])))
        >>> sol = jaxmc.solve_penalized(obs, 1.0, penalty=jaxmc.penalties.PSD())
        >>> [round(x, 2) for x in jnp.diag(sol.to_dense()).tolist()]
        [2.0, 0.0]
    """

    is_linear: ClassVar[bool] = True
    suits_numpy: ClassVar[bool] = True
    is_symmetric: ClassVar[bool] = True

    def value(self, s: Array) -> Array:
        return s

    def _check(self, shape: tuple[int, int]) -> None:
        if shape[0] != shape[1]:
            raise ValueError(
                "A positive semidefinite matrix must be square, but this one is "
                f"{shape[0]} x {shape[1]}. Leave the penalty out."
            )

    def _weights(self, weights: Weights) -> Weights:
        row, col = weights
        both = root((row**2 + col**2) / 2)
        both = xp.where((row >= 0) & (col >= 0), both, xp.nan)
        return Weights(both, both)

    def _tied(self, row: Array, col: Array) -> tuple[Array, Array]:
        return (mean := (row + col) / 2), mean

    def _left(self, left: Array, basis: Array) -> Array:
        return basis * xp.linalg.norm(left, axis=0)

    def _dual_matrix(self, matrix: Matrix, shift: Array | float | None) -> Matrix:
        if shift is None:
            shift = _largest_magnitude(*stop_gradient((matrix.products, matrix.cells)))
        return Matrix(_Shifted(matrix.products, shift), matrix.cells, shift)


class _Shifted(NamedTuple):
    """The products of (S + Sᵀ)/2 + shift · I."""

    products: Products
    shift: Array | float

    @property
    def shape(self) -> tuple[int, int]:
        return self.products.shape

    def matmul(self, cells: Array, thin: Array) -> Array:
        both = self.products.matmul(cells, thin) + self.products.rmatmul(cells, thin)
        return both / 2 + self.shift * thin

    def rmatmul(self, cells: Array, thin: Array) -> Array:
        return self.matmul(cells, thin)

    def gram(self, cells: Array) -> Array:
        identity = xp.eye(self.shape[1], dtype=cells.dtype)
        half = by_blocks(lambda thin: self.products.matmul(cells, thin), identity)
        whole = (half + half.T) / 2 + self.shift * identity
        return whole @ whole

    def ceiling(self, cells: Array) -> Array:
        return self.products.ceiling(cells) + self.shift


def _largest_magnitude(products: Products, cells: Array) -> Array:
    """Estimate the spectral norm of S's symmetric part, from below."""
    symmetric = _Shifted(products, 0.0)

    def step(_: Array, x: Array) -> Array:
        return symmetric.matmul(cells, divide(x, xp.linalg.norm(x)))

    start = fixed_noise((products.shape[1], 1), cells.dtype)
    return xp.linalg.norm(fori_loop(0, _POWER_STEPS, step, start))
