"""One side's map Φ = [diag(own), F₁, F₂, …] from coordinates to rows or columns.

The first n coordinates belong to one line each. The rest are the *coefficients* of the
features, which the lines share.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import cross, divide
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import inverse_factors
from jaxmc._numerics.loops import scan
from jaxmc._terms.blocks import Block

Solve = Callable[[Array], Array]

# The rows whose outer products are held at once: memory, for fewer and larger products.
_CHUNK = 1024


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
        own = self.own[:, None] * thin
        return xp.concatenate([own, self.to_features(thin)]) if self.blocks else own

    def to_features(self, thin: Array) -> Array:
        """The transpose of `shared`."""
        return xp.concatenate([block.rmatmul(thin) for block in self.blocks])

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
        return xp.concatenate(
            [inverse * (thin - self.shared(coefficients)), coefficients]
        )

    def converted(self, other: "FeatureMap", thin: Array) -> Array:
        """From the coordinates of a map whose features are these times a number."""
        n, ones = len(self.own), xp.ones_like(self.own)
        unit = xp.sqrt(divide(other.squares(ones).sum(), self.squares(ones).sum()))
        own = divide(other.own, self.own)[:, None] * thin[:n]
        return xp.concatenate([own, unit * thin[n:]])

    def coordinates_of_ones(self) -> Array:
        """With no coefficients, and zero on empty lines."""
        return xp.pad(divide(1, self.own), (0, self.width - len(self.own)))

    def term_sizes(self, thin: Array) -> Array:
        """The size of the terms of ``Φ @ thin``, which may have cancelled in it."""
        own = abs(self.own[:, None] * thin[: len(self.own)])
        if not self.blocks:
            return own
        coefficients = thin[len(self.own) :]
        typical = self.squares(xp.ones_like(self.own)) @ coefficients**2 / len(own)
        return own + xp.maximum(abs(self.shared(coefficients)), xp.sqrt(typical))

    def squares(self, weights: Array) -> Array:
        """For each feature, the weighted sum of its squares."""
        parts = [block.diagonal(weights[:, None])[:, 0] for block in self.blocks]
        return xp.concatenate([weights[:0], *parts])

    def shared_squares(self) -> Array:
        """The squared length of the features of a typical line."""
        return self.squares(xp.ones_like(self.own)).sum() / len(self.own)

    def norm_bound(self) -> Array:
        ones = xp.ones_like(self.own)[:, None]
        return self.own.max() + sum(block.norm_bound(ones) for block in self.blocks)

    def preconditioner(self, curvature: Array, lam: Array) -> Solve:
        """Near (lam · I + Φᵀ diag(d) Φ)⁻¹ for each column d.

        The own coordinates are eliminated exactly. A diagonal for all would miss that
        they can cancel what the coefficients do, at no cost to the loss.
        """
        n, own = len(self.own), self.own[:, None]
        inverse = divide(1, own**2 * curvature + lam)
        if not self.blocks:
            return lambda rhs: inverse * rhs
        share = curvature * inverse
        coupling, schur_solve = (
            own * share,
            self.coefficient_preconditioner(lam * share, lam),
        )

        def solve(rhs: Array) -> Array:
            coefficients = schur_solve(rhs[n:] - self.to_features(coupling * rhs[:n]))
            alone = inverse * rhs[:n] - coupling * self.shared(coefficients)
            return xp.concatenate([alone, coefficients])

        return solve

    def coefficient_preconditioner(
        self, curvature: Array, lam: Array, has_mean: bool = False
    ) -> Solve:
        """The same for the features alone, or, for one column, beside a free mean.

        Their Hessian is taken for its diagonal plus the Hessian of their sketches.
        """
        # A narrow block is its own sketch, and a whole diagonal would count it twice.
        trace = xp.finfo(curvature.dtype).eps ** 0.5
        diagonal = xp.concatenate(
            [x.diagonal(curvature) * (trace if x.is_narrow else 1) for x in self.blocks]
        )
        inverse = divide(1, diagonal + lam)
        if (sketch := self._sketch()) is None:
            return lambda rhs: inverse * rhs
        left, right = sketch
        if has_mean:
            left = left - divide(curvature.T @ left, curvature.sum())
        inverses = _woodbury(_grams(left, curvature), _grams(right, inverse))

        def solve(rhs: Array) -> Array:
            along = xp.sum(inverses * cross(inverse * rhs, right)[:, None], axis=2)
            return inverse * (rhs - right @ along.T)

        return solve

    def _sketch(self) -> tuple[Array, Array] | None:
        """That of all blocks, side by side."""
        lefts, rights, end = [], [], 0
        for block in self.blocks:
            begin, end = end, end + block.shape[1]
            if (sketch := block.sketch()) is not None:
                margins = begin, self.width - len(self.own) - end
                lefts.append(sketch.left)
                rights.append(xp.pad(sketch.right, (margins, (0, 0))))
        return (xp.hstack(lefts), xp.hstack(rights)) if lefts else None


def _grams(thin: Array, weights: Array) -> Array:
    """thinᵀ diag(d) thin for each column d of the weights."""
    (n, width), count = thin.shape, weights.shape[1]
    if count == 1:
        return cross(thin, weights * thin)[None]

    def add_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        rows, weights = chunk[0].T, chunk[1]
        return total + (rows[:, None] * rows).reshape(width**2, -1) @ weights, None

    size = min(n, _CHUNK)
    chunks = tuple(
        xp.pad(x, ((0, -n % size), (0, 0))).reshape(-1, size, x.shape[1])
        for x in (thin, weights)
    )
    total, _ = scan(add_chunk, xp.zeros((width**2, count), thin.dtype), chunks)
    return total.T.reshape(count, width, width)


def _woodbury(hessians: Array, grams: Array) -> Array:
    """Each (hessian⁻¹ + gram)⁻¹, for Hessians that may be singular; zero if lost."""
    whiten, identity = inverse_factors(grams), xp.eye(grams.shape[1], dtype=grams.dtype)
    root = grams @ whiten.mT
    inverse = inverse_factors(identity + root.mT @ hessians @ root)
    result = whiten.mT @ (identity - inverse.mT @ inverse) @ whiten
    return xp.where(xp.isfinite(result).all(axis=(1, 2), keepdims=True), result, 0)
