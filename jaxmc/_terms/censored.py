"""The loss for values below a detection limit."""

import dataclasses
import math
from typing import ClassVar, Self

import jax
from jax import Array

from jaxmc._numerics.backend import either, xp
from jaxmc._numerics.checks import check_number, check_real
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.settings import under_core_settings
from jaxmc._terms.datafits import DataFit

# From this many standard deviations the normal tail comes from a continued fraction,
# and these terms give it all of float64's digits.
_FAR, _TERMS = 5.0, 28
# For the conjugate, whose error is the square of that in its argument.
_NEWTON_STEPS = 5
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Censored(DataFit):
    """½(m − x)², but a value at or below ``limit`` stands for any value below it.

    Such a cell costs −σ² log Φ((limit − x)/σ), where Φ is the normal distribution
    function and ``sigma`` is the noise's standard deviation. This is the Tobit model.

    Example:
        >>> loss = jaxmc.datafits.Censored(limit=1.0, sigma=0.1)
        >>> print(loss.value(jnp.array([0.0, 0.0]), jnp.array([1.0, 3.0])).round(3))
        [0.  4.5]
    """

    limit: Array | float
    sigma: Array | float
    suits_numpy: ClassVar[bool] = True

    def value(self, x: Array, data: Array) -> Array:
        tail = self.sigma**2 * _tail(self._score(x))[0]
        return xp.where(data <= self.limit, tail, (data - x) ** 2 / 2)

    def derivative(self, x: Array, data: Array) -> Array:
        hazard = self.sigma * _tail(self._score(x))[1]
        return xp.where(data <= self.limit, hazard, x - data)

    def curvature(self, x: Array, data: Array) -> Array:
        _, hazard, excess = _tail(self._score(x))
        return xp.where(data <= self.limit, hazard * excess, 1)

    def conjugate(self, slope: Array, data: Array) -> Array:
        z = _inverse_hazard(xp.where(slope > 0, slope / self.sigma, 1))
        inside = slope * (self.limit + self.sigma * z) - self.sigma**2 * _tail(z)[0]
        tail = xp.where(slope > 0, inside, xp.where(slope == 0, 0, xp.inf))
        return xp.where(data <= self.limit, tail, slope * (data + slope / 2))

    def _score(self, x: Array) -> Array:
        return (x - self.limit) / self.sigma

    def _open_end(self, data: Array) -> Array:
        return xp.where(data <= self.limit, -1, 0)

    def _rounding_scale(self, data: Array) -> Array:
        return abs(xp.maximum(data, self.limit))

    def _check(self) -> None:
        check_real("The censored loss's limit", self.limit)
        check_number("The censored loss's sigma", self.sigma, positive=True)

    def _is_valid(self) -> Array:
        return xp.asarray(self.sigma > 0)

    def _standardise(self, centre: Array, unit: Array) -> tuple[Self, Array, Array]:
        """Centring could round a value just above the limit onto it."""
        scaled = dataclasses.replace(
            self, limit=self.limit / unit, sigma=self.sigma / unit
        )
        return scaled, xp.zeros_like(centre), unit


def _numpy_erfc(x: Array) -> Array:
    from scipy.special import erfc  # slow to load, for a small first solve

    return erfc(x)


_erfc = either(jax.lax.erfc, _numpy_erfc)


def _tail(z: Array) -> tuple[Array, Array, Array]:
    """Return −log Φ(−z), its derivative h, which is the normal hazard, and h − z."""
    is_far = z > _FAR
    near, far = xp.where(is_far, 0, z), xp.where(is_far, z, _FAR)
    excess = xp.zeros_like(far)
    for k in range(_TERMS, 0, -1):
        excess = k / (far + excess)
    # Of the two tails the smaller keeps its digits.
    is_above = near > 0
    smaller = _erfc(xp.where(is_above, near, -near) / math.sqrt(2)) / 2
    value = -xp.where(is_above, xp.log(xp.where(is_above, smaller, 1)), 0)
    value = value - xp.where(is_above, 0, xp.log1p(-smaller))
    hazard = xp.exp(value - near**2 / 2 - _LOG_ROOT_TWO_PI)
    far_value = far**2 / 2 + _LOG_ROOT_TWO_PI + xp.log(far + excess)
    return (
        xp.where(is_far, far_value, value),
        xp.where(is_far, far + excess, hazard),
        xp.where(is_far, excess, hazard - near),
    )


def _inverse_hazard(hazard: Array) -> Array:
    """Return the z that has this hazard, by Newton steps on its concave logarithm."""
    hazard = xp.maximum(hazard, xp.finfo(hazard.dtype).tiny ** 0.5)
    below = -xp.sqrt(xp.maximum(-2 * (xp.log(hazard) + _LOG_ROOT_TWO_PI), 0))

    def step(_: Array, z: Array) -> Array:
        _, found, excess = _tail(z)
        return z + xp.log(hazard / found) / excess

    start = xp.where(hazard < 0.35, below, hazard - 0.64 / xp.maximum(hazard, 0.35))
    return fori_loop(0, _NEWTON_STEPS, step, start)
