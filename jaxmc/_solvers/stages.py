"""Raise the rank cap while it binds, so that a low rank is solved cheaply."""

import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics import xla
from jaxmc._numerics.arrays import float64, is_float, on_device
from jaxmc._numerics.backend import in_numpy, is_numpy
from jaxmc._numerics.checks import concrete
from jaxmc._numerics.loops import when
from jaxmc._numerics.programs import is_staged
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import DenseObservations, Observations
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status
from jaxmc._solvers import driver, gains
from jaxmc._solvers.choice import Chosen
from jaxmc._solvers.driver import Limits
from jaxmc._solvers.start import zero_solution
from jaxmc._solvers.uncompiled import compressed_problem, most_steps, suits_numpy
from jaxmc._terms.features import NO_FEATURES, Features

# More caps would waste fewer columns in a step, but each costs a compilation. With the
# driver's four extra columns, these are multiples of 8.
_CAPS = (20, 60, 124, 252, 508)
# The default width of the factors on the sparse layout: the rank allowed, for memory.
SPARSE_MAX_RANK = 128
# Up to this many sparse entries, the first cap saves less than it takes to compile.
_MAX_ENTRIES_TO_SKIP_FIRST_CAP = 1_000_000
# Up to this many cells, a second cap takes as long to compile as it saves in hundreds
# of solves. At five times as many, it pays within thirty.
_MAX_CELLS_OF_ONE_WIDTH = 2**14
# At first, a trial point is abandoned once a cap this wide binds. A wider one would
# waste fewer trials, but compile solvers that the final fit does not need.
FIRST_TRIAL_CAP = _CAPS[1]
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


def traced_caps(caps: tuple[int, ...], obs: Observations) -> tuple[int, ...]:
    """Return the rank caps for traced input, which compiles every one of them."""
    return caps[-1:] if math.prod(obs.shape) <= _MAX_CELLS_OF_ONE_WIDTH else caps


def search_caps(obs: Observations, max_rank: int | None) -> tuple[int, ...]:
    """The caps for concrete input, which compiles only those that it reaches."""
    is_tiled = not (is_numpy() or isinstance(obs, DenseObservations))
    skips_first = is_tiled and obs.values.size <= _MAX_ENTRIES_TO_SKIP_FIRST_CAP
    return _up_to(last_search_cap(obs, max_rank), _CAPS[skips_first:], ratio=2)


def cap_beyond(rank: int) -> int | None:
    """Return the cap for trials once this rank has proved of use; None for no cap."""
    return next((cap for cap in _CAPS if cap >= max(2 * rank, FIRST_TRIAL_CAP)), None)


def last_search_cap(obs: Observations, max_rank: int | None) -> int:
    return _last_cap(obs, _CAPS[-1]) if max_rank is None else min(*obs.shape, max_rank)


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


class Effort(NamedTuple):
    tol: ArrayLike
    max_steps: ArrayLike
    # For a search on the host: a cap to give up at, and whether to skip the proof.
    trial_cap: int | None = None
    is_rough: np.bool_ | None = None

    def limits(self, steps: ArrayLike, is_provisional: bool, eps: ArrayLike) -> Limits:
        fields = self.tol, steps, np.bool_(is_provisional), eps, self.is_rough
        return Limits._make(fields)


def solve(
    solver: Chosen,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    tol: Array,
    max_steps: Array,
) -> Solution:
    """`solve_unpadded`, in NumPy if that is quicker, and as wide as the last cap."""
    spent = 0
    inputs = problem, init, tol, max_steps
    if solver.suits_numpy and suits_numpy(*inputs):
        small, data = compressed_problem(problem)
        budget = np.minimum(np.asarray(max_steps), np.int32(most_steps(small.obs)))
        start, effort = data.start(init), Effort(np.asarray(tol), budget)
        with in_numpy():
            found = solve_unpadded(solver, caps, small, start, effort)._resized(
                caps[-1]
            )
        init, spent = data.solution(found), int(found.steps)
        if found.status != Status.MAX_STEPS or budget == max_steps:
            return init
        init, max_steps = _in(problem.obs.values.dtype, init), max_steps - spent
    sol = solve_unpadded(solver, caps, problem, init, Effort(tol, max_steps))
    return (sol._replace(steps=sol.steps + spent) if spent else sol)._resized(caps[-1])


@core_settings
def solve_unpadded(
    solver: Chosen,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    effort: Effort,
) -> Solution:
    """Solve under the first cap that holds ``init``, and the next while they bind.

    The stages share ``max_steps``. On concrete input, a stage that is not needed is not
    compiled, and the factors are as wide as the last cap that was used.

    Concrete features too large for float32 are solved in float64. The solution is then
    rounded, but for its dual point, which would not stay feasible: that is in NumPy.
    """
    is_traced = _is_traced((solver, problem, init, effort))
    caps = caps if solver.gains_from_caps else caps[-1:]
    caps = traced_caps(caps, problem.obs) if is_traced else caps
    dtype, size = problem.obs.values.dtype, 0 if is_traced else _size_to_widen(problem)
    eps = np.finfo(dtype).eps
    if size < _MAX_FLOAT32_SIZE:
        through_caps = _traced_stages if is_traced else _concrete_stages
        sol = through_caps(solver, caps, problem, init, effort, eps)
        if size < gains.RAW_SIZE or int(sol.status) not in _CURED_BY_FLOAT64:
            return sol
    with float64():
        problem, init, tol, eps = _in(np.float64, (problem, init, effort.tol, eps))
        effort = effort._replace(tol=tol)
        sol = _concrete_stages(solver, caps, problem, init, effort, eps)
        return _in(dtype, sol)._replace(dual=np.asarray(sol.dual))


def _is_traced(tree: object) -> bool:
    if is_numpy():
        return False
    return is_staged() or any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def _size_to_widen(problem: Problem) -> float:
    """That of the largest product of features; zero if float64 is not an option."""
    if problem.obs.values.dtype != np.float32 or not gains.apply_to(problem):
        return 0
    has_float64 = is_numpy() or xla.has_float64(xla.default_devices()[0])
    return float(np.nan_to_num(gains.largest_size(problem))) * has_float64


def _in(dtype: DTypeLike, tree: T) -> T:
    return jax.tree.map(lambda x: on_device(x, dtype) if is_float(x) else x, tree)


def _concrete_stages(
    solver: Chosen,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    effort: Effort,
    eps: ArrayLike,
) -> Solution:
    """The scalars stay in NumPy, since JAX would compile each operation on them."""
    sol, spent, budget = init, np.int32(0), np.asarray(effort.max_steps)
    rank = 0 if init is None else np.count_nonzero(init.singular_values)
    if init is None and not is_numpy():  # so that cold and warm solves compile once
        sol = zero_solution(problem.obs, caps[0])
    enough = min(max(effort.trial_cap or caps[-1], rank), caps[-1])
    last = next(cap for cap in caps if cap >= enough)
    tried = [cap for cap in caps if min(rank, last) <= cap <= last]
    if is_numpy() and solver.widens_in_numpy:
        tried = tried[-1:]
    for cap in tried:
        limits = effort.limits(budget - spent, cap < caps[-1], eps)
        sol = sol and problem.fitting(sol)
        start = sol and sol._resized(min(cap, sol.left.shape[1]) if is_numpy() else cap)
        sol = driver.solve(problem, start, limits, cap, solver)
        spent = spent + np.int32(int(sol.steps))
        if concrete(sol.status) != Status.RANK_CAPPED:
            break
    assert sol is not None
    if is_numpy():  # which widens float32 on meeting an integer array
        sol = _in(problem.obs.values.dtype, sol)
    return sol._replace(steps=on_device(spent, np.int32))


def _traced_stages(
    solver: Chosen,
    caps: tuple[int, ...],
    problem: Problem,
    init: Solution | None,
    effort: Effort,
    eps: ArrayLike,
) -> Solution:
    def run(sol: Solution | None, cap: int, budget: ArrayLike) -> Solution:
        limits = effort.limits(budget, cap < caps[-1], eps)
        start = sol and problem.fitting(sol)._resized(cap)
        return driver.solve(problem, start, limits, cap, solver)._resized(caps[-1])

    def go_on(sol: Solution, cap: int, needed: Array) -> Solution:
        # Under vmap, members that do not need this stage take no steps in it.
        result = run(sol, cap, jnp.where(needed, effort.max_steps - sol.steps, 0))
        return result._replace(steps=result.steps + sol.steps)

    if init is None or len(caps) == 1:
        sol, caps_left = run(init, caps[0], effort.max_steps), caps[1:]
    else:
        sol = init._replace(steps=np.int32(0), status=np.int32(Status.RANK_CAPPED))
        sol = problem.fitting(sol)._resized(caps[-1])
        caps_left = caps
    for cap in caps_left:
        has_room = init is None or cap == caps[-1] or init.rank <= cap
        needed = (sol.status == Status.RANK_CAPPED) & has_room
        sol = when(needed, functools.partial(go_on, sol, cap, needed), sol)
    return sol
