"""From a solver's arguments to its loop: the checks, and the derivative."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._derivative.implicit import Method, differentiable, with_derivative_status
from jaxmc._derivative.optimum import DERIVATIVE_STEPS, Accuracy
from jaxmc._host.warnings import warn
from jaxmc._numerics.arrays import on_device
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.checks import check_number, concrete, static_count, static_rank
from jaxmc._numerics.meshes import automatically_sharded
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, checked_cell_weights, checked_weights
from jaxmc._problems.objectives import Penalized
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status, default_tol
from jaxmc._solvers import fixed_rank, stages, uncompiled
from jaxmc._solvers.solver import Solver
from jaxmc._solvers.uncompiled import compressed_problem, suits_numpy
from jaxmc._terms.datafits import DataFit, checked_datafit
from jaxmc._terms.features import FeaturesLike, checked_features
from jaxmc._terms.offsets import checked_offsets
from jaxmc._terms.penalty import WeightedNuclearNorm

MAX_STEPS = 20_000

Ridge = ArrayLike | tuple[ArrayLike, ArrayLike] | None


@core_settings
def solve_problem(
    problem: Problem,
    solver: Solver,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Any problem by any solver: certified, up the rank caps, and differentiable."""
    obs, dtype = problem.obs, problem.obs.values.dtype
    tol = default_tol(dtype) if tol is None else tol
    accuracy = _accuracy(tol, derivative_steps, dtype)
    if max_rank is not None:
        max_rank = static_count("max_rank", max_rank)
    caps = stages.rank_caps(obs, max_rank)
    start = _checked_start(init, obs)
    return _with_derivative(
        lambda problem, settings: stages.solve(solver, caps, problem, *settings),
        caps,
        problem,
        accuracy,
        (start, accuracy.tol, _steps("max_steps", max_steps)),
        check_derivative,
    )


@core_settings
def solve_fixed_rank(
    problem: Problem,
    rank: int,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
    init: Solution | None,
    derivative_steps: ArrayLike,
    check_derivative: bool,
    gap: float,
) -> Solution:
    """The local fit. It proves nothing, so ``gap`` stands in for a figure."""
    obs = problem.obs
    rank, dtype = static_rank(rank, obs.shape), obs.values.dtype
    tol = fixed_rank.default_tol(dtype) if tol is None else tol
    accuracy = _accuracy(tol, derivative_steps, dtype)
    start = fixed_rank.start(obs, rank, _checked_start(init, obs))

    def solve(problem: Problem, settings: tuple) -> Solution:
        init, tol, steps = settings
        if suits_numpy(uncompiled.MAX_SOLVE_SIZE, problem, settings):
            problem, data = compressed_problem(problem)
            small = problem, data.start(init), np.asarray(tol), np.asarray(steps)
            with in_numpy():
                sol = fixed_rank.solve(*small, rank)
            sol = data.solution(sol)
        else:
            sol = fixed_rank.solve(problem, init, tol, steps, rank)
        return sol._replace(gap=on_device(gap, dtype))

    return _with_derivative(
        solve,
        (rank,),
        problem,
        accuracy,
        (start, accuracy.tol, _steps("max_steps", max_steps)),
        check_derivative,
    )


def _with_derivative(
    solve: Callable[[Problem, Any], Solution],
    widths: tuple[int, ...],
    problem: Problem,
    accuracy: Accuracy,
    settings: Any,
    is_checked: bool,
) -> Solution:
    found = automatically_sharded(solve, *jax.lax.stop_gradient((problem, settings)))
    if (status := concrete(found.status)) is not None and status != Status.CONVERGED:
        warn(f"The solve did not converge. {Status(int(status)).message}")
    given = Method(widths, takes_collapse=True), problem, accuracy
    dtype = found.left.dtype
    sol = differentiable(*given, found._replace(dual=on_device(found.dual, dtype)))
    sol = with_derivative_status(*given, sol) if is_checked else sol
    # A dual point from float64 is feasible only with all its digits.
    keeps_digits = found.dual.dtype != dtype and concrete(sol.dual) is not None
    return sol._replace(dual=found.dual) if keeps_digits else sol


@core_settings
def checked_problem(
    obs: Observations,
    kind: Any,
    parameter: Any,
    weights: Weights | None,
    offsets: Ridge,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
) -> Problem:
    dtype = checked_observations(obs).values.dtype
    names = [field.name for field in dataclasses.fields(kind)]
    objective = kind(*(_number(name, parameter, dtype) for name in names))
    blocks, fit = checked_features(features, obs), checked_datafit(datafit, obs)
    if kind is not Penalized and not fit.is_squared:
        raise ValueError(
            "The scaled problem estimates a Gaussian noise level, and is convex only "
            "under the squared loss. Use solve_penalized for this one."
        )
    return Problem(
        obs,
        objective,
        WeightedNuclearNorm(checked_weights(weights, obs), blocks),
        checked_offsets(offsets, obs, blocks),
        fit,
        checked_cell_weights(cell_weights, obs),
    )


def _number(name: str, x: Any, dtype: DTypeLike) -> Array:
    check_number(name, x)
    return on_device(x, dtype)


def _steps(name: str, steps: ArrayLike) -> Array:
    check_number(name, steps, positive=True, at_most=2**31 - 1)
    return on_device(steps, jnp.int32)


def _accuracy(
    tol: ArrayLike, derivative_steps: ArrayLike, dtype: DTypeLike
) -> Accuracy:
    steps = _steps("derivative_steps", derivative_steps)
    return Accuracy(_number("tol", tol, dtype), steps)


def _checked_start(init: Solution | None, obs: Observations) -> Solution | None:
    if init is None:
        return None
    if not isinstance(init, Solution):
        raise TypeError(
            f"init must be a Solution, but is a {type(init).__name__}. To start from a "
            "matrix, pass solve_rank(observe(matrix), rank)."
        )
    if init.shape != obs.shape or init.left.ndim != 2:
        raise ValueError(
            f"init must be one solution of shape {obs.shape}, but its factors have "
            f"shapes {init.left.shape} and {init.right.shape}."
        )
    status = concrete(init.status)
    if status is not None and status == Status.INVALID_INPUT:
        raise ValueError("init comes from invalid input, and holds NaN. Leave it out.")
    if init.dual.shape != obs.values.shape:
        init = init._replace(dual=jnp.zeros_like(obs.values))
    dtype, init = obs.values.dtype, init._replace(derivative_status=None)
    return jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(dtype), init)
