"""What sets the problems apart: how each joins the loss and the penalty.

The loss is the sum of the data fit over the cells, plus the offsets' penalty. Each
problem has the optimum of the penalized one at some λ, its ``plain_lam``. There the
residual is plain_lam · y, for a multiplier y of dual norm at most 1. It is 0 for the
exact problem. The bounded and the scaled one find it as they go.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

from jax import Array

from jaxmc._numerics.arrays import divide, root
from jaxmc._numerics.backend import xp
from jaxmc._numerics.pytrees import pytree
from jaxmc._observations import Layout


class PrimalSizes(NamedTuple):
    n_observed: Array  # q
    data_norm: Array  # ‖M‖ on the observed cells
    residual_norm: Array  # ‖r‖
    loss: Array
    nuclear: Array  # ‖RXC‖*
    residual_nuclear: Array  # a bound on ‖RrC‖*, for a constrained problem

    @property
    def misfit(self) -> Array:
        """For squares, the root of ‖r‖² plus the offsets' penalty."""
        return root(2 * self.loss)


class DualSizes(NamedTuple):
    """Of a multiplier y whose dual norm is at most 1."""

    inner: Array  # ⟨y, M⟩
    length: Array  # ‖y‖, in the norm dual to the misfit
    conjugate: Callable[[Array], Array]  # that of the loss at −c · y, given c
    norm: Array  # what the multiplier was divided by to get y


class Gap(NamedTuple):
    relative: Array
    dual_scale: Array  # takes y to the feasible point of the problem as documented


class Sensitivity(NamedTuple):
    """How a solver's next multiplier depends on plain_lam."""

    n_observed: Array
    length: Array
    decay: Array  # −d log(length) / d plain_lam


class Objective(abc.ABC):
    """A pytree whose leaves are its parameters, none of them negative."""

    @abc.abstractmethod
    def rescaled(self, data: Array, weights: Array) -> Self:
        """For data and weights that have been divided by these units."""

    @abc.abstractmethod
    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        """The units of the objective and of the dual point."""

    @abc.abstractmethod
    def gap(self, primal: PrimalSizes, dual: DualSizes) -> Gap: ...

    @abc.abstractmethod
    def first_lam(self, primal: PrimalSizes, length: Array) -> Array:
        """A guess at plain_lam, given also the length of a multiplier."""

    def value(self, primal: PrimalSizes) -> Array:
        return primal.nuclear

    def penalty_share(self, primal: PrimalSizes) -> Array:
        return xp.ones_like(primal.nuclear)

    def is_feasible(self, primal: PrimalSizes) -> Array:
        return primal.misfit == 0

    def next_lam(self, plain_lam: Array, y: Sensitivity) -> Array:
        return plain_lam

    def residual_lam(self, primal: PrimalSizes, plain_lam: Array) -> Array:
        """What to divide r by to get a multiplier; zero to take the solver's own."""
        return xp.zeros_like(plain_lam)

    def sigma(self, primal: PrimalSizes, plain_lam: Array) -> Array:
        return primal.residual_norm / xp.sqrt(primal.n_observed)

    def smooth_sigma(self, primal: PrimalSizes) -> Array:
        """`sigma` wherever that has a derivative."""
        return self.sigma(primal, xp.ones_like(primal.loss))

    def is_differentiable(self, sigma: Array) -> Array:
        """Whether the optimum may be smooth in the problem, given its σ̂."""
        return xp.array(True)

    def relative_gap(self, primal: PrimalSizes, lower: Array) -> Array:
        """Return the gap of a point, given a lower bound on the optimum."""
        upper = self.value(primal)
        return divide(upper - lower, upper)

    # An objective with outliers overrides the last four.

    def limited(self, y: Array, unit: Array | int = 1) -> Array:
        """Return a multiplier, which is ``y * unit``, within each cell's limit."""
        return y

    def first_residual(self, residual: Array) -> Array:
        """Return the residual from which a cold start takes its size and directions."""
        return residual

    def cleaned(
        self, obs: Layout, estimate: Array, y: Array, plain_lam: Array
    ) -> Layout:
        """Return the observations less the outliers that a multiplier marks."""
        return obs

    def cost(self, outliers: Array) -> Array:
        """Return what outliers add to the `value` for the cleaned data."""
        return xp.zeros((), outliers.dtype)

    # Whether the residual is bounded, rather than charged for.
    is_constrained: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Exact(Objective):
    def rescaled(self, data: Array, weights: Array) -> Self:
        return self

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data * weights, weights

    def first_lam(self, primal: PrimalSizes, length: Array) -> Array:
        return xp.zeros_like(length)

    def smooth_sigma(self, primal: PrimalSizes) -> Array:
        return xp.zeros_like(primal.loss)

    def gap(self, primal: PrimalSizes, dual: DualSizes) -> Gap:
        return Bounded(xp.zeros_like(primal.loss)).gap(primal, dual)

    def relative_gap(self, primal: PrimalSizes, lower: Array) -> Array:
        return Bounded(xp.zeros_like(primal.loss)).relative_gap(primal, lower)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Bounded(Objective):
    delta: Array

    def rescaled(self, data: Array, weights: Array) -> Self:
        return dataclasses.replace(self, delta=self.delta / data)

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data * weights, weights

    def first_lam(self, primal: PrimalSizes, length: Array) -> Array:
        return divide(xp.minimum(self.delta, primal.data_norm), length)

    def is_feasible(self, primal: PrimalSizes) -> Array:
        return primal.misfit <= self.delta

    def is_differentiable(self, sigma: Array) -> Array:
        return self.delta > 0

    def next_lam(self, plain_lam: Array, y: Sensitivity) -> Array:
        """A Newton step on 1 / ‖r‖ = 1 / δ, which is nearly linear in 1 / plain_lam."""
        excess = divide(plain_lam * y.length, self.delta) - 1
        growth = xp.maximum(1 - plain_lam * y.decay, 1e-3)
        return plain_lam / xp.maximum(1 + excess / growth, 0.25)

    def gap(self, primal: PrimalSizes, dual: DualSizes) -> Gap:
        value = dual.inner - self.delta * dual.length
        return Gap(self.relative_gap(primal, value), (value > 0).astype(value.dtype))

    def relative_gap(self, primal: PrimalSizes, lower: Array) -> Array:
        # X may be infeasible. Adding this share of the residual makes it feasible.
        excess = xp.maximum(primal.misfit - self.delta, 0)
        upper = primal.nuclear + divide(excess, primal.misfit) * primal.residual_nuclear
        gap = divide(upper - xp.clip(lower, 0, primal.nuclear), upper)
        return xp.maximum(gap, divide(excess, primal.data_norm))


@dataclasses.dataclass(frozen=True, eq=False)
class Unconstrained(Objective):
    """A rising function of the loss, plus λ‖RXC‖*."""

    lam: Array
    is_constrained: ClassVar[bool] = False

    @abc.abstractmethod
    def data_term(self, loss: Array, count: Array) -> Array: ...

    @abc.abstractmethod
    def plain_lam(self, loss: Array, count: Array, smoothing: Array | float) -> Array:
        """λ over the slope of the data term in the loss.

        With ``smoothing``, that of the data term's Moreau envelope: it is larger by
        that much, once the envelope's proximal step has been taken off the residual.
        """

    def lam_slope(self, loss: Array, count: Array) -> Array | None:
        """The derivative of `plain_lam` in the loss, or None where that is zero."""
        return None

    def is_differentiable(self, sigma: Array) -> Array:
        return self.lam > 0

    def penalty_share(self, primal: PrimalSizes) -> Array:
        return divide(self.lam * primal.nuclear, self.value(primal))

    def is_feasible(self, primal: PrimalSizes) -> Array:
        return xp.array(True)

    def value(self, primal: PrimalSizes) -> Array:
        return (
            self.data_term(primal.loss, primal.n_observed) + self.lam * primal.nuclear
        )

    def first_lam(self, primal: PrimalSizes, length: Array) -> Array:
        return self.plain_lam(primal.loss, primal.n_observed, 0)

    def residual_lam(self, primal: PrimalSizes, plain_lam: Array) -> Array:
        return xp.where(
            plain_lam > 0, self.plain_lam(primal.loss, primal.n_observed, 0), 0
        )

    def relative_gap(self, primal: PrimalSizes, lower: Array) -> Array:
        """At λ = 0 the optimum is zero, so the relative residual stands in."""
        unpenalised = divide(primal.misfit, primal.data_norm)
        return xp.where(self.lam > 0, super().relative_gap(primal, lower), unpenalised)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Penalized(Unconstrained):
    def rescaled(self, data: Array, weights: Array) -> Self:
        return dataclasses.replace(self, lam=_finite(self.lam / data * weights))

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data * data, data

    def data_term(self, loss: Array, count: Array) -> Array:
        return loss

    def plain_lam(self, loss: Array, count: Array, smoothing: Array | float) -> Array:
        return self.lam + smoothing

    def gap(self, primal: PrimalSizes, dual: DualSizes) -> Gap:
        return Gap(self.relative_gap(primal, -dual.conjugate(self.lam)), self.lam)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class FixedRank(Penalized):
    """For the derivative of `solve_rank`: λ is 0, and the width limits the rank."""

    def is_differentiable(self, sigma: Array) -> Array:
        return xp.array(True)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Scaled(Unconstrained):
    def rescaled(self, data: Array, weights: Array) -> Self:
        return dataclasses.replace(self, lam=_finite(self.lam * weights))

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data, xp.ones_like(data)

    def data_term(self, loss: Array, count: Array) -> Array:
        return 2 * root(2 * loss / count)

    def plain_lam(self, loss: Array, count: Array, smoothing: Array | float) -> Array:
        return xp.maximum(self.lam * root(count * loss / 2), smoothing)

    def lam_slope(self, loss: Array, count: Array) -> Array:
        return divide(self.plain_lam(loss, count, 0), 2 * loss)

    def next_lam(self, plain_lam: Array, y: Sensitivity) -> Array:
        """A Newton step on 1 / ‖y‖ = λ √q / 2. It ends at zero when σ̂ collapses."""
        excess = y.length * self.lam * xp.sqrt(y.n_observed) / 2 - 1
        return xp.maximum(plain_lam + divide(excess, y.decay), 0)

    def is_differentiable(self, sigma: Array) -> Array:
        return (self.lam > 0) & (sigma > 0)

    def sigma(self, primal: PrimalSizes, plain_lam: Array) -> Array:
        return xp.where(plain_lam > 0, primal.misfit, 0) / xp.sqrt(primal.n_observed)

    def gap(self, primal: PrimalSizes, dual: DualSizes) -> Gap:
        scale = xp.minimum(self.lam, 2 / (xp.sqrt(primal.n_observed) * dual.length))
        return Gap(self.relative_gap(primal, scale * dual.inner), scale)


def _finite(lam: Array) -> Array:
    """Keep λ² finite. Data of size 1 give X = 0 long before this."""
    return xp.minimum(lam, xp.finfo(lam.dtype).max ** 0.4)
