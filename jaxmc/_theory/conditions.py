"""The paper's sufficient conditions for exact recovery. L stands for log²(2n)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, magnitude
from jaxmc._numerics.checks import check_number, check_vector, concrete
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.dense import checked_matrix
from jaxmc._observations.weights import Marginals, Weights, normalised
from jaxmc._theory.leverage import checked_mu_r, least_sum, leverage_scores
from jaxmc._theory.samples import checked_levels


class Condition(NamedTuple):
    """How well a condition holds. Its theorem has an unknown constant c₀.

    Attributes:
        margin: The largest c₀ for which it holds. It is zero if some chance is below
            n⁻¹⁰, which the theorems exclude, and NaN for invalid traced input.
        probability: That of exact recovery, if the true c₀ is no larger:
            1 − 5 (2n)⁻¹⁰, times 1 − ε where the weights are learned.

    Example:
        >>> found = jaxmc.theory.unweighted_condition(jnp.ones((2, 2)), rank=1)
        >>> round(float(found.probability), 6)
        0.999995
    """

    margin: Array
    probability: Array


@core_settings
def leverage_condition(chances: ArrayLike, matrix: ArrayLike, rank: int) -> Condition:
    """(2), without weights: p_ij ≥ min(c₀ (μ_i + ν_j) r L / n, 1).

    Example:
        >>> half = jnp.full((8, 8), 0.5)
        >>> condition = jaxmc.theory.leverage_condition(half, half, 1)
        >>> round(float(condition.margin), 2)
        0.26
    """
    p, (mu, nu) = _checked(chances), leverage_scores(matrix, rank)
    if p.shape != (mu.size, nu.size):
        raise ValueError(f"The matrix must have the shape of chances, {p.shape}.")
    needed = (mu[:, None] + nu) * rank / min(p.shape)
    return _condition(p, jnp.where(p == 1, jnp.inf, p / needed))


@core_settings
def weighted_condition(
    chances: ArrayLike, weights: Weights, rank: ArrayLike, coherence: ArrayLike = 1.0
) -> Condition:
    """(4), for any weights: p_ij ≥ c₀ (R_i² / Σ R² + C_j² / Σ C²) L.

    Each sum is over the ⌊n / (μ₀ r)⌋ least weights.

    Example:
        >>> half, ones = jnp.full((8, 8), 0.5), jaxmc.uniform_weights((8, 8))
        >>> condition = jaxmc.theory.weighted_condition(half, ones, 1)
        >>> round(float(condition.margin), 2)
        0.26
    """
    p = _checked(chances)
    return _condition(p, p / _needed(p.shape, weights, rank, coherence))


@core_settings
def estimated_condition(
    chances: ArrayLike,
    estimate: Marginals,
    weights: Weights,
    rank: ArrayLike,
    coherence: ArrayLike = 1.0,
    *,
    alpha: ArrayLike = 0.5,
    eps: ArrayLike = 0.05,
) -> Condition:
    """(9): condition (4) with p̂_ij Σp / (1 + α)² in place of p_ij.

    ``estimate`` is p̂, from at least the one-sided `hoeffding_samples` draws.

    Example:
        >>> half, ones = jnp.full((8, 8), 0.5), jaxmc.uniform_weights((8, 8))
        >>> p = jaxmc.marginals(half)
        >>> condition = jaxmc.theory.estimated_condition(half, p, ones, 1)
        >>> round(float(condition.margin), 2)
        0.12
    """
    p, (row, col) = _checked(chances), normalised(estimate)
    if p.shape != (row.size, col.size):
        raise ValueError(f"The estimate must fit the shape of chances, {p.shape}.")
    inflation = jnp.where(checked_levels(alpha, eps, False), (1 + alpha) ** 2, jnp.nan)
    needed = inflation * _needed(p.shape, weights, rank, coherence)
    return _condition(p, jnp.outer(row, col) * p.sum() / needed, eps)


@core_settings
def learned_condition(
    chances: ArrayLike,
    rank: ArrayLike,
    coherence: ArrayLike = 1.0,
    *,
    alpha: ArrayLike = 0.5,
    eps: ArrayLike = 0.05,
) -> Condition:
    """(12) and (13), for `theorem_weights` from the two-sided `hoeffding_samples`.

    In each row and column, the ⌊n / (μ₀ r)⌋ least chances must add up to
    2 c₀ L (1 + α)² / (1 − α)². The theorem assumes that they have product form.

    Example:
        >>> half = jnp.full((8, 8), 0.5)
        >>> condition = jaxmc.theory.learned_condition(half, 1)
        >>> round(float(condition.margin), 3)
        0.029
    """
    p, valid = _checked(chances), checked_levels(alpha, eps, True)
    mu_r = checked_mu_r(rank, coherence, p.shape)
    inflation = jnp.where(valid, 2 * ((1 + alpha) / (1 - alpha)) ** 2, jnp.nan)
    sums = jnp.concatenate([least_sum(p, mu_r), least_sum(p.T, mu_r)])
    return _condition(p, sums / inflation, eps)


@core_settings
def unweighted_condition(
    chances: ArrayLike, rank: ArrayLike, coherence: ArrayLike = 1.0
) -> Condition:
    """(14), without weights: p_ij ≥ c₀ μ₀ r L / n.

    Example:
        >>> half = jnp.full((8, 8), 0.5)
        >>> condition = jaxmc.theory.unweighted_condition(half, 1)
        >>> round(float(condition.margin), 2)
        0.52
    """
    p = _checked(chances)
    return _condition(p, p * min(p.shape) / checked_mu_r(rank, coherence, p.shape))


def _checked(chances: ArrayLike) -> Array:
    p = checked_matrix(chances)
    check_vector("The chances", p.ravel())
    if concrete(p) is not None:
        check_number("The largest chance", p.max(), at_most=1)
    return p


def _needed(
    shape: tuple[int, ...], weights: Weights, rank: ArrayLike, coherence: ArrayLike
) -> Array:
    """The bracket of (4). It is inf where the least weights are all zero."""
    mu_r, shares = checked_mu_r(rank, coherence, shape), []
    for name, side, n in zip(("row", "column"), weights, shape, strict=True):
        check_vector(f"The {name} weights", side, n)
        squares = (as_float(side) / magnitude(as_float(side))) ** 2
        least = least_sum(squares, mu_r)
        shares.append(jnp.where(least == 0, jnp.inf, squares / least))
    return shares[0][:, None] + shares[1]


def _condition(p: Array, ratios: Array, eps: ArrayLike = 0.0) -> Condition:
    margin = ratios.min() / math.log(sum(p.shape)) ** 2
    margin = jnp.where(jnp.log(p.min()) >= -10 * math.log(min(p.shape)), margin, 0)
    valid = jnp.all((p >= 0) & (p <= 1))
    probability = (1 - 5 * float(sum(p.shape)) ** -10) * (1 - jnp.asarray(eps, p.dtype))
    return Condition(jnp.where(valid, margin, jnp.nan), probability)
