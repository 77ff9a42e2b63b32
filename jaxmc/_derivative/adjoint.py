"""The gradient of a loss of the optimum in a few numbers, for use within `in_numpy`.

NumPy has no automatic differentiation. But if H z is the loss's gradient in the
factors, then all that is left to differentiate is an explicit formula: the loss, plus
⟨z, equations⟩, while the estimate stays as it is. Short steps in each number do that.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxmc._derivative.conditions import Unknowns, conditions
from jaxmc._derivative.optimum import Accuracy, Optimum
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add, inner
from jaxmc._observations import Observations
from jaxmc._problems import smooth
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point
from jaxmc._problems.solution import Solution
from jaxmc._problems.units import standardise, to_standard


def first_order_changes(
    problem: Problem,
    sol: Solution,
    accuracy: Accuracy,
    scored: Observations,
    slope: Array,
) -> Callable[[Problem], Array]:
    """Return the change of a loss, as a function of a nearby problem.

    ``slope`` is the loss's derivative in the estimate at each cell of ``scored``. The
    change is NaN where the solution has no derivative.
    """
    sol = sol._resized(max(int(sol.rank), 1))
    optimum = Optimum(problem, sol, accuracy, (sol.left.shape[1],), rough=True)
    standard, slope = to_standard(sol, optimum.units), slope * optimum.units.data

    def terms(problem: Problem) -> tuple[Array, Unknowns]:
        problem = standardise(problem, optimum.units)[0]
        point = Point(*problem.variables(standard))
        estimate = problem._replace(obs=scored).estimate(*point)
        return estimate, conditions(problem, point, optimum.dual).equations(problem)

    there = optimum.problem._replace(obs=scored)
    offsets = there.offsets.adjoint(scored, slope)
    force = smooth.gradient(there, optimum.point, slope, xp.zeros_like(sol.gap))
    z = optimum.solve(Unknowns(force._replace(offsets=offsets)))
    before = terms(problem)
    return lambda nearby: inner((slope, z), add(terms(nearby), -1, before))


def slopes_along(
    change: Callable[[Array], Array], point: Array, steps: Array, is_free: Array
) -> Array:
    """Return the slopes of a function that is zero at the point, in its last axis.

    ``steps`` are typical moves in each coordinate, and their signs give the side.
    """
    # Longer steps would measure the curvature too, and shorter ones the rounding.
    moves = np.diag(np.finfo(point.dtype).eps ** 0.4 * steps)
    found = {k: change(point + moves[k]) / moves[k, k] for k in np.flatnonzero(is_free)}
    nothing = xp.zeros_like(next(iter(found.values())))
    slopes = [found.get(k, nothing) for k in np.arange(len(point))]
    return xp.stack(slopes, axis=-1).astype(point.dtype)
