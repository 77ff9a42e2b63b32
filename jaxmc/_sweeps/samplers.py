"""The built-in samplers. Each has a budget of ``rate`` draws for each cell."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxmc import sampling
from jaxmc._observations.weights import Marginals, marginals, normalised
from jaxmc._theory.leverage import leverage_scores
from jaxmc.sampling import Measurements, Sample
from jaxmc.sampling._draws import more_counts
from jaxmc.sampling._leveraged import without_replacement


def with_replacement(
    key: Array, matrix: Array, rank: int, rate: Array, exponent: Array
) -> Sample:
    return draw_more(key, jnp.zeros(matrix.shape, jnp.int32), rate, exponent)[1]


def draw_more(
    key: Array, earlier: Array, rate: Array, exponent: Array
) -> tuple[Array, Sample]:
    """Add draws to the counts of a lower rate. Return the counts and the sample."""
    p = _power_law(earlier, exponent)
    counts = more_counts(key, p, rate * earlier.size, earlier)
    return counts, Sample(counts > 0, normalised(p), marginals(counts))


def bernoulli(
    key: Array, matrix: Array, rank: int, rate: Array, exponent: Array
) -> Sample:
    return sampling.bernoulli(key, _power_law(matrix, exponent), rate * matrix.size)


def two_stage(
    key: Array,
    matrix: Array,
    rank: int,
    rate: Array,
    exponent: Array,
    draws: float = 1e6,
) -> Sample:
    p = _power_law(matrix, exponent)
    return sampling.two_stage(key, p, draws, rate * matrix.size)


def uniform(
    key: Array, matrix: Array, rank: int, rate: Array, exponent: Array
) -> Sample:
    return _distinct(key, jnp.ones_like(matrix), rate)


def leveraged(
    key: Array,
    matrix: Array,
    rank: int,
    rate: Array,
    exponent: Array,
    uniform_share: float = 2 / 3,
) -> Sample:
    budget = rate * matrix.size
    return sampling.leveraged(key, matrix, rank, budget, uniform_share=uniform_share)


def true_leverage(
    key: Array, matrix: Array, rank: int, rate: Array, exponent: Array
) -> Sample:
    mu, nu = leverage_scores(matrix, rank)
    return _distinct(key, mu[:, None] + nu, rate)


def blocks(
    key: Array, matrix: Array, rank: int, rate: Array, exponent: Array, block: int = 5
) -> Sample:
    shape = matrix.shape[0], matrix.shape[1]
    return sampling.blocks(key, shape, jnp.minimum(rate, 1), block)


def gaussian(
    key: Array, matrix: Array, rank: int, rate: Array, exponent: Array
) -> Measurements:
    shape = matrix.shape[0], matrix.shape[1]
    return sampling.gaussian(key, shape, jnp.minimum(rate, 1))


def _power_law(matrix: Array, exponent: Array) -> Marginals:
    return sampling.power_law((matrix.shape[0], matrix.shape[1]), exponent)


def _distinct(key: Array, chances: Array, rate: Array) -> Sample:
    observed = without_replacement(key, chances, jnp.round(rate * chances.size))
    return Sample(observed, marginals(chances), marginals(observed))


SAMPLERS: dict[str, Callable[..., Sample | Measurements]] = {
    "with-replacement": with_replacement,
    "bernoulli": bernoulli,
    "two-stage": two_stage,
    "uniform": uniform,
    "leveraged": leveraged,
    "true-leverage": true_leverage,
    "blocks": blocks,
    "gaussian": gaussian,
}
WITH_EXPONENT = {"with-replacement", "bernoulli", "two-stage"}
DEFAULT_EXPONENT = 1.2
