"""Products of a sparse pattern with thin matrices.

The short sums here are unrolled in Python on purpose. XLA fuses an unrolled sum
with its gathers, whereas `jnp.sum` first builds the whole entries x rank array
and is ten to twenty times slower on a CPU.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics import xla
from jaxmc._numerics.arrays import last_axis_sums, loses_digits
from jaxmc._numerics.backend import is_numpy
from jaxmc._numerics.loops import fori_loop, scan
from jaxmc._observations.tiles import CHUNK, Tiles

# The numbers that the processor takes as one vector.
_LANES = 8
# Beyond this many slabs of _LANES columns a loop takes over, to bound compile time.
_MAX_SLABS = 12


def take(x: Array, indices: Array) -> Array:
    """``x[indices]``, for indices known to be in range."""
    if is_numpy():
        return x[indices]
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pack(tiles: Tiles, cells: Array) -> Array:
    """From the order of the entries to that of the tiles, padded with zeros."""
    return cells.at[tiles.entry].get(
        mode="fill", fill_value=False, wrap_negative_indices=False
    )


def unpack(tiles: Tiles, tiled: Array, size: int) -> Array:
    cells = jnp.zeros(size, tiled.dtype)
    return cells.at[tiles.entry].add(tiled, mode="drop", wrap_negative_indices=False)


def tile_sums(tiles: Tiles, tiled: Array, size: int) -> Array:
    """The sum of each owner's cells."""
    parts = functools.reduce(operator.add, tiled)
    zeros, owner = _accumulators(tiles, (size,), parts.dtype)
    return _joined(tiles, _add_by_owner(zeros, owner, parts), size)


def tile_matmul(tiles: Tiles, tiled: Array, thin: Array, size: int) -> Array:
    """For each owner, the sum of its cells times their partners' rows of ``thin``."""

    def add_chunk(total: Array, chunk: tuple[Array, Array, Array]) -> Array:
        owner, partners, cells, factor = _not_hoisted((*chunk, thin))
        terms = (
            cell[:, None] * take(factor, partner)
            for cell, partner in zip(cells, partners, strict=True)
        )
        return _add_by_owner(total, owner, functools.reduce(operator.add, terms))

    thin = _stored(thin, tiles.partner[0])
    dtype = jnp.result_type(tiled, thin)
    zeros, owner = _accumulators(tiles, (size, thin.shape[1]), dtype)
    whole, length = (owner, tiles.partner, tiled), len(tiles.owner)
    # Chunks suit a processor's cache. An accelerator would launch kernels for each.
    if length % CHUNK or not xla.is_cpu():
        return _joined(tiles, add_chunk(zeros, whole), size)

    # Reverse mode would otherwise keep every chunk's gathers.
    @jax.checkpoint
    def add_next(i: Array, total: Array) -> Array:
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, axis=-1)
        return add_chunk(total, jax.tree.map(lambda x: cut(x, i * CHUNK, CHUNK), whole))

    return _joined(tiles, fori_loop(0, length // CHUNK, add_next, zeros), size)


def _accumulators(
    tiles: Tiles, shape: tuple[int, ...], dtype: Any
) -> tuple[Array, Array]:
    """Zeros to add the tiles to, and the row of each tile."""
    if not loses_digits(len(tiles.owner), dtype):
        return jnp.zeros(shape, dtype), tiles.owner
    return jnp.zeros((shape[0] + len(tiles.run_owner), *shape[1:]), dtype), tiles.run


def _joined(tiles: Tiles, sums: Array, size: int) -> Array:
    if len(sums) == size:
        return sums
    return _add_by_owner(sums[:size], tiles.run_owner, sums[size:])


def tile_dense(tiles: Tiles, tiled: Array, shape: tuple[int, int]) -> Array:
    """The matrix with a row for each owner."""
    matrix = jnp.zeros(shape, tiled.dtype)
    return matrix.at[tiles.owner, tiles.partner].add(tiled, mode="promise_in_bounds")


def _add_by_owner(total: Array, owner: Array, parts: Array) -> Array:
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return total.at[owner].add(parts, **options)


@jax.custom_jvp
def tile_sample(tiles: Tiles, owners: Array, partners: Array) -> Array:
    """``owners @ partners.T`` at the tiles' cells."""
    tiles, owners, partners = _not_hoisted((tiles, owners, partners))
    owners, partners = _stored(owners, tiles.owner), _stored(partners, tiles.partner[0])
    own = take(owners, tiles.owner)
    terms = (own * take(partners, partner) for partner in tiles.partner)
    # `jnp.stack` would be fused into its readers, as a branch for each cell.
    tiled = jnp.zeros(tiles.partner.shape, jnp.result_type(owners, partners))
    for i, sums in enumerate(last_axis_sums(*terms)):
        tiled = tiled.at[i].set(sums)
    return tiled


@tile_sample.defjvp
def _tile_sample_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """JAX differentiates such a reduction by halving it, which is slow to compile."""
    (tiles, owners, partners), (_, d_owners, d_partners) = primals, tangents
    own, d_own = take(owners, tiles.owner), take(d_owners, tiles.owner)
    terms = [
        d_own * take(partners, partner) + own * take(d_partners, partner)
        for partner in tiles.partner
    ]
    return tile_sample(*primals), jnp.stack([term.sum(axis=1) for term in terms])


def _stored(factor: Array, indices: Array) -> Array:
    """``factor``, by way of a scatter of zeros, which XLA does not fuse.

    It would otherwise recompute a row of the factor at each entry that gathers it.
    """
    return _add_by_owner(
        factor, indices[:2], jnp.zeros((2, factor.shape[1]), factor.dtype)
    )


@jax.custom_jvp
def _not_hoisted(operands: Any) -> Any:
    """Make each operand depend on all of them.

    XLA would lift the gather of a factor out of a loop in which the factor is fixed,
    and so store an entries x rank array.
    """
    return jax.lax.optimization_barrier(operands)


_not_hoisted.defjvp(lambda x, dx: (_not_hoisted(*x), *dx), symbolic_zeros=True)


@jax.jit
def sample_product(left: Array, right: Array, rows: Array, cols: Array) -> Array:
    """``(left @ right.T)[rows, cols]`` in memory proportional to the entries.

    The sum runs in ``_LANES`` lanes, which the processor takes as one vector.
    """
    slabs = -(-left.shape[1] // _LANES)
    groups = -(-slabs // _MAX_SLABS)
    slabs = -(-slabs // groups)

    def cut(factor: Array) -> Array:
        missing = groups * slabs * _LANES - factor.shape[1]
        padded = jnp.pad(factor, ((0, 0), (0, missing)))
        return padded.reshape(len(factor), groups, slabs, _LANES).swapaxes(0, 1)

    def add_group(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        a, b = pair
        terms = [take(a[:, i], rows) * take(b[:, i], cols) for i in range(slabs)]
        lanes = jax.lax.optimization_barrier(sum(terms[1:], terms[0]))
        return sum((lanes[..., i] for i in range(_LANES)), total), None

    zero = jnp.zeros(rows.shape, left.dtype)
    return scan(add_group, zero, (cut(left), cut(right)))[0]
