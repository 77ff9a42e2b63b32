"""The factored solver, for the penalized and the scaled problem under any data fit.

A round takes preconditioned nonlinear conjugate-gradient steps on the smooth form of
the objective, and then one convex step that changes the rank. The preconditioner holds
each row's and column's own curvature, so uneven weights and counts cost few steps.
Where the loss is too stiff for that, a round runs on a `relaxation` of the problem.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.loops import fori_loop
from jaxmc._problems import smooth
from jaxmc._problems.objectives import Unconstrained
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Curvature, Point
from jaxmc._problems.solution import Solution
from jaxmc._solvers import gains, line_search, rank_update
from jaxmc._solvers.algorithm import Algorithm, Pair, Progress
from jaxmc._solvers.rank_update import Spectrum
from jaxmc._solvers.relaxation import Multipliers, next_plain_lam, relax
from jaxmc._solvers.start import first_pair

# With the rank update. Longer rounds spread its cost, but find the rank later.
# So they lengthen after the first few, unless a relaxation needs their updates.
_STEPS_PER_ROUND, _SHORT_ROUNDS, _STEPS_PER_LONG_ROUND = 6, 4, 10
# The weight of the core step in the preconditioner. More speeds small singular
# values, but overshoots on large ones, which the diagonal already covers.
_CORE_WEIGHT = 0.05
# Of the candidates' power steps. More separates singular values just under λ sooner,
# and damps those far below it less.
_MOMENTUM = 0.5
# The share of a penalty's shift that shortens those steps. Below a half they would grow
# along negative eigenvalues, and more slows them.
_SHIFT_SHARE = 0.75
# In NumPy there are at least this many candidates, or this share of the rank. More let
# the rank grow in fewer rounds, but every product pays for them.
_MIN_CANDIDATES, _CANDIDATE_SHARE = 8, 0.25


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
    rounds: Array

    @property
    def is_first(self) -> Array:
        return self.rounds == 0


def _init(problem: Problem, start: Solution | None, width: int) -> _State:
    if not isinstance(problem.objective, Unconstrained):
        raise ValueError(
            "The factored solver takes only the penalized and the scaled problem. Use "
            'solver="admm".'
        )
    # A random block holds a share width / n of a singular vector, and a power step at
    # least doubles that. With too few, the factors fit noise and leave it slowly.
    if_cold = max(round(math.log2(problem.obs.shape[1] / width)), 1)
    power_steps = if_cold if start is None else xp.where(start.left.any(), 1, if_cold)
    pair, estimate, _ = first_pair(problem, start, width, power_steps)
    values = pair.singular_values
    u = pair.left * divide(1, values)
    zeros = jax.tree.map(xp.zeros_like, Point(u, pair.basis, pair.offsets))
    curvature = Curvature(
        *(xp.zeros((n, width), u.dtype) for n in (*problem.obs.shape, width))
    )
    return _State(
        spectrum=Spectrum(u, values, pair.basis, curvature, xp.zeros_like(values)),
        offsets=pair.offsets,
        estimate=estimate,
        multipliers=Multipliers(pair.multiplier, zeros.offsets),
        has_stiff_cells=xp.array(False),
        plain_lam=pair.plain_lam,
        conjugacy=_Conjugacy(zeros, zeros, xp.zeros_like(pair.plain_lam)),
        rounds=xp.zeros((), xp.int32),
    )


def _pair(problem: Problem, state: _State) -> Pair:
    u, values, v, *_ = state.spectrum
    dual = state.multipliers.cells, state.plain_lam, state.has_stiff_cells
    return Pair(u * values, v, state.offsets, *dual)


def _round(
    problem: Problem, state: _State, max_steps: Array, max_rank: int
) -> tuple[_State, Progress]:
    """The first round is the rank update alone, which also gives the curvature."""
    if is_numpy():
        state = _fitted(state, min(max_rank + _MIN_CANDIDATES, problem.obs.shape[1]))
    estimate = state.estimate
    if gains.apply_to(problem):  # and they may have changed
        estimate = problem.estimate(*_pair(problem, state)[:3])
    relaxed = relax(
        problem, state.spectrum, estimate, state.multipliers, state.plain_lam
    )
    shifted, smoothing, shift, estimate, has_stiff_cells = relaxed
    is_long = (state.rounds > _SHORT_ROUNDS) & (smoothing == 0)
    steps = xp.where(is_long, _STEPS_PER_LONG_ROUND, _STEPS_PER_ROUND)
    steps = xp.where(state.is_first, 1, xp.minimum(max_steps, steps))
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
    divisor = xp.where(state.is_first, xp.maximum(lam, ritz_values.max()), lam)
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
        rounds=state.rounds + 1,
    )
    # To first order, a column of either factor moves Y by its own move times √value.
    a, b, offsets = add(point, -1, start).keep(is_active)
    lengths = xp.sqrt(state.spectrum.values)
    moves = (a * lengths, b * lengths, offsets, update.movement)
    sizes = (values, point.offsets)
    movement, size = (xp.sqrt(inner(x, x)) for x in (moves, sizes))
    # The singular values of the first residual say little about the optimum's rank.
    overflow = xp.where(state.is_first, 0, update.overflow)
    return result, Progress(steps, movement, size, overflow)


def _fitted(state: _State, max_width: int) -> _State:
    """The state with as many candidates as its rank calls for. NumPy allows that."""
    _, values, v, _, ritz_values = state.spectrum
    rank, (n, old) = int(np.count_nonzero(values)), v.shape
    # If every candidate has entered, the rank may be far higher, so the width doubles.
    share = 1 if rank == old else _CANDIDATE_SHARE
    wanted = max(_MIN_CANDIDATES, int(share * rank))
    width = min(rank + wanted, max_width)
    is_near = abs(old - width) <= wanted // 2 and rank < old
    if state.is_first or old == width or (is_near and width < max_width):
        return state
    kept = np.lexsort((-ritz_values, values == 0))[:width]
    extra = width - len(kept)

    def resized(x: Array) -> Array:
        return xp.concatenate(
            [x[..., kept], np.zeros((*x.shape[:-1], extra), x.dtype)], -1
        )

    spectrum = jax.tree.map(resized, state.spectrum)
    core = resized(spectrum.curvature.core.T).T
    v = xp.hstack([v[:, kept], fixed_noise((n, extra), v.dtype, rank) / n**0.5])
    direction, preconditioned = (
        Point(resized(x.a), resized(x.b), x.offsets) for x in state.conjugacy[:2]
    )
    return state._replace(
        spectrum=spectrum._replace(
            v=v, curvature=spectrum.curvature._replace(core=core)
        ),
        conjugacy=_Conjugacy(direction, preconditioned, state.conjugacy.square),
    )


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
    largest_candidate = xp.max(xp.where(is_active, 0, ritz_values))
    first_lam = _plain_lam(problem, estimate, start.offsets, smoothing)
    cells, slopes = problem.model_curvature(estimate), problem.penalty._slopes(values)
    precondition = smooth.preconditioner(
        problem, start, values, curvature, cells, first_lam, _CORE_WEIGHT
    )
    shift = problem.dual_matrix(state.multipliers.cells).shift
    shift = _SHIFT_SHARE * shift * xp.maximum(first_lam, ritz_values.max())

    def by_column(x: Point, if_active: Array, if_not: float, z: Point) -> Point:
        factor = xp.where(is_active, if_active, if_not)
        return Point(*add(x[:2], factor, z[:2]), add(x.offsets, if_active, z.offsets))

    def step(_: Array, carry: tuple) -> tuple[Point, Point, Array, _Conjugacy]:
        point, at, estimate, last = carry
        lam = _plain_lam(problem, estimate, point.offsets, smoothing)
        lams = xp.where(is_active, lam * slopes, xp.maximum(lam, largest_candidate))
        at = at or smooth.expanded(problem, point)
        gradient = smooth.gradient(problem, point, problem.slope(estimate), lams, at)
        preconditioned = precondition(xp.where(is_active, lams, lams + shift), gradient)
        square, overlap, last_descent = _slopes(
            is_active, gradient, preconditioned, last.preconditioned, last.direction
        )
        beta = divide(square - overlap, last.square)
        beta = xp.where((beta > 0) & (beta * last_descent < square / 2), beta, 0)
        downhill = jax.tree.map(xp.negative, preconditioned)
        direction = by_column(downhill, beta, _MOMENTUM, last.direction)
        line = line_search.Line(
            point, direction, at, smooth.expanded(problem, direction)
        )
        descent = beta * last_descent - square
        length, estimate = line_search.search(
            problem, line, is_active, slopes, descent, estimate, smoothing
        )
        return (
            by_column(point, length, 1 + _MOMENTUM, direction),
            carry[1] and by_column(at, length, 1 + _MOMENTUM, line.along),
            estimate,
            _Conjugacy(direction, preconditioned, square),
        )

    # To carry the factors of X spares a product with the features.
    at = smooth.expanded(problem, start) if any(problem.weighting.features) else None
    point, _, estimate, conjugacy = fori_loop(
        0, steps, step, (start, at, estimate, state.conjugacy)
    )
    return point, estimate, conjugacy


def _slopes(is_active: Array, gradient: Point, *directions: Point) -> list[Array]:
    factors = smooth.inner_products(is_active, *((gradient, x) for x in directions))
    offsets = (inner(gradient.offsets, x.offsets) for x in directions)
    return [a + b for a, b in zip(factors, offsets, strict=True)]


def _rotated(conjugacy: _Conjugacy, rotation: Array) -> _Conjugacy:
    """Carried over to the rebalanced factors. A restart would double the steps."""
    direction, preconditioned = (
        Point(x.a @ rotation, x.b @ rotation, x.offsets) for x in conjugacy[:2]
    )
    return _Conjugacy(direction, preconditioned, conjugacy.square)


FACTORED = Algorithm(_init, _round, _pair, suits_numpy=True, widens_in_numpy=True)
