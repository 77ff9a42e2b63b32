"""The units that the solvers work in, and the way in and out."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import magnitude
from jaxmc._solvers.objectives import Objective
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution, Status
from jaxmc._terms.features import Coefficients


class Units(NamedTuple):
    """Powers of two that bring data and weights near 1, so that nothing overflows."""

    centre: Array
    data: Array
    row: Array
    col: Array


def standardise(problem: Problem) -> tuple[Problem, Units]:
    """The same problem near size 1."""
    obs = problem.obs
    centre = problem.offsets.centre(obs)
    unit = magnitude(obs.residual(centre))
    datafit, centre, unit = problem.datafit._standardise(centre, unit)
    penalty, row, col = problem.penalty.standardise(obs)
    standard = problem._replace(
        obs=obs.replace(values=obs.residual(centre) / unit),
        objective=problem.objective.rescaled(unit, row * col),
        penalty=penalty,
        datafit=datafit,
    )
    return standard, Units(centre, unit, row, col)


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
        coefficients=_converted(sol.coefficients, jnp.divide, units),
    )


def from_standard(sol: Solution, objective: Objective, units: Units) -> Solution:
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
        coefficients=_converted(sol.coefficients, jnp.multiply, units),
    )


def with_underflow(sol: Solution, unit: Array, tol: Array) -> Solution:
    """Not converged, if XLA's flushing of tiny numbers to zero outweighs ``tol``."""
    error = jnp.finfo(unit.dtype).tiny / unit * 16
    is_spoilt = sol.converged & (error > jnp.maximum(tol, jnp.finfo(unit.dtype).eps))
    return sol._replace(
        gap=jnp.where(is_spoilt, jnp.maximum(sol.gap, error), sol.gap),
        status=jnp.where(is_spoilt, Status.PRECISION_FLOOR, sol.status),
    )


def _converted(known: Coefficients, convert: Callable, units: Units) -> Coefficients:
    unit = jnp.sqrt(units.data) * jnp.sqrt(units.row) * jnp.sqrt(units.col)
    return Coefficients(
        *jax.tree.map(lambda x: convert(x, unit), known[:2]),
        *jax.tree.map(lambda x: convert(x, units.data), known[2:]),
    )


def _factor_units(units: Units) -> tuple[Array, Array]:
    root, skew = jnp.sqrt(units.data), jnp.sqrt(units.col) / jnp.sqrt(units.row)
    return root * skew, root / skew
