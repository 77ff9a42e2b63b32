"""A solution as a root of its `conditions`: its derivative's status and solves.

The solves run at the first of several widths that holds the rank.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._derivative.conditions import Limits, Unknowns, conditions
from jaxmc._derivative.status import DerivativeStatus
from jaxmc._numerics.arrays import first_that_holds, nan_unless
from jaxmc._numerics.backend import xp
from jaxmc._numerics.loops import when
from jaxmc._problems.objectives import Exact, FixedRank
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point
from jaxmc._problems.solution import Solution, Status, default_tol
from jaxmc._problems.units import standardise, to_standard

# Beyond these the derivative is NaN. More would rescue some ill-conditioned systems,
# and take longer over those that have no solution.
DERIVATIVE_STEPS = 2000
# The loosest relative residuals: digits of the derivative, for steps. A search needs
# little more than its direction.
_MAX_TOL, _MAX_ROUGH_TOL = 1e-2, 0.1


class Accuracy(NamedTuple):
    tol: Any  # that of the solver
    max_steps: Any = DERIVATIVE_STEPS  # of each linear solve


class Optimum:
    def __init__(
        self,
        problem: Problem,
        sol: Solution,
        accuracy: Accuracy,
        widths: tuple[int, ...],
        rough: bool,
    ) -> None:
        self.problem, self.units = standardise(problem.packed())
        self.widths, self.is_exact = widths, isinstance(problem.objective, Exact)
        sol, tol = sol._resized(widths[-1]), accuracy.tol
        self.point = Point(*self.problem.variables(to_standard(sol, self.units)))
        _, unit = problem.objective.units(self.units.data, self.units.penalty)
        self.dual = problem.obs.pack(sol.dual) / unit
        self.conditions = conditions(self.problem, self.point, self.dual)
        self.status = _status_without_solving(self.problem, sol, tol)
        loosest = _MAX_ROUGH_TOL if rough else _MAX_TOL
        # 1e-3 at a gap of 1e-4, and 3e-8 at a gap of 1e-7. A multiplier costs a digit.
        own = (1e2 if problem.objective.is_constrained else 1e3) * tol**1.5
        own = xp.clip(own, xp.finfo(tol.dtype).eps ** 0.6, loosest)
        self.limits = Limits(tol, own, accuracy.max_steps, rough)

    def solve(self, rhs: Unknowns) -> Unknowns:
        """NaN if there is no derivative or, unless a rough one will do, no answer."""

        def at_width(system: Any, limits: Limits) -> Unknowns:
            width = system.at.point.a.shape[1]
            x, solved = system.solve(_resized(rhs, width), limits)
            if system.tests_uniqueness:
                solved = solved & (system.probe(limits) == DerivativeStatus.EXISTS)
            return _resized(nan_unless(solved | limits.rough, x), self.widths[-1])

        # A loss of the objective alone can send zeros here, and needs no answer.
        is_needed = xp.stack([x.any() for x in jax.tree.leaves(rhs)]).any()
        return self._at_own_width(at_width, nan_unless(~is_needed, rhs), is_needed)

    def follows_any_values(self, is_needed: Array) -> Array:
        return self._at_own_width(
            lambda system, limits: system.follows_any_values(limits),
            ~is_needed,
            is_needed,
        )

    def checked_status(self) -> Array:
        """The `DerivativeStatus`, with what only a linear solve can find."""

        def at_width(system: Any, limits: Limits) -> Array:
            # Tighter, so that other right-hand sides need no more steps than this one.
            status = system.probe(limits._replace(tol=limits.tol / 4))
            if self.is_exact:
                is_fine = (status != 0) | system.follows_any_values(limits)
                status = xp.where(is_fine, status, DerivativeStatus.DEGENERATE)
            return status.astype(xp.int32)

        return self._at_own_width(at_width, self.status, xp.array(True))

    def _at_own_width(self, compute: Callable, result: Any, is_needed: Array) -> Any:
        def at_width(width: int, fits: Array) -> Any:
            point = _resized(Unknowns(self.point), width).point
            limits = self.limits._replace(steps=xp.where(fits, self.limits.steps, 0))
            return compute(conditions(self.problem, point, self.dual), limits)

        rank, narrower = self.point.a.any(axis=0).sum(), -1
        is_needed = is_needed & (self.status == DerivativeStatus.EXISTS)
        for width in self.widths:
            fits = is_needed & (rank > narrower) & (rank <= width)
            result = when(fits, functools.partial(at_width, width, fits), result)
            narrower = width
        return result


def _status_without_solving(problem: Problem, sol: Solution, tol: Array) -> Array:
    is_optimal = sol.gap <= xp.maximum(tol, default_tol(tol.dtype))
    if not problem.penalty.is_linear:
        is_optimal = sol.converged
    is_unique: Any = True
    if isinstance(problem.objective, FixedRank):
        is_optimal = sol.converged | (sol.status == Status.LARGE_RESIDUAL)
        rank, counts = sol.left.shape[1], xp.concatenate(problem.obs.line_counts())
        is_unique = (sol.rank == rank) & xp.all((counts == 0) | (counts >= rank))
    is_smooth = problem.objective.is_differentiable(sol.sigma)
    faults = {
        DerivativeStatus.NOT_CONVERGED: ~is_optimal,
        DerivativeStatus.NOT_SMOOTH: ~is_smooth,
        DerivativeStatus.NOT_UNIQUE: xp.logical_not(is_unique),
    }
    return first_that_holds(faults, DerivativeStatus.EXISTS.value)


def _resized(x: Unknowns, width: int) -> Unknowns:
    a, b = (
        xp.pad(factor[:, :width], ((0, 0), (0, max(width - factor.shape[1], 0))))
        for factor in x.point[:2]
    )
    return Unknowns(Point(a, b, x.point.offsets), x.multiplier)
