"""Draws with replacement."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, divide
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.meshes import automatically_sharded
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import marginals
from jaxmc.sampling._base import Distribution, Sample, is_product, marginals_of, rounded

# The counts are int32, with room for a last block that is only partly used.
MAX_DRAWS = 2**31 - 2**16
# Draws made at once: more share the loop's overhead, and fewer stay in the cache. The
# draws of a key depend on it, so stored sweeps need it to stay as it is.
_MAX_BLOCK = 2**14


def draw_counts(key: Array, p: Distribution, draws: ArrayLike) -> Array:
    """How often each cell comes up in ``draws`` draws with replacement.

    The time grows with ``draws``, which is rounded, may be traced, and is at most
    2.1e9. With one key, more draws extend fewer. A traced ``draws`` out of range,
    or an invalid traced ``p``, gives no draws.

    Example:
        >>> p = jaxmc.sampling.power_law((4, 5), 1.2)
        >>> int(jaxmc.sampling.draw_counts(jax.random.key(0), p, 100).sum())
        100
    """
    return more_counts(key, p, draws, None)


@core_settings
def more_counts(
    key: Array, p: Distribution, draws: ArrayLike, earlier: Array | None
) -> Array:
    """`draw_counts`, without repeating the ``earlier`` counts of fewer draws."""
    wanted = rounded("draws", draws, MAX_DRAWS)
    row, col = marginals_of(p)
    # A row is drawn, and then a column from that row's own distribution.
    conditional = col[None] if is_product(p) else as_float(p)
    valid = (wanted <= MAX_DRAWS) & (row >= 0).all() & (conditional >= 0).all()
    total = jnp.where(valid, wanted, 0).astype(jnp.int32)
    return automatically_sharded(_draw_counts, key, row, conditional, total, earlier)


@jax.jit
def _draw_counts(
    key: Array, row: Array, conditional: Array, total: Array, earlier: Array | None
) -> Array:
    rows, cols = _cumulative(row[None]), _cumulative(conditional)
    n_rows, n_cols = rows.shape[1], cols.shape[1]
    block = min(_MAX_BLOCK, n_rows * n_cols)
    counts = jnp.zeros((n_rows, n_cols), jnp.int32) if earlier is None else earlier
    first = jnp.int32(0) if earlier is None else earlier.sum(dtype=jnp.int32)

    def add_block(index: Array, counts: Array) -> Array:
        u, v = jax.random.uniform(
            jax.random.fold_in(key, index), (2, block), rows.dtype
        )
        i = _invert(rows, jnp.zeros(block, jnp.int32), u)
        j = _invert(cols, jnp.minimum(i, len(cols) - 1), v)
        numbers = index * block + jnp.arange(block, dtype=jnp.int32)
        is_drawn = (first <= numbers) & (numbers < total)
        return counts.at[i, j].add(is_drawn.astype(jnp.int32))

    return fori_loop(first // block, -(-total // block), add_block, counts)


def _cumulative(p: Array) -> Array:
    """Each row's distribution function, exactly flat where p is 0 and ending at 1."""
    sums = jax.lax.cummax(jnp.where(p > 0, jnp.cumsum(p, axis=1), 0), axis=1)
    return jnp.where(sums < sums[:, -1:], divide(sums, sums[:, -1:]), 1)


def _invert(tables: Array, which: Array, u: Array) -> Array:
    """For each u, how many entries of its table are at most u, by bisection."""
    n = tables.shape[1]
    found = jnp.zeros_like(which)
    for bit in reversed(range((n - 1).bit_length())):
        probe = jnp.minimum(found + 2**bit, n)
        found = jnp.where(tables[which, probe - 1] <= u, probe, found)
    return found


def with_replacement(key: Array, p: Distribution, draws: ArrayLike) -> Sample:
    """The cells that `draw_counts` reveals: the sampling of the paper's figures.

    Example:
        >>> p = jaxmc.sampling.power_law((4, 5), 1.2)
        >>> jaxmc.sampling.with_replacement(jax.random.key(0), p, 30).observed.shape
        (4, 5)
    """
    counts = draw_counts(key, p, draws)
    return Sample(counts > 0, marginals_of(p), marginals(counts))
