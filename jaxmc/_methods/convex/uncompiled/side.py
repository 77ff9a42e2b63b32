"""One side's map Φ = [diag(own), F], as in `_terms.feature_map`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from jaxmc._numerics.subspace import leading_eigenpairs

# The components of the features that the preconditioner holds, and the power steps that
# find them. More take correlations out of the condition number, and longer to set up.
_SKETCH_RANK, _POWER_STEPS = 16, 2

Solve = Callable[[np.ndarray], np.ndarray]


class Features:
    """Blocks side by side, each scaled, and centred over the observed cells."""

    def __init__(self, blocks: list, scales: list[float], counts: np.ndarray) -> None:
        self.blocks = [scale * x for scale, x in zip(scales, blocks, strict=True)]
        self.transposes = [block.T for block in self.blocks]
        ends = np.cumsum([0, *(block.shape[1] for block in blocks)])
        self.parts, self.width = list(map(slice, ends[:-1], ends[1:])), int(ends[-1])
        shares = (counts / counts.sum()).astype(blocks[0].dtype)
        self.mean = np.concatenate([x @ shares for x in self.transposes])
        self._ones = np.ones_like(shares)
        # The curvature of a line grows with its count, until the penalty takes over.
        self._typical = shares / (shares + shares.mean())

    def matmul(self, thin: np.ndarray) -> np.ndarray:
        total = self.blocks[0] @ thin[self.parts[0]]
        for block, part in zip(self.blocks[1:], self.parts[1:], strict=True):
            total += block @ thin[part]
        total -= self.mean @ thin
        return total

    def rmatmul(self, thin: np.ndarray) -> np.ndarray:
        products = np.concatenate([x @ thin for x in self.transposes])
        return products - self.mean[:, None] * (self._ones @ thin)

    def preconditioner(self, curvature: np.ndarray, ridge: float) -> Solve:
        """Near (ridge · I + Fᵀ diag(d) F)⁻¹ for each column d, from the sketch."""
        root, rest, lengths = self._sketch
        sizes = lengths @ curvature / max(lengths @ self._typical, 1e-30)
        inverse = 1 / (rest[:, None] * sizes + ridge)
        grams = (root.T * inverse.T[:, None]).astype(float) @ root
        sizes = sizes[:, None, None]
        cores = sizes * np.linalg.inv(np.eye(root.shape[1]) + sizes * grams)

        def solve(rhs: np.ndarray) -> np.ndarray:
            along = np.einsum("kij,jk->ik", cores, root.T @ (inverse * rhs))
            return (inverse * (rhs - root @ along)).astype(rhs.dtype)

        return solve

    @functools.cached_property
    def _sketch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """U and d with UUᵀ + diag(d) near a typical Hessian; the rows' squares."""
        weights, rank = self._typical, min(self.width, _SKETCH_RANK)
        values, vectors = leading_eigenpairs(
            lambda x: self.rmatmul(
                weights[:, None] * self.matmul(x.astype(weights.dtype))
            ),
            self.width,
            rank,
            _POWER_STEPS,
        )
        root = vectors.astype(float) * np.sqrt(np.maximum(values, 0))
        squares: list[Any] = [
            x.power(2) if scipy.sparse.issparse(x) else x**2 for x in self.blocks
        ]
        diagonal = np.concatenate([x.T @ weights for x in squares])
        diagonal -= self.mean * (
            2 * np.concatenate([x @ weights for x in self.transposes])
            - self.mean * weights.sum()
        )
        rest = np.maximum(diagonal - np.sum(root**2, axis=1), 0)
        return root, rest, np.sum([x.sum(axis=1) for x in squares], axis=0)


class Side:
    """Its first coordinates belong to one line each, and the rest to the features."""

    def __init__(self, own: np.ndarray, features: Features | None) -> None:
        self.own, self.features, self.size = own[:, None], features, len(own)
        self.width = self.size + (features.width if features else 0)

    def matmul(self, thin: np.ndarray) -> np.ndarray:
        """Return ``Φ @ thin``."""
        result = self.own * thin[: self.size]
        if self.features:
            result += self.features.matmul(thin[self.size :])
        return result

    def rmatmul(self, thin: np.ndarray) -> np.ndarray:
        """Return ``Φ.T @ thin``."""
        if not self.features:
            return self.own * thin
        result = np.empty((self.width, thin.shape[1]), thin.dtype)
        np.multiply(self.own, thin, out=result[: self.size])
        result[self.size :] = self.features.rmatmul(thin)
        return result

    def coordinates(self, thin: np.ndarray, coefficients: Any) -> np.ndarray:
        """Invert `matmul`, given the features' coefficients."""
        inverse = np.divide(1, self.own, np.zeros_like(self.own), where=self.own > 0)
        if not self.features:
            return inverse * thin
        own = inverse * (thin - self.features.matmul(coefficients))
        return np.concatenate([own, coefficients])

    def preconditioner(self, curvature: np.ndarray, ridge: float) -> Solve:
        """Near (ridge · I + Φᵀ diag(d) Φ)⁻¹ for each column d.

        The own coordinates are eliminated exactly, since they can cancel the features.
        """
        inverse = 1 / (self.own**2 * curvature + ridge)
        if not (features := self.features):
            return lambda rhs: inverse * rhs
        n, coupling = self.size, curvature * self.own * inverse
        schur_solve = features.preconditioner(ridge * curvature * inverse, ridge)

        def solve(rhs: np.ndarray) -> np.ndarray:
            shared = schur_solve(rhs[n:] - features.rmatmul(coupling * rhs[:n]))
            result, image = np.empty_like(rhs), features.matmul(shared)
            np.multiply(inverse, rhs[:n], out=result[:n])
            result[:n] -= np.multiply(coupling, image, out=image)
            result[n:] = shared
            return result

        return solve
