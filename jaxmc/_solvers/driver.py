"""The one loop: step in rounds, adapt τ, and stop on a certified gap or a reason."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._arrays import divide, full_precision, select
from jaxmc._solvers import admm, gap
from jaxmc._solvers.objectives import Scaled
from jaxmc._solvers.problem import Problem, restore, standard_start, standardise
from jaxmc._solvers.solution import Solution, Status
from jaxmc._solvers.start import data_size, first_iterate
from jaxmc._weights import inverse

# Columns of the block beyond max_rank. They speed the power steps, and show
# whether the cap binds.
SPARE = 6
_ROUND = 5
# Rounds without a better gap after which a capped or rounded iteration is given up.
_PATIENCE = 20
_RUNNING = -1


class Limits(NamedTuple):
    tol: Array
    max_steps: Array
    # Whether a wider solve follows, so that a binding cap should end this one early.
    provisional: Array


class _State(NamedTuple):
    x: admm.Iterate
    seen: gap.Assessment
    tau: Array
    steps: Array
    rounds: Array
    target: Array  # the estimated gap at which to try for a certificate
    best: Array  # the least estimated gap so far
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
    x, tau = first_iterate(standard, init, min(max_rank + SPARE, n_cols))
    state = _iterate(standard, x, tau, limits, max_rank, valid)
    sol = restore(_solution(standard, state, max_rank), problem.objective, units)
    return select(valid, sol, _invalid(sol))


def _iterate(
    problem: Problem,
    x: admm.Iterate,
    tau: Array,
    limits: Limits,
    max_rank: int,
    valid: Array,
) -> _State:
    def is_short(state: _State) -> Array:
        estimate = gap.bounds(problem, state.seen).gap
        return (state.status == _RUNNING) & ~(estimate <= state.target)

    def attempt(state: _State) -> _State:
        state = jax.lax.while_loop(
            is_short, lambda state: _round(problem, state, limits, max_rank), state
        )
        estimate = gap.bounds(problem, state.seen).gap
        seen = gap.certify(problem, state.x, state.seen, limits.tol)
        done = gap.bounds(problem, seen).gap <= limits.tol
        return state._replace(
            seen=seen,
            target=jnp.minimum(state.target, estimate) / 2,
            status=jnp.where(done, Status.CONVERGED, state.status),
        )

    zero = jnp.zeros((), jnp.int32)
    status = jnp.where(valid, zero + _RUNNING, Status.INVALID_INPUT)
    seen = gap.assess(problem, x)
    first = _State(
        x, seen, tau, zero, zero, 0.9 * limits.tol, tau * jnp.inf, zero, status
    )
    return jax.lax.while_loop(lambda state: state.status == _RUNNING, attempt, first)


def _round(problem: Problem, state: _State, limits: Limits, max_rank: int) -> _State:
    """A few steps, and then a look at the estimated gap."""
    tau, rounds = state.tau, state.rounds + 1
    length = jnp.where(rounds > 20, 2 * _ROUND, _ROUND)
    length = jnp.clip(limits.max_steps - state.steps, 0, length)
    x = jax.lax.fori_loop(
        0, length, lambda _, x: admm.step(problem, x, tau, max_rank), state.x
    )
    seen = gap.assess(problem, x)
    estimate = gap.bounds(problem, seen).gap
    steps = state.steps + length
    idle = jnp.where(estimate < 0.99 * state.best, 0, state.idle + 1)

    primal, dual = admm.distance(state.x, x)
    movement = jnp.hypot(primal, tau * dual)
    size = jnp.hypot(jnp.linalg.norm(x.left), tau * jnp.linalg.norm(x.multiplier))
    at_floor = movement <= 256 * jnp.finfo(tau.dtype).eps * size
    # Early steps overshoot the rank, so a cap binds only once they have died down.
    binds = x.overflow > movement / 4
    settled = (movement <= limits.tol * size) | (idle >= _PATIENCE)
    spent = steps >= limits.max_steps
    status = jnp.select(
        [
            jnp.isnan(estimate),
            binds & (settled | spent | limits.provisional),
            (x.overflow > 0) & (idle >= _PATIENCE) & (limits.provisional | ~at_floor),
            at_floor & (idle >= _PATIENCE),
            spent,
        ],
        [
            Status.PRECISION_FLOOR,
            Status.RANK_CAPPED,
            Status.RANK_CAPPED,
            Status.PRECISION_FLOOR,
            Status.MAX_STEPS,
        ],
        _RUNNING,
    ).astype(state.status.dtype)
    tau = jnp.where(at_floor, tau, _adapted(tau, primal, dual, rounds))
    best = jnp.where(idle == 0, estimate, state.best)
    return _State(x, seen, tau, steps, rounds, state.target, best, idle, status)


def _adapted(tau: Array, primal: Array, dual: Array, rounds: Array) -> Array:
    """Move τ towards ‖ΔY‖ / ‖ΔE‖, ever more seldom, so that the method converges."""
    ratio = primal / (tau * dual)
    period = jnp.select([rounds < 6, rounds < 200], [1, 4], 40)
    is_due = (rounds % period == 0) & (jnp.abs(jnp.log(ratio)) > 0.4)
    return jnp.where(is_due, tau * jnp.clip(jnp.sqrt(ratio), 0.25, 4), tau)


def _solution(problem: Problem, state: _State, max_rank: int) -> Solution:
    x, fit = state.x, state.seen.fit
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
        sigma=misfit / jnp.sqrt(fit.count),
        steps=state.steps,
        status=state.status,
        _pace=divide(state.tau, data_size(problem)),
    )._resized(max_rank)


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _is_finite(init: Solution) -> Array:
    used = (init.left, init.right, *init._offsets, init.dual)
    return jnp.all(jnp.stack([jnp.isfinite(x).all() for x in used]))


def _zero_unless(valid: Array, x: Array) -> Array:
    return jnp.where(valid, x, 0) if _is_float(x) else x


def _invalid(sol: Solution) -> Solution:
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if _is_float(x) else x, sol)
