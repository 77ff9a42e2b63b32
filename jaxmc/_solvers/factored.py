"""The factored solver, for the penalized and the scaled problem under any data fit.

A round takes preconditioned nonlinear conjugate-gradient steps on the smooth form of
the objective, and then one convex step that changes the rank. The preconditioner holds
each row's and column's own curvature, so uneven weights and counts cost few steps.
Where the loss is too stiff for that, a round runs on a `relaxation` of the problem.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.loops import fori_loop
from jaxmc._solvers import line_search, rank_update, smooth
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.rank_update import Spectrum
from jaxmc._solvers.relaxation import Multipliers, next_plain_lam, relax
from jaxmc._solvers.smooth import Curvature, Point
from jaxmc._solvers.solution import Solution
from jaxmc._solvers.solver import Pair, Progress, Solver
from jaxmc._solvers.start import first_pair

# With the rank update. Longer rounds spread its cost, but find the rank later.
_STEPS_PER_ROUND = 6
# The weight of the core step in the preconditioner. More speeds small singular
# values, but overshoots on large ones, which the diagonal already covers.
_CORE_WEIGHT = 0.05
# Of the candidates' power steps. More separates singular values just under λ sooner,
# and damps those far below it less.
_MOMENTUM = 0.5


class _Conjugacy(NamedTuple):
    """What the next conjugate direction needs of the last."""

    direction: Point
    preconditioned: Point  # the gradient
    square: Array  # of the gradient, in the preconditioner's norm; zero to restart


class _State(NamedTuple):
    spectrum: Spectrum
    offsets: Any
    estimate: Array
    multipliers: Multipliers
    has_stiff_cells: Array
    plain_lam: Array
    conjugacy: _Conjugacy
    is_first: Array


def _init(problem: Problem, start: Solution, width: int) -> _State:
    cold_dual = -problem.slope(jnp.full_like(problem.obs.values, start.mean))
    # A random block holds a share width / n of a singular vector, and a power step at
    # least doubles that. With too few, the factors fit noise and leave it slowly.
    if_cold = max(round(math.log2(problem.obs.shape[1] / width)), 1)
    power_steps = jnp.where(start.left.any(), 1, if_cold)
    pair, estimate, _ = first_pair(problem, start, cold_dual, power_steps)
    values = pair.singular_values
    u = pair.left * divide(1, values)
    zeros = jax.tree.map(jnp.zeros_like, Point(u, pair.basis, pair.offsets))
    curvature = Curvature(
        *(jnp.zeros((n, width), u.dtype) for n in (*problem.obs.shape, width))
    )
    return _State(
        spectrum=Spectrum(u, values, pair.basis, curvature, jnp.zeros_like(values)),
        offsets=pair.offsets,
        estimate=estimate,
        multipliers=Multipliers(pair.multiplier, zeros.offsets),
        has_stiff_cells=jnp.array(False),
        plain_lam=pair.plain_lam,
        conjugacy=_Conjugacy(zeros, zeros, jnp.zeros_like(pair.plain_lam)),
        is_first=jnp.array(True),
    )


def _pair(problem: Problem, state: _State) -> Pair:
    u, values, v, *_ = state.spectrum
    dual = state.multipliers.cells, state.plain_lam, state.has_stiff_cells
    return Pair(u * values, v, state.offsets, *dual)


def _round(
    problem: Problem, state: _State, max_steps: Array, max_rank: int
) -> tuple[_State, Progress]:
    """The first round is the rank update alone, which also gives the curvature."""
    steps = jnp.where(state.is_first, 1, jnp.minimum(max_steps, _STEPS_PER_ROUND))
    estimate = state.estimate
    if any(problem.penalty.features):  # their gains may have changed
        estimate = problem.estimate(*_pair(problem, state)[:3])
    relaxed = relax(
        problem, state.spectrum, estimate, state.multipliers, state.plain_lam
    )
    shifted, smoothing, shift, estimate, has_stiff_cells = relaxed
    start = state.spectrum.point(add(state.offsets, 1, shift))
    is_active = state.spectrum.values > 0
    point, estimate, conjugacy = _descend(
        shifted, state, start, estimate, smoothing, steps - 1
    )
    lam = _plain_lam(shifted, estimate, point.offsets, smoothing)
    update = rank_update.update(shifted, point, is_active, estimate, lam, max_rank)
    u, values, v, _, ritz_values = update.spectrum
    estimate = shifted.estimate(u * values, v, point.offsets)
    lam = _plain_lam(shifted, estimate, point.offsets, smoothing)
    # Before any step, the residual over a tiny λ would be far from dual feasible.
    divisor = jnp.where(state.is_first, jnp.maximum(lam, ritz_values.max()), lam)
    slopes = Multipliers(
        -shifted.slope(estimate), problem.offsets.penalised(point.offsets)
    )
    y = jax.tree.map(lambda x: divide(1, divisor) * x, slopes)
    result = _State(
        spectrum=update.spectrum,
        offsets=add(point.offsets, -1, shift),
        estimate=problem.obs.restrict(
            estimate - problem.offsets.at_cells(problem.obs, shift)
        ),
        multipliers=y,
        has_stiff_cells=has_stiff_cells,
        plain_lam=next_plain_lam(problem, relaxed, y, state.plain_lam, lam),
        conjugacy=_rotated(conjugacy, update.rotation),
        is_first=jnp.array(False),
    )
    # To first order, a column of either factor moves Y by its own move times √value.
    a, b, offsets = add(point, -1, start).keep(is_active)
    lengths = jnp.sqrt(state.spectrum.values)
    moves = (a * lengths, b * lengths, offsets, update.movement)
    sizes = (values, point.offsets)
    movement, size = (jnp.sqrt(inner(x, x)) for x in (moves, sizes))
    # The singular values of the first residual say little about the optimum's rank.
    overflow = jnp.where(state.is_first, 0, update.overflow)
    return result, Progress(steps, movement, size, overflow)


def _plain_lam(
    problem: Problem, estimate: Array, offsets: Any, smoothing: Array
) -> Array:
    loss = problem.loss(estimate, offsets)
    return problem.objective.plain_lam(loss, problem.n_observed, smoothing)


def _descend(
    problem: Problem,
    state: _State,
    start: Point,
    estimate: Array,
    smoothing: Array,
    steps: Array,
) -> tuple[Point, Array, _Conjugacy]:
    """Polak–Ribière steps on the active columns and the offsets.

    In the same products, the candidates take power steps with momentum.
    """
    _, values, _, curvature, ritz_values = state.spectrum
    is_active = values > 0
    largest_candidate = jnp.max(jnp.where(is_active, 0, ritz_values))
    precondition = smooth.preconditioner(
        problem,
        start,
        values,
        curvature,
        problem.model_curvature(estimate),
        _plain_lam(problem, estimate, start.offsets, smoothing),
        _CORE_WEIGHT,
    )

    def by_column(x: Point, if_active: Array, if_not: float, z: Point) -> Point:
        factor = jnp.where(is_active, if_active, if_not)
        return Point(*add(x[:2], factor, z[:2]), add(x.offsets, if_active, z.offsets))

    def step(_: Array, carry: tuple) -> tuple[Point, Array, _Conjugacy]:
        point, estimate, last = carry
        lam = _plain_lam(problem, estimate, point.offsets, smoothing)
        lams = jnp.where(is_active, lam, jnp.maximum(lam, largest_candidate))
        gradient = smooth.gradient(problem, point, problem.slope(estimate), lams)
        preconditioned = precondition(lams, gradient)
        square, overlap, last_descent = _slopes(
            gradient.keep(is_active),
            preconditioned,
            last.preconditioned,
            last.direction,
        )
        beta = divide(square - overlap, last.square)
        beta = jnp.where((beta > 0) & (beta * last_descent < square / 2), beta, 0)
        downhill = jax.tree.map(jnp.negative, preconditioned)
        direction = by_column(downhill, beta, _MOMENTUM, last.direction)
        length, estimate = line_search.search(
            problem,
            point,
            direction,
            is_active,
            beta * last_descent - square,
            estimate,
            smoothing,
        )
        point = by_column(point, length, 1 + _MOMENTUM, direction)
        return point, estimate, _Conjugacy(direction, preconditioned, square)

    return fori_loop(0, steps, step, (start, estimate, state.conjugacy))


def _slopes(gradient: Point, *directions: Point) -> list[Array]:
    factors = smooth.inner_products(*((gradient, x) for x in directions))
    offsets = (inner(gradient.offsets, x.offsets) for x in directions)
    return [a + b for a, b in zip(factors, offsets, strict=True)]


def _rotated(conjugacy: _Conjugacy, rotation: Array) -> _Conjugacy:
    """Carried over to the rebalanced factors. A restart would double the steps."""
    direction, preconditioned = (
        Point(x.a @ rotation, x.b @ rotation, x.offsets) for x in conjugacy[:2]
    )
    return _Conjugacy(direction, preconditioned, conjugacy.square)


FACTORED = Solver(_init, _round, _pair)
