"""How many draws it takes to learn the marginals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.checks import check_number
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import Marginals, normalised
from jaxmc._theory.leverage import checked_mu_r, least_sum


class Plan(NamedTuple):
    """What `plan` finds.

    Attributes:
        hoeffding, chernoff: The stage-one draws that suffice, by each two-sided bound.
        relaxation: Condition (14) asks for this many times the observations of (12)
            and (13), constants apart. It is 1 for uniform sampling.
        price: (1 + α)² / (1 − α)², by which learning the weights eats into that.

    Example:
        >>> p = jaxmc.sampling.power_law((10, 10), 0.0)
        >>> float(jaxmc.theory.plan(p, rank=1).price)
        9.0
    """

    hoeffding: Array
    chernoff: Array
    relaxation: Array
    price: Array


@core_settings
def plan(
    p: Marginals,
    rank: ArrayLike,
    *,
    coherence: ArrayLike = 1.0,
    alpha: ArrayLike = 0.5,
    eps: ArrayLike = 0.05,
) -> Plan:
    """The stage-one draws that Theorem 2.5 needs, and what its weights gain.

    The relaxation is μ₀ r / min(n1, n2) times the smaller, over both sides, of the
    sum of the ⌊n / (μ₀ r)⌋ least marginals divided by the least one.

    Example:
        >>> p = jaxmc.sampling.power_law((500, 500), 1.2)
        >>> found = jaxmc.theory.plan(p, rank=5)
        >>> print(f"{found.hoeffding:.1e} {found.chernoff:.1e} {found.relaxation:.2f}")
        1.1e+09 7.6e+05 1.14
    """
    row, col = normalised(p)
    mu_r = checked_mu_r(rank, coherence, (row.size, col.size))
    ratio = jnp.minimum(*(least_sum(side, mu_r) / side.min() for side in (row, col)))
    return Plan(
        hoeffding_samples(p, alpha, eps, two_sided=True),
        chernoff_samples(p, alpha, eps, two_sided=True),
        ratio * mu_r / min(row.size, col.size),
        jnp.square(jnp.add(1, alpha) / jnp.subtract(1, alpha)),
    )


@core_settings
def hoeffding_samples(
    p: Marginals, alpha: ArrayLike, eps: ArrayLike, two_sided: bool = False
) -> Array:
    """m = log(k/ε) / (2 (α p_min)²) draws, rounded up, as a float: Lemmas 2.2 and 2.3.

    After that many, with probability 1 − ε, no empirical marginal exceeds 1 + α
    times the true one (k = n1 + n2), or differs from it by a share above α < 1
    (``two_sided``; k is twice that). It is inf if a marginal is zero, and NaN for
    traced arguments out of range. Its derivative is that of the bound before rounding.

    Example:
        >>> p = jaxmc.Marginals(jnp.full(10, 0.1), jnp.full(10, 0.1))
        >>> float(jaxmc.hoeffding_samples(p, 0.5, 0.05))
        1199.0
    """
    error, p_min, logarithm = _terms(p, alpha, eps, two_sided)
    return _rounded_up(logarithm / 2 / (error * p_min) / (error * p_min))


@core_settings
def chernoff_samples(
    p: Marginals, alpha: ArrayLike, eps: ArrayLike, two_sided: bool = False
) -> Array:
    """m = (2 + α) log(k/ε) / (α² p_min): the promise of `hoeffding_samples`, for less.

    Example:
        >>> p = jaxmc.Marginals(jnp.full(10, 0.1), jnp.full(10, 0.1))
        >>> float(jaxmc.theory.chernoff_samples(p, 0.5, 0.05))
        600.0
    """
    error, p_min, logarithm = _terms(p, alpha, eps, two_sided)
    return _rounded_up((2 + error) * logarithm / error / (error * p_min))


def checked_levels(alpha: ArrayLike, eps: ArrayLike, two_sided: bool) -> Array:
    """Whether α and ε are in range. Concrete ones that are not raise."""
    check_number("alpha", alpha, positive=True)
    check_number("eps", eps, positive=True, at_most=1)
    if two_sided:
        check_number("1 − alpha, in a two-sided bound,", 1 - alpha, positive=True)
    error, probability = jnp.asarray(alpha), jnp.asarray(eps)
    valid = (error > 0) & (error < (1 if two_sided else jnp.inf))
    return valid & (probability > 0) & (probability <= 1)


def _rounded_up(bound: Array) -> Array:
    """The ceiling of a bound, with the derivatives of the bound itself."""
    constant = jax.lax.stop_gradient(bound)
    return jnp.ceil(constant) + jnp.where(jnp.isinf(constant), 0, bound - constant)


def _terms(
    p: Marginals, alpha: ArrayLike, eps: ArrayLike, two_sided: bool
) -> tuple[Array, Array, Array]:
    """α, p_min and log(k/ε)."""
    valid = checked_levels(alpha, eps, two_sided)
    both = jnp.concatenate(normalised(p))
    error, probability = jnp.asarray(alpha, both.dtype), jnp.asarray(eps, both.dtype)
    logarithm = jnp.log(both.size * (2.0 if two_sided else 1.0)) - jnp.log(probability)
    return error, both.min(), jnp.where(valid, logarithm, jnp.nan)
