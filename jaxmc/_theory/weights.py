"""The paper's own weights."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import root
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import Marginals, Weights, normalised
from jaxmc._theory.leverage import checked_mu_r, least_sum


def paper_smoothed_weights(p: Marginals) -> Weights:
    """R_i = ½ √p_i + 1/(2 n1), and C likewise: the weights of the paper's figures.

    `jaxmc.smoothed_weights` mixes before the root instead.

    Example:
        >>> p = jaxmc.Marginals(jnp.array([1.0, 0.0]), jnp.array([0.5, 0.5]))
        >>> print(jaxmc.theory.paper_smoothed_weights(p).row)
        [0.75 0.25]
    """
    return Weights(*(root(side) / 2 + 1 / (2 * side.size) for side in normalised(p)))


@core_settings
def theorem_weights(
    p: Marginals, rank: ArrayLike, coherence: ArrayLike = 1.0
) -> Weights:
    """The weights (10) and (11): R_i = sqrt(p_i · s / n1), and C likewise.

    Here s is the sum of the ⌊n2 / (μ₀ r)⌋ least column marginals, for rank r and
    coherence μ₀. They are the empirical weights times a number, so they give the
    same exact solution. If that many marginals are zero, so is s, and the weights do
    not exist: that is an error or, for traced arguments, NaN.

    Example:
        >>> p = jaxmc.Marginals(jnp.full(4, 0.25), jnp.full(4, 0.25))
        >>> print(jaxmc.theory.theorem_weights(p, rank=4).row)
        [0.125 0.125 0.125 0.125]
    """
    row, col = normalised(p)
    mu_r = checked_mu_r(rank, coherence, (row.size, col.size))
    of_row = _positive_sum("rows", row, mu_r)
    of_col = _positive_sum("columns", col, mu_r)
    scales = jnp.sqrt(of_col / row.size), jnp.sqrt(of_row / col.size)
    return Weights(root(row) * scales[0], root(col) * scales[1])


def _positive_sum(name: str, side: Array, mu_r: Array) -> Array:
    total = least_sum(side, mu_r)
    if concrete(total) == 0 and (known := concrete(side)) is not None:
        empty = np.flatnonzero(known == 0)
        raise ValueError(
            f"{len(empty):,} of {side.size:,} {name} were never sampled, such as "
            f"{', '.join(map(str, empty[:3]))}, so the theorem's weights are all zero. "
            "Draw more samples, drop those lines, or use jaxmc.smoothed_weights."
        )
    return jnp.where(total > 0, total, jnp.nan)
