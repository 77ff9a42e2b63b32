"""The refit without shrinkage, and the count of the components above the noise."""

from typing import NamedTuple

import jax
from jax import Array

from jaxmc._inference.linearised import Linearised, as_point, linearised, near_size_one
from jaxmc._numerics.arrays import (
    divide,
    first_that_holds,
    is_float,
    root,
    select,
    squared,
)
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add
from jaxmc._numerics.loops import while_loop
from jaxmc._numerics.programs import program
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point
from jaxmc._problems.solution import Solution, Status
from jaxmc._solvers.fixed_rank import balanced, default_tol

# A component must gain this many times what the best one in pure noise does. Below 4/3
# it would add more error than it removes (Gavish and Donoho, 2014).
_MARGIN = 4 / 3
# The gain of a step, at which a fit ends: for the last fit in variances of the noise,
# and for a trial in gains of pure noise.
_LAST_GAIN, _TRIAL_GAIN = 1e-6, 0.01
# Only components near the noise need more than a few steps.
_LAST_STEPS, _TRIAL_STEPS = 300, 20
# A closer solve for a step takes more products, and hardly fewer steps.
_CG_TOL, _DAMPING = 0.05, 0.01


class _Fit(NamedTuple):
    at: Point
    local: Linearised
    damping: Array
    steps: Array


@program()
def refit(problem: Problem, sol: Solution, rank: Array) -> Solution:
    """Fit the leading ``rank`` components; if it is negative, those above the noise."""
    problem, unit = near_size_one(problem)
    cells, (start, has_offsets) = problem.obs, as_point(sol, unit)
    is_valid = cells.observed.any() & xp.isfinite(cells.values).all()
    is_valid = is_valid & xp.isfinite(start.a).all() & xp.isfinite(start.b).all()
    width = sol.left.shape[1]
    available = sol.rank.astype(rank.dtype)

    def fitted(count: Array, gain: float, max_steps: int) -> _Fit:
        places = xp.arange(width + 1)
        at = start.keep((places < count) | (places == width))
        return _least_squares(problem, at, has_offsets, gain, is_valid * max_steps)

    lines = (xp.sum(x > 0).astype(unit.dtype) for x in cells.line_counts())
    edge = xp.square(xp.sqrt(next(lines)) + xp.sqrt(next(lines)))
    # While components are missing, the residual overstates the noise. That of all the
    # shrunk ones may do so less.
    shrunk = linearised(problem, start, has_offsets)
    limit = xp.where(shrunk.freedom > 0, shrunk.variance, xp.inf)
    floor = (10 * default_tol(unit.dtype)) ** 2 * (1 + squared(problem.obs.values))

    def try_next(carry: tuple) -> tuple:
        count, _, before, levels = carry
        gain = _TRIAL_GAIN * 2 * sum(cells.shape)
        local = fitted(count + 1, gain, _TRIAL_STEPS).local
        after = local.noise()[1] + floor / problem.n_observed
        # It may just fit one noisy line. So all levels fall as the typical one does.
        fall = problem.obs.restrict(xp.log(after / levels)).sum() / problem.n_observed
        excess = xp.maximum(divide(local.variance, limit), 1)
        noise = levels * xp.exp(fall) / excess
        gained = divide(before**2 - local.residual**2, noise).sum()
        stands = (count < 0) | ((gained > _MARGIN * edge) & (local.freedom > 0))
        return count + stands, stands, local.residual, after

    ones = xp.ones_like(shrunk.residual)
    found, *_ = while_loop(
        lambda carry: carry[1] & (carry[0] < available),
        try_next,
        (xp.full_like(rank, -1), (rank < 0) & is_valid, ones, ones),
    )
    end = fitted(xp.where(rank < 0, found, rank), _LAST_GAIN, _LAST_STEPS)
    (left, right, _), values = balanced(end.at.a[:, :-1], end.at.b[:, :-1])
    keep = values > default_tol(unit.dtype) * values[0]
    endings = {
        Status.INVALID_INPUT: ~is_valid,
        Status.RANK_CAPPED: rank > available,
        Status.CONVERGED: end.local.is_settled(_LAST_GAIN),
    }
    sol = sol._replace(
        left=left * keep * xp.sqrt(unit),
        right=right * keep * xp.sqrt(unit),
        singular_values=values * keep * unit,
        row_offsets=end.at.a[:, -1] * unit - sol.mean,
        col_offsets=end.at.b[:, -1] * unit,
        objective=squared(end.local.residual) / 2 * unit**2,
        sigma=root(end.local.variance) * unit,
        steps=end.steps,
        status=first_that_holds(endings, Status.MAX_STEPS),
    )
    return jax.tree.map(
        lambda x: xp.where(is_valid, x, xp.nan) if is_float(x) else x, sol
    )


def _least_squares(
    problem: Problem, at: Point, has_offsets: Array, gain: float, max_steps: Array
) -> _Fit:
    """Levenberg–Marquardt steps. Columns of zeros stay so."""

    def step(fit: _Fit) -> _Fit:
        local, obs = fit.local, problem.obs
        x = local.solve(local.pulled_back(local.residual), _CG_TOL, fit.damping)
        # From the step itself, since the difference of two losses has too few digits.
        change = local.change(x) + obs.restrict(obs.sample(x.a[:, :-1], x.b[:, :-1]))
        is_better = 2 * xp.vdot(local.residual, change) > squared(change)
        at = select(is_better, add(fit.at, 1, x), fit.at)
        damping = xp.where(is_better, fit.damping / 3, 5 * fit.damping)
        damping = xp.maximum(damping, xp.finfo(change.dtype).eps ** 0.5)
        return _Fit(at, linearised(problem, at, has_offsets), damping, fit.steps + 1)

    damping = xp.asarray(_DAMPING, at.a.dtype)
    return while_loop(
        lambda fit: ~fit.local.is_settled(gain) & (fit.steps < max_steps),
        step,
        _Fit(at, linearised(problem, at, has_offsets), damping, xp.int32(0)),
    )
