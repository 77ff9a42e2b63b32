"""Products with the smooth form's Hessian at the optimum, and solves with it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import cross, divide, magnitude, root, when
from jaxmc._numerics.cg import conjugate_gradients, inner
from jaxmc._solvers import smooth
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.smooth import Point

# Beyond these the derivative is NaN. More would rescue some ill-conditioned systems,
# and take longer over those that have no solution.
_MAX_STEPS = 2000
# The loosest relative residuals: digits of the derivative, for steps. A search needs
# little more than its direction.
_MAX_TOL, _MAX_ROUGH_TOL = 1e-2, 5e-2
# The weight of the core step in the preconditioner. More suits small singular values,
# and less the large ones, which the diagonal already covers.
_CORE_WEIGHT = 0.3


class Hessian:
    """At balanced factors, on their active columns, and made definite.

    The Hessian is singular along rotations of the factors. The solution that does not
    rotate them, and keeps them balanced, has aᵀda = dbᵀb. A penalty on the difference
    picks that one, and cancels most of the coupling between a and b as well.
    """

    def __init__(self, problem: Problem, point: Point) -> None:
        self.problem, self.point = problem, point
        estimate = problem.estimate(*point)
        self.slope, self.cells = problem.slope(estimate), problem.curvature(estimate)
        self.lam, lam_slope = jax.value_and_grad(problem.objective.plain_lam)(
            problem.loss(estimate, point.offsets), problem.n_observed, 0
        )
        # At the optimum the loss's gradient is −lam · (a, b), and lam follows the loss.
        self.coupling = -self.lam * lam_slope
        self.values = values = jnp.sum(point.a**2, axis=0)
        u, v = (x * divide(1, root(values)) for x in point[:2])
        self.curvature = smooth.diagonal_curvature(
            *jax.lax.stop_gradient((problem, u, v, self.cells))
        )
        # With features, most of a factor lies where the loss has little curvature.
        share = 0 if any(problem.penalty.features) else 1
        typical = self.lam + share * values * jnp.diagonal(self.curvature.core)
        gauge = divide(typical[:, None] + typical, values[:, None] + values)
        self.gauge = jax.lax.stop_gradient(gauge * (values[:, None] * values > 0))

    def matvec(self, x: Point) -> Point:
        """For an x that is zero beyond the active columns, as the result then is."""
        problem, (a, b, _) = self.problem, self.point
        obs, penalty = problem.obs, problem.penalty
        change = problem.estimate(x.a, b, x.offsets) + obs.sample(
            *penalty.expand(a, x.b)
        )
        # The gradient is bilinear in the slope and the point.
        by_point = smooth.gradient(problem, x, self.slope, self.lam)
        radial = self.coupling * inner((a, b), x[:2])
        by_slope = smooth.gradient(
            problem, Point(a, b, x.offsets), self.cells * change, radial
        )
        imbalance = self.gauge * (cross(a, x.a) - cross(x.b, b))
        return Point(
            by_point.a + by_slope.a + a @ imbalance,
            by_point.b + by_slope.b - b @ imbalance.T,
            by_slope.offsets,
        )

    def solve(self, rhs: Point, tol: Array, steps: Array) -> tuple[Point, Array]:
        """The answer, and whether conjugate gradients reached it."""
        size = magnitude(jnp.stack([jnp.abs(x).max() for x in jax.tree.leaves(rhs)]))
        rhs = jax.tree.map(lambda x: x / size, rhs.keep(self.values > 0))
        apply = smooth.preconditioner(
            self.problem,
            self.point,
            self.values,
            self.curvature,
            self.cells,
            self.lam,
            _CORE_WEIGHT,
        )
        precondition = functools.partial(apply, self.lam)
        answer, solved = conjugate_gradients(self.matvec, rhs, precondition, tol, steps)
        return jax.tree.map(lambda x: x * size, answer), solved


def solver_at(
    problem: Problem,
    point: Point,
    widths: tuple[int, ...],
    exists: Array,
    gap_tol: Array,
    rough: bool,
) -> Callable[[Point], Point]:
    """H⁻¹, at the first of ``widths`` that holds the rank.

    It gives NaN unless the derivative ``exists`` and, unless a ``rough`` answer will
    do, if it runs out of steps.
    """
    rank = point.a.any(axis=0).sum()
    loosest = _MAX_ROUGH_TOL if rough else _MAX_TOL
    # 1e-3 at a gap of 1e-4, and 3e-8 at a gap of 1e-7.
    tol = jnp.clip(1e3 * gap_tol**1.5, jnp.finfo(gap_tol.dtype).eps ** 0.6, loosest)

    def at_width(width: int, rhs: Point, fits: Array) -> Point:
        hessian = Hessian(problem, _resized(point, width))
        steps = jnp.where(fits, _MAX_STEPS, 0)
        answer, solved = hessian.solve(_resized(rhs, width), tol, steps)
        answer = jax.tree.map(lambda x: jnp.where(solved | rough, x, jnp.nan), answer)
        return _resized(answer, widths[-1])

    def solve(rhs: Point) -> Point:
        answer, narrower = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), rhs), -1
        for width in widths:
            fits = exists & (rank > narrower) & (rank <= width)
            answer = when(fits, functools.partial(at_width, width, rhs, fits), answer)
            narrower = width
        return answer

    return solve


def _resized(point: Point, width: int) -> Point:
    a, b = (
        jnp.pad(x[:, :width], ((0, 0), (0, max(width - x.shape[1], 0))))
        for x in point[:2]
    )
    return Point(a, b, point.offsets)
