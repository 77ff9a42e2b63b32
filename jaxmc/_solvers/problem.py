"""A problem in the units that the iteration works in, and the way in and out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import magnitude
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights, usable
from jaxmc._solvers.objectives import Objective
from jaxmc._solvers.solution import Solution
from jaxmc._terms.offsets import centre


class Problem(NamedTuple):
    obs: Observations
    weights: Weights
    objective: Objective
    ridge: Array | None  # the penalties of row and column offsets

    def transpose(self) -> "Problem":
        ridge = None if self.ridge is None else self.ridge[::-1]
        weights = Weights(self.weights.col, self.weights.row)
        return Problem(self.obs.transpose(), weights, self.objective, ridge)

    def is_valid(self) -> Array:
        valid = jnp.isfinite(self.obs.values).all() & self.obs.observed.any()
        for parameter in self.objective:
            valid &= jnp.isfinite(parameter) & (parameter >= 0)
        if self.ridge is not None:
            valid &= jnp.all(jnp.isfinite(self.ridge) & (self.ridge > 0))
        return valid & usable(self.weights, self.obs)


class Units(NamedTuple):
    """Powers of two that bring data and weights near 1, so that nothing overflows."""

    centre: Array
    data: Array
    row: Array
    col: Array


def standardise(problem: Problem) -> tuple[Problem, Units]:
    """The same problem near size 1, with weight zero on empty rows and columns."""
    obs = problem.obs
    middle = jnp.zeros((), obs.values.dtype) if problem.ridge is None else centre(obs)
    values = obs.restrict(obs.values - middle)
    row, col = (
        jnp.where(count > 0, side, 0)
        for side, count in zip(problem.weights, obs.line_counts(), strict=True)
    )
    units = Units(middle, magnitude(values), magnitude(row), magnitude(col))
    standard = Problem(
        obs.replace(values=values / units.data),
        Weights(row / units.row, col / units.col),
        problem.objective.rescaled(units.data, units.row * units.col),
        problem.ridge,
    )
    return standard, units


def _factor_units(units: Units) -> tuple[Array, Array]:
    root, skew = jnp.sqrt(units.data), jnp.sqrt(units.col) / jnp.sqrt(units.row)
    return root * skew, root / skew


def standard_start(init: Solution, units: Units) -> Solution:
    """A warm start in standard units. Only the direction of its dual point is kept."""
    left, right = _factor_units(units)
    return init._replace(
        left=init.left / left,
        right=init.right / right,
        mean=jnp.where(init._pace > 0, init.mean - units.centre, 0) / units.data,
        row_offsets=init.row_offsets / units.data,
        col_offsets=init.col_offsets / units.data,
        dual=init.dual / magnitude(init.dual),
    )


def restore(sol: Solution, objective: Objective, units: Units) -> Solution:
    """The solution of the standard problem in the caller's units."""
    weights = units.row * units.col
    objective_unit, dual_unit = objective.units(units.data, weights)
    left, right = _factor_units(units)
    return sol._replace(
        left=sol.left * left,
        right=sol.right * right,
        singular_values=sol.singular_values * units.data * weights,
        mean=units.centre + sol.mean * units.data,
        row_offsets=sol.row_offsets * units.data,
        col_offsets=sol.col_offsets * units.data,
        dual=sol.dual * dual_unit,
        objective=sol.objective * objective_unit,
        sigma=sol.sigma * units.data,
    )
