"""A sparse pattern in tiles, with its products on one device or several.

Cells are kept in the order of the major tiles. A product along the major axis then
reads them in sequence, and only one along the minor axis has to gather them. On a
mesh, each device holds a stretch of the entries, with tiles of its own, and all of the
thin factors. Only sums over rows or columns cross between devices.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxmc._numerics.arrays import cross
from jaxmc._observations import kernels
from jaxmc._observations.tiles import Tiles, both_tilings, major_axis

MESH_AXIS = "entries"
# How each kind of array is spread over a mesh.
WHOLE, ENTRIES = PartitionSpec(), PartitionSpec(MESH_AXIS)
TILED = PartitionSpec(None, MESH_AXIS)
TILES = Tiles(ENTRIES, TILED, TILED, ENTRIES, ENTRIES)

# The columns of a Gram matrix formed at once: more take fewer passes, and more memory.
_GRAM_BLOCK = 64
# Up to this many cells for each entry, a dense copy gives the Gram matrix sooner, in
# about twice the memory of a block.
_MAX_CELLS_PER_ENTRY = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    major: Tiles
    minor: Tiles
    major_axis: int = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})  # entries on each device
    mesh: Mesh | None = dataclasses.field(metadata={"static": True})

    def transpose(self) -> Self:
        return dataclasses.replace(
            self, major_axis=1 - self.major_axis, shape=self.shape[::-1]
        )

    @jax.jit
    def pack(self, cells: Array) -> Array:
        return self._on_each(kernels.pack, (TILES, ENTRIES), TILED)(self.major, cells)

    @jax.jit
    def unpack(self, tiled: Array) -> Array:
        unpack = functools.partial(kernels.unpack, size=self.size)
        return self._on_each(unpack, (TILES, TILED), ENTRIES)(self.major, tiled)

    def broadcast(self, row: Array, col: Array) -> tuple[Array, Array]:
        owners, partners = self._major_first(row, col)
        return self._major_first(
            kernels.take(owners, self.major.owner)[None],
            kernels.take(partners, self.major.partner),
        )

    @jax.jit
    def sample(self, left: Array, right: Array) -> Array:
        sample = self._on_each(kernels.tile_sample, (TILES, WHOLE, WHOLE), TILED)
        return sample(self.major, *self._major_first(left, right))

    @functools.partial(jax.jit, static_argnames="axis")
    def product(self, axis: int, tiled: Array, thin: Array) -> Array:
        """``S @ thin`` for axis 0, and ``S.T @ thin`` for axis 1."""
        return self._total(kernels.tile_matmul, self.shape[axis], axis, tiled, thin)

    @functools.partial(jax.jit, static_argnames="axis")
    def sums(self, axis: int, tiled: Array) -> Array:
        """The sum of each row for axis 0, and of each column for axis 1."""
        return self._total(kernels.tile_sums, self.shape[axis], axis, tiled)

    def gram(self, tiled: Array) -> Array:
        n_rows, n = self.shape
        if n_rows * n <= _MAX_CELLS_PER_ENTRY * self.size:
            matrix = self._total(kernels.tile_dense, self.shape, 0, tiled)
            return cross(matrix, matrix)
        block = min(n, _GRAM_BLOCK)

        def gram_rows(start: Array) -> Array:
            units = jax.nn.one_hot(start + jnp.arange(block), n, dtype=tiled.dtype)
            return self.product(1, tiled, self.product(0, tiled, units.T)).T

        return jax.lax.map(gram_rows, jnp.arange(0, n, block)).reshape(-1, n)[:n]

    def _major_first(self, row: Array, col: Array) -> tuple[Array, Array]:
        return (col, row) if self.major_axis else (row, col)

    def _total(
        self, kernel: Callable, size: Any, axis: int, tiled: Array, *thin: Array
    ) -> Array:
        """A kernel on the tiles that an axis owns, summed over the devices."""
        is_major = axis == self.major_axis

        def total(tiles: Tiles, tiled: Array, *thin: Array) -> Array:
            if not is_major:
                tiled = kernels.take(tiled.ravel(), tiles.entry)
            part = kernel(tiles, tiled, *thin, size)
            return part if self.mesh is None else jax.lax.psum(part, MESH_AXIS)

        on_each = self._on_each(total, (TILES, TILED, *[WHOLE] * len(thin)), WHOLE)
        return on_each(self.major if is_major else self.minor, tiled, *thin)

    def _on_each(self, function: Any, inputs: Any, output: Any) -> Callable[..., Array]:
        if (mesh := self.mesh) is None:
            return function
        spread = jax.shard_map(
            function, mesh=mesh, in_specs=inputs, out_specs=output, check_vma=False
        )

        def on_own_mesh(*args: object) -> Array:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return spread(*args)

        return on_own_mesh


def tile_pattern(
    rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int], mesh: Mesh | None = None
) -> Pattern:
    """The pattern in NumPy arrays. The devices of a mesh get equal stretches of it."""
    axis, devices = major_axis(rows, cols, shape), 1 if mesh is None else mesh.size
    stretches = [np.split(index, devices) for index in (rows, cols)]
    major, minor = both_tilings(
        stretches[axis], stretches[1 - axis], (shape[axis], shape[1 - axis])
    )
    return Pattern(major, minor, axis, shape, rows.size // devices, mesh)
