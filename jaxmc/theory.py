"""Formulas from Jo, *Learning Parameters for Weighted Matrix Completion*."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._arrays import root
from jaxmc._checks import check_number
from jaxmc._weights import Marginals, Weights, normalised

__all__ = ["hoeffding_samples", "paper_smoothed_weights", "theorem_weights"]


def hoeffding_samples(
    p: Marginals, alpha: ArrayLike, eps: ArrayLike, two_sided: bool = False
) -> Array:
    """m = log(k/ε) / (2 (α p_min)²) draws, rounded up, as a float.

    After that many, with probability 1 − ε, no empirical marginal exceeds 1 + α
    times the true one (k = n1 + n2), or differs from it by a share above α < 1
    (``two_sided``; k is twice that). It is inf if a marginal is zero, and NaN for
    traced arguments out of range.

    Example:
        >>> p = jaxmc.Marginals(jnp.full(10, 0.1), jnp.full(10, 0.1))
        >>> float(jaxmc.hoeffding_samples(p, 0.5, 0.05))
        1199.0
    """
    check_number("alpha", alpha, positive=True)
    check_number("eps", eps, positive=True, at_most=1)
    if two_sided:
        check_number("1 − alpha, in a two-sided bound,", 1 - alpha, positive=True)
    both = jnp.concatenate(normalised(p))
    share, chance = jnp.asarray(alpha, both.dtype), jnp.asarray(eps, both.dtype)
    events = both.size * (2.0 if two_sided else 1.0)
    slack = share * both.min()
    samples = jnp.ceil((jnp.log(events) - jnp.log(chance)) / 2 / slack / slack)
    valid = (share > 0) & (share < (1 if two_sided else jnp.inf))
    return jnp.where(valid & (chance > 0) & (chance <= 1), samples, jnp.nan)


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
    check_number("rank", rank, positive=True)
    check_number("coherence", coherence, positive=True)
    spread = jnp.multiply(rank, coherence)
    check_number("rank · coherence", spread, at_most=min(row.size, col.size))

    def least_mass(side: Array) -> Array:
        least = jnp.arange(1, side.size + 1) * spread <= side.size
        return jnp.sum(jnp.sort(side), where=least)

    return Weights(
        root(row * least_mass(col) / row.size), root(col * least_mass(row) / col.size)
    )
