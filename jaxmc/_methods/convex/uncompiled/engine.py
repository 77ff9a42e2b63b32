"""The tuner's `Engine`, on `Sample`s."""

import functools
import math
from typing import Any

import numpy as np

from jaxmc._methods.convex.uncompiled import adjoint, solver
from jaxmc._methods.convex.uncompiled.offsets import Offsets
from jaxmc._methods.convex.uncompiled.problem import Problem
from jaxmc._methods.convex.uncompiled.sample import Sample
from jaxmc._methods.offsets import likely_ridge
from jaxmc._solvers.solution import Solution
from jaxmc._solvers.stages import LAST_SPARSE_CAP, TRIAL_CAP
from jaxmc._tuning.engine import Role
from jaxmc._tuning.hyperparameters import FIRST_MIX
from jaxmc._tuning.search import Evaluation, Search
from jaxmc._tuning.space import Space
from jaxmc._tuning.terms import Values
from jaxmc._tuning.tuner import Start, Tuner, as_dict, begin_at, is_free, params_at


class Uncompiled:
    def begin(self, tuner: Tuner, train: Sample, start: Start) -> tuple[Space, Search]:
        start = {"mix": FIRST_MIX} | as_dict(start)
        if start.get("offsets") is True:
            ridge = likely_ridge(train.cells, train.values)
            start["offsets"] = tuple(ridge[axis] for axis in train.axes)
        largest = functools.partial(self.lambda_max, tuner, train=train)
        return begin_at(tuner, start, largest, train.dtype)

    def solve(
        self,
        tuner: Tuner,
        params: Values,
        train: Sample,
        init: Solution | None,
        role: Role = "search",
    ) -> Solution:
        problem, cap = train.problem(params), self.max_rank(tuner, train)
        is_trial = role == "trial" and cap >= 2 * TRIAL_CAP
        limits = solver.Limits(
            float(tuner.tol),
            tuner.max_steps,
            TRIAL_CAP if is_trial else cap,
            is_trial,
            role == "final",
        )
        start = train.point(problem, init) if init is not None and init.rank else None
        return train.solution(problem, solver.solve(problem, start, limits))

    def evaluate(
        self,
        tuner: Tuner,
        space: Space,
        point: Any,
        split: tuple[Sample, Sample],
        sol: Solution,
    ) -> Evaluation:
        (train, held_out), params = split, params_at(space, point)
        problem = train.problem(params)
        x = train.point(problem, sol)
        loss, slope = _held_out_loss(problem, x, held_out)
        is_searched = is_free(space)
        gradient = np.full(point.shape, np.nan if is_searched else 0, point.dtype)
        if sol.converged and is_searched:
            by_log = adjoint.by_log_penalties(problem, x, sol.dual, slope, tuner.tol)
            slopes = _by_coordinate(train, problem, float(params["mix"]), by_log)
            gradient[:] = np.hstack([slopes[name] for name, _ in space.transforms])
        scores: tuple[Any, Any] = np.asarray(loss, point.dtype), gradient
        return Evaluation(*scores, sol.rank, sol.converged)

    def lambda_max(self, tuner: Tuner, params: Values, train: Sample) -> float:
        problem = train.problem(params | {"lam": 1.0})
        return solver.lambda_max(problem, problem.offsets.fit(problem.values))

    def max_rank(self, tuner: Tuner, train: Sample) -> int:
        return min(train.cells.shape[1], tuner.max_rank or LAST_SPARSE_CAP)


def _held_out_loss(
    problem: Problem, x: np.ndarray, held_out: Sample
) -> tuple[float, np.ndarray]:
    """Return the held-out RMSE, and its gradient in the point."""
    cells, factors = held_out.cells, problem.expand(x)
    there = problem._replace(
        cells=cells, values=held_out.values, offsets=problem.offsets.on(cells)
    )
    errors = there.errors(*factors, problem.parts(x)[2])
    if not (total := held_out.weights.sum()):
        return math.nan, 0 * x
    weighted = held_out.weights / total * errors
    loss = math.sqrt(weighted @ errors)
    return loss, there.adjoint(weighted / (loss or 1), *factors)


def _by_coordinate(
    train: Sample, problem: Problem, mix: float, by_log: np.ndarray
) -> dict[str, Any]:
    """Return the loss's slopes by name: in the mix, and in the others' logarithms."""
    a, b, offsets = problem.parts(by_log)
    slopes = {"lam": a.sum() + b.sum(), "mix": 0.0, "offsets": np.zeros(2)}
    for k, (side, factor) in enumerate(((problem.row, a), (problem.col, b))):
        each, relative = factor.sum(axis=1), train.relative_counts()[k]
        squares = np.where(relative > 0, mix * relative + 1 - mix, np.inf)
        slopes["mix"] += each[: side.size] @ ((relative - 1) / squares)
        if isinstance(problem.offsets, Offsets):
            own = offsets[problem.offsets.parts[k]]
            slopes["offsets"][train.axes[k]], each = own.sum(), each + own
        if side.features:
            for name, part in zip(train.blocks[k], side.features.parts, strict=True):
                # Twice the scale is a quarter of the penalty.
                slopes[name] = -2 * each[side.size :][part].sum()
    return slopes
