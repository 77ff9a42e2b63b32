"""The derivative of a solution, from the conditions that hold at the optimum.

With RXC = ABᵀ the nuclear norm is the least ½‖A‖² + ½‖B‖², which makes the
objective smooth. Its gradient g(θ, problem) vanishes at the balanced factors θ, so
H dθ = −∂g. That needs the solution alone, and none of the steps that led to it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import (
    divide,
    full_precision,
    is_float,
    magnitude,
    root,
    squared,
    when,
)
from jaxmc._numerics.cg import conjugate_gradients
from jaxmc._numerics.checks import concrete
from jaxmc._observations.weights import inverse
from jaxmc._solvers.objectives import Penalized, Scaled
from jaxmc._solvers.problem import Problem, restore, standard_start, standardise
from jaxmc._solvers.solution import Solution, default_tol
from jaxmc._terms.offsets import Offsets

_MAX_STEPS = 2000


class _Point(NamedTuple):
    a: Array
    b: Array
    offsets: Offsets | None

    def resized(self, width: int) -> "_Point":
        a, b = (
            jnp.pad(x[:, :width], ((0, 0), (0, max(width - x.shape[1], 0))))
            for x in (self.a, self.b)
        )
        return _Point(a, b, self.offsets)


class _Fit(NamedTuple):
    left: Array
    right: Array
    residual: Array
    misfit: Array  # the root of ‖r‖² plus the offsets' penalty
    gain: Array  # the derivative of the data term in ½ misfit²


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def differentiable(
    solve: Callable[[Problem, Any], Solution],
    widths: tuple[int, ...],
    rough: bool,
    problem: Problem,
    tol: Array,
    extra: Any,
) -> Solution:
    """``solve(problem, extra)``, with the derivative of the optimum in ``problem``.

    The linear system is solved at the first of ``widths`` that holds the rank. If
    that runs out of steps the derivative is NaN, unless a ``rough`` one will do.
    """
    return solve(problem, extra)


@differentiable.defjvp
def _differentiable_jvp(
    solve: Callable,
    widths: tuple[int, ...],
    rough: bool,
    primals: tuple,
    tangents: tuple,
) -> tuple[Solution, Solution]:
    problem, tol, _ = primals
    if not isinstance(problem.objective, Penalized | Scaled):
        raise TypeError(
            "solve_exact and solve_bounded have no derivative. Use solve_penalized or "
            "solve_scaled, or put jax.lax.stop_gradient around their arguments."
        )
    sol = differentiable(solve, widths, rough, *primals)
    if (rank := concrete(sol.rank)) is not None:
        widths = (min(width for width in widths if width >= rank),)
    change = _tangent(problem, _floats(tangents[0]), sol, tol, widths, rough)
    codes = np.zeros((), jax.dtypes.float0)
    return sol, _with_floats(sol, change, codes)


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf)]


def _with_floats(tree: Any, floats: list[Array], other: Any = None) -> Any:
    """``tree`` with new float leaves, and the rest kept unless ``other`` is given."""
    supply = iter(floats)
    return jax.tree.map(
        lambda x: next(supply) if is_float(x) else x if other is None else other, tree
    )


@functools.partial(jax.jit, static_argnames=("widths", "rough"))
@full_precision
def _tangent(
    problem: Problem,
    change: list[Array],
    sol: Solution,
    tol: Array,
    widths: tuple[int, ...],
    rough: bool,
) -> list[Array]:
    """The change in the solution's float leaves, for one in the problem's."""
    standard, units = standardise(problem)
    start = standard_start(sol._resized(widths[-1]), units)
    row, col = standard.weights
    offsets = None if problem.ridge is None else start._offsets
    point = _Point(row[:, None] * start.left, col[:, None] * start.right, offsets)

    def moved(floats: list[Array]) -> Problem:
        return standardise(_with_floats(problem, floats))[0]

    def outputs(floats: list[Array], point_now: _Point) -> list[Array]:
        result = _solution(moved(floats), point_now, point, sol)
        return _floats(restore(result, problem.objective, units))

    lam = _lam(standard)
    is_optimal = sol.gap <= jnp.maximum(tol, default_tol(tol.dtype))
    is_smooth = (lam > 0) & ~(isinstance(problem.objective, Scaled) & sol.collapsed)
    exists = is_optimal & is_smooth
    floats = _floats(problem)
    _, push = jax.jvp(lambda x: _gradient(moved(x), point), (floats,), (change,))

    def solve(_: Callable, rhs: _Point) -> _Point:
        answer, narrower = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), rhs), -1
        for width in widths:
            fits = exists & (sol.rank > narrower) & (sol.rank <= width)
            steps = jnp.where(fits, _MAX_STEPS, 0)
            at_width = functools.partial(
                _solve_at, width, standard, point, rhs, tol, steps, rough
            )
            answer, narrower = when(fits, at_width, answer), width
        return answer

    motion = jax.lax.custom_linear_solve(
        lambda x: _hessian(standard, point)(x),
        jax.tree.map(jnp.negative, push),
        solve,
        symmetric=True,
    )
    _, result = jax.jvp(outputs, (floats, point), (change, motion))
    return [x * jnp.where(exists, 1, jnp.nan).astype(x.dtype) for x in result]


def _lam(problem: Problem) -> Array:
    assert isinstance(problem.objective, Penalized | Scaled)
    return problem.objective.lam


def _fit(problem: Problem, point: _Point) -> _Fit:
    obs, undo = problem.obs, inverse(problem.weights)
    left, right = undo.row[:, None] * point.a, undo.col[:, None] * point.b
    residual = obs.values - obs.sample(left, right)
    penalty = jnp.zeros((), residual.dtype)
    if point.offsets is not None and problem.ridge is not None:
        residual -= point.offsets.at_cells(obs)
        penalty = point.offsets.penalty(problem.ridge)
    residual = obs.restrict(residual)
    misfit = root(squared(residual) + penalty)
    gain = jnp.ones_like(misfit)
    if isinstance(problem.objective, Scaled):
        gain = divide(2 / jnp.sqrt(obs.count.astype(misfit.dtype)), misfit)
    return _Fit(left, right, residual, misfit, gain)


def _gradient(problem: Problem, point: _Point) -> _Point:
    """By hand, since the layouts' products are faster than transposed gathers."""
    obs, undo, fit = problem.obs, inverse(problem.weights), _fit(problem, point)
    lam, y = _lam(problem), fit.gain * fit.residual
    offsets = None
    if point.offsets is not None and problem.ridge is not None:
        row, col = fit.gain * problem.ridge
        offsets = Offsets(
            -y.sum(),
            row * point.offsets.row - obs.row_sums(y),
            col * point.offsets.col - obs.col_sums(y),
        )
    return _Point(
        lam * point.a - undo.row[:, None] * obs.matmul(y, fit.right),
        lam * point.b - undo.col[:, None] * obs.rmatmul(y, fit.left),
        offsets,
    )


def _diagonal(problem: Problem, point: _Point) -> _Point:
    """The Hessian's diagonal, without the curvature of the scaled problem's root."""
    obs, undo, fit = problem.obs, inverse(problem.weights), _fit(problem, point)
    lam, gain = _lam(problem), obs.restrict(fit.gain)
    offsets = None
    if problem.ridge is not None:
        row, col = fit.gain * problem.ridge
        offsets = Offsets(
            gain.sum(), row + obs.row_sums(gain), col + obs.col_sums(gain)
        )
    return _Point(
        lam + undo.row[:, None] ** 2 * obs.matmul(gain, fit.right**2),
        lam + undo.col[:, None] ** 2 * obs.rmatmul(gain, fit.left**2),
        offsets,
    )


def _hessian(problem: Problem, point: _Point) -> Callable[[_Point], _Point]:
    """H on the columns in use, made definite without changing the solution.

    H is singular along rotations of the factors. The solution that does not rotate
    them, and keeps them balanced, has AᵀdA = dBᵀB. A penalty on the difference
    picks that one, and cancels most of the coupling between A and B as well.
    """
    _, curvature = jax.linearize(functools.partial(_gradient, problem), point)
    values = jnp.sum(point.a**2, axis=0)
    live, diagonal = values > 0, _diagonal(problem, point)
    typical = (point.a**2 * diagonal.a).sum(0) + (point.b**2 * diagonal.b).sum(0)
    typical = divide(typical, 2 * values)
    stiffness = divide(typical[:, None] + typical, values[:, None] + values)
    stiffness = jax.lax.stop_gradient(stiffness * (live[:, None] & live))

    def matvec(x: _Point) -> _Point:
        image = curvature(_Point(x.a * live, x.b * live, x.offsets))
        twist = stiffness * (point.a.T @ x.a - x.b.T @ point.b)
        return _Point(
            live * image.a + point.a @ twist,
            live * image.b - point.b @ twist.T,
            image.offsets,
        )

    return matvec


def _preconditioner(problem: Problem, point: _Point) -> Callable[[_Point], _Point]:
    """The diagonal, and the changes U S Vᵀ of X with a symmetric S.

    Along those the nuclear norm is linear, so λ drops out of their curvature.
    """
    obs, fit = problem.obs, _fit(problem, point)
    ease = jax.tree.map(jnp.reciprocal, _diagonal(problem, point))
    values = jnp.sum(point.a**2, axis=0)
    unit = divide(1, values)
    seen = (fit.left**2).T @ obs.matmul(obs.restrict(fit.gain), fit.right**2)
    seen = unit[:, None] * seen * unit
    give = divide(1, (values[:, None] + values) ** 2 * (seen + seen.T))
    ratio = jnp.sqrt(unit[:, None] * values)

    def apply(x: _Point) -> _Point:
        force = ratio * (point.a.T @ x.a + point.b.T @ x.b)
        core = ratio * give * (force + force.T)
        y = jax.tree.map(jnp.multiply, x, ease)
        return y._replace(a=y.a + point.a @ core, b=y.b + point.b @ core)

    return apply


def _solve_at(
    width: int,
    problem: Problem,
    point: _Point,
    rhs: _Point,
    tol: Array,
    steps: Array,
    rough: bool,
) -> _Point:
    """H⁻¹ rhs, or unless ``rough``, NaN if conjugate gradients fail."""
    full, point, rhs = point.a.shape[1], point.resized(width), rhs.resized(width)
    live = point.a.any(axis=0)
    size = magnitude(jnp.stack([jnp.max(jnp.abs(x)) for x in jax.tree.leaves(rhs)]))
    rhs = _Point(rhs.a * live, rhs.b * live, rhs.offsets)
    floor = jnp.finfo(tol.dtype).eps ** 0.6
    # 1e-3 at a gap of 1e-4, and 3e-8 at a gap of 1e-7.
    answer, solved = conjugate_gradients(
        _hessian(problem, point),
        jax.tree.map(lambda x: x / size, rhs),
        _preconditioner(problem, point),
        tol=jnp.clip(1e3 * tol**1.5, floor, 1e-2),
        max_steps=steps,
    )
    size = jnp.where(solved | rough, size, jnp.nan)
    return jax.tree.map(lambda x: x * size, answer).resized(full)


def _solution(
    problem: Problem, point: _Point, optimum: _Point, sol: Solution
) -> Solution:
    """``sol`` as a function of the problem and the point, in standard units."""
    fit, count = _fit(problem, point), problem.obs.count.astype(point.a.dtype)
    # The objective is stationary in the point, so it needs no linear solve.
    still = _fit(problem, optimum).misfit
    penalty = _lam(problem) * (squared(optimum.a) + squared(optimum.b)) / 2
    if isinstance(problem.objective, Scaled):
        objective, spread = 2 * still / jnp.sqrt(count) + penalty, fit.misfit
    else:
        objective, spread = still**2 / 2 + penalty, root(squared(fit.residual))
    offsets = point.offsets or jax.lax.stop_gradient(sol._offsets)
    return (
        jax.lax.stop_gradient(sol)
        ._replace(
            left=fit.left,
            right=fit.right,
            singular_values=jnp.sum(point.a**2, axis=0),
            mean=offsets.mean,
            row_offsets=offsets.row,
            col_offsets=offsets.col,
            dual=fit.gain * fit.residual,
            objective=objective,
            sigma=spread / jnp.sqrt(count),
        )
        ._resized(sol.left.shape[1])
    )
