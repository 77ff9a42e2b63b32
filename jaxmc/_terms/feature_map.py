"""One side's map Φ = [diag(own), F₁, F₂, …] from coordinates to rows or columns.

The first n coordinates belong to one line each. The rest are the *coefficients* of the
features, which the lines share.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import cross, divide
from jaxmc._numerics.linalg import inverse_factor
from jaxmc._terms.blocks import Block

Solve = Callable[[Array, Array], Array]


class FeatureMap(NamedTuple):
    own: Array
    blocks: tuple[Block, ...]

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.own) + sum(block.shape[1] for block in self.blocks)

    def matmul(self, thin: Array) -> Array:
        """``Φ @ thin``."""
        own = self.own[:, None] * thin[: len(self.own)]
        return own + self.shared(thin[len(self.own) :]) if self.blocks else own

    def rmatmul(self, thin: Array) -> Array:
        """``Φ.T @ thin``."""
        parts = (block.rmatmul(thin) for block in self.blocks)
        return jnp.concatenate([self.own[:, None] * thin, *parts])

    def shared(self, coefficients: Array) -> Array:
        """``[F₁, F₂, …] @ coefficients``."""
        parts, end = [], 0
        for block in self.blocks:
            begin, end = end, end + block.shape[1]
            parts.append(block.matmul(coefficients[begin:end]))
        return sum(parts[1:], parts[0])

    def coefficients(self, coordinates: Array) -> Array | None:
        return coordinates[len(self.own) :] if self.blocks else None

    def coordinates(self, thin: Array, coefficients: Array | None) -> Array:
        """Those with these coefficients that `matmul` takes to ``thin``."""
        inverse = divide(1, self.own)[:, None]
        if coefficients is None or not self.blocks:
            return inverse * thin
        return jnp.concatenate(
            [inverse * (thin - self.shared(coefficients)), coefficients]
        )

    def converted(self, other: "FeatureMap", thin: Array) -> Array:
        """From the coordinates of a map whose features are these times a number."""
        n, ones = len(self.own), jnp.ones_like(self.own)
        unit = jnp.sqrt(divide(other.squares(ones).sum(), self.squares(ones).sum()))
        own = divide(other.own, self.own)[:, None] * thin[:n]
        return jnp.concatenate([own, unit * thin[n:]])

    def coordinates_of_ones(self) -> Array:
        """With no coefficients, and zero on empty lines."""
        return jnp.pad(divide(1, self.own), (0, self.width - len(self.own)))

    def term_sizes(self, thin: Array) -> Array:
        """The size of the terms of ``Φ @ thin``, which may have cancelled in it."""
        own = abs(self.own[:, None] * thin[: len(self.own)])
        if not self.blocks:
            return own
        coefficients = thin[len(self.own) :]
        typical = self.squares(jnp.ones_like(self.own)) @ coefficients**2 / len(own)
        return own + jnp.maximum(abs(self.shared(coefficients)), jnp.sqrt(typical))

    def squares(self, weights: Array) -> Array:
        """For each feature, the weighted sum of its squares."""
        parts = [block.diagonal(weights[:, None])[:, 0] for block in self.blocks]
        return jnp.concatenate([weights[:0], *parts])

    def shared_squares(self) -> Array:
        """The squared length of the features of a typical line."""
        return self.squares(jnp.ones_like(self.own)).sum() / len(self.own)

    def norm_bound(self) -> Array:
        ones = jnp.ones_like(self.own)[:, None]
        return self.own.max() + sum(block.norm_bound(ones) for block in self.blocks)

    def preconditioner(self, curvature: Array, typical_lam: Array) -> Solve:
        """``solve(lam, rhs)``, near (lam · I + Φᵀ diag(d) Φ)⁻¹ for each column d.

        The own coordinates are eliminated exactly. A diagonal for all would miss that
        they can cancel what the coefficients do, at no cost to the loss.
        """
        n, own = len(self.own), self.own[:, None]
        diagonal = own**2 * curvature
        if not self.blocks:
            return lambda lam, rhs: divide(rhs, diagonal + lam)
        reduced = curvature * divide(typical_lam, diagonal + typical_lam)
        schur_solve = self.coefficient_preconditioner(reduced, typical_lam)

        def solve(lam: Array, rhs: Array) -> Array:
            alone = divide(rhs[:n], diagonal + lam)
            rest = rhs[n:] - self.rmatmul(curvature * own * alone)[n:]
            coefficients = schur_solve(lam, rest)
            coupling = curvature * own * self.shared(coefficients)
            return jnp.concatenate(
                [alone - divide(coupling, diagonal + lam), coefficients]
            )

        return solve

    def coefficient_preconditioner(
        self, curvature: Array, typical_lam: Array, has_mean: bool = False
    ) -> Solve:
        """The same for the features alone, or beside a free mean.

        Their Hessian is taken for its diagonal plus the Hessian of their sketches.
        """
        # A narrow block is its own sketch, and a whole diagonal would count it twice.
        trace = jnp.finfo(curvature.dtype).eps ** 0.5
        diagonal = jnp.concatenate(
            [x.diagonal(curvature) * (trace if x.is_narrow else 1) for x in self.blocks]
        )
        if (sketch := self._sketch()) is None:
            return lambda lam, rhs: divide(rhs, diagonal + lam)
        left, right = sketch

        def capacitance(column: tuple[Array, Array]) -> Array:
            d, diagonal = column
            centred = left - divide(d @ left, d.sum()) if has_mean else left
            hessian = cross(centred, d[:, None] * centred)
            return _woodbury(hessian, cross(right, right / diagonal[:, None]))

        inverses = jax.lax.map(capacitance, (curvature.T, diagonal.T + typical_lam))

        def solve(lam: Array, rhs: Array) -> Array:
            # A smaller diagonal than the inverses assume could make this indefinite.
            inverse = divide(1, diagonal + jnp.maximum(lam, typical_lam))
            along = jnp.einsum("kij,jk->ik", inverses, cross(right, inverse * rhs))
            return inverse * (rhs - right @ along)

        return solve

    def _sketch(self) -> tuple[Array, Array] | None:
        """That of all blocks, side by side."""
        lefts, rights, end = [], [], 0
        for block in self.blocks:
            begin, end = end, end + block.shape[1]
            if (sketch := block.sketch()) is not None:
                margins = begin, self.width - len(self.own) - end
                lefts.append(sketch.left)
                rights.append(jnp.pad(sketch.right, (margins, (0, 0))))
        return (jnp.hstack(lefts), jnp.hstack(rights)) if lefts else None


def _woodbury(hessian: Array, gram: Array) -> Array:
    """(hessian⁻¹ + gram)⁻¹, where the Hessian may be singular; zero if it fails."""
    whiten, identity = inverse_factor(gram), jnp.eye(len(gram), dtype=gram.dtype)
    root = gram @ whiten.T
    inverse = inverse_factor(identity + root.T @ hessian @ root)
    result = whiten.T @ (identity - inverse.T @ inverse) @ whiten
    return jnp.where(jnp.isfinite(result).all(), result, 0)
