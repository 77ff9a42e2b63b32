"""The paper's own weights."""

from jax.typing import ArrayLike

from jaxmc._numerics.arrays import root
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


def theorem_weights(
    p: Marginals, rank: ArrayLike, coherence: ArrayLike = 1.0
) -> Weights:
    """The weights (10) and (11): R_i = sqrt(p_i · s / n1), and C likewise.

    Here s is the sum of the ⌊n2 / (μ₀ r)⌋ least column marginals, for rank r and
    coherence μ₀. They are the empirical weights times a number, so they give the
    same exact solution.

    Example:
        >>> p = jaxmc.Marginals(jnp.full(4, 0.25), jnp.full(4, 0.25))
        >>> print(jaxmc.theory.theorem_weights(p, rank=4).row)
        [0.125 0.125 0.125 0.125]
    """
    row, col = normalised(p)
    mu_r = checked_mu_r(rank, coherence, (row.size, col.size))
    return Weights(
        root(row * least_sum(col, mu_r) / row.size),
        root(col * least_sum(row, mu_r) / col.size),
    )
