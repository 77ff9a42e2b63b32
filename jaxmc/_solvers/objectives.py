"""What sets the four problems apart.

At the optimum of each, the residual is a multiple of the multiplier: r = slack · y,
where ‖R⁻¹yC⁻¹‖₂ ≤ 1. The slack is 0 for the exact problem and λ for the penalized
one. The other two find it as they go, so all four share one iteration.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide


class Fit(NamedTuple):
    """The sizes of a primal point."""

    q: Array  # the number of observed cells
    data_norm: Array  # ‖M‖ on the observed cells
    residual: Array  # ‖r‖
    misfit: Array  # the root of ‖r‖² plus the offsets' penalty
    nuclear: Array  # ‖RXC‖*
    repair: Array  # a bound on the nuclear norm of R r C


class Witness(NamedTuple):
    """The sizes of a dual point y."""

    value: Array  # ⟨y, M⟩
    length: Array  # ‖y‖, in the norm dual to the misfit


class Bounds(NamedTuple):
    objective: Array
    gap: Array
    dual_scale: Array  # takes y to the feasible point of the problem as documented


class Response(NamedTuple):
    """How the next multiplier depends on the slack."""

    q: Array
    length: Array
    decay: Array  # −d log(length) / d slack


class Exact(NamedTuple):
    def rescaled(self, data: Array, weights: Array) -> "Exact":
        return self

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        """The units of the objective and of the dual point."""
        return data * weights, weights

    def first_slack(self, fit: Fit, length: Array) -> Array:
        return jnp.zeros_like(length)

    def residual_slack(self, fit: Fit, slack: Array) -> Array:
        """What to divide r by to get a dual point; zero to take the multiplier."""
        return jnp.zeros_like(slack)

    def bounds(self, fit: Fit, y: Witness) -> Bounds:
        return Bounded(jnp.zeros_like(fit.misfit)).bounds(fit, y)


class Bounded(NamedTuple):
    delta: Array

    def rescaled(self, data: Array, weights: Array) -> "Bounded":
        return Bounded(self.delta / data)

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data * weights, weights

    def first_slack(self, fit: Fit, length: Array) -> Array:
        return divide(jnp.minimum(self.delta, fit.data_norm), length)

    def next_slack(self, slack: Array, y: Response) -> Array:
        """A Newton step on 1 / ‖r‖ = 1 / δ, which is nearly linear in 1 / slack."""
        excess = divide(slack * y.length, self.delta) - 1
        growth = jnp.maximum(1 - slack * y.decay, 1e-3)
        return slack / jnp.maximum(1 + excess / growth, 0.25)

    def residual_slack(self, fit: Fit, slack: Array) -> Array:
        return jnp.zeros_like(slack)

    def bounds(self, fit: Fit, y: Witness) -> Bounds:
        # X may be infeasible. Adding this share of the residual makes it feasible.
        excess = jnp.maximum(fit.misfit - self.delta, 0)
        upper = fit.nuclear + divide(excess, fit.misfit) * fit.repair
        value = y.value - self.delta * y.length
        gap = divide(upper - jnp.clip(value, 0, fit.nuclear), upper)
        gap = jnp.maximum(gap, divide(excess, fit.data_norm))
        return Bounds(fit.nuclear, gap, (value > 0).astype(gap.dtype))


class Penalized(NamedTuple):
    lam: Array

    def rescaled(self, data: Array, weights: Array) -> "Penalized":
        return Penalized(_finite(self.lam / data * weights))

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data * data, data

    def first_slack(self, fit: Fit, length: Array) -> Array:
        return self.lam

    def residual_slack(self, fit: Fit, slack: Array) -> Array:
        return self.lam

    def objective(self, fit: Fit) -> Array:
        return fit.misfit**2 / 2 + self.lam * fit.nuclear

    def bounds(self, fit: Fit, y: Witness) -> Bounds:
        lower = self.lam * y.value - (self.lam * y.length) ** 2 / 2
        upper = self.objective(fit)
        return Bounds(upper, _relative_gap(upper, lower, self.lam, fit), self.lam)


class Scaled(NamedTuple):
    lam: Array

    def rescaled(self, data: Array, weights: Array) -> "Scaled":
        return Scaled(_finite(self.lam * weights))

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data, jnp.ones_like(data)

    def first_slack(self, fit: Fit, length: Array) -> Array:
        return self.lam * jnp.sqrt(fit.q) * fit.misfit / 2

    def next_slack(self, slack: Array, y: Response) -> Array:
        """A Newton step on 1 / ‖y‖ = λ √q / 2. It ends at zero when σ̂ collapses."""
        excess = y.length * self.lam * jnp.sqrt(y.q) / 2 - 1
        return jnp.maximum(slack + divide(excess, y.decay), 0)

    def residual_slack(self, fit: Fit, slack: Array) -> Array:
        return jnp.where(slack > 0, self.first_slack(fit, slack), 0)

    def objective(self, fit: Fit) -> Array:
        return 2 * fit.misfit / jnp.sqrt(fit.q) + self.lam * fit.nuclear

    def bounds(self, fit: Fit, y: Witness) -> Bounds:
        scale = jnp.minimum(self.lam, 2 / (jnp.sqrt(fit.q) * y.length))
        upper = self.objective(fit)
        return Bounds(
            upper, _relative_gap(upper, scale * y.value, self.lam, fit), scale
        )


Objective = Exact | Bounded | Penalized | Scaled


def _finite(lam: Array) -> Array:
    """Keep λ² finite. Data of size 1 give X = 0 long before this."""
    return jnp.minimum(lam, jnp.finfo(lam.dtype).max ** 0.4)


def _relative_gap(upper: Array, lower: Array, lam: Array, fit: Fit) -> Array:
    """At λ = 0 the optimum is zero, so the relative residual stands in for the gap."""
    unpenalised = divide(fit.misfit, fit.data_norm)
    return jnp.where(lam > 0, divide(upper - lower, upper), unpenalised)
