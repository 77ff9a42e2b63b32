"""The units that the solvers work in, and the way in and out."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxmc._numerics.arrays import magnitude
from jaxmc._numerics.backend import xp
from jaxmc._problems.objectives import Objective
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status
from jaxmc._terms.features import Coefficients


class Units(NamedTuple):
    """Powers of two that bring data and weights near 1, so that nothing overflows."""

    centre: Array
    data: Array
    row: Array
    col: Array
    slope: Array | float  # the penalty's at zero, which need be no power of two

    @property
    def penalty(self) -> Array:
        """Of the penalty, for data of unit 1."""
        return self.row * self.col * self.slope


def standardise(problem: Problem, units: Units | None = None) -> tuple[Problem, Units]:
    """The same problem near size 1, or in the units of a like one."""
    obs, counts = problem.obs, problem.line_counts()
    if units is None:
        centre, weights = problem.offsets.centre(obs), problem.weighting.units(counts)
        slope = problem.penalty._slope_at_zero(obs)
        units = Units(centre, magnitude(obs.residual(centre)), *weights, slope)
    datafit, centre, unit = problem.datafit._standardise(units.centre, units.data)
    standard = problem._replace(
        obs=obs.replace(values=obs.residual(centre) / unit),
        objective=problem.objective.rescaled(unit, units.penalty),
        weighting=problem.weighting.standardise(counts, units.row, units.col),
        penalty=problem.penalty._in_units(unit * units.row * units.col, units.slope),
        datafit=datafit,
    )
    return standard, units._replace(centre=centre, data=unit)


def to_standard(sol: Solution, units: Units) -> Solution:
    """The estimate in standard units. Only the direction of the dual point is kept."""
    left, right = _factor_units(units)
    return sol._replace(
        left=sol.left / left,
        right=sol.right / right,
        mean=(sol.mean - units.centre) / units.data,
        row_offsets=sol.row_offsets / units.data,
        col_offsets=sol.col_offsets / units.data,
        dual=sol.dual / magnitude(sol.dual),
        coefficients=_converted(sol.coefficients, xp.divide, units),
    )


def from_standard(sol: Solution, objective: Objective, units: Units) -> Solution:
    """The solution of the standard problem in the caller's units."""
    weights = units.row * units.col
    objective_unit, dual_unit = objective.units(units.data, units.penalty)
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
        outliers=jax.tree.map(lambda x: x * units.data, sol.outliers),
        coefficients=_converted(sol.coefficients, xp.multiply, units),
    )


def with_underflow(sol: Solution, unit: Array, tol: Array) -> Solution:
    """Not converged, if XLA's flushing of tiny numbers to zero outweighs ``tol``."""
    error = xp.finfo(unit.dtype).tiny / unit * 16
    is_spoilt = sol.converged & (error > xp.maximum(tol, xp.finfo(unit.dtype).eps))
    return sol._replace(
        gap=xp.where(is_spoilt, xp.maximum(sol.gap, error), sol.gap),
        status=xp.where(is_spoilt, Status.PRECISION_FLOOR, sol.status),
    )


def _converted(known: Coefficients, convert: Callable, units: Units) -> Coefficients:
    unit = xp.sqrt(units.data) * xp.sqrt(units.row) * xp.sqrt(units.col)
    return Coefficients(
        *jax.tree.map(lambda x: convert(x, unit), known[:2]),
        *jax.tree.map(lambda x: convert(x, units.data), known[2:]),
    )


def _factor_units(units: Units) -> tuple[Array, Array]:
    root, skew = xp.sqrt(units.data), xp.sqrt(units.col) / xp.sqrt(units.row)
    return root * skew, root / skew
