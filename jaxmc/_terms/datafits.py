"""Data fits: the convex loss f(x) of an estimate x of one observed value."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
from jax import Array

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.backend import either, xp
from jaxmc._numerics.checks import check_number, concrete, first
from jaxmc._numerics.programs import program
from jaxmc._numerics.pytrees import register_attributes
from jaxmc._numerics.settings import under_core_settings
from jaxmc._observations import Observations


class DataFit(abc.ABC):
    """The base of all losses. A loss of your own needs `value` and `conjugate`.

    The loss must be convex and differentiable in x, and never negative. Every method
    works cell by cell. A subclass is a pytree by itself: its attributes must be numbers
    or arrays, and they can be traced and differentiated.

    Example:
        >>> class Doubled(jaxmc.datafits.DataFit):
        ...     def value(self, x, data):
        ...         return (x - data) ** 2
        ...
        ...     def conjugate(self, slope, data):
        ...         return slope * data + slope**2 / 4
        >>> obs = jaxmc.observe(jnp.ones((2, 2)))
        >>> sol = jaxmc.solve_penalized(obs, 1.0, datafit=Doubled())
        >>> round(float(sol.predict(0, 0)), 2)
        0.75
    """

    # Whether the loss is ½(data − x)², for which solvers have exact steps.
    is_squared: ClassVar[bool] = False
    # What `accepts` asks for, as an error message puts it.
    domain: ClassVar[str] = "accepted by the data fit"
    # Whether it is written in `xp`. A subclass does not inherit this.
    suits_numpy: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        register_attributes(cls)
        cls.suits_numpy = vars(cls).get("suits_numpy", False)

    @abc.abstractmethod
    def value(self, x: Array, data: Array) -> Array:
        """The loss f(x)."""

    @abc.abstractmethod
    def conjugate(self, slope: Array, data: Array) -> Array:
        """The supremum over x of slope · x − f(x), from which the gap is made."""

    def derivative(self, x: Array, data: Array) -> Array:
        """f′(x); by default from automatic differentiation."""
        return jax.grad(lambda x: self.value(x, data).sum())(x)

    def curvature(self, x: Array, data: Array) -> Array:
        """f″(x); by default from automatic differentiation."""
        return jax.grad(lambda x: self.derivative(x, data).sum())(x)

    def mean(self, x: Array) -> Array:
        """The estimate on the scale of the data; by default x itself."""
        return x

    def accepts(self, data: Array) -> Array:
        """Whether the loss is defined for a value; by default it is for all."""
        return xp.ones(data.shape, bool)

    def _link(self, mean: Array) -> Array:
        """A finite x whose `mean` is near this one, to start from."""
        return mean

    def _model_curvature(self, x: Array, data: Array) -> Array:
        """For the length of a step. It is never zero, which asks for an endless one.

        A higher floor shortens steps where the loss is flat. A lower one backtracks.
        """
        return xp.maximum(self.curvature(x, data), 1e-3)

    def _open_end(self, data: Array) -> Array:
        """1 or −1 where the loss falls for ever as x rises or falls; otherwise 0."""
        return xp.zeros_like(data)

    def _moved(self, shift: Array, data: Array) -> tuple[Array, Array] | None:
        """A weight and data whose loss at x is this one at x + shift, if there are."""
        return None

    def _rounding_scale(self, data: Array) -> Array:
        """What joins |x| in the factor of the slope in the loss's rounding error."""
        return abs(data)

    def _relaxed(self, limit: Array, slope: Array, data: Array) -> tuple[Self, Array]:
        """A loss, and a weight for it that holds its curvature near ``limit``.

        On data less (1 / weight − 1) times ``slope``, it has that slope at the same x
        as this loss. By default the weight is 1, since that needs a special form.
        """
        return self, xp.ones_like(data)

    def _held_out_loss(self, x: Array, data: Array) -> Array:
        return self.value(x, data)

    def _held_out_slope(self, x: Array, data: Array) -> Array:
        return self.derivative(x, data)

    def _check(self) -> None:  # noqa: B027
        """Raise on bad concrete parameters."""

    def _is_valid(self) -> Array:
        return xp.array(True)

    def _standardise(self, centre: Array, unit: Array) -> tuple[Self, Array, Array]:
        """The fit for (data − centre) / unit, whose loss is this one over unit².

        It comes with the centre and unit that it accepts. By default the data stay.
        """
        return self, xp.zeros_like(centre), xp.ones_like(unit)


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Squared(DataFit):
    """½(m − x)², the default.

    Example:
        >>> float(jaxmc.datafits.Squared().value(1.0, 4.0))
        4.5
    """

    is_squared: ClassVar[bool] = True
    suits_numpy: ClassVar[bool] = True

    def value(self, x: Array, data: Array) -> Array:
        return (data - x) ** 2 / 2

    def conjugate(self, slope: Array, data: Array) -> Array:
        return slope * (data + slope / 2)

    def derivative(self, x: Array, data: Array) -> Array:
        return x - data

    def curvature(self, x: Array, data: Array) -> Array:
        return xp.ones_like(x)

    def _moved(self, shift: Array, data: Array) -> tuple[Array, Array]:
        return xp.ones_like(shift), data - shift

    def _relaxed(self, limit: Array, slope: Array, data: Array) -> tuple[Self, Array]:
        return self, xp.minimum(limit, 1)

    def _standardise(self, centre: Array, unit: Array) -> tuple[Self, Array, Array]:
        return self, centre, unit


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Huber(DataFit):
    """½(m − x)² within δ of m, and δ · |m − x| − δ²/2 beyond: for gross outliers.

    Example:
        >>> float(jaxmc.datafits.Huber(1.0).value(1.0, 4.0))
        2.5
    """

    delta: Any
    suits_numpy: ClassVar[bool] = True

    def value(self, x: Array, data: Array) -> Array:
        slope = self.derivative(x, data)
        return slope * (x - data - slope / 2)

    def conjugate(self, slope: Array, data: Array) -> Array:
        return xp.where(abs(slope) <= self.delta, slope * (data + slope / 2), xp.inf)

    def derivative(self, x: Array, data: Array) -> Array:
        return xp.clip(x - data, -self.delta, self.delta)

    def curvature(self, x: Array, data: Array) -> Array:
        return (abs(x - data) <= self.delta).astype(x.dtype)

    def _model_curvature(self, x: Array, data: Array) -> Array:
        """Beyond δ, that of a parabola with the same slope and its minimum at m."""
        return self.delta / xp.maximum(abs(x - data), self.delta)

    def _moved(self, shift: Array, data: Array) -> tuple[Array, Array]:
        return xp.ones_like(shift), data - shift

    def _relaxed(self, limit: Array, slope: Array, data: Array) -> tuple[Self, Array]:
        weight = xp.minimum(limit, 1)
        return dataclasses.replace(self, delta=self.delta / weight), weight

    def _held_out_loss(self, x: Array, data: Array) -> Array:
        """The loss itself would always favour a smaller δ."""
        return abs(x - data)

    def _held_out_slope(self, x: Array, data: Array) -> Array:
        return xp.sign(x - data)

    def _check(self) -> None:
        check_number("Huber's delta", self.delta, positive=True)

    def _is_valid(self) -> Array:
        return self.delta > 0

    def _standardise(self, centre: Array, unit: Array) -> tuple[Self, Array, Array]:
        return dataclasses.replace(self, delta=self.delta / unit), centre, unit


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Logistic(DataFit):
    """log(1 + eˣ) − m · x, for values from 0 to 1. The estimate x is a logit.

    Example:
        >>> float(jaxmc.datafits.Logistic().mean(0.0))
        0.5
    """

    domain: ClassVar[str] = "between 0 and 1 for the logistic loss"
    suits_numpy: ClassVar[bool] = True

    def value(self, x: Array, data: Array) -> Array:
        return data * _softplus(-x) + (1 - data) * _softplus(x)

    def conjugate(self, slope: Array, data: Array) -> Array:
        p, q = data + slope, (1 - data) - slope
        # The larger one has lost the digits that its logarithm needs.
        small = xp.minimum(p, q)
        entropy = _entropy_term(small) + (1 - small) * xp.log1p(-small)
        return xp.where(small >= 0, entropy, xp.inf)

    def derivative(self, x: Array, data: Array) -> Array:
        return (1 - data) * _sigmoid(x) - data * _sigmoid(-x)

    def curvature(self, x: Array, data: Array) -> Array:
        return _sigmoid(x) * _sigmoid(-x)

    def mean(self, x: Array) -> Array:
        return _sigmoid(x)

    def accepts(self, data: Array) -> Array:
        return (data >= 0) & (data <= 1)

    def _link(self, mean: Array) -> Array:
        return xp.clip(xp.log(mean / (1 - mean)), -_MAX_START, _MAX_START)

    def _model_curvature(self, x: Array, data: Array) -> Array:
        return _curvature_of_short_steps(self, x, data)

    def _open_end(self, data: Array) -> Array:
        return xp.where(data * (1 - data) == 0, 2 * data - 1, 0)

    def _relaxed(self, limit: Array, slope: Array, data: Array) -> tuple[Self, Array]:
        return self, _weight_within_domain(limit, slope, data * (1 - data))


@under_core_settings
@dataclasses.dataclass(frozen=True)
class Poisson(DataFit):
    """eˣ − m · x + m · log m − m, for counts. The estimate x is the log of a rate.

    Example:
        >>> float(jaxmc.datafits.Poisson().mean(0.0))
        1.0
    """

    domain: ClassVar[str] = "counts, which are not negative, for the Poisson loss"
    suits_numpy: ClassVar[bool] = True

    # Near m both are written around log m, lest their terms cancel their digits.
    def value(self, x: Array, data: Array) -> Array:
        excess = x - xp.log(xp.where(data > 0, data, 1))
        is_near = (data > 0) & (excess < 1)
        small = xp.where(is_near, excess, 0)
        direct = xp.exp(x) - data * (excess + 1)
        return xp.where(is_near, data * (xp.expm1(small) - small), direct)

    def conjugate(self, slope: Array, data: Array) -> Array:
        rate, is_near = data + slope, abs(slope) < data
        base = xp.where(is_near, data, 1)
        around = rate * xp.log1p(xp.where(is_near, slope / base, 0)) + slope * xp.log(
            base
        )
        direct = _entropy_term(rate) - _entropy_term(data)
        return xp.where(rate >= 0, xp.where(is_near, around, direct) - slope, xp.inf)

    def derivative(self, x: Array, data: Array) -> Array:
        return xp.exp(x) - data

    def curvature(self, x: Array, data: Array) -> Array:
        return xp.exp(x)

    def mean(self, x: Array) -> Array:
        return xp.exp(x)

    def accepts(self, data: Array) -> Array:
        return data >= 0

    def _link(self, mean: Array) -> Array:
        return xp.maximum(xp.log(mean), -_MAX_START)

    def _model_curvature(self, x: Array, data: Array) -> Array:
        return _curvature_of_short_steps(self, x, data)

    def _open_end(self, data: Array) -> Array:
        return xp.where(data == 0, -1, 0)

    def _moved(self, shift: Array, data: Array) -> tuple[Array, Array]:
        return xp.exp(shift), data / xp.exp(shift)

    def _rounding_scale(self, data: Array) -> Array:
        return xp.minimum(data, 1)

    def _relaxed(self, limit: Array, slope: Array, data: Array) -> tuple[Self, Array]:
        return self, _weight_within_domain(limit, slope, data)


# Data that are all 0, or all 1, have their optimum at infinity. This keeps the start
# finite; a lower limit would start rare events further from their rate.
_MAX_START = 20
# Of a cell's own Newton step in a logit or a logarithm. A longer one needs fewer steps
# from afar, and backtracks more.
_MAX_NEWTON_STEP = 4


_sigmoid = either(jax.nn.sigmoid, lambda x: 1 / (1 + xp.exp(-x)))
_softplus = either(
    jax.nn.softplus, lambda x: xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))
)


def _entropy_term(x: Array) -> Array:
    """x log x, which is zero at zero."""
    return x * xp.log(xp.where(x == 0, 1, x))


def _curvature_of_short_steps(datafit: DataFit, x: Array, data: Array) -> Array:
    least = abs(datafit.derivative(x, data)) / _MAX_NEWTON_STEP
    return xp.maximum(datafit.curvature(x, data), least + xp.finfo(x.dtype).eps ** 2)


def _weight_within_domain(limit: Array, slope: Array, curvature: Array) -> Array:
    """Given the curvature at the minimum, below which the data have room to move."""
    allowed = xp.maximum(limit, 2 * abs(slope))
    return xp.where(allowed < curvature, allowed / curvature, 1)


@program(is_small=True)
def _refused(datafit: DataFit, obs: Observations) -> Array:
    return obs.observed & ~datafit.accepts(obs.values)


def checked_datafit(datafit: Any, obs: Observations) -> DataFit:
    """In the dtype of ``obs``. Concrete values that it does not accept raise."""
    if datafit is None:
        return Squared()
    if not isinstance(datafit, DataFit):
        raise TypeError(
            "datafit must be an instance such as jaxmc.datafits.Huber(1.0), or of your "
            f"own subclass of jaxmc.datafits.DataFit, but is {datafit!r}."
        )
    datafit._check()
    if type(datafit).accepts is not DataFit.accepts:
        refused = concrete(_refused(datafit, obs))
        if refused is not None and refused.any():
            raise ValueError(
                f"The values must be {datafit.domain}, but "
                f"{obs.describe(first(refused))} is {obs.values[first(refused)]:g} "
                f"({refused.sum()} in all). Correct it, or choose another loss."
            )
    return jax.tree.map(lambda x: as_float(x).astype(obs.values.dtype), datafit)
