"""The sparse layout, with its entries spread over devices.

Each device holds a stretch of the entries, with tiles of its own, and all of the thin
factors. Only sums over rows or columns cross between devices.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxmc._observations import kernels
from jaxmc._observations.sparse import SparseObservations

_AXIS = "entries"
_WHOLE, _SPREAD = PartitionSpec(), PartitionSpec(_AXIS)
_TILES: Any = kernels.Tiles._make([_SPREAD, *[PartitionSpec(None, _AXIS)] * 2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ShardedObservations(SparseObservations):
    _mesh: Mesh = dataclasses.field(metadata={"static": True})
    # Unobserved entries at the end make the length a multiple of the devices.
    _padding: int = dataclasses.field(metadata={"static": True})

    def with_values(self, values: ArrayLike) -> Self:
        if np.shape(values) == (self.observed.size - self._padding,):
            values = jnp.pad(jnp.asarray(values), (0, self._padding))
        return super().with_values(values)

    def sample(self, left: Array, right: Array) -> Array:
        specs = (_WHOLE, _WHOLE, _SPREAD, _SPREAD)
        product = self._on_each(kernels.sample_product, specs, _SPREAD)
        return product(left, right, self.rows, self.cols)

    def _by_owner(
        self, kernel: Callable[..., Array], axis: int, cells: Array, *thin: Array
    ) -> Array:
        def total(*parts: Any) -> Array:
            return jax.lax.psum(kernel(*parts, self.shape[axis]), _AXIS)

        specs = (_TILES, _SPREAD, *[_WHOLE] * len(thin))
        tiles = (self._by_row, self._by_col)[axis]
        return self._on_each(total, specs, _WHOLE)(tiles, cells, *thin)

    def _on_each(self, function: Any, inputs: Any, output: Any) -> Callable[..., Array]:
        return jax.shard_map(
            function,
            mesh=self._mesh,
            in_specs=inputs,
            out_specs=output,
            check_vma=False,
        )


def spread_out(
    rows: np.ndarray,
    cols: np.ndarray,
    dtype: Any,
    shape: tuple[int, int],
    devices: Sequence[Any],
) -> ShardedObservations:
    """The pattern, with zeros for its values."""
    if not 0 < len(devices) <= rows.size:
        raise ValueError(
            f"{rows.size} entries cannot be spread over {len(devices)} devices. Pass "
            "jax.devices(), or leave devices out."
        )
    mesh, padding = Mesh(np.array(devices), (_AXIS,)), -rows.size % len(devices)
    flat = [
        np.pad(x, (0, padding))
        for x in (np.zeros(rows.size, dtype), np.ones(rows.size, bool), rows, cols)
    ]
    i, j = (np.split(x, len(devices)) for x in flat[2:])
    place = functools.partial(_place, mesh)
    parts: Any = [place(x, _SPREAD) for x in flat]
    for owners, partners in ((i, j), (j, i)):
        parts.append(
            kernels.Tiles(*map(place, _side_by_side(owners, partners), _TILES))
        )
    parts += [shape, mesh, padding]
    return ShardedObservations(*parts)


def _side_by_side(owners: list[np.ndarray], partners: list[np.ndarray]) -> list:
    """Each device's tiles, brought to one length by tiles that hold no entry."""
    each = list(map(kernels.make_tiles, owners, partners))
    length = max(len(tiles.owner) for tiles in each)

    def padded(tiles: kernels.Tiles) -> tuple[np.ndarray, ...]:
        end = (0, length - len(tiles.owner))
        return (
            np.pad(tiles.owner, end, "edge"),
            np.pad(tiles.entry, ((0, 0), end), constant_values=len(owners[0])),
            np.pad(tiles.partner, ((0, 0), end)),
        )

    return [np.concatenate(x, axis=-1) for x in zip(*map(padded, each), strict=True)]


def _place(mesh: Mesh, array: np.ndarray, spec: PartitionSpec) -> Array:
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
