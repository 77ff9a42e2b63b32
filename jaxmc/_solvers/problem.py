"""A problem as the sum of its parts, and the loss that they define together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import root, squared
from jaxmc._solvers.objectives import PrimalSizes
from jaxmc._terms.datafits import DataFit, Squared
from jaxmc._terms.offsets import NoOffsets, OffsetTerm
from jaxmc._terms.penalty import WeightedNuclearNorm


class Problem(NamedTuple):
    obs: Any  # Observations; inside the driver and the derivative, any Layout
    objective: Any  # an Objective
    penalty: WeightedNuclearNorm
    offsets: OffsetTerm = NoOffsets()
    datafit: DataFit = Squared()

    @property
    def n_observed(self) -> Array:
        return jnp.sum(self.obs.observed, dtype=self.obs.values.dtype)

    def transpose(self) -> "Problem":
        return self._replace(
            obs=self.obs.transpose(),
            penalty=self.penalty.transpose(),
            offsets=self.offsets.transpose(),
        )

    def packed(self) -> "Problem":
        return self._replace(obs=self.obs.packed())

    def is_valid(self) -> Array:
        valid = jnp.isfinite(self.obs.values).all() & self.obs.observed.any()
        for parameter in jax.tree.leaves((self.objective, self.datafit)):
            valid &= jnp.isfinite(parameter) & (parameter >= 0)
        return valid & self.offsets.is_valid() & self.penalty.is_valid(self.obs)

    def estimate(self, a: Array, b: Array, offsets: Any) -> Array:
        """The estimate at the observed cells, for Y = a @ b.T."""
        low_rank = self.obs.sample(*self.penalty.expand(a, b))
        return self.obs.restrict(low_rank + self.offsets.at_cells(self.obs, offsets))

    def loss(self, estimate: Array, offsets: Any) -> Array:
        """The sum of the data fit, plus the offsets' penalty."""
        fit = self.obs.restrict(self.datafit.value(estimate, self.obs.values)).sum()
        return fit + self.offsets.inner(offsets, offsets) / 2

    def slope(self, estimate: Array) -> Array:
        """The derivative of the loss at each cell; for squares, minus the residual."""
        return self.obs.restrict(self.datafit.derivative(estimate, self.obs.values))

    def curvature(self, estimate: Array) -> Array:
        return self.obs.restrict(self.datafit.curvature(estimate, self.obs.values))

    def sizes(self, estimate: Array, offsets: Any, nuclear: Array) -> PrimalSizes:
        residual = self.obs.residual(estimate)
        residual_nuclear = jnp.zeros_like(nuclear)
        if self.objective.is_constrained:
            residual_nuclear = self.penalty.bound_on_cells(self.obs, residual)
        return PrimalSizes(
            n_observed=self.n_observed,
            data_norm=root(squared(self.obs.values)),
            residual_norm=root(squared(residual)),
            loss=self.loss(estimate, offsets),
            nuclear=nuclear,
            residual_nuclear=residual_nuclear,
        )
