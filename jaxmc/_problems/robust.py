"""Square-root principal component pursuit: ‖RXC‖* + κ‖S‖₁ + μ‖r − S‖.

Its multiplier is the scaled problem's, held to ±κ at each cell. The outliers S are what
is left of the residual where that limit binds. Their size does not change the optimal
X, so the gap is taken with them moved out of the data, where they cannot swamp it.
"""

import dataclasses
from typing import ClassVar, Self

from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import xp
from jaxmc._numerics.pytrees import pytree
from jaxmc._observations import Layout
from jaxmc._problems.objectives import (
    DualSizes,
    Gap,
    Objective,
    PrimalSizes,
    Sensitivity,
)

# A multiplier within this many rounding errors of κ is at its limit.
_ROUNDINGS = 8
# The first residual is held to this multiple of its typical size. A higher limit would
# let gross outliers set the first step size.
_FIRST_LIMIT = 4


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Robust(Objective):
    kappa: Array
    mu: Array
    is_constrained: ClassVar[bool] = False
    has_outliers: ClassVar[bool] = True

    def rescaled(self, data: Array, weights: Array) -> Self:
        return dataclasses.replace(
            self, kappa=self.kappa / weights, mu=self.mu / weights
        )

    def units(self, data: Array, weights: Array) -> tuple[Array, Array]:
        return data * weights, weights

    def value(self, primal: PrimalSizes) -> Array:
        """That of data without their outliers."""
        return primal.nuclear + self.mu * primal.misfit

    def is_feasible(self, primal: PrimalSizes) -> Array:
        return xp.array(True)

    def first_lam(self, primal: PrimalSizes, length: Array) -> Array:
        return xp.zeros_like(length)

    def next_lam(self, plain_lam: Array, y: Sensitivity) -> Array:
        """A Newton step on ‖y‖ = μ. It ends at zero where there is no noise."""
        return xp.maximum(plain_lam + divide(y.length / self.mu - 1, y.decay), 0)

    def sigma(self, primal: PrimalSizes, plain_lam: Array) -> Array:
        return xp.where(plain_lam > 0, primal.misfit, 0) / xp.sqrt(primal.n_observed)

    def is_differentiable(self, sigma: Array) -> Array:
        return sigma > 0

    def gap(self, primal: PrimalSizes, dual: DualSizes) -> Gap:
        scale = xp.minimum(1, self.mu / dual.length)
        upper = self.value(primal)
        # With the outliers, both sides gain their cost, and the dual one loses a share.
        share = 1 - scale / dual.norm + 2 * _ROUNDINGS * xp.finfo(scale.dtype).eps
        return Gap(xp.maximum(divide(upper - scale * dual.inner, upper), share), scale)

    def limited(self, y: Array, unit: Array | int = 1) -> Array:
        return xp.clip(y, -self.kappa / unit, self.kappa / unit)

    def first_residual(self, residual: Array) -> Array:
        """Geometric means stand in for the median, which XLA is slow to sort for."""
        is_set = residual != 0
        logs = xp.log(xp.where(is_set, abs(residual), 1))
        shares = divide(is_set.astype(logs.dtype), is_set.sum(dtype=logs.dtype))
        typical = xp.sum(shares * xp.minimum(logs, xp.sum(shares * logs) + 1))
        limit = _FIRST_LIMIT * xp.exp(typical)
        return xp.clip(residual, -limit, limit)

    def cleaned(
        self, obs: Layout, estimate: Array, y: Array, plain_lam: Array
    ) -> Layout:
        inlier = estimate + plain_lam * self.limited(y)
        is_limited = abs(y) >= self.kappa * (1 - _ROUNDINGS * xp.finfo(y.dtype).eps)
        is_outlier = is_limited & (xp.sign(obs.values - inlier) == xp.sign(y))
        return obs.replace(values=xp.where(is_outlier, inlier, obs.values))

    def cost(self, outliers: Array) -> Array:
        return self.kappa * abs(outliers).sum()
