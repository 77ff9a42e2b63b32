"""Least squares at a fixed rank, by damped Newton steps on the factors.

A *search* comes first. It has a spare column, and shrinks each singular value the less
the larger it is, as a log-determinant penalty does. The damping and the shrinkage
follow the spectral norm of the residual, so they vanish with it. That leads past the
local minima and the diverging rows that stop plain Gauss–Newton near the information
limit. Levenberg–Marquardt steps without shrinkage then settle on the minimum.

Both work on Y = RXC, for the empirical weights, which gives all lines a like curvature.
"""

from typing import NamedTuple

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxmc._derivative.gauge import gauge
from jaxmc._numerics.arrays import (
    divide,
    first_that_holds,
    fixed_noise,
    is_float,
    magnitude,
    root,
    select,
    squared,
)
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add, conjugate_gradients, inner
from jaxmc._numerics.linalg import qr, thin_svd
from jaxmc._numerics.loops import cond, fori_loop, in_turn, while_loop
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights
from jaxmc._problems import smooth
from jaxmc._problems.line_blocks import line_blocks
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point
from jaxmc._problems.solution import Solution, Status
from jaxmc._problems.units import with_underflow
from jaxmc._solvers import shrinkage
from jaxmc._solvers.start import zero_solution
from jaxmc._terms.weighting import Weighting

# In the search, as a share of the residual's spectral norm. More takes more steps, and
# less lets lines with few cells diverge.
_DAMPING = 0.3
# A step that fails even with this much damping fails by rounding. More only waits
# longer.
_MAX_DAMPING = 1e4
# For each step's linear system. A closer solve takes more products, and hardly fewer
# steps.
_CG_TOL, _CG_STEPS = 0.1, 30
# The residual is small if, with one this many times as large, the curvature in every
# direction would still be this share of that in one factor alone. Larger values pass
# fewer false minima, where the share is below 0.01, and fewer fits to noisy data.
_RESIDUAL_MARGIN, _LEAST_CURVATURE = 2.0, 0.02
# The test of that. More steps find fainter negative curvature, and cost time where
# there is none. Its damping covers lines with too few cells to have any; more would
# hide some.
_TEST_STEPS, _TEST_DAMPING = 100, 1e-3
# In units of tol. A residual below it needs no test; near rounding, it would fail one.
_ZERO_RESIDUAL = 10
# Wider blocks save steps, but cost more to invert than those steps do.
_MAX_BLOCK_WIDTH = 32


class _State(NamedTuple):
    at: Point
    values: Array
    basis: Array  # near the leading right singular vectors of the residual
    search: shrinkage.Schedule
    damping: Array
    steps: Array
    status: Array  # the one to give if the steps run out now


def default_tol(dtype: DTypeLike) -> float:
    return 1e-10 if dtype == xp.float64 else 1e-5


def start(obs: Observations, rank: int, init: Solution | None) -> Solution:
    """Zeros as wide as the search, but for the factors of ``init``."""
    width = min(rank + 1, *obs.shape)
    zero = zero_solution(obs, width)
    if init is None:
        return zero
    init = init._resized(width)
    return zero._replace(left=init.left, right=init.right)


@program("rank")
def solve(
    problem: Problem, init: Solution, tol: Array, max_steps: Array, rank: int
) -> Solution:
    """``init`` is from `start`."""
    cells = problem.obs.packed()
    is_valid = cells.observed.any() & (tol >= 0)
    for x in (cells.values, init.left, init.right):
        is_valid = is_valid & xp.isfinite(x).all()
    unit = magnitude(cells.values)
    cells = cells.replace(values=xp.where(is_valid, cells.values / unit, 0))
    row, col = (root(divide(n, n.mean()))[:, None] for n in cells.line_counts())
    weighting = Weighting(Weights(row[:, 0], col[:, 0]))
    problem = problem._replace(obs=cells, weighting=weighting)
    left, right = (
        xp.where(is_valid, x, 0) / xp.sqrt(unit) for x in (init.left, init.right)
    )
    # In lockstep, each step would wait for the longest linear solve of the batch.
    end = in_turn(
        lambda: while_loop(
            lambda x: (x.status == Status.MAX_STEPS) & (x.steps < max_steps),
            lambda x: _step(problem, x, tol, rank),
            _first_state(problem, row * left, col * right),
        )
    )
    factors = weighting.expand(end.at.a[:, :rank], end.at.b[:, :rank])
    residual, count = cells.residual(cells.sample(*factors)), problem.n_observed
    (left, right, _), values = balanced(*factors)
    keep = values > tol * values[0]
    sol = init._resized(rank)._replace(
        left=left * keep * (row > 0) * xp.sqrt(unit),
        right=right * keep * (col > 0) * xp.sqrt(unit),
        singular_values=values * keep * unit,
        objective=squared(residual) / 2 * unit**2,
        sigma=root(squared(residual) / count) * unit,
        steps=end.steps,
        status=first_that_holds({Status.INVALID_INPUT: ~is_valid}, end.status),
    )
    sol = with_underflow(sol, unit, tol)
    return jax.tree.map(
        lambda x: xp.where(is_valid, x, xp.nan) if is_float(x) else x, sol
    )


def balanced(a: Array, b: Array) -> tuple[Point, Array]:
    """U√Σ and V√Σ for the product UΣVᵀ, and its singular values."""
    (qa, ra), (qb, rb) = qr(a), qr(b)
    u, values, vt = thin_svd(ra @ rb.T)
    lengths = xp.sqrt(values)
    return Point(qa @ (u * lengths), qb @ (vt.T * lengths), None), values


def _first_state(problem: Problem, a: Array, b: Array) -> _State:
    """Columns of zeros take the leading singular vectors of the residual."""
    residual = -problem.slope(problem.estimate(a, b, None))
    basis, _ = _power_steps(problem, residual, fixed_noise(b.shape, b.dtype), 4)
    is_active = b.any(axis=0)
    new = xp.roll(basis, is_active.sum(), axis=1)
    a = xp.where(is_active, a, problem.dual_matrix(residual).times(new))
    search, damping = shrinkage.initial(b.dtype), xp.asarray(_DAMPING, b.dtype)
    at, values = balanced(a, xp.where(is_active, b, new))
    steps, status = xp.int32(0), xp.int32(Status.MAX_STEPS)
    return _State(at, values, basis, search, damping, steps, status)


def _power_steps(
    problem: Problem, cells: Array, basis: Array, count: int
) -> tuple[Array, Array]:
    """A better basis, and an underestimate of the spectral norm."""
    matrix = problem.dual_matrix(cells)

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, triangle = qr(matrix.transposed_times(matrix.times(carry[0])))
        return basis, xp.sqrt(xp.abs(triangle).max())

    return fori_loop(0, count, step, (basis, xp.zeros((), basis.dtype)))


def _step(problem: Problem, state: _State, tol: Array, rank: int) -> _State:
    """At a stationary point, the linear solve tests the curvature instead."""
    obs, point, is_search = problem.obs, state.at, state.search.strength > 0
    factors = smooth.expanded(problem, point)
    residual = obs.residual(obs.sample(factors.a, factors.b))
    basis, level = _power_steps(problem, residual, state.basis, 2)
    # The observed share of the cells is the curvature along a typical matrix.
    ones = obs.squared_on_cells(obs.restrict(xp.ones_like(residual)))[1]
    sizes = ones.sum() / obs.shape[0] / obs.shape[1] * state.values
    lam = shrinkage.penalties(state.search, sizes, level)
    ridge = xp.maximum(lam, state.damping * level)
    downhill = smooth.gradient(problem, point, residual, -lam, factors)
    is_wide, goal = len(sizes) > _MAX_BLOCK_WIDTH, tol**2 * squared(obs.values)
    blocks = line_blocks(problem, factors[:2], problem.curvature(residual), is_wide)
    inverse = blocks.inverse(ridge)

    def precondition(x: Point) -> Point:
        return Point(*inverse.times(x.a, x.b), None)

    is_test = ~is_search & (inner(downhill, precondition(downhill)) <= goal)
    is_fitted = squared(residual) <= _ZERO_RESIDUAL**2 * goal
    ridge = xp.where(is_test, _TEST_DAMPING * level, ridge)
    curved = xp.where(is_test, _RESIDUAL_MARGIN, 1) * residual

    penalty = gauge(point.a, point.b, state.values, ridge + sizes).penalty_matvec

    def matvec(x: Point) -> Point:
        def newton() -> Point:
            least = xp.where(is_test, _LEAST_CURVATURE, 0).astype(tol.dtype)
            second = smooth.gradient(problem, x, -curved, 0 * least, along)
            return add(
                add(image, 1, second), -least, Point(*blocks.times(x.a, x.b), None)
            )

        along = smooth.expanded(problem, x)
        change = smooth.change(problem, factors, along)
        image = smooth.gradient_change(problem, factors, x, along, None, change, ridge)
        image = add(image, 1, Point(*penalty(x.a, x.b), None))
        return cond(is_search, lambda: image, newton)

    x, _ = conjugate_gradients(
        matvec,
        select(is_test, smooth.random_force(point), downhill),
        precondition,
        xp.where(is_test, tol**0.5, _CG_TOL),
        xp.where(is_test, xp.where(is_fitted, 0, _TEST_STEPS), _CG_STEPS),
        if_concave="fail",
    )
    moved = add(point, 1, x)
    # From the step itself, since the difference of two losses has too few digits.
    along = smooth.expanded(problem, x)
    change = smooth.change(problem, factors._replace(b=factors.b + along.b), along)
    gain = xp.vdot(residual, change) - squared(change) / 2
    is_convex = xp.isfinite(gain)
    is_taken = ~is_test & xp.where(is_search, is_convex, gain > 0)
    at, values = balanced(*select(is_taken, moved, point)[:2])
    damping = state.damping * xp.where(gain > inner(downhill, x) / 4, 1 / 3, 4)

    search = shrinkage.advance(state.search, squared(residual), goal, state.steps)
    keep = (search.strength > 0) | (xp.arange(len(values)) < rank)
    endings = {
        Status.CONVERGED: is_test & is_convex,
        Status.LARGE_RESIDUAL: is_test,
        Status.PRECISION_FLOOR: damping > _MAX_DAMPING,
    }
    return _State(
        Point(at.a * keep, at.b * keep, None),
        values * keep,
        basis,
        search,
        xp.where(is_search, state.damping, damping),
        state.steps + 1,
        first_that_holds(endings, Status.MAX_STEPS),
    )
