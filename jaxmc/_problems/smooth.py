"""The smooth form of the objective, in factors: its gradient and its curvature.

With Y = abᵀ the nuclear norm is the least ½‖a‖² + ½‖b‖². The optimum is therefore a
stationary point of loss + plain_lam · (½‖a‖² + ½‖b‖²), at balanced factors. Under a
concave penalty, each column's λ is plain_lam times the slope at its singular value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._numerics.arrays import cross, divide, fixed_noise, root, totals
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.cg import add
from jaxmc._numerics.linalg import eigh
from jaxmc._problems.line_blocks import line_blocks
from jaxmc._problems.problem import Problem
from jaxmc._terms.feature_map import FeatureMap
from jaxmc._terms.offsets import Offsets, RidgeOffsets

# From λ, for each column, and the factors' gradients to their steps.
Solve = Callable[[Array, Array, Array], tuple[Array, Array]]


class Point(NamedTuple):
    a: Array
    b: Array
    offsets: Any

    def keep(self, columns: Array) -> "Point":
        """With zeros in the other columns."""
        a, b = (xp.where(columns, x, 0) for x in (self.a, self.b))
        return Point(a, b, self.offsets)


class Curvature(NamedTuple):
    """Of the loss, at factors whose columns u and v have length 1."""

    a: Array  # along each entry of X's left factor
    b: Array
    core: Array  # along each u_i v_jᵀ


def inner_products(columns: Array, *pairs: tuple[Point, Point]) -> list[Array]:
    """Of these columns of the factors, in one pass over each side."""

    def of_side(k: int) -> list[Array]:
        if is_numpy():
            return [xp.einsum("ij,ij->j", x[k], z[k])[columns].sum() for x, z in pairs]
        return totals(*(xp.where(columns, x[k] * z[k], 0) for x, z in pairs))

    return [row + col for row, col in zip(of_side(0), of_side(1), strict=True)]


def expanded(problem: Problem, point: Point) -> Point:
    """The factors of X, and the offsets of its rows and columns."""
    offsets = problem.offsets.expand(problem.obs, point.offsets)
    return Point(*problem.weighting.expand(point.a, point.b), offsets)


def gradient(
    problem: Problem, point: Point, slope: Array, lam: Array, at: Point | None = None
) -> Point:
    """Given the loss's ``slope`` at the cells, and perhaps the `expanded` point.

    ``lam`` may differ between columns.
    """
    obs, (row, col) = problem.obs, problem.weighting.maps
    left, right = problem.weighting.expand(point.a, point.b) if at is None else at[:2]
    a, b = problem.penalty._tied(
        lam * point.a + row.rmatmul(obs.matmul(slope, right)),
        lam * point.b + col.rmatmul(obs.rmatmul(slope, left)),
    )
    return Point(a, b, problem.offsets.gradient(obs, slope, point.offsets))


def change(problem: Problem, at: Point, along: Point) -> Array:
    """The estimate's derivative at the cells, for an `expanded` point and move."""
    obs = problem.obs
    cells = obs.sample(along.a, at.b) + obs.sample(at.a, along.b)
    has_offsets = problem.offsets.has_mean
    return obs.restrict(cells + along.offsets.at_cells(obs) if has_offsets else cells)


def gradient_change(
    problem: Problem,
    at: Point,
    x: Point,
    along: Point,
    slope: Array | None,
    slope_change: Array,
    lam: Array,
) -> Point:
    """The Hessian times x, which is ``along`` once `expanded`.

    The gradient is bilinear in the loss's slope and the point. Without the ``slope``
    itself, this is the Gauss–Newton product.
    """
    obs, (row, col) = problem.obs, problem.weighting.maps
    by_row, by_col = obs.matmul(slope_change, at.b), obs.rmatmul(slope_change, at.a)
    if slope is not None:
        by_row = by_row + obs.matmul(slope, along.b)
        by_col = by_col + obs.rmatmul(slope, along.a)
    a, b = problem.penalty._tied(
        lam * x.a + row.rmatmul(by_row), lam * x.b + col.rmatmul(by_col)
    )
    return Point(a, b, problem.offsets.gradient(obs, slope_change, x.offsets))


def random_force(point: Point) -> Point:
    """A right-hand side with a share of each direction that the cells can see."""
    # Rows of zeros are those of empty lines, which nothing moves.
    a, b = (
        fixed_noise(x.shape, x.dtype, k)
        * x.any(axis=1)[:, None]
        * root(xp.sum(x**2, axis=0))
        for k, x in enumerate(point[:2])
    )
    return Point(a, b, jax.tree.map(xp.zeros_like, point.offsets))


def diagonal_curvature(problem: Problem, u: Array, v: Array, cells: Array) -> Curvature:
    """Given the curvature of the loss at the ``cells``."""
    obs, cells = problem.obs.squared_on_cells(cells)
    left, right = problem.weighting.expand(u, v)
    by_row, by_col = problem.penalty._tied(
        obs.matmul(cells, right**2), obs.rmatmul(cells, left**2)
    )
    return Curvature(by_row, by_col, (right**2).T @ by_col)


def preconditioner(
    problem: Problem,
    point: Point,
    values: Array,
    curvature: Curvature,
    cells: Array,
    typical_lam: Array,
    core_weight: float,
    has_blocks: bool = False,
    slopes: Array | float = 1.0,
) -> Callable[[Array, Point], Point]:
    """``apply(lam, gradient)``: each column's own inverse, and a share of `_core_step`.

    ``cells`` is the curvature of the loss there. With blocks, each line has its own
    inverse instead, at the typical λ times the penalty's ``slopes``.
    """
    if any(problem.weighting.features):
        sides = _decorrelated(problem, point, values > 0, cells, typical_lam)
    elif has_blocks:
        sides = _by_lines(problem, point, values > 0, cells, typical_lam * slopes)
    else:
        sides = _by_diagonal(problem, values, curvature)
    offsets = problem.offsets.preconditioner(problem.obs, cells)

    trades = any(problem.weighting.features) and problem.offsets.has_mean
    trade = _trade(problem, point, values > 0, typical_lam) if trades else None

    def apply(lam: Array, gradient: Point) -> Point:
        core = core_weight * _core_step(point, values, curvature, gradient)
        a, b = sides(lam, gradient.a, gradient.b)
        step = Point(a + point.a @ core, b + point.b @ core, offsets(gradient.offsets))
        return step if trade is None else add(step, 1, trade(gradient))

    return apply


def _by_diagonal(problem: Problem, values: Array, curvature: Curvature) -> Solve:
    row, col = (
        side.own[:, None] ** 2 * values * diagonal
        for side, diagonal in zip(problem.weighting.maps, curvature[:2], strict=True)
    )
    return lambda lam, a, b: (divide(a, row + lam), divide(b, col + lam))


def _trade(
    problem: Problem, point: Point, is_active: Array, lam: Array
) -> Callable[[Point], Point]:
    """A Newton step among the moves between X and the offsets that change no cell.

    A constant added to a column of one factor adds the other factor's column to the
    offsets. Only the penalties resist that, which large features make very weak.
    """
    maps, term = problem.weighting.maps, problem.offsets
    assert isinstance(term, RidgeOffsets)

    def for_side(k: int) -> Callable[[Point], tuple[Array, Array]]:
        ones = maps[1 - k].coordinates_of_ones()
        as_offsets = term.maps(problem.obs)[k].converted(maps[k], point[k])
        curvature = lam * (ones @ ones) + term.ridge[k] * xp.sum(as_offsets**2, axis=0)

        def step(gradient: Point) -> tuple[Array, Array]:
            slope = ones @ gradient[1 - k] - gradient.offsets[1 + k] @ as_offsets
            amounts = divide(slope * is_active, curvature)
            return ones[:, None] * amounts, -as_offsets @ amounts

        return step

    by_row, by_col = for_side(0), for_side(1)

    def apply(gradient: Point) -> Point:
        (db, row), (da, col) = by_row(gradient), by_col(gradient)
        return Point(da, db, Offsets(xp.zeros_like(lam), row, col))

    return apply


def _by_lines(
    problem: Problem, point: Point, is_active: Array, cells: Array, lam: Array
) -> Solve:
    """The active columns must come first, and the others be zero."""
    blocks = line_blocks(problem, problem.weighting.expand(point.a, point.b), cells)
    inverse = blocks.inverse(lam, is_active.sum())
    return lambda _, a, b: inverse.times(a, b)


def _decorrelated(
    problem: Problem, point: Point, is_active: Array, cells: Array, lam: Array
) -> Solve:
    """Each side's inverse, along the principal axes of the other side's factor.

    Features leave the factors of X far from orthogonal, which couples their columns.
    """
    obs, maps = problem.obs, problem.weighting.maps
    left, right = (x * is_active for x in problem.weighting.expand(point.a, point.b))

    def inverse(
        side: FeatureMap,
        other: Array,
        totals: Array,
        matmul: Callable[[Array, Array], Array],
    ) -> Callable[[Array, Array], Array]:
        axes = eigh(cross(other, totals[:, None] * other))[1]
        solve = side.preconditioner(matmul(cells, (other @ axes) ** 2), lam)
        axes = axes * is_active[:, None]
        return lambda of_candidates, rhs: (
            solve(rhs @ axes) @ axes.T + of_candidates * rhs
        )

    by_row = inverse(maps[0], right, obs.col_sums(cells), obs.matmul)
    by_col = inverse(maps[1], left, obs.row_sums(cells), obs.rmatmul)

    def apply(lams: Array, a: Array, b: Array) -> tuple[Array, Array]:
        of_candidates = divide(~is_active, lams)
        return by_row(of_candidates, a), by_col(of_candidates, b)

    return apply


def _core_step(
    point: Point, values: Array, curvature: Curvature, gradient: Point
) -> Array:
    """The K for which aK and bK are a Newton step among the changes U S Vᵀ of Y.

    Along those, with S symmetric, the nuclear norm is linear. So λ drops out of their
    curvature, which the Hessian's diagonal overstates for small singular ``values``.
    """
    sums, core = values[:, None] + values, curvature.core + curvature.core.T
    ratio = xp.sqrt(divide(values, values[:, None]))
    rhs = ratio * (cross(point.a, gradient.a) + cross(point.b, gradient.b))
    return ratio * divide(rhs + rhs.T, sums**2 * core)
