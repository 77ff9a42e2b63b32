"""Blocks of features: matrices F with a row for each row, or each column, of the data.

Only products with them are needed, so none of them has to be formed.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxmc._numerics.arrays import column_sums, cross, fixed_noise
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.linalg import qr
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.programs import program
from jaxmc._numerics.pytrees import pytree
from jaxmc._observations import Layout

# A higher rank takes more of the features' correlations out of the solvers' condition
# numbers, and costs its square to set up in each round.
_SKETCH_RANK = 16
# More find the leading directions more exactly, at two products each.
_POWER_STEPS = 3


class Sketch(NamedTuple):
    """``left @ right.T`` is the leading part of a block, for preconditioners."""

    left: Array
    right: Array
    basis: Array  # left is the block times this


class Block(abc.ABC):
    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def matmul(self, thin: Array) -> Array:
        """``F @ thin``."""

    @abc.abstractmethod
    def rmatmul(self, thin: Array) -> Array:
        """``F.T @ thin``."""

    @abc.abstractmethod
    def diagonal(self, thin: Array) -> Array:
        """The diagonal of Fᵀ diag(d) F for each column d, or an estimate of it."""

    @abc.abstractmethod
    def scaled(self, factor: Array) -> "Block": ...

    @abc.abstractmethod
    def sketch(self) -> Sketch | None:
        """None if the features are orthogonal."""

    @property
    def is_narrow(self) -> bool:
        """Whether it is a table of few columns, which may be in any units."""
        return False

    def norm_bound(self, ones: Array) -> Array:
        """No less than the Frobenius norm, given a column of ones."""
        return xp.sqrt(self.diagonal(ones).sum())


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class DenseBlock(Block):
    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    def matmul(self, thin: Array) -> Array:
        return self.matrix @ thin

    def rmatmul(self, thin: Array) -> Array:
        return cross(thin, self.matrix).T

    def diagonal(self, thin: Array) -> Array:
        return cross(thin, self.matrix**2).T

    def scaled(self, factor: Array) -> Block:
        return DenseBlock(factor * self.matrix)

    @property
    def is_narrow(self) -> bool:
        return self.shape[1] <= 2 * _SKETCH_RANK

    def sketch(self) -> Sketch:
        if self.is_narrow:
            identity = xp.eye(self.shape[1], dtype=self.matrix.dtype)
            return Sketch(self.matrix, identity, identity)
        return _sketch(self.matmul, self.rmatmul, xp.sum(self.matrix**2, axis=0))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SparseBlock(Block):
    """The matrix that holds a layout's values, times a number."""

    layout: Layout
    scale: Array
    unscaled: Sketch

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    def matmul(self, thin: Array) -> Array:
        return self.layout.matmul(self.layout.values, self.scale * thin)

    def rmatmul(self, thin: Array) -> Array:
        return self.scale * self.layout.rmatmul(self.layout.values, thin)

    def diagonal(self, thin: Array) -> Array:
        return self.scale**2 * self.layout.rmatmul(self.layout.values**2, thin)

    def scaled(self, factor: Array) -> Block:
        return SparseBlock(self.layout, factor * self.scale, self.unscaled)

    def sketch(self) -> Sketch:
        return self.unscaled._replace(left=self.scale * self.unscaled.left)


@program(is_small=True)
def sparse_block(layout: Layout, scale: Array) -> SparseBlock:
    cells = stop_gradient(layout.values)
    sketch = _sketch(
        lambda thin: layout.matmul(cells, thin),
        lambda thin: layout.rmatmul(cells, thin),
        layout.col_sums(cells**2),
    )
    return SparseBlock(layout, scale.astype(cells.dtype), sketch)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class CentredBlock(Block):
    """A block with ``mean`` taken off each row."""

    block: Block
    mean: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.block.shape

    def matmul(self, thin: Array) -> Array:
        return self.block.matmul(thin) - self.mean[None] @ thin

    def rmatmul(self, thin: Array) -> Array:
        return self.block.rmatmul(thin) - self.mean[:, None] * column_sums(thin)

    def diagonal(self, thin: Array) -> Array:
        return self.block.diagonal(thin)

    def scaled(self, factor: Array) -> Block:
        return CentredBlock(self.block.scaled(factor), factor * self.mean)

    def sketch(self) -> Sketch | None:
        if (sketch := self.block.sketch()) is None:
            return None
        return sketch._replace(left=sketch.left - self.mean @ sketch.basis)

    def norm_bound(self, ones: Array) -> Array:
        shift = xp.sqrt(len(ones) * (self.mean @ self.mean))
        return self.block.norm_bound(ones) + shift


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class CosineBlock(Block):
    """The orthonormal basis of the discrete cosine transform, each column scaled."""

    amplitudes: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.amplitudes.shape[-1], self.amplitudes.shape[-1]

    # JAX's own inverse cosine transform computes in float32.
    def matmul(self, thin: Array) -> Array:
        n = len(thin)
        waves = xp.fft.ifft(self._phasors() * thin, 2 * n, axis=0)
        return 2 * n * waves[:n].real

    def rmatmul(self, thin: Array) -> Array:
        n = len(thin)
        return (self._phasors().conj() * xp.fft.rfft(thin, 2 * n, axis=0)[:n]).real

    def diagonal(self, thin: Array) -> Array:
        return self.amplitudes[:, None] ** 2 * thin.mean(axis=0)

    def scaled(self, factor: Array) -> Block:
        return type(self)(factor * self.amplitudes)

    def sketch(self) -> None:
        return None

    def _phasors(self) -> Array:
        n, dtype = len(self.amplitudes), self.amplitudes.dtype
        k = np.arange(n)
        phasors = np.sqrt(np.where(k, 2, 1) / n) * np.exp(0.5j * np.pi * k / n)
        as_complex = xp.asarray(phasors, xp.promote_types(dtype, xp.complex64))
        return (self.amplitudes * as_complex)[:, None]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PeriodicBlock(CosineBlock):
    """Likewise for the Hartley transform, whose waves have either phase and wrap."""

    def matmul(self, thin: Array) -> Array:
        return _hartley(self.amplitudes[:, None] * thin)

    def rmatmul(self, thin: Array) -> Array:
        return self.amplitudes[:, None] * _hartley(thin)


def _hartley(thin: Array) -> Array:
    half = xp.fft.rfft(thin, axis=0, norm="ortho")
    mirrored = half[(len(thin) - 1) // 2 : 0 : -1]
    return xp.concatenate([half.real - half.imag, mirrored.real + mirrored.imag])


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PlacedBlock(Block):
    """Some rows of a block without a sketch, each at most once and in any order."""

    block: Block
    places: Array  # of these rows in the block
    owners: Array  # the inverse; for the block's other rows, one past the last

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.places), self.block.shape[1]

    def matmul(self, thin: Array) -> Array:
        return self.block.matmul(thin)[self.places]

    def rmatmul(self, thin: Array) -> Array:
        return self.block.rmatmul(self._spread(thin))

    def diagonal(self, thin: Array) -> Array:
        return self.block.diagonal(self._spread(thin))

    def scaled(self, factor: Array) -> Block:
        return PlacedBlock(self.block.scaled(factor), self.places, self.owners)

    def sketch(self) -> None:
        return None

    def norm_bound(self, ones: Array) -> Array:
        return self.block.norm_bound(xp.ones_like(self._spread(ones)))

    def _spread(self, thin: Array) -> Array:
        return xp.pad(thin, ((0, 1), (0, 0)))[self.owners]


def waves(
    size: int,
    length: Array,
    scale: Array,
    smoothness: Array,
    seasons: Array | None = None,
) -> CosineBlock:
    """See `features.smooth`. A row of ``seasons`` is a period, strength and memory.

    A season adds equal power at all its harmonics, in peaks that narrow with its
    memory. Its strength is its variance over that of the smooth part.
    """
    grid = np.pi * np.arange(size) / size / (2 if seasons is None else 1)
    halves = xp.asarray(grid, xp.result_type(length, scale, smoothness))
    amplitudes = (1 + (2 * length * xp.sin(halves)) ** 2) ** (-smoothness / 2)
    if seasons is not None:
        periods, strengths, memories = seasons.T[:, :, None]
        angles = xp.minimum(halves, np.pi - halves) * periods
        peaks = 1 / (1 + (2 * memories * xp.sin(angles)) ** 2)
        power = amplitudes**2
        peaks = strengths * peaks / peaks.mean(axis=1, keepdims=True)
        amplitudes = xp.sqrt(power / power.mean() + peaks.sum(axis=0))
    kind = CosineBlock if seasons is None else PeriodicBlock
    return kind(scale * amplitudes / (amplitudes**2).mean() ** 0.5)


def _sketch(
    matmul: Callable[[Array], Array], rmatmul: Callable[[Array], Array], squares: Array
) -> Sketch:
    """By power steps on the matrix with columns of length 1, given their squares."""
    lengths = xp.sqrt(xp.where(squares > 0, squares, 1))[:, None]

    def step(_: Array, basis: Array) -> Array:
        return qr(rmatmul(matmul(basis / lengths)) / lengths)[0]

    noise = fixed_noise((len(squares), min(len(squares), _SKETCH_RANK)), squares.dtype)
    basis = fori_loop(0, _POWER_STEPS, step, noise)
    return Sketch(matmul(basis / lengths), basis * lengths, basis / lengths)
