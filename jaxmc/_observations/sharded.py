"""The sparse layout, with its entries spread over devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxmc._observations.pattern import ENTRIES, MESH_AXIS, TILES, tile_pattern
from jaxmc._observations.sparse import SparseObservations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ShardedObservations(SparseObservations):
    # Unobserved entries at the end make the length a multiple of the devices.
    _padding: int = dataclasses.field(metadata={"static": True})

    def as_cells(self, name: str, cells: ArrayLike) -> Array:
        if np.shape(cells) == (self.observed.size - self._padding,):
            cells = jnp.pad(jnp.asarray(cells), (0, self._padding))
        return super().as_cells(name, cells)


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
    mesh, padding = Mesh(np.array(devices), (MESH_AXIS,)), -rows.size % len(devices)
    flat = [
        np.pad(x, (0, padding))
        for x in (np.zeros(rows.size, dtype), np.ones(rows.size, bool), rows, cols)
    ]
    place = functools.partial(_place, mesh)
    on_host = tile_pattern(flat[2], flat[3], shape, mesh)
    major, minor = jax.tree.map(place, (on_host.major, on_host.minor), (TILES, TILES))
    pattern = dataclasses.replace(on_host, major=major, minor=minor)
    values, observed, i, j = (place(x, ENTRIES) for x in flat)
    return ShardedObservations(values, observed, pattern, i, j, padding)


def _place(mesh: Mesh, array: np.ndarray, spec: PartitionSpec) -> Array:
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
