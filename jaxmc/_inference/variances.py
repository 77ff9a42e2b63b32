"""The variance of a linear function of a least-squares estimate.

Noise e moves the estimate by (JᵀJ)⁺Jᵀe. So a function with the gradient g has the
variance Σ (Ju)²·var(e), where u = (JᵀJ)⁺g.
"""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxmc._inference.linearised import Linearised, as_point, linearised, near_size_one
from jaxmc._numerics.arrays import divide, fixed_noise, magnitude, root
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.loops import fori_loop, one_by_one
from jaxmc._numerics.programs import program
from jaxmc._observations import Layout
from jaxmc._problems.line_blocks import line_blocks
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point
from jaxmc._problems.solution import Solution

# Draws of the noise for single cells. They only correct a closed form, and leave an
# error of a few percent; up to 1/√(2 · draws) where it is far off.
_DRAWS, _DRAW_TOL = 48, 0.01
# The random moves that test whether a function is determined. One could miss by chance.
_MOVES = 2
# A fit that is further from least squares than this, in variances of the noise and in
# tolerances of rounding, has a bias that no standard error covers.
_MAX_GAIN, _SLACK = 1.0, 3.0


@program()
def of_cells(
    problem: Problem, sol: Solution, rows: Array, cols: Array
) -> tuple[Array, Array]:
    """The standard errors, and whether the solution is a least-squares fit.

    A solve for each cell would be too slow. Its row's and its column's own regressions
    give a closed form, and draws of the noise give what the whole adds to that.
    """
    local, unit = _at(problem, sol)
    obs, (a, b, _), noise = local.problem.obs, local.basis, local.noise()[0]
    i, j = xp.clip(rows, 0, len(a) - 1), xp.clip(cols, 0, len(b) - 1)
    a_at_cells, b_at_cells = a[i], b[j]

    def sample(left: Array, right: Array) -> Array:
        return xp.vecdot(left[i], right[j])

    def change(move: Point) -> Array:
        return xp.vecdot(move.a[i], b_at_cells) + xp.vecdot(a_at_cells, move.b[j])

    def draw(k: Array, sums: Array) -> Array:
        force = local.pulled_back(root(noise) * _signs(obs, k))
        moves = local.solve(force, _DRAW_TOL), local.by_lines(force)
        return sums + xp.stack([change(move) ** 2 for move in moves])

    inverse, spread = local.inverse.blocks, line_blocks(local.problem, (a, b), noise)
    by_lines = local.quadratic(inverse @ spread.blocks @ inverse, sample)
    whole, part = fori_loop(0, _DRAWS, draw, xp.zeros((2, *i.shape), unit.dtype))
    row_counts, col_counts = obs.line_counts()
    is_empty = (row_counts[i] == 0) | (col_counts[j] == 0)
    variance = xp.maximum(by_lines + (whole - part) / _DRAWS, whole / _DRAWS / 2)
    errors = unit * root(variance)
    errors = xp.where(is_empty | _is_undetermined(local, change), xp.inf, errors)
    return _checked(local, xp.where((i == rows) & (j == cols), errors, xp.nan))


@program()
def of_form(problem: Problem, sol: Solution, form: Array) -> tuple[Array, Array]:
    """As `of_cells`, for ⟨form, X⟩."""
    (local, unit), size = _at(problem, sol), magnitude(form)
    form, (a, b, _) = form / size, local.basis
    gradient = Point(form @ b, form.T @ a, None)
    influence = local.change(local.solve(gradient, _close_tol(unit)))
    error = size * unit * root(xp.vdot(influence**2, local.noise()[0]))
    row_counts, col_counts = local.problem.obs.line_counts()
    is_empty = ((form != 0) & ((row_counts == 0)[:, None] | (col_counts == 0))).any()
    is_open = is_empty | _is_undetermined(local, lambda move: inner(gradient, move))
    return _checked(local, xp.where(is_open, xp.inf, error))


def _at(problem: Problem, sol: Solution) -> tuple[Linearised, Array]:
    problem, unit = near_size_one(problem)
    return linearised(problem, *as_point(sol, unit)), unit


def _checked(local: Linearised, errors: Array) -> tuple[Array, Array]:
    is_fitted = local.is_settled(_MAX_GAIN, _SLACK)
    # With no cell to spare, nothing shows the noise.
    errors = xp.where(local.freedom > 0, errors, errors + xp.inf)
    return xp.where(is_fitted, errors, xp.nan), is_fitted


def _close_tol(like: Array) -> float:
    return 1e-5 if like.dtype == np.float64 else 3e-4


def _is_undetermined(local: Linearised, change: Callable[[Point], Array]) -> Array:
    """Whether a function changes along the part of a move that no cell sees.

    That part can be small. So the rest is taken out twice, to the tolerance squared.
    """
    (a, b, _), tol = local.basis, _close_tol(local.residual)

    def unseen_part(_: Array, move: Point) -> Point:
        return add(move, -1, local.solve(local.pulled_back(local.change(move)), tol))

    def squares(noise: tuple[Array, Array]) -> Array:
        of_a, of_b = (root(xp.mean(x**2, axis=0)) for x in (a, b))
        move = Point(divide(noise[0], of_b), divide(noise[1], of_a), None)
        return xp.stack([change(fori_loop(0, 2, unseen_part, move)), change(move)]) ** 2

    noise = (fixed_noise((_MOVES, *x.shape), x.dtype, k) for k, x in enumerate((a, b)))
    unseen, whole = one_by_one(squares, (next(noise), next(noise))).sum(axis=0)
    return unseen > tol**2 * whole


def _signs(obs: Layout, draw: Array) -> Array:
    """±1 from a hash of the cell and the draw, and so the same on every layout."""

    def mixed(x: Array) -> Array:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> shift)) * np.uint32(factor)
        return x

    n_rows, count = obs.shape[0], sum(obs.shape)
    keys = mixed(xp.arange(count, dtype=np.uint32) ^ mixed(draw.astype(np.uint32) + 1))
    is_odd = mixed(obs.outer_sum(keys[:n_rows], keys[n_rows:])) >> 31
    return 1 - 2 * is_odd.astype(obs.values.dtype)
