"""The one loop: step in rounds, adapt τ, and stop on a certified gap or a reason."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, full_precision, is_float, select, squared
from jaxmc._observations.weights import inverse
from jaxmc._solvers import admm, gap
from jaxmc._solvers.objectives import Scaled
from jaxmc._solvers.problem import Problem, restore, standard_start, standardise
from jaxmc._solvers.solution import Solution, Status
from jaxmc._solvers.start import data_size, first_iterate

# The fewest columns of the block beyond max_rank. They speed the power steps, and
# show whether the cap binds.
_SPARE = 4
_ROUND = 5
# The most rounds between looks at the gap, and how early a look is hazarded.
_BLIND_ROUNDS = 4
_HOPE = 2
# Rounds without a better gap after which a capped or rounded iteration is given up.
_PATIENCE = 20
_RUNNING = -1


class Limits(NamedTuple):
    tol: Array
    max_steps: Array
    # Whether a wider solve follows, so that a binding cap should end this one early.
    provisional: Array


class _Walk(NamedTuple):
    """The iteration, as of its last round of steps."""

    x: admm.Iterate
    tau: Array
    steps: Array
    rounds: Array
    movement: Array  # in that round
    size: Array  # of the iterate, in the same norm


class _State(NamedTuple):
    """The iteration, as of the last look at its gap."""

    walk: _Walk
    seen: gap.Assessment
    estimate: Array  # of the gap
    target: Array  # the estimate at which to try for a certificate
    best: Array  # the least estimate so far
    idle: Array  # rounds since then
    status: Array  # the reason to stop, should the certificate fail


@functools.partial(jax.jit, static_argnames="max_rank")
@full_precision
def solve(problem: Problem, init: Solution, limits: Limits, max_rank: int) -> Solution:
    n_rows, n_cols = problem.obs.shape
    if n_rows < n_cols:
        return solve(
            problem.transpose(), init._transpose(), limits, max_rank
        )._transpose()
    valid = problem.is_valid() & (limits.tol >= 0) & _is_finite(init)
    standard, units = standardise(problem)
    # Invalid input is solved as zeros, which ends at once.
    inputs = (standard, standard_start(init, units))
    standard, init = jax.tree.map(lambda x: _zero_unless(valid, x), inputs)
    x, tau = first_iterate(standard, init, min(_block_width(max_rank), n_cols))
    state = _iterate(standard, x, tau, limits, max_rank, valid)
    sol = restore(_solution(standard, state, max_rank), problem.objective, units)
    return select(valid, sol, _invalid(sol))


def _block_width(max_rank: int) -> int:
    """Multiples of 8 fill the processor's vectors."""
    return -(-(max_rank + _SPARE) // 8) * 8


def _iterate(
    problem: Problem,
    x: admm.Iterate,
    tau: Array,
    limits: Limits,
    max_rank: int,
    valid: Array,
) -> _State:
    def is_short(state: _State) -> Array:
        return (state.status == _RUNNING) & ~(state.estimate <= state.target)

    def attempt(state: _State) -> _State:
        state = jax.lax.while_loop(
            is_short, lambda state: _advance(problem, state, limits, max_rank), state
        )
        is_last = state.status != _RUNNING
        seen = gap.certify(problem, state.walk.x, state.seen, limits.tol, is_last)
        done = gap.bounds(problem, seen).gap <= limits.tol
        return state._replace(
            seen=seen,
            target=jnp.minimum(state.target, state.estimate) / 2,
            status=jnp.where(done, Status.CONVERGED, state.status),
        )

    zero, unknown = jnp.zeros((), jnp.int32), jnp.full_like(tau, jnp.inf)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(gap.assess, problem, x))
    first = _State(
        walk=_Walk(x, tau, zero, zero, unknown, unknown),
        seen=blank,
        estimate=unknown,
        target=0.9 * limits.tol,
        best=unknown,
        idle=zero,
        status=jnp.where(valid, zero + _RUNNING, Status.INVALID_INPUT),
    )
    return jax.lax.while_loop(lambda state: state.status == _RUNNING, attempt, first)


def _advance(problem: Problem, state: _State, limits: Limits, max_rank: int) -> _State:
    """Step until the gap may have reached its target, and then look.

    A look costs as much as three steps. The gap falls roughly as the movement does,
    which is cheap to follow. The first look comes before any step.
    """
    last = state.walk
    goal = jnp.where(last.rounds > 0, last.movement * state.target / state.estimate, 0)

    def is_blind(walk: _Walk) -> Array:
        taken = walk.rounds - last.rounds
        is_far = walk.movement > _HOPE * jnp.maximum(goal, limits.tol * walk.size / 8)
        goes_on = (taken == 0) | (is_far & (taken < _BLIND_ROUNDS))
        return (state.best < jnp.inf) & (walk.steps < limits.max_steps) & goes_on

    walk = jax.lax.while_loop(
        is_blind, lambda walk: _round(problem, walk, limits, max_rank), last
    )
    seen = gap.assess(problem, walk.x)
    estimate = gap.bounds(problem, seen).gap
    improved = estimate < 0.99 * state.best
    idle = jnp.where(improved, 0, state.idle + walk.rounds - last.rounds)
    best = jnp.where(improved, estimate, state.best)
    status = _reason_to_stop(walk, estimate, idle >= _PATIENCE, limits)
    return _State(walk, seen, estimate, state.target, best, idle, status)


def _round(problem: Problem, walk: _Walk, limits: Limits, max_rank: int) -> _Walk:
    tau, rounds = walk.tau, walk.rounds + 1
    length = jnp.where(rounds > 20, 2 * _ROUND, _ROUND)
    length = jnp.minimum(limits.max_steps - walk.steps, length)
    x = jax.lax.fori_loop(
        0, length, lambda _, x: admm.step(problem, x, tau, max_rank), walk.x
    )
    primal, dual = admm.distance(walk.x, x)
    size = jnp.sqrt(squared(x.left) + tau**2 * squared(x.multiplier))
    walk = _Walk(
        x, tau, walk.steps + length, rounds, jnp.hypot(primal, tau * dual), size
    )
    adapted = _adapted(tau, primal, dual, rounds)
    return walk._replace(tau=jnp.where(_at_floor(walk), tau, adapted))


def _at_floor(walk: _Walk) -> Array:
    return walk.movement <= 256 * jnp.finfo(walk.tau.dtype).eps * walk.size


def _reason_to_stop(
    walk: _Walk, estimate: Array, stalled: Array, limits: Limits
) -> Array:
    overflow, spent = walk.x.overflow, walk.steps >= limits.max_steps
    # Early steps overshoot the rank, so a cap binds only once they have died down.
    binds = overflow > walk.movement / 4
    settled = (walk.movement <= limits.tol * walk.size) | stalled
    lingers = (overflow > 0) & stalled & (limits.provisional | ~_at_floor(walk))
    return jnp.select(
        [
            ~jnp.isfinite(estimate),
            (binds & (settled | spent | limits.provisional)) | lingers,
            _at_floor(walk) & stalled,
            spent,
        ],
        [
            Status.PRECISION_FLOOR,
            Status.RANK_CAPPED,
            Status.PRECISION_FLOOR,
            Status.MAX_STEPS,
        ],
        _RUNNING,
    ).astype(jnp.int32)


def _adapted(tau: Array, primal: Array, dual: Array, rounds: Array) -> Array:
    """Move τ towards ‖ΔY‖ / ‖ΔE‖, ever more seldom, so that the method converges."""
    ratio = primal / (tau * dual)
    period = jnp.select([rounds < 6, rounds < 200], [1, 4], 40)
    is_due = (rounds % period == 0) & (jnp.abs(jnp.log(ratio)) > 0.4)
    return jnp.where(is_due, tau * jnp.clip(jnp.sqrt(ratio), 0.25, 4), tau)


def _solution(problem: Problem, state: _State, max_rank: int) -> Solution:
    x, fit = state.walk.x, state.seen.fit
    objective, certified, dual_scale = gap.bounds(problem, state.seen)
    values = jnp.linalg.norm(x.left, axis=0)
    root, unweight = jnp.sqrt(values), inverse(problem.weights)
    misfit = fit.residual
    if isinstance(problem.objective, Scaled):
        misfit = jnp.where(x.slack > 0, fit.misfit, 0)
    return Solution(
        left=unweight.row[:, None] * x.left * divide(1, root),
        right=unweight.col[:, None] * x.basis * root,
        singular_values=values,
        mean=x.offsets.mean,
        row_offsets=x.offsets.row,
        col_offsets=x.offsets.col,
        dual=dual_scale * state.seen.y,
        objective=objective,
        gap=certified,
        sigma=misfit / jnp.sqrt(fit.q),
        steps=state.walk.steps,
        status=state.status,
        _pace=divide(state.walk.tau, data_size(problem)),
    )._resized(max_rank)


def _is_finite(init: Solution) -> Array:
    used = (init.left, init.right, *init._offsets, init.dual)
    return jnp.all(jnp.stack([jnp.isfinite(x).all() for x in used]))


def _zero_unless(valid: Array, x: Array) -> Array:
    return jnp.where(valid, x, 0) if is_float(x) else x


def _invalid(sol: Solution) -> Solution:
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if is_float(x) else x, sol)
