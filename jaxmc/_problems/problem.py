"""A problem as the sum of its parts, and the loss that they define together."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._numerics.arrays import divide, is_float, root, squared, total
from jaxmc._numerics.backend import xp
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.weights import Weights, usable
from jaxmc._problems.objectives import PrimalSizes
from jaxmc._problems.solution import Solution
from jaxmc._terms.datafits import DataFit, Squared
from jaxmc._terms.features import Coefficients
from jaxmc._terms.offsets import NoOffsets, OffsetTerm
from jaxmc._terms.penalty import Nuclear, Penalty
from jaxmc._terms.spectral import Matrix
from jaxmc._terms.weighting import Weighting


class Problem(NamedTuple):
    """A problem, from `jaxmc.problems`, for `solve` and `certify`. It is a pytree.

    Attributes:
        obs: The observations.
        weights: The diagonals of R and C.
        lam, delta: λ or δ; None in a problem that has none.
        penalty, datafit: The penalty and the loss.
        cell_weights: Shaped like ``obs.values``; None if they are all 1.

    Example:
        >>> problem = jaxmc.problems.penalized(jaxmc.observe([[3.0, jnp.nan]]), 0.5)
        >>> float(problem.lam), problem.gradient(jnp.ones((1, 2))).tolist()
        (0.5, [[-2.0, 0.0]])
    """

    obs: Any  # Observations; inside the driver and the derivative, any Layout
    objective: Any  # an Objective
    weighting: Weighting
    offsets: OffsetTerm = NoOffsets()
    datafit: DataFit = Squared()
    cell_weights: Array | None = None
    penalty: Penalty = Nuclear()

    @property
    def weights(self) -> Weights:
        return self.weighting.weights

    @property
    def lam(self) -> Array | None:
        return getattr(self.objective, "lam", None)

    @property
    def delta(self) -> Array | None:
        return getattr(self.objective, "delta", None)

    @core_settings
    def gradient(self, x: Array) -> Array:
        """The gradient of the loss, ½‖r‖² by default, at the whole estimate ``x``."""
        return self.obs.scatter(self.slope(self.obs.gather(x)))

    @property
    def is_plain(self) -> bool:
        """Whether it has squares, and neither features nor cell weights."""
        return self.is_even and not any(self.weighting.features)

    @property
    def is_even(self) -> bool:
        """Whether the loss has the same curvature at every cell."""
        return self.datafit.is_squared and self.cell_weights is None

    @property
    def n_observed(self) -> Array:
        return xp.sum(self.obs.observed, dtype=self.obs.values.dtype)

    def line_counts(self) -> tuple[Array, Array]:
        """The number of observations that bear on each row of either factor."""
        return self.penalty._tied(*self.obs.line_counts())

    def dual_matrix(self, y: Array) -> Matrix:
        """The matrix whose norm is the dual norm of y."""
        return self.penalty._dual_matrix(self.weighting.matrix(self.obs, y), None)

    def fitting(self, sol: Solution) -> Solution:
        """The same estimate, with the fields that a solution of this problem has."""
        outliers = sol.dual if self.objective.has_outliers else None  # for its shape
        return sol._for_features(self.weighting.features)._replace(outliers=outliers)

    def transpose(self) -> "Problem":
        return self._replace(
            obs=self.obs.transpose(),
            weighting=self.weighting.transpose(),
            offsets=self.offsets.transpose(),
            cell_weights=jax.tree.map(xp.transpose, self.cell_weights),
        )

    def packed(self) -> "Problem":
        weights = jax.tree.map(self.obs.pack, self.cell_weights)
        return self._replace(obs=self.obs.packed(), cell_weights=weights)

    def is_valid(self) -> Array:
        obs, parts = self.obs, (self.datafit, self.weighting.features, self.penalty)
        valid = xp.isfinite(obs.values).all() & obs.observed.any()
        valid = valid & xp.all(self.datafit.accepts(obs.values), where=obs.observed)
        for leaf in jax.tree.leaves((self.objective, self.cell_weights)):
            valid = valid & xp.all(xp.isfinite(leaf) & (leaf >= 0))
        for leaf in filter(is_float, jax.tree.leaves(parts)):
            valid = valid & xp.isfinite(leaf).all()
        if self.cell_weights is not None:
            valid = valid & self.cell_weights.any()
        valid = valid & (self.datafit._is_valid() & self.offsets.is_valid())
        slope = self.penalty._slope_at_zero(obs)
        valid = valid & (self.penalty._is_valid() & (slope > 0) & (slope < xp.inf))
        return valid & usable(self.weights, obs)

    def has_minimum(self) -> Array:
        """Whether no free mean can lower the loss of every cell for ever."""
        if not self.offsets.has_mean:
            return xp.array(True)
        ends = self.datafit._open_end(self.obs.values)
        is_fitted = self.weighted(xp.ones_like(self.obs.values)) > 0
        return ~(xp.all(ends > 0, where=is_fitted) | xp.all(ends < 0, where=is_fitted))

    def first_mean(self) -> Array:
        """A finite mean for the offsets, near the best one."""
        if self.cell_weights is None:
            return self.datafit._link(self.offsets.centre(self.obs))
        # A cell of weight zero may hold anything.
        is_fitted = self.weighted(xp.ones_like(self.obs.values)) > 0
        fitted = self.obs.replace(
            values=xp.where(is_fitted, self.obs.values, 0), observed=is_fitted
        )
        return self.datafit._link(self.offsets.centre(fitted))

    def variables(self, sol: Solution) -> tuple[Array, Array, Any]:
        """The factors of Y and the variable of the offsets, from a solution."""
        (row, col), known = self.weighting.maps, sol.coefficients
        return (
            row.coordinates(sol.left, known.left),
            col.coordinates(sol.right, known.right),
            self.offsets.variable(self.obs, sol._offsets, known),
        )

    def fields(self, a: Array, b: Array, offsets: Any) -> dict[str, Any]:
        """The inverse of `variables`: fields of a solution, by name."""
        (row, col), expanded = (
            self.weighting.maps,
            self.offsets.expand(self.obs, offsets),
        )
        of_factors = row.coefficients(a), col.coefficients(b)
        of_offsets = (
            xp.zeros(len(factor), a.dtype) if x is None and factor is not None else x
            for x, factor in zip(
                self.offsets.coefficients(self.obs, offsets), of_factors, strict=True
            )
        )
        return {
            "left": row.matmul(a),
            "right": col.matmul(b),
            "mean": expanded.mean,
            "row_offsets": expanded.row,
            "col_offsets": expanded.col,
            "coefficients": Coefficients(*of_factors, *of_offsets),
        }

    def weighted(self, cells: Array) -> Array:
        """Times the cell weights, and zero where nothing is observed."""
        weights = self.cell_weights
        return self.obs.restrict(cells if weights is None else weights * cells)

    def unweighted(self, cells: Array) -> Array:
        """Over the cell weights, and zero where those are."""
        weights = self.cell_weights
        return cells if weights is None else divide(cells, weights)

    def estimate(self, a: Array, b: Array, offsets: Any) -> Array:
        """The estimate at the observed cells, for Y = a @ b.T."""
        low_rank = self.obs.sample(*self.weighting.expand(a, b))
        return self.obs.restrict(low_rank + self.offsets.at_cells(self.obs, offsets))

    def loss(self, estimate: Array, offsets: Any) -> Array:
        """The sum of the data fit, plus the offsets' penalty."""
        return self.losses(estimate).sum() + self.offsets.inner(offsets, offsets) / 2

    def losses(self, estimate: Array) -> Array:
        return self.weighted(self.datafit.value(estimate, self.obs.values))

    def conjugate(self, slope: Array) -> Array:
        """That of the sum of the data fit."""
        cells = self.datafit.conjugate(self.unweighted(slope), self.obs.values)
        return total(self.weighted(cells))

    def slope(self, estimate: Array) -> Array:
        """The derivative of the loss at each cell; for squares, minus the residual."""
        return self.weighted(self.datafit.derivative(estimate, self.obs.values))

    def curvature(self, estimate: Array) -> Array:
        return self.weighted(self.datafit.curvature(estimate, self.obs.values))

    def model_curvature(self, estimate: Array) -> Array:
        """Like `curvature`, but positive where the loss is flat."""
        return self.weighted(self.datafit._model_curvature(estimate, self.obs.values))

    def sizes(self, estimate: Array, offsets: Any, nuclear: Array) -> PrimalSizes:
        residual = self.obs.residual(self.datafit.mean(estimate))
        residual_nuclear = xp.zeros_like(nuclear)
        if self.objective.is_constrained:
            residual_nuclear = self.weighting.bound_on_cells(self.obs, residual)
        return PrimalSizes(
            n_observed=self.n_observed,
            data_norm=root(squared(self.obs.values)),
            residual_norm=root(squared(residual)),
            loss=self.loss(estimate, offsets),
            nuclear=nuclear,
            residual_nuclear=residual_nuclear,
        )
