"""Products with the smooth form's Hessian at the optimum, and solves with it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxmc._derivative.bend import bend
from jaxmc._derivative.gauge import gauge
from jaxmc._numerics.arrays import divide, magnitude, root
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.cg import add, conjugate_gradients, inner
from jaxmc._numerics.loops import in_turn, when
from jaxmc._problems import smooth
from jaxmc._problems.problem import Problem
from jaxmc._problems.smooth import Point

# The weight of the core step in the preconditioner. More suits small singular values,
# and less the large ones, which the diagonal already covers.
_CORE_WEIGHT = 0.3
# A block for each line holds the steps near 100 where the diagonal needs thousands, but
# inverting the blocks takes lines · width³ operations. Up to that many it is done at
# once. Beyond, it is done if the diagonal has not succeeded in about the same time,
# and if the blocks hold no more than so many numbers.
_MAX_CHEAP_WORK, _DIAGONAL_STEPS, _MAX_BLOCK_NUMBERS = 2**22, 150, 2**26


class Coupling(NamedTuple):
    """A term of rank one: the factor times the outer product of a direction."""

    factor: Array
    direction: tuple[Array, Array]


class Hessian:
    """At balanced factors, on their active columns, and definite by the `gauge`."""

    def __init__(
        self, problem: Problem, point: Point, coupling: Coupling | None = None
    ) -> None:
        self.problem, self.point = problem, point
        self.bend = bend(problem.penalty, point)
        self.at = smooth.expanded(problem, point)
        estimate = problem.estimate(*point)
        self.slope, self.cells = problem.slope(estimate), problem.curvature(estimate)
        sizes = problem.loss(estimate, point.offsets), problem.n_observed
        self.lam = problem.objective.plain_lam(*sizes, 0)
        self.coupling = coupling
        if (lam_slope := problem.objective.lam_slope(*sizes)) is not None:
            # λ follows the loss, whose gradient is here −λ times the penalty's.
            self.coupling = Coupling(-self.lam * lam_slope, self.bend.gradient())
        self.lams = self.lam * self.bend.slopes
        self.values = values = xp.sum(point.a**2, axis=0)
        u, v = (x * divide(1, root(values)) for x in point[:2])
        self.curvature = smooth.diagonal_curvature(
            *stop_gradient((problem, u, v, self.cells))
        )
        typical = self.lams + values * xp.diagonal(self.curvature.core)
        self.gauge = gauge(point.a, point.b, values, typical)

    def change(self, x: Point) -> Array:
        """The derivative of the estimate at the cells, along x."""
        return smooth.change(self.problem, self.at, smooth.expanded(self.problem, x))

    def matvec(self, x: Point, extra: Array | float = 0) -> Point:
        """For an x that is zero beyond the active columns, as the result then is."""
        on_a, on_b = self.gauge.penalty_matvec(x.a, x.b)
        image = self.bare_matvec(x, extra)[0]
        return Point(image.a + on_a, image.b + on_b, image.offsets)

    def bare_matvec(
        self, x: Point, extra: Array | float = 0, shift: Array | float = 0
    ) -> tuple[Point, Array]:
        """Without the gauge's penalty. It comes with the `change` along x.

        ``extra`` joins the change in the loss's slope, and ``shift`` joins λ.
        """
        along = smooth.expanded(self.problem, x)
        change = smooth.change(self.problem, self.at, along)
        slopes = self.slope, self.cells * change + extra
        image = smooth.gradient_change(
            self.problem, self.at, x, along, *slopes, self.lams + shift
        )
        image = self.bend.with_hessian_rest(image, self.lam, x)
        if self.coupling is not None:
            factor, direction = self.coupling
            amount = factor * inner(direction, x[:2])
            image = Point(*add(image[:2], amount, direction), image.offsets)
        return image, change

    def preconditioner(self, has_blocks: bool) -> Callable[[Point], Point]:
        """For the part that is orthogonal to the gauge.

        Each factor's own inverse gives a change of that factor alone. Taking the gauge
        out of the sum, in place of penalising it, keeps the weak directions weak.
        """
        parts = self.problem, self.point, self.values, self.curvature, self.cells
        options = self.lam, _CORE_WEIGHT, has_blocks, self.bend.slopes
        apply = smooth.preconditioner(*parts, *options)
        return lambda x: self.projected(apply(self.lams, self.projected(x)))

    def allowed(self, x: Point) -> Point:
        """Return the part of a change that the penalty allows."""
        return Point(*self.problem.penalty._tied(x.a, x.b), x.offsets)

    def projected(self, x: Point) -> Point:
        x = self.allowed(x)
        on_a, on_b = self.gauge.along(self.gauge.coordinates(x.a, x.b))
        return Point(x.a - on_a, x.b - on_b, x.offsets)

    def with_gauge_part(self, x: Point, rhs: Point) -> Point:
        """The rest of the solution. λ resists unbalancing, but not rotating."""
        k = self.gauge.coordinates(*self.allowed(rhs)[:2])
        lams = self.lams + xp.reshape(self.lams, (-1, 1))
        curvature = self.gauge.weights * self.gauge.sums
        k = divide(k + k.T, curvature + lams) + divide(k - k.T, curvature)
        on_a, on_b = self.gauge.along(k / 2)
        return Point(x.a + on_a, x.b + on_b, x.offsets)

    @property
    def fits_blocks(self) -> bool:
        lines, width = len(self.point.a) + len(self.point.b), len(self.values)
        has_features = any(self.problem.weighting.features)
        return lines * width**2 <= _MAX_BLOCK_NUMBERS and not has_features

    def solve(
        self, rhs: Point, tol: Array, steps: Array, damping: Array | None = None
    ) -> tuple[Point, Array]:
        """The answer, and whether conjugate gradients reached it.

        A rough answer takes a ``damping``: a share of λ to add to the diagonal. Short
        of the optimum, the curvature can be negative by about the gap times λ.
        """
        rough = damping is not None
        shift = 0 if damping is None else damping * self.lam
        size = magnitude(xp.stack([xp.abs(x).max() for x in jax.tree.leaves(rhs)]))
        rhs = jax.tree.map(lambda x: x / size, rhs.keep(self.values > 0))

        def attempt(has_blocks: bool, steps: Array) -> tuple[Point, Array]:
            return conjugate_gradients(
                lambda x: self.bare_matvec(x, shift=shift)[0],
                self.projected(rhs),
                self.preconditioner(has_blocks),
                tol,
                steps,
                "stop" if rough else "go on",
            )

        def diagonal_first() -> tuple[Point, Array]:
            answer, solved = attempt(False, xp.minimum(steps, _DIAGONAL_STEPS))
            left = xp.where(solved, 0, steps)
            second = functools.partial(attempt, True, left)
            return when(left > 0, second, (answer, solved))

        work = (len(rhs.a) + len(rhs.b)) * len(self.values) ** 3
        has_blocks = self.fits_blocks and not rough
        if not has_blocks or work <= _MAX_CHEAP_WORK:
            answer, solved = attempt(has_blocks, steps)
        else:  # In lockstep, a whole batch would invert blocks for one member's sake.
            answer, solved = in_turn(diagonal_first)
        answer = self.with_gauge_part(answer, rhs)
        return jax.tree.map(lambda x: x * size, answer), solved
