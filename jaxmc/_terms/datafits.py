"""Data fits: the convex loss f(x) of an estimate x of one observed value."""

import abc
import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.pytrees import pytree


class DataFit(abc.ABC):
    """A pytree whose methods work cell by cell. The least value of the loss is zero."""

    # Whether the loss is ½(data − x)², for which solvers have exact steps.
    is_squared: ClassVar[bool] = False

    @abc.abstractmethod
    def value(self, x: Array, data: Array) -> Array: ...

    @abc.abstractmethod
    def conjugate(self, slope: Array, data: Array) -> Array:
        """The supremum over x of slope · x − f(x); infinite where there is none."""

    def derivative(self, x: Array, data: Array) -> Array:
        return jax.grad(lambda x: self.value(x, data).sum())(x)

    def curvature(self, x: Array, data: Array) -> Array:
        return jax.grad(lambda x: self.derivative(x, data).sum())(x)

    def standardise(self, centre: Array, unit: Array) -> tuple[Self, Array, Array]:
        """The fit for (data − centre) / unit, whose loss is this one over unit².

        It comes with the centre and unit that it accepts. By default the data stay.
        """
        return self, jnp.zeros_like(centre), jnp.ones_like(unit)


@pytree
@dataclasses.dataclass(frozen=True)
class Squared(DataFit):
    is_squared: ClassVar[bool] = True

    def value(self, x: Array, data: Array) -> Array:
        return (data - x) ** 2 / 2

    def conjugate(self, slope: Array, data: Array) -> Array:
        return slope * (data + slope / 2)

    def derivative(self, x: Array, data: Array) -> Array:
        return x - data

    def curvature(self, x: Array, data: Array) -> Array:
        return jnp.ones_like(x)

    def standardise(self, centre: Array, unit: Array) -> tuple[Self, Array, Array]:
        return self, centre, unit
