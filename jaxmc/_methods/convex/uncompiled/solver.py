"""Rounds of conjugate-gradient steps in the factors, between updates of the rank."""

import math
from typing import NamedTuple

import numpy as np

from jaxmc._methods.convex.uncompiled import gap, rank_update
from jaxmc._methods.convex.uncompiled.descent import descend, rotated
from jaxmc._methods.convex.uncompiled.problem import Problem, joined
from jaxmc._methods.convex.uncompiled.smoothing import Smoothed, smoothed
from jaxmc._solvers.solution import Status

# Longer rounds spread the cost of the rank update, but find the rank later. They grow
# with the steps taken, by this share of them.
_MIN_ROUND, _MAX_ROUND, _ROUND_SHARE = 4, 30, 0.15
# Of the candidates, at the start and in each round. More find a missing singular value
# sooner, at two products each.
_FIRST_POWER_STEPS, _POWER_STEPS = 4, 2
# The ratio of successive λs on the path, and the gap at each. Far below the last λ, the
# factors first interpolate at too high a rank, which they leave slowly. Shorter or
# more exact stages avoid that more surely, but are more work.
_PATH_RATIO, _PATH_TOL = 0.2, 0.03
# The steps after which a tiny λ is smoothed. Sooner would speed fits that interpolate
# noise, and slow those of nearly exact data, whose multipliers settle slowly.
_MAX_PLAIN_STEPS = 600
# Rounds without a better gap after which a rounded iteration is given up. Fewer stop
# sooner, but mistake more slow stretches for the end.
_PATIENCE = 20


class Limits(NamedTuple):
    tol: float
    max_steps: int
    max_rank: int
    is_trial: bool = False  # whether to stop as soon as the rank cap binds
    is_certified: bool = True  # if not, the gap is an estimate, which can be too low


class Result(NamedTuple):
    point: np.ndarray  # with balanced factors
    singular_values: np.ndarray
    errors: np.ndarray
    dual: np.ndarray  # up to a factor near 1
    objective: float
    gap: float
    steps: int
    status: Status


class _Check(NamedTuple):
    """An iterate, as a point of the problem itself."""

    active: rank_update.Spectrum
    offsets: np.ndarray
    errors: np.ndarray
    residual: np.ndarray  # λ times the multiplier: without smoothing, minus the errors
    bounds: gap.Bounds
    survey: rank_update.Survey


def solve(problem: Problem, start: np.ndarray | None, limits: Limits) -> Result:
    """Solve from ``start``, or else along a path of λ down from rank zero."""
    if start is not None:
        return _iterate(problem, start, 0, limits)
    x, steps = problem.offsets.fit(problem.values), 0
    lam = _PATH_RATIO * lambda_max(problem, x)
    budget = min(limits.max_steps, _MAX_PLAIN_STEPS)
    rough = limits._replace(tol=_PATH_TOL, max_steps=budget, is_certified=False)
    while lam > 2 * problem.lam and steps < budget:
        result = _iterate(problem._replace(lam=lam), x, steps, rough)
        x, steps, lam = result.point, max(result.steps, steps + 1), _PATH_RATIO * lam
    return _iterate(problem, x, steps, limits)


def lambda_max(problem: Problem, offsets: np.ndarray) -> float:
    """Given the optimum of the offsets alone."""
    residual = problem.values - problem.offsets.at_cells(offsets)
    return gap.dual_norm(problem, problem.weights * residual)


def _iterate(problem: Problem, x: np.ndarray, steps: int, limits: Limits) -> Result:
    """Descend from x until the gap or a limit is reached, smoothing if need be."""
    smooth = Smoothed(problem, 0 * problem.offsets.ridge)
    conjugacy, candidates = None, np.zeros((problem.col.width, 0), x.dtype)
    target, power_steps = 0.9 * limits.tol, _FIRST_POWER_STEPS
    best, stalled = math.inf, 0
    while True:
        check = _check(problem, smooth, x, candidates, power_steps)
        estimate = check.bounds.gap(problem.lam, check.survey.norm)
        best, stalled = (estimate, 0) if estimate < 0.99 * best else (best, stalled + 1)
        status = _reason_to_stop(problem, check, steps, stalled, limits)
        power_steps = _POWER_STEPS
        if status is not None or estimate <= target:
            if limits.is_certified:
                estimate = _certified(problem, check, limits.tol, status)
            if estimate <= limits.tol or status is not None:
                break
            target, power_steps = target / 2, 4 * _FIRST_POWER_STEPS
        old = problem.parts(x)[1]
        x, smooth, core, candidates, was_active = _updated(
            problem, smooth, check, limits.max_rank, steps >= _MAX_PLAIN_STEPS
        )
        conjugacy = rotated(problem, conjugacy, old, problem.parts(x)[1], was_active)
        length = min(max(int(_ROUND_SHARE * steps), _MIN_ROUND), _MAX_ROUND)
        count = min(length, limits.max_steps - steps - 1)
        conjugacy = descend(smooth.problem, x, core, conjugacy, count)
        steps += count + 1
    return Result(
        _point(*check.active, check.offsets),
        check.active.values,
        check.errors,
        check.bounds.y,
        check.bounds.objective,
        estimate,
        steps,
        Status.CONVERGED if status is None or estimate <= limits.tol else status,
    )


def _check(
    problem: Problem,
    smooth: Smoothed,
    x: np.ndarray,
    candidates: np.ndarray,
    power_steps: int,
) -> _Check:
    (a, b, shifted), factors = problem.parts(x), problem.expand(x)
    active, offsets = rank_update.balanced(a, b), shifted - smooth.shift
    errors = problem.errors(*factors, offsets)
    residual = -errors
    if smooth.problem is not problem:
        share = problem.lam / smooth.problem.lam
        residual = -share * smooth.problem.errors(*factors, shifted)
    nuclear = float(active.values.sum(dtype=float))
    bounds = gap.bounds(problem, errors, offsets, nuclear, residual)
    survey = rank_update.survey(problem, bounds.y, active, candidates, power_steps)
    return _Check(active, offsets, errors, residual, bounds, survey)


def _updated(
    problem: Problem, smooth: Smoothed, check: _Check, max_rank: int, smooths: bool
) -> tuple[np.ndarray, Smoothed, np.ndarray, np.ndarray, np.ndarray]:
    """Return the next steps' point and problem, and their `core_curvature`.

    Also the candidates, and which columns were active before.
    """
    survey, growth = check.survey, smooth.problem.lam / problem.lam
    ritz_values = growth * survey.ritz_values
    values, core = rank_update.new_values(
        smooth.problem, survey._replace(ritz_values=ritz_values), max_rank
    )
    (u, old, v), kept = survey.spectrum, values > 0
    # Far from the optimum, the residual over a tiny λ would be far from dual feasible.
    divisor = (
        max(problem.lam, survey.norm) if smooth.problem is problem else problem.lam
    )
    following = smoothed(
        problem,
        smooths * float(np.max(values * core.diagonal())),
        check.residual / divisor,
        (check.offsets + smooth.shift) / (growth * divisor),
    )
    x = _point(u[:, kept], values[kept], v[:, kept], check.offsets + following.shift)
    candidates = v[:, ~kept][:, np.argsort(-ritz_values[~kept])]
    return x, following, core[kept][:, kept], candidates, old[kept] > 0


def _point(
    u: np.ndarray, values: np.ndarray, v: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    return joined(u * np.sqrt(values), v * np.sqrt(values), offsets)


def _reason_to_stop(
    problem: Problem, check: _Check, steps: int, stalled: int, limits: Limits
) -> Status | None:
    """Should the gap be above its tolerance."""
    known, bounds = check.survey, check.bounds
    lam, rank = problem.lam, len(check.active.values)
    overflow = known.ritz_values[rank:].max(initial=0) - lam
    is_spent = steps >= limits.max_steps
    # Early steps overshoot the rank, so a cap binds only once they have died down.
    if rank >= limits.max_rank and overflow > max(known.active_norm - lam, 0) / 4:
        is_settled = bounds.gap(lam, known.active_norm) <= limits.tol / 8
        is_abandoned = limits.is_trial and steps > 0
        if is_settled or is_spent or is_abandoned or stalled >= 5 * _PATIENCE:
            return Status.RANK_CAPPED
    # The dual norm is off by the rounding of the estimates, relative to the residual.
    noise = np.finfo(bounds.y.dtype).eps * np.linalg.norm(problem.values)
    is_rounded = bounds.gap(lam, known.norm) * np.linalg.norm(bounds.y) <= 256 * noise
    if not math.isfinite(bounds.objective) or (stalled >= _PATIENCE and is_rounded):
        return Status.PRECISION_FLOOR
    return Status.MAX_STEPS if is_spent else None


def _certified(
    problem: Problem, check: _Check, tol: float, status: Status | None
) -> float:
    """Return a proved gap. Above tol it may be inf, unless the solve is to stop."""
    point = _point(*check.active, check.offsets)
    bounds = gap.proved_bounds(problem, point, check.residual)
    guess = max(check.survey.norm, problem.lam)
    estimate = bounds.gap(problem.lam, guess)
    # A relative error in the norm adds at most itself to the gap.
    margin = 0.9 * (tol - estimate) if estimate < tol else estimate
    norm = gap.dual_norm_bound(problem, bounds.y, guess, margin)
    while status is not None and norm == math.inf and margin < 1:
        norm = gap.dual_norm_bound(problem, bounds.y, guess, margin := 4 * margin)
    return bounds.gap(problem.lam, norm)
