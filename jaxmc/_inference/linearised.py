"""Least squares in the factors and offsets, linearised at an estimate.

A `Point` here holds each factor with its side's offsets as a last column. J takes a
move of the point to the change in the observed cells.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import divide, magnitude, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.cg import add, conjugate_gradients, inner
from jaxmc._numerics.loops import fori_loop
from jaxmc._problems import smooth
from jaxmc._problems.line_blocks import LineBlocks, line_blocks
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point
from jaxmc._problems.solution import Solution
from jaxmc._solvers.fixed_rank import default_tol

# From two thin matrices to some cells of the first times the second's transpose.
Sample = Callable[[Array, Array], Array]

# Only a pattern that barely holds together needs more than a few dozen.
_CG_STEPS = 500
# A line's noise level counts the overall one as this many cells. More would steady
# short lines, and hide more of their own level.
_POOLED_CELLS = 4.0


class Linearised(NamedTuple):
    problem: Problem
    basis: Point  # the factors, with ones as a last column if there are offsets
    residual: Array
    blocks: LineBlocks  # of JᵀJ
    inverse: LineBlocks

    def change(self, move: Point) -> Array:
        """J times a move."""
        return smooth.change(self.problem, self.basis, move)

    def pulled_back(self, cells: Array) -> Point:
        """Jᵀ times cells."""
        no_penalty = xp.zeros((), cells.dtype)
        return smooth.gradient(self.problem, self.basis, cells, no_penalty, self.basis)

    def by_lines(self, gradient: Point) -> Point:
        """Each line's own least squares, with all others held still."""
        return Point(*self.inverse.times(gradient.a, gradient.b), None)

    def solve(self, gradient: Point, tol: float, damping: Array | float = 0.0) -> Point:
        """(JᵀJ)⁺ times a gradient. The damping is a share of the lines' blocks."""

        def matvec(x: Point) -> Point:
            own = Point(*self.blocks.times(x.a, x.b), None)
            return add(self.pulled_back(self.change(x)), damping, own)

        return conjugate_gradients(
            matvec, gradient, self.by_lines, tol, _CG_STEPS, if_concave="stop"
        )[0]

    @property
    def freedom(self) -> Array:
        """The observed cells less the parameters that they determine."""
        is_free = self.basis.b.any(axis=0)
        width, rank = is_free.sum(), is_free[:-1].sum()
        counts = xp.concatenate(self.problem.obs.line_counts())
        # The factors can trade with each other, and with the offsets.
        used = xp.minimum(counts, width).sum() - width**2
        return (self.problem.n_observed - xp.maximum(used, rank)).astype(counts.dtype)

    @property
    def variance(self) -> Array:
        """The noise's variance, if it were the same at every cell."""
        return squared(self.residual) / xp.maximum(self.freedom, 1)

    def is_settled(self, share: Array | float, slack: float = 1.0) -> Array:
        """Whether a step would gain under this share of the `variance`, or rounding."""
        gradient, values = self.pulled_back(self.residual), self.problem.obs.values
        floor = (slack * default_tol(values.dtype)) ** 2 * squared(values)
        return inner(gradient, self.by_lines(gradient)) <= share * self.variance + floor

    def quadratic(self, blocks: Array, sample: Sample) -> Array:
        """bᵀ·block·b for each cell's row, plus aᵀ·block·a for its column."""
        a, b, _ = self.basis
        rows, cols = blocks[: len(a)], blocks[len(a) :]

        def term(k: Array) -> Array:
            by_row = sample(rows[:, k], b * b[:, k, None])
            return by_row + sample(a * a[:, k, None], cols[:, k])

        return fori_loop(1, a.shape[1], lambda k, x: x + term(k), term(xp.int32(0)))

    def noise(self) -> tuple[Array, Array]:
        """Each cell's variance: from its own residual, and from its row and column.

        A fit takes the share h, the cell's leverage, out of a squared residual. The
        first estimate puts that back from the second, and so holds up as h nears 1.
        Few residuals give an unsteady sum, which a factor of 1 + h/2 allows for.
        """
        obs, squares = self.problem.obs, self.residual**2
        leverage = obs.restrict(self.quadratic(self.inverse.blocks, obs.sample))
        leverage = xp.minimum(leverage, 1)
        kept, overall = obs.restrict(1 - leverage), self.variance

        def levels(sums: Callable[[Array], Array], expected: Array) -> Array:
            found = divide(sums(squares), overall)
            return (found + _POOLED_CELLS) / (sums(expected) + _POOLED_CELLS)

        row, ones = levels(obs.row_sums, kept), xp.ones_like(self.basis.b[:, 0])
        col = levels(obs.col_sums, kept * obs.broadcast(row, ones)[0])
        pooled = obs.restrict(overall * obs.sample(row[:, None], col[:, None]))
        return (squares + leverage * pooled) * (1 + leverage / 2), pooled


def near_size_one(problem: Problem) -> tuple[Problem, Array]:
    """The problem with its values packed and divided by a unit, and that unit."""
    cells, unit = problem.obs.packed(), magnitude(problem.obs.values)
    return problem._replace(obs=cells.replace(values=cells.values / unit)), unit


def as_point(sol: Solution, unit: Array) -> tuple[Point, Array]:
    """A solution over ``unit``, and whether it has offsets."""
    row, col = (sol.mean + sol.row_offsets) / unit, sol.col_offsets / unit
    a, b = (x / xp.sqrt(unit) for x in (sol.left, sol.right))
    point = Point(xp.column_stack([a, row]), xp.column_stack([b, col]), None)
    return point, row.any() | col.any()


def linearised(problem: Problem, at: Point, has_offsets: Array) -> Linearised:
    obs, is_factor = problem.obs, xp.arange(at.a.shape[1]) < at.a.shape[1] - 1
    a, b = (xp.where(is_factor, x, has_offsets.astype(x.dtype)) for x in at[:2])
    estimate = obs.sample(at.a[:, :-1], at.b[:, :-1])
    residual = obs.residual(estimate + obs.outer_sum(at.a[:, -1], at.b[:, -1]))
    blocks = line_blocks(problem, (a, b), obs.restrict(xp.ones_like(residual)))
    inverse = blocks.inverse(xp.zeros((), a.dtype))
    return Linearised(problem, Point(a, b, None), residual, blocks, inverse)
