"""From a solver's arguments to its loop: the checks, and the derivative."""

import math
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
from jaxmc._numerics.arrays import as_float, on_device
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.checks import check_number, concrete, static_count, static_rank
from jaxmc._numerics.meshes import automatically_sharded
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status, default_tol
from jaxmc._solvers import fixed_rank, stages
from jaxmc._solvers.choice import Chosen
from jaxmc._solvers.start import from_matrix, zero_solution
from jaxmc._solvers.uncompiled import compressed_problem, suits_numpy

MAX_STEPS = 20_000

Start = Solution | ArrayLike | None


@core_settings
def solve_problem(
    problem: Problem,
    solver: Chosen,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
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
    start = _checked_start(init, problem)
    return _with_derivative(
        lambda problem, settings: stages.solve(
            settings[0], caps, problem, *settings[1:]
        ),
        caps,
        problem,
        accuracy,
        (solver, start, accuracy.tol, _steps("max_steps", max_steps)),
        check_derivative,
    )


@core_settings
def solve_fixed_rank(
    problem: Problem,
    rank: int,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
    init: Start,
    derivative_steps: ArrayLike,
    check_derivative: bool,
    gap: float,
) -> Solution:
    """The local fit. It proves nothing, so ``gap`` stands in for a figure."""
    obs = problem.obs
    rank, dtype = static_rank(rank, obs.shape), obs.values.dtype
    tol = fixed_rank.default_tol(dtype) if tol is None else tol
    accuracy = _accuracy(tol, derivative_steps, dtype)
    start = fixed_rank.start(obs, rank, _checked_start(init, problem))

    def solve(problem: Problem, settings: tuple) -> Solution:
        init, tol, steps = settings
        if suits_numpy(problem, settings):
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


def no_gap() -> float:
    """`jax.debug_nans` would take NaN for a fault, once it leaves a program."""
    return math.inf if jax.debug_nans.value else math.nan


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
    widths = stages.traced_caps(widths, problem.obs) if status is None else widths
    given = Method(widths, takes_collapse=True), problem, accuracy
    dtype = found.left.dtype
    sol = differentiable(*given, found._replace(dual=on_device(found.dual, dtype)))
    sol = with_derivative_status(*given, sol) if is_checked else sol
    # A dual point from float64 is feasible only with all its digits.
    keeps_digits = found.dual.dtype != dtype and concrete(sol.dual) is not None
    return sol._replace(dual=found.dual) if keeps_digits else sol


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


def checked_estimate(
    name: str, x: Solution | ArrayLike, obs: Observations
) -> Solution | Array:
    """Return one solution or matrix of the shape of ``obs``, in its dtype."""
    dtype = obs.values.dtype
    if not isinstance(x, Solution):
        if np.shape(x) != obs.shape:
            raise ValueError(
                f"{name} must be a Solution or a matrix of shape {obs.shape}, but is "
                f"a {type(x).__name__} of shape {np.shape(x)}."
            )
        matrix = as_float(x).astype(dtype)
        if (known := concrete(matrix)) is not None and not np.isfinite(known).all():
            raise ValueError(f"{name} must be finite, but holds inf or NaN.")
        return matrix
    if x.shape != obs.shape or x.left.ndim != 2:
        raise ValueError(
            f"{name} must be one solution of shape {obs.shape}, but its factors have "
            f"shapes {x.left.shape} and {x.right.shape}."
        )
    status = concrete(x.status)
    if status is not None and status == Status.INVALID_INPUT:
        raise ValueError(f"{name} comes from invalid input, and holds NaN.")
    x = x._replace(derivative_status=None, outliers=None)
    return jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(dtype), x)


def _checked_start(init: Start, problem: Problem) -> Solution | None:
    if init is None:
        return None
    obs, start = problem.obs, checked_estimate("init", init, problem.obs)
    if not isinstance(start, Solution):
        return from_matrix(
            zero_solution(obs, 1), start, problem.weights, problem.offsets.has_mean
        )
    if start.dual.shape != obs.values.shape:
        return start._replace(dual=jnp.zeros_like(obs.values))
    return start
