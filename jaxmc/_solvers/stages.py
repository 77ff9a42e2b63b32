"""Raise the rank cap while it binds, so that a low rank is solved cheaply."""

import functools
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics import xla
from jaxmc._numerics.arrays import float64, is_float, on_device
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.loops import when
from jaxmc._numerics.programs import is_staged
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import DenseObservations, Observations
from jaxmc._solvers import driver, gains
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution, Status
from jaxmc._solvers.solver import Solver
from jaxmc._solvers.start import zero_solution
from jaxmc._terms.features import NO_FEATURES, Features

# More caps would waste fewer columns in a step, but each costs a compilation. With the
# driver's four extra columns, these are multiples of 8.
_CAPS = (20, 60, 124, 252, 508)
# The default width of the factors on the sparse layout: the rank allowed, for memory.
SPARSE_MAX_RANK = 128
# Up to this many sparse entries, the first cap saves less than it takes to compile.
_MAX_ENTRIES_TO_SKIP_FIRST_CAP = 1_000_000
# A trial point is abandoned once a cap this wide binds. A wider one would waste fewer
# trials, but compile solvers that the final fit does not need.
TRIAL_CAP = _CAPS[1]
LAST_SPARSE_CAP = _CAPS[-1]
_CURED_BY_FLOAT64 = Status.PRECISION_FLOOR, Status.OVERFLOW
# Features of this size hardly ever get a certificate in float32, so it is not tried.
_MAX_FLOAT32_SIZE = 1e4

T = TypeVar("T")


def rank_caps(obs: Observations, max_rank: int | None) -> tuple[int, ...]:
    """The caps for `solve`. The last is the width of the solution's factors.

    Traced input compiles all of them, so there are at most three, far apart.
    """
    if max_rank is not None:
        return (min(*obs.shape, max_rank),)
    return _up_to(_last_cap(obs, SPARSE_MAX_RANK), _CAPS[:3:2], ratio=4)


def host_caps(obs: Observations, max_rank: int | None) -> tuple[int, ...]:
    """The caps for concrete input, which compiles only those that it reaches."""
    last = (
        _last_cap(obs, LAST_SPARSE_CAP)
        if max_rank is None
        else min(*obs.shape, max_rank)
    )
    is_sparse = not isinstance(obs, DenseObservations)
    skips_first = is_sparse and obs.values.size <= _MAX_ENTRIES_TO_SKIP_FIRST_CAP
    return _up_to(last, _CAPS[skips_first:], ratio=2)


def _last_cap(obs: Observations, if_sparse: int) -> int:
    short = min(obs.shape)
    return short if isinstance(obs, DenseObservations) else min(short, if_sparse)


def _up_to(last: int, candidates: tuple[int, ...], ratio: int) -> tuple[int, ...]:
    """A cap is worth its compilation if the last is ``ratio`` times as wide."""
    return *(cap for cap in candidates if ratio * cap <= last), last


def cold_start(
    obs: Observations, max_rank: int | None, features: Features = NO_FEATURES
) -> Solution:
    """A start with the shapes of the solution, for a loop to carry."""
    return zero_solution(obs, rank_caps(obs, max_rank)[-1])._for_features(features)


def solve(
    solver: Solver,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    tol: Any,
    max_steps: Any,
) -> Solution:
    """`solve_unpadded`, with factors as wide as the last cap."""
    sol = solve_unpadded(solver, caps, problem, init, tol, max_steps)
    return sol._resized(caps[-1])


@core_settings
def solve_unpadded(
    solver: Solver,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    tol: Any,
    max_steps: Any,
    is_trial: bool = False,
) -> Solution:
    """Solve under the first cap that holds ``init``, and the next while they bind.

    The stages share ``max_steps``. On concrete input, a stage that is not needed is not
    compiled, the factors are as wide as the last cap that was used, and a trial stops
    short of the wide caps.

    Concrete features too large for float32 are solved in float64. The solution is then
    rounded, but for its dual point, which would not stay feasible: that is in NumPy.
    """
    dtype, size = (
        problem.obs.values.dtype,
        _size_to_widen(problem, init, tol, max_steps),
    )
    eps = np.finfo(dtype).eps
    if size < _MAX_FLOAT32_SIZE:
        sol = _through_caps(solver, caps, problem, init, tol, max_steps, is_trial, eps)
        if size < gains.RAW_SIZE or int(sol.status) not in _CURED_BY_FLOAT64:
            return sol
    with float64():
        problem, init, tol, eps = _in(np.float64, (problem, init, tol, eps))
        sol = _through_caps(solver, caps, problem, init, tol, max_steps, is_trial, eps)
        return _in(dtype, sol)._replace(dual=np.asarray(sol.dual))


def _size_to_widen(problem: Problem, *others: object) -> float:
    """That of the largest product of features; zero if float64 is not an option."""
    values = problem.obs.values
    if values.dtype != np.float32 or not gains.apply_to(problem) or is_staged():
        return 0
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((problem, others))):
        return 0
    has_float64 = xla.has_float64(xla.default_devices()[0])
    return float(np.nan_to_num(gains.largest_size(problem))) * has_float64


def _in(dtype: DTypeLike, tree: T) -> T:
    return jax.tree.map(lambda x: on_device(x, dtype) if is_float(x) else x, tree)


def _through_caps(
    solver: Solver,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    tol: ArrayLike,
    max_steps: ArrayLike,
    is_trial: bool,
    eps: ArrayLike,
) -> Solution:
    def run(sol: Solution, cap: int, budget: Any) -> Solution:
        spent = _on_host(sol.steps)
        provisional: Any = np.bool_(cap < caps[-1])
        left = _on_host(budget) - spent
        limits = driver.Limits(cast(Array, tol), left, provisional, cast(Array, eps))
        result = driver.solve(problem, sol._resized(cap), limits, cap, solver)
        if concrete(spent) == 0:
            return result
        return result._replace(steps=result.steps + spent)

    def run_padded(sol: Solution, cap: int, needed: Any) -> Solution:
        # Under vmap, members that do not need this stage take no steps in it.
        return run(sol, cap, jnp.where(needed, max_steps, sol.steps))._resized(caps[-1])

    unsolved: Any = {"steps": np.int32(0), "status": np.int32(Status.RANK_CAPPED)}
    sol = zero_solution(problem.obs, caps[0]) if init is None else init
    sol = sol._replace(**unsolved)._for_features(problem.penalty.features)
    for cap in caps:
        has_room = init is None or cap == caps[-1] or _on_host(init.rank) <= cap
        needed = (_on_host(sol.status) == Status.RANK_CAPPED) & has_room
        if concrete(needed) is None:
            sol = sol._resized(caps[-1])
            sol = when(needed, functools.partial(run_padded, sol, cap, needed), sol)
        elif needed:
            sol = run(sol, cap, max_steps)
            if is_trial and cap >= TRIAL_CAP:
                break
    return sol


def _on_host(x: Any) -> Any:
    """In NumPy unless it is traced, since JAX would compile each scalar operation."""
    value = concrete(x)
    return x if value is None else value
