"""Patterns whose holes come in rectangles."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.checks import check_number, static_shape
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import marginals
from jaxmc.sampling._base import Sample, power_law


@core_settings
def blocks(
    key: Array, shape: tuple[int, int], share: ArrayLike, size: int | tuple[int, int]
) -> Sample:
    """Reveal a ``share`` of the cells, and hide the rest in whole blocks.

    The blocks tile the matrix from a random corner. They are revealed in a random
    order, so one key gives nested patterns, and at most one block is cut short.

    Args:
        size: A block's side, or its ``(rows, columns)``. It is static.

    Example:
        >>> sample = jaxmc.sampling.blocks(jax.random.key(0), (8, 6), 0.5, (4, 1))
        >>> int(sample.observed.sum())
        24
    """
    shape = static_shape(shape)
    sides = static_shape(tuple(np.broadcast_to(size, 2).tolist()))
    check_number("share", share, at_most=1)
    *keys, order_key = jax.random.split(key, 3)
    row, col = (
        (jnp.arange(n) + jax.random.randint(k, (), 0, side)) // side
        for k, n, side in zip(keys, shape, sides, strict=True)
    )
    counts = [n // side + 2 for n, side in zip(shape, sides, strict=True)]
    turns = jax.random.permutation(order_key, counts[0] * counts[1]).reshape(counts)
    places = jnp.argsort(jnp.argsort(turns[row[:, None], col].ravel(), stable=True))
    observed = places.reshape(shape) < jnp.round(share * float(places.size))
    return Sample(observed, power_law(shape, 0.0), marginals(observed))
