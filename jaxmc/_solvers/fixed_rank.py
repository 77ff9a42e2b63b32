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
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.arrays import (
    divide,
    fixed_noise,
    is_float,
    magnitude,
    root,
    select,
    squared,
)
from jaxmc._numerics.cg import add, conjugate_gradients, inner
from jaxmc._numerics.linalg import qr
from jaxmc._numerics.loops import fori_loop, while_loop
from jaxmc._numerics.programs import program
from jaxmc._observations import Layout, Observations
from jaxmc._problems.solution import Solution, Status
from jaxmc._problems.units import with_underflow
from jaxmc._solvers import shrinkage
from jaxmc._solvers.least_squares import Factors, LeastSquares, balanced
from jaxmc._solvers.start import zero_solution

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


class _State(NamedTuple):
    at: Factors
    values: Array
    basis: Array  # near the leading right singular vectors of the residual
    search: shrinkage.Schedule
    damping: Array
    steps: Array
    status: Array  # the one to give if the steps run out now


def default_tol(dtype: DTypeLike) -> float:
    return 1e-10 if dtype == jnp.float64 else 1e-5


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
    obs: Observations, init: Solution, tol: Array, max_steps: Array, rank: int
) -> Solution:
    """``init`` is from `start`."""
    cells = obs.packed()
    is_valid = cells.observed.any() & (tol >= 0)
    for x in (cells.values, init.left, init.right):
        is_valid &= jnp.isfinite(x).all()
    unit = magnitude(cells.values)
    cells = cells.replace(values=jnp.where(is_valid, cells.values / unit, 0))
    row, col = (root(divide(n, n.mean()))[:, None] for n in cells.line_counts())
    scale = cells.restrict(divide(1, jnp.multiply(*cells.broadcast(*row.T, *col.T))))
    given = (
        jnp.where(is_valid, x, 0) / jnp.sqrt(unit) for x in (init.left, init.right)
    )
    first = Factors(*(side * x for side, x in zip((row, col), given, strict=True)))
    count = jnp.sum(cells.observed, dtype=tol.dtype)
    fit = LeastSquares(cells, scale, count / len(row) / len(col), first)

    end = while_loop(
        lambda state: (state.status == Status.MAX_STEPS) & (state.steps < max_steps),
        lambda state: _step(fit._replace(at=state.at), state, tol, rank),
        _first_state(fit),
    )
    fit = fit._replace(at=Factors(*(x[:, :rank] for x in end.at)))
    residual = fit.residual()
    (left, right), values = balanced(divide(fit.at.a, row), divide(fit.at.b, col))
    keep = values > tol * values[0]
    sol = init._resized(rank)._replace(
        left=left * keep * (row > 0) * jnp.sqrt(unit),
        right=right * keep * (col > 0) * jnp.sqrt(unit),
        singular_values=values * keep * unit,
        objective=squared(residual) / 2 * unit**2,
        sigma=root(squared(residual) / count) * unit,
        steps=end.steps,
        status=jnp.where(is_valid, end.status, Status.INVALID_INPUT),
    )
    sol = with_underflow(sol, unit, tol)
    return jax.tree.map(
        lambda x: jnp.where(is_valid, x, jnp.nan) if is_float(x) else x, sol
    )


def _first_state(fit: LeastSquares) -> _State:
    """Columns of zeros take the leading singular vectors of the residual."""
    (a, b), cells = fit.at, fit.scale * fit.residual()
    basis, _ = _power_steps(fit.obs, cells, fixed_noise(b.shape, b.dtype), 4)
    is_active = b.any(axis=0)
    new = jnp.roll(basis, is_active.sum(), axis=1)
    a = jnp.where(is_active, a, fit.obs.matmul(cells, new))
    search, damping = shrinkage.initial(b.dtype), jnp.asarray(_DAMPING, b.dtype)
    at, values = balanced(a, jnp.where(is_active, b, new))
    steps, status = jnp.int32(0), jnp.int32(Status.MAX_STEPS)
    return _State(at, values, basis, search, damping, steps, status)


def _power_steps(
    obs: Layout, cells: Array, basis: Array, count: int
) -> tuple[Array, Array]:
    """A better basis, and an underestimate of the spectral norm."""

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, triangle = qr(obs.rmatmul(cells, obs.matmul(cells, carry[0])))
        return basis, jnp.sqrt(jnp.abs(triangle).max())

    return fori_loop(0, count, step, (basis, jnp.zeros((), basis.dtype)))


def _step(fit: LeastSquares, state: _State, tol: Array, rank: int) -> _State:
    """At a stationary point, the linear solve tests the curvature instead."""
    obs, residual, is_search = fit.obs, fit.residual(), state.search.strength > 0
    basis, level = _power_steps(obs, fit.scale * residual, state.basis, 2)
    lam = shrinkage.penalties(state.search, fit.density * state.values, level)
    ridge = jnp.maximum(lam, state.damping * level)
    downhill = add(fit.adjoint(residual), -lam, fit.at)
    blocks, goal = fit.blocks(), tol**2 * squared(obs.values)
    precondition = blocks.inverse(ridge).times
    is_test = ~is_search & (inner(downhill, precondition(downhill)) <= goal)
    is_fitted = squared(residual) <= _ZERO_RESIDUAL**2 * goal
    ridge = jnp.where(is_test, _TEST_DAMPING * level, ridge)
    curved = jnp.where(is_test, _RESIDUAL_MARGIN, 1) * residual

    def matvec(x: Factors) -> Factors:
        def newton() -> Factors:
            least = jnp.where(is_test, _LEAST_CURVATURE, 0).astype(tol.dtype)
            return add(add(image, -1, fit.adjoint(curved, x)), -least, blocks.times(x))

        image = fit.gauss_newton(x, ridge)
        return jax.lax.cond(is_search, lambda: image, newton)

    x, _ = conjugate_gradients(
        matvec,
        select(is_test, fit.probe(), downhill),
        precondition,
        jnp.where(is_test, tol**0.5, _CG_TOL),
        jnp.where(is_test, jnp.where(is_fitted, 0, _TEST_STEPS), _CG_STEPS),
        if_concave="fail",
    )
    moved = add(fit.at, 1, x)
    # From the step itself, since the difference of two losses has too few digits.
    change = fit.change(x, moved.b)
    gain = jnp.vdot(residual, change) - squared(change) / 2
    is_convex = jnp.isfinite(gain)
    is_taken = ~is_test & jnp.where(is_search, is_convex, gain > 0)
    at, values = balanced(*select(is_taken, moved, fit.at))
    damping = state.damping * jnp.where(gain > inner(downhill, x) / 4, 1 / 3, 4)

    search = shrinkage.advance(state.search, squared(residual), goal, state.steps)
    keep = (search.strength > 0) | (jnp.arange(len(values)) < rank)
    status = jnp.select(
        [is_test & is_convex, is_test, damping > _MAX_DAMPING],
        [Status.CONVERGED, Status.LARGE_RESIDUAL, Status.PRECISION_FLOOR],
        Status.MAX_STEPS,
    )
    return _State(
        Factors(at.a * keep, at.b * keep),
        values * keep,
        basis,
        search,
        jnp.where(is_search, state.damping, damping),
        state.steps + 1,
        status.astype(jnp.int32),
    )
