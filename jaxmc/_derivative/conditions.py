"""The equations that hold at the optimum of each problem, and their linear systems.

Their unknowns are the balanced factors and, under a constraint, its multiplier. All is
in standard units, on packed cells.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxmc._derivative.bend import bend
from jaxmc._derivative.hessian import Coupling, Hessian
from jaxmc._derivative.status import DerivativeStatus
from jaxmc._numerics.arrays import divide, fixed_noise, magnitude, root, squared
from jaxmc._numerics.backend import stop_gradient, xp
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.minres import minres
from jaxmc._problems import smooth
from jaxmc._problems.objectives import Bounded, Exact, FixedRank, Penalized
from jaxmc._problems.problem import Problem
from jaxmc._problems.robust import Robust
from jaxmc._problems.smooth import Point
from jaxmc._terms.datafits import Huber

# An optimum counts as unique unless a random force moves it this many times as far as
# the preconditioner expects. More passes worse-conditioned ones, and some that only the
# solver's error keeps from being singular.
_MAX_GAIN = 1e3
# The λ of the exact problem's augmented Lagrangian, against its typical curvature. Less
# makes the multiplier easier to solve for, and the factors harder.
_AUGMENTATION = 0.1
# The exact system's tolerance over the gap's. Where its solution exists only along some
# directions, the solver's error shows as a residual; less would refuse those.
_EXACT_TOL_RATIO = 30


class Unknowns(NamedTuple):
    point: Point
    multiplier: Any = None


class Limits(NamedTuple):
    gap_tol: Array
    tol: Array
    steps: Array
    rough: bool


class Stationary:
    """The gradient of the smooth form vanishes."""

    # Whether the solver may well return one optimum of many.
    tests_uniqueness = False

    def __init__(self, problem: Problem, point: Point, dual: Array) -> None:
        self.problem, self.dual, self.at = problem, dual, Unknowns(point)

    @property
    def hessian(self) -> Hessian:
        return Hessian(self.problem, self.at.point)

    def equations(self, problem: Problem) -> Unknowns:
        """Their derivative in the problem is the right-hand side."""
        point = self.at.point
        estimate = problem.estimate(*point)
        lam = _plain_lam(problem, estimate, point)
        return Unknowns(_downhill(problem, point, problem.slope(estimate), lam))

    def matvec(self, x: Unknowns) -> Unknowns:
        return Unknowns(self.hessian.matvec(x.point))

    def solve(self, rhs: Unknowns, limits: Limits) -> tuple[Unknowns, Array]:
        damping = limits.gap_tol if limits.rough else None
        x, solved = self.hessian.solve(rhs.point, limits.tol, limits.steps, damping)
        return Unknowns(x), solved

    def dual_at(self, problem: Problem, x: Unknowns) -> Array:
        estimate = problem.estimate(*x.point)
        lam = _plain_lam(problem, estimate, x.point)
        return -divide(problem.objective.lam, lam) * problem.slope(estimate)

    def objective(self, problem: Problem) -> Array:
        """It is stationary in the unknowns, so its derivative needs no linear solve."""
        point = self.at.point
        sizes = problem.sizes(
            problem.estimate(*point), point.offsets, _penalty(problem, point)
        )
        return problem.objective.value(sizes)

    def noise_at(self, problem: Problem, x: Unknowns) -> tuple[Array, Array | None]:
        """Return σ̂, and the outliers if the problem has them."""
        point = x.point
        sizes = problem.sizes(problem.estimate(*point), point.offsets, xp.zeros(()))
        return problem.objective.smooth_sigma(sizes), None

    def probe(self, limits: Limits) -> Array:
        """The `DerivativeStatus` that a random right-hand side meets."""
        hessian = self.hessian
        rhs = hessian.projected(smooth.random_force(self.at.point))
        x, solved = hessian.solve(rhs, limits.tol, limits.steps)
        status = xp.where(solved, DerivativeStatus.EXISTS, DerivativeStatus.MAX_STEPS)
        if not self.tests_uniqueness:
            return status
        expected = inner(rhs, hessian.preconditioner(hessian.fits_blocks)(rhs))
        is_stable = xp.abs(inner(rhs, x)) <= _MAX_GAIN * expected
        return xp.where(is_stable, status, DerivativeStatus.NOT_UNIQUE)


class AtFixedRank(Stationary):
    tests_uniqueness = True


class Constrained(Stationary):
    """The optimum is that of a penalized problem, which lends its Hessian."""

    def objective(self, problem: Problem) -> Array:
        """The Lagrangian."""
        point, delta = self.at.point, getattr(problem.objective, "delta", 0)
        slack = xp.vdot(self.dual, problem.obs.residual(problem.estimate(*point)))
        return _penalty(problem, point) + slack - delta * root(squared(self.dual))


class OnBound(Constrained):
    """Stationary at the λ for which ‖r‖ = δ. That λ is the multiplier."""

    def __init__(self, problem: Problem, point: Point, dual: Array) -> None:
        estimate = problem.estimate(*point)
        self.pull = pull = Point(*bend(problem.penalty, point).gradient(), None)
        lam = divide(
            -2 * xp.vdot(problem.slope(estimate), estimate), inner(pull, point)
        )
        self.problem = problem._replace(objective=Penalized(lam))
        self.dual, self.at = dual, Unknowns(point, lam)

    def equations(self, problem: Problem) -> Unknowns:
        (point, lam), delta = self.at, problem.objective.delta
        estimate = problem.estimate(*point)
        excess = problem.loss(estimate, None) - delta**2 / 2
        downhill = _downhill(problem, point, problem.slope(estimate), lam)
        return Unknowns(downhill, divide(excess, lam))

    def matvec(self, x: Unknowns) -> Unknowns:
        image = add(self.hessian.matvec(x.point), x.multiplier, self.pull)
        return Unknowns(image, inner(self.pull, x.point))

    def solve(self, rhs: Unknowns, limits: Limits) -> tuple[Unknowns, Array]:
        pull, hessian = self.pull, self.hessian
        both, solved = jax.lax.map(
            lambda x: hessian.solve(x, limits.tol, limits.steps),
            jax.tree.map(lambda *x: xp.stack(x), rhs.point, pull),
        )
        free, radial = (Point(both.a[k], both.b[k], None) for k in range(2))
        lam = divide(inner(pull, free) - rhs.multiplier, inner(pull, radial))
        return Unknowns(add(free, -lam, radial), lam), solved.all()

    def dual_at(self, problem: Problem, x: Unknowns) -> Array:
        return divide(-problem.slope(problem.estimate(*x.point)), x.multiplier)


class Interpolating(Constrained):
    """X = M on the cells, and the augmented Lagrangian is stationary.

    That is the penalized objective for the data M + λy, at any λ. The multiplier is
    −λy.
    """

    tests_uniqueness = True

    def __init__(self, problem: Problem, point: Point, dual: Array) -> None:
        estimate, values = problem.estimate(*point), xp.sum(point.a**2, axis=0)
        middle = (xp.sqrt(values).sum() / xp.sum(values > 0)) ** 2
        lam = _AUGMENTATION * middle * squared(estimate) / squared(values)
        self.lam = lam = stop_gradient(xp.where(values.any(), lam, 1))
        shifted = problem.obs.replace(values=estimate + lam * dual)
        self.problem = problem._replace(obs=shifted, objective=Penalized(lam))
        self.dual, self.at = dual, Unknowns(point, -lam * dual)

    def equations(self, problem: Problem) -> Unknowns:
        point, multiplier = self.at
        residual = problem.obs.residual(problem.estimate(*point))
        # Its value is the solver's error, and only its derivative counts.
        residual = residual - stop_gradient(residual)
        downhill = _downhill(problem, point, multiplier - residual, self.lam)
        return Unknowns(downhill, residual)

    def matvec(self, x: Unknowns) -> Unknowns:
        hessian = self.hessian
        return Unknowns(hessian.matvec(x.point, x.multiplier), hessian.change(x.point))

    def solve(self, rhs: Unknowns, limits: Limits) -> tuple[Unknowns, Array]:
        hessian = self.hessian
        size = magnitude(xp.stack([xp.abs(x).max() for x in jax.tree.leaves(rhs)]))
        rhs = jax.tree.map(lambda x: x / size, rhs)
        force = rhs.point.keep(hessian.values > 0)
        precondition = hessian.preconditioner(hessian.fits_blocks)

        loose = xp.minimum(_EXACT_TOL_RATIO * limits.gap_tol, 1e-2)
        x, solved = minres(
            lambda x: Unknowns(*hessian.bare_matvec(*x)),
            Unknowns(
                hessian.projected(force), self.problem.obs.restrict(rhs.multiplier)
            ),
            lambda x: Unknowns(precondition(x.point), x.multiplier),
            xp.where(self._has_room(), limits.tol, xp.maximum(limits.tol, loose)),
            limits.steps,
        )
        x = Unknowns(hessian.with_gauge_part(x.point, force), x.multiplier)
        return jax.tree.map(lambda x: x * size, x), solved

    def dual_at(self, problem: Problem, x: Unknowns) -> Array:
        return -x.multiplier / self.lam

    def follows_any_values(self, limits: Limits) -> Array:
        """Whether a matrix of this rank does. Only then is the multiplier unique."""
        obs, point = self.problem.obs, self.at.point
        noise = obs.restrict(fixed_noise(obs.values.shape, obs.values.dtype))
        rhs = Unknowns(jax.tree.map(xp.zeros_like, point), noise)
        limits = limits._replace(steps=xp.where(self._has_room(), limits.steps, 0))
        return self.solve(rhs, limits)[1]

    def _has_room(self) -> Array:
        """Whether matrices of this rank have as many parameters as there are cells."""
        a, b, _ = self.at.point
        rank, lines = a.any(axis=0).sum(), a.any(axis=1).sum() + b.any(axis=1).sum()
        parameters = rank.astype(a.dtype) * (lines - rank)
        return self.problem.n_observed <= parameters + self.problem.offsets.has_mean


class WithOutliers(Stationary):
    """The robust optimum is that under Huber's loss, at a λ and δ that follow it.

    The multiplier has length μ, and is ±κ at the outliers. That leaves a known length
    for the other cells, whose residual is λ times it.
    """

    def __init__(self, problem: Problem, point: Point, dual: Array) -> None:
        largest, eps = abs(dual).max(), xp.finfo(dual.dtype).eps
        limit = xp.maximum(largest * (1 - 16 * eps), 0.99 * problem.objective.kappa)
        self.is_outlier = stop_gradient(abs(dual) >= limit)
        super().__init__(problem, point, dual)

    @property
    def hessian(self) -> Hessian:
        problem, point = self.problem, self.at.point
        inliers = self._inliers(problem, point)
        direction = smooth.gradient(
            problem, point, inliers, xp.zeros((), inliers.dtype)
        )
        coupling = Coupling(divide(-1, squared(inliers)), direction[:2])
        return Hessian(self._huber(problem, point), point, coupling)

    def equations(self, problem: Problem) -> Unknowns:
        return super().equations(self._huber(problem, self.at.point))

    def dual_at(self, problem: Problem, x: Unknowns) -> Array:
        huber = self._huber(problem, x.point)
        return divide(super().dual_at(huber, x), huber.objective.lam)

    def objective(self, problem: Problem) -> Array:
        """It is stationary in the outliers too."""
        sigma, outliers = self.noise_at(problem, self.at)
        misfit = problem.objective.mu * sigma * xp.sqrt(problem.n_observed)
        return (
            _penalty(problem, self.at.point) + misfit + problem.objective.cost(outliers)
        )

    def noise_at(self, problem: Problem, x: Unknowns) -> tuple[Array, Array]:
        estimate = problem.estimate(*x.point)
        noise = -self._huber(problem, x.point).slope(estimate)
        sigma = root(squared(noise) / problem.n_observed)
        return sigma, problem.obs.residual(estimate) - noise

    def _inliers(self, problem: Problem, point: Point) -> Array:
        residual = problem.obs.residual(problem.estimate(*point))
        return xp.where(self.is_outlier, 0, residual)

    def _huber(self, problem: Problem, point: Point) -> Problem:
        kappa, mu = problem.objective.kappa, problem.objective.mu
        room = mu**2 - kappa**2 * self.is_outlier.sum(dtype=mu.dtype)
        lam = root(divide(squared(self._inliers(problem, point)), room))
        return problem._replace(objective=Penalized(lam), datafit=Huber(kappa * lam))


def conditions(problem: Problem, point: Point, dual: Array) -> Stationary:
    kinds: dict[type, type[Stationary]] = {
        Bounded: OnBound,
        Exact: Interpolating,
        FixedRank: AtFixedRank,
        Robust: WithOutliers,
    }
    return kinds.get(type(problem.objective), Stationary)(problem, point, dual)


def _penalty(problem: Problem, point: Point) -> Array:
    return bend(problem.penalty, point).value()


def _plain_lam(problem: Problem, estimate: Array, point: Point) -> Array:
    loss = problem.loss(estimate, point.offsets)
    return problem.objective.plain_lam(loss, problem.n_observed, 0)


def _downhill(problem: Problem, point: Point, slope: Array, lam: Array) -> Point:
    penalty = bend(problem.penalty, point)
    gradient = smooth.gradient(problem, point, slope, lam * penalty.slopes)
    return jax.tree.map(xp.negative, penalty.with_gradient_rest(gradient, lam))
