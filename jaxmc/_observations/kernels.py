"""Products of a sparse pattern with thin matrices.

The short sums here are unrolled in Python on purpose. XLA fuses an unrolled sum
with its gathers, whereas a reduction first builds the whole entries x rank array
and is ten to twenty times slower on a CPU. Each is jitted to be traced just once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

UNROLL = 8
# Beyond this many slabs of UNROLL columns a loop takes over, to bound compile time.
_MAX_SLABS = 12


class Tiles(NamedTuple):
    """Each row's entries, cut into tiles of ``UNROLL``.

    Only a row's last tile is padded, so one long row costs the others nothing.
    """

    owner: Array  # (tiles,): the row, in ascending order
    entry: Array  # (UNROLL, tiles): the position in the entry list; q for padding
    partner: Array  # (UNROLL, tiles): the column


def make_tiles(owners: np.ndarray, partners: np.ndarray) -> Tiles:
    """Group the entries by owner, on the host."""
    order = np.argsort(owners.astype(np.int64) << 31 | partners, kind="stable")
    counts = np.bincount(owners)
    tiles = -(-counts // UNROLL)
    padding = tiles * UNROLL - counts
    slots = np.arange(order.size) + np.repeat(np.cumsum(padding) - padding, counts)
    entry = np.full(tiles.sum() * UNROLL, order.size, np.int32)
    entry[slots] = order
    entry = entry.reshape(-1, UNROLL).T
    owner = np.repeat(np.arange(counts.size, dtype=np.int32), tiles)
    partner = np.append(partners, np.int32(0))[entry]
    return Tiles._make((owner, np.ascontiguousarray(entry), partner))


def take(x: Array, indices: Array) -> Array:
    """``x[indices]``, for indices known to be in range."""
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _tiled(tiles: Tiles, cells: Array) -> Array:
    return cells.at[tiles.entry].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )


def _by_owner(tiles: Tiles, parts: Array, size: int) -> Array:
    return jax.ops.segment_sum(
        parts, tiles.owner, size, indices_are_sorted=True, mode="promise_in_bounds"
    )


@functools.partial(jax.jit, static_argnames="size")
def tile_sums(tiles: Tiles, cells: Array, size: int) -> Array:
    """The sum of each owner's cells."""
    first, *rest = _tiled(tiles, cells)
    return _by_owner(tiles, sum(rest, first), size)


@functools.partial(jax.jit, static_argnames="size")
def tile_matmul(tiles: Tiles, cells: Array, thin: Array, size: int) -> Array:
    """For each owner, the sum of its cells times their partners' rows of ``thin``."""
    tiled = jax.lax.optimization_barrier(_tiled(tiles, cells))
    terms = [tiled[i, :, None] * take(thin, tiles.partner[i]) for i in range(UNROLL)]
    return _by_owner(tiles, sum(terms[1:], terms[0]), size)


@jax.jit
def sample_product(left: Array, right: Array, rows: Array, cols: Array) -> Array:
    """``(left @ right.T)[rows, cols]`` in memory proportional to the entries.

    The sum runs in ``UNROLL`` lanes, which the processor takes as one vector.
    """
    slabs = -(-left.shape[1] // UNROLL)
    groups = -(-slabs // _MAX_SLABS)
    slabs = -(-slabs // groups)

    def cut(factor: Array) -> Array:
        missing = groups * slabs * UNROLL - factor.shape[1]
        padded = jnp.pad(factor, ((0, 0), (0, missing)))
        return padded.reshape(len(factor), groups, slabs, UNROLL).swapaxes(0, 1)

    def add_group(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        a, b = pair
        terms = [take(a[:, i], rows) * take(b[:, i], cols) for i in range(slabs)]
        lanes = jax.lax.optimization_barrier(sum(terms[1:], terms[0]))
        return sum((lanes[..., i] for i in range(UNROLL)), total), None

    zero = jnp.zeros(rows.shape, left.dtype)
    return jax.lax.scan(add_group, zero, (cut(left), cut(right)))[0]
