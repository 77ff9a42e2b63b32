"""Random matrices, and what all samplers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float, norm, standard_normal
from jaxmc._numerics.checks import check_number, concrete, static_count, static_rank
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, observe
from jaxmc._observations.weights import Marginals, marginals, normalised

Distribution = Marginals | ArrayLike


class Sample(NamedTuple):
    """A sampling pattern, with what a weighting may be made from.

    Attributes:
        observed: True where a cell is revealed.
        true: The marginals of the distribution that was sampled.
        empirical: Their estimate, from draws with their repeats where there are any.
    """

    observed: Array
    true: Marginals
    empirical: Marginals

    def observe(self, matrix: ArrayLike) -> Observations:
        """The revealed cells of a matrix."""
        return observe(matrix, self.observed)


@core_settings
def power_law(shape: tuple[int, int], exponent: ArrayLike) -> Marginals:
    """Marginals with p_i ∝ i^−exponent on both sides; 0 is uniform.

    Example:
        >>> print(jaxmc.sampling.power_law((2, 3), 2.0).row)
        [0.8 0.2]
    """
    check_number("exponent", exponent)
    sides = (jnp.arange(1.0, static_count("Each side", n) + 1) for n in shape)
    return normalised(Marginals(*(side ** -as_float(exponent) for side in sides)))


@core_settings
def planted(
    key: Array,
    shape: tuple[int, int],
    rank: int,
    *,
    decay: ArrayLike = 0.0,
    noise: ArrayLike = 0.0,
) -> Array:
    """A product of two Gaussian factors, scaled to Frobenius norm 1.

    Args:
        decay: Row i of each factor is multiplied by i^−decay. Zero gives an
            incoherent matrix, and 1 a very coherent one.
        noise: The standard deviation of added Gaussian noise, relative to the root
            mean square entry. One key gives one signal, whatever the noise.

    Example:
        >>> matrix = jaxmc.sampling.planted(jax.random.key(0), (8, 6), 2)
        >>> int(jnp.linalg.matrix_rank(matrix)), round(float((matrix**2).sum()), 3)
        (2, 1.0)
    """
    rank = static_rank(rank, shape)
    check_number("decay", decay)
    check_number("noise", noise)
    *factor_keys, noise_key = jax.random.split(key, 3)
    left, right = (
        standard_normal(key, (side.size, rank)) * side[:, None]
        for key, side in zip(factor_keys, power_law(shape, decay), strict=True)
    )
    signal = left @ right.T
    signal /= norm(signal)
    if concrete(noise) == 0:
        return signal
    return signal + noise * standard_normal(noise_key, shape) / signal.size**0.5


def is_product(p: Distribution) -> bool:
    return isinstance(p, Marginals)


def marginals_of(p: Distribution) -> Marginals:
    return normalised(p) if isinstance(p, Marginals) else marginals(p)


def rounded(name: str, count: ArrayLike, limit: float) -> Array:
    # A Python integer may be too large for JAX's.
    count = float(count) if isinstance(count, int) else count
    check_number(name, count, at_most=limit)
    return jnp.round(as_float(count))
