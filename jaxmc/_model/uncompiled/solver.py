"""Rounds of conjugate-gradient steps in the factors, between updates of the rank."""

import math
from typing import NamedTuple

import numpy as np

from jaxmc._model.uncompiled import gap, rank_update
from jaxmc._model.uncompiled.problem import Problem, joined
from jaxmc._solvers.solution import Status

# Longer rounds spread the cost of the rank update, but find the rank later. They grow
# with the steps taken, by this share of them.
_MIN_ROUND, _MAX_ROUND, _ROUND_SHARE = 4, 30, 0.15
# The weight of the core step in the preconditioner. More speeds small singular values,
# but overshoots on large ones, which the diagonal already covers.
_CORE_WEIGHT = 0.15
# Of the candidates, at the start and in each round. More find a missing singular value
# sooner, at two products each.
_FIRST_POWER_STEPS, _POWER_STEPS = 4, 2
# Preconditioned steps are near 1. A search from a shorter one is less likely to pass
# the first minimum, and a lower tolerance keeps the directions more nearly conjugate.
_FIRST_LENGTH, _LENGTH_TOL = 2**-6, 1e-4
# The ratio of successive λs on the path, and the gap at each. Far below the last λ, the
# factors first interpolate at too high a rank, which they leave slowly. Shorter or
# more exact stages avoid that more surely, but are more work.
_PATH_RATIO, _PATH_TOL = 0.2, 0.03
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
    objective: float
    gap: float
    steps: int
    status: Status


class _Conjugacy(NamedTuple):
    """What the next conjugate direction needs of the last."""

    direction: np.ndarray
    preconditioned: np.ndarray  # the gradient
    square: float  # of the gradient, in the preconditioner's norm


def solve(problem: Problem, start: np.ndarray | None, limits: Limits) -> Result:
    """Without a start, it follows the path of λ down from where the rank is zero."""
    if start is not None:
        return _iterate(problem, start, 0, limits)
    x, steps = problem.offsets.fit(problem.values), 0
    lam = _PATH_RATIO * lambda_max(problem, x)
    rough = limits._replace(
        tol=_PATH_TOL, max_steps=limits.max_steps // 2, is_certified=False
    )
    while lam > 2 * problem.lam and steps < rough.max_steps:
        result = _iterate(problem._replace(lam=lam), x, steps, rough)
        x, steps, lam = result.point, max(result.steps, steps + 1), _PATH_RATIO * lam
    return _iterate(problem, x, steps, limits)


def lambda_max(problem: Problem, offsets: np.ndarray) -> float:
    """Given the optimum of the offsets alone."""
    residual = problem.values - problem.offsets.at_cells(offsets)
    return gap.dual_norm(problem, problem.weights * residual)


def _iterate(problem: Problem, x: np.ndarray, steps: int, limits: Limits) -> Result:
    conjugacy, lam = None, problem.lam
    candidates, power_steps = (
        np.zeros((problem.col.width, 0), x.dtype),
        _FIRST_POWER_STEPS,
    )
    target, best, stalled = 0.9 * limits.tol, math.inf, 0
    while True:
        a, b, offsets = problem.parts(x)
        active = rank_update.balanced(a, b)
        rank, errors = len(active.values), problem.errors(*problem.expand(x), offsets)
        bounds = gap.bounds(problem, errors, offsets, active.values.sum(dtype=float))
        known = rank_update.survey(problem, bounds.y, active, candidates, power_steps)
        estimate = bounds.gap(lam, known.norm)
        best, stalled = (estimate, 0) if estimate < 0.99 * best else (best, stalled + 1)
        status = _reason_to_stop(problem, x, known, bounds, steps, stalled, limits)
        power_steps = _POWER_STEPS
        if status is not None or estimate <= target:
            if limits.is_certified:
                estimate = _certified(problem, bounds, known.norm, limits.tol, status)
            if estimate <= limits.tol or status is not None:
                break
            target, power_steps = target / 2, 4 * _FIRST_POWER_STEPS
        values, core = rank_update.new_values(problem, known, limits.max_rank)
        (u, _, v), kept = known.spectrum, values > 0
        candidates = v[:, ~kept][:, np.argsort(-known.ritz_values[~kept])]
        x = _point(u[:, kept], values[kept], v[:, kept], offsets)
        conjugacy = _rotated(
            problem, conjugacy, b, problem.parts(x)[1], np.flatnonzero(kept) < rank
        )
        count = int(np.clip(_ROUND_SHARE * steps, _MIN_ROUND, _MAX_ROUND))
        count = min(count, limits.max_steps - steps - 1)
        conjugacy = _descend(problem, x, core[kept][:, kept], conjugacy, count)
        steps += count + 1
    return Result(
        _point(*active, offsets),
        active.values,
        errors,
        bounds.objective,
        estimate,
        steps,
        Status.CONVERGED if status is None or estimate <= limits.tol else status,
    )


def _point(
    u: np.ndarray, values: np.ndarray, v: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    return joined(u * np.sqrt(values), v * np.sqrt(values), offsets)


def _reason_to_stop(
    problem: Problem,
    x: np.ndarray,
    known: rank_update.Survey,
    bounds: gap.Bounds,
    steps: int,
    stalled: int,
    limits: Limits,
) -> Status | None:
    """Should the gap be above its tolerance."""
    lam, rank = problem.lam, np.count_nonzero(known.spectrum.values)
    overflow = known.ritz_values[rank:].max(initial=0) - lam
    is_spent = steps >= limits.max_steps
    # Early steps overshoot the rank, so a cap binds only once they have died down.
    if rank >= limits.max_rank and overflow > max(known.active_norm - lam, 0) / 4:
        is_settled = bounds.gap(lam, known.active_norm) <= limits.tol / 8
        is_abandoned = limits.is_trial and steps > 0
        if is_settled or is_spent or is_abandoned or stalled >= 5 * _PATIENCE:
            return Status.RANK_CAPPED
    # The dual norm is off by the rounding of the estimates, relative to the residual.
    noise = np.finfo(x.dtype).eps * np.linalg.norm(problem.values)
    is_rounded = bounds.gap(lam, known.norm) * np.linalg.norm(bounds.y) <= 256 * noise
    if not math.isfinite(bounds.objective) or (stalled >= _PATIENCE and is_rounded):
        return Status.PRECISION_FLOOR
    return Status.MAX_STEPS if is_spent else None


def _certified(
    problem: Problem,
    bounds: gap.Bounds,
    guess: float,
    tol: float,
    status: Status | None,
) -> float:
    """The gap. If there is a reason to stop, it is finite even where it exceeds tol."""
    guess, estimate = max(guess, problem.lam), bounds.gap(problem.lam, guess)
    # A relative error in the norm adds at most itself to the gap.
    margin = 0.9 * (tol - estimate) if estimate < tol else estimate
    norm = gap.dual_norm_bound(problem, bounds.y, guess, margin)
    while status is not None and norm == math.inf and margin < 1:
        norm = gap.dual_norm_bound(problem, bounds.y, guess, margin := 4 * margin)
    return bounds.gap(problem.lam, norm)


def _rotated(
    problem: Problem,
    conjugacy: _Conjugacy | None,
    old: np.ndarray,
    new: np.ndarray,
    was_active: np.ndarray,
) -> _Conjugacy | None:
    """Carried over to the rebalanced factors. A restart would double the steps."""
    if conjugacy is None:
        return None
    left, _, right = np.linalg.svd(old.T @ new * was_active, full_matrices=False)
    rotation = left @ right * was_active
    direction, preconditioned = (
        joined(a @ rotation, b @ rotation, offsets)
        for a, b, offsets in map(problem.parts, conjugacy[:2])
    )
    return _Conjugacy(direction, preconditioned, conjugacy.square)


def _descend(
    problem: Problem,
    x: np.ndarray,
    core: np.ndarray,
    last: _Conjugacy | None,
    steps: int,
) -> _Conjugacy | None:
    """Polak–Ribière steps, which move x in place."""
    precondition = problem.preconditioner(x, core, _CORE_WEIGHT)
    left, right = problem.expand(x)
    errors = problem.errors(left, right, problem.parts(x)[2])
    for _ in range(steps):
        slope = problem.weights * errors
        gradient = problem.adjoint(slope, left, right)
        gradient += problem.penalised(x)
        preconditioned = precondition(gradient)
        square = float(gradient @ preconditioned)
        if not square > 0:
            return None
        direction, descent = -preconditioned, -square
        if last is not None:
            beta = (square - float(gradient @ last.preconditioned)) / last.square
            uphill = beta * float(gradient @ last.direction)
            if beta > 0 and uphill < square / 2:
                direction += beta * last.direction
                descent += uphill
        dl, dr = problem.expand(direction)
        linear, quadratic = problem.cells.expansion(left, right, dl, dr)
        linear += problem.offsets.at_cells(problem.parts(direction)[2])
        weighted = problem.weights * linear
        length = _first_root(
            descent,
            weighted @ linear
            + 2 * (slope @ quadratic)
            + direction @ problem.penalised(direction),
            3 * (weighted @ quadratic),
            2 * (problem.weights * quadratic @ quadratic),
        )
        x += length * direction
        left += length * dl
        right += length * dr
        errors += length * (linear + length * quadratic)
        last = _Conjugacy(direction, preconditioned, square)
    return last


def _first_root(*coefficients: float) -> float:
    """Of the objective's derivative along a line: a cubic, negative at zero."""
    c0, c1, c2, c3 = map(float, coefficients)

    def is_falling(t: float) -> bool:
        return c0 + t * (c1 + t * (c2 + t * c3)) < 0

    low, high = 0.0, _FIRST_LENGTH
    while is_falling(high) and high < 1 / _FIRST_LENGTH**2:
        low, high = high, 2 * high
    while high - low > _LENGTH_TOL * high > 1e-30:
        middle = (low + high) / 2
        low, high = (middle, high) if is_falling(middle) else (low, middle)
    return low
