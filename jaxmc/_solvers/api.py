"""The solvers, as users call them."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmc._derivative.optimum import DERIVATIVE_STEPS
from jaxmc._numerics.checks import check_number, concrete
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights
from jaxmc._problems import making
from jaxmc._problems.making import Ridge, checked_problem
from jaxmc._problems.objectives import FixedRank
from jaxmc._problems.problem import Problem
from jaxmc._problems.robust import Robust
from jaxmc._problems.solution import Solution
from jaxmc._solvers.calls import (
    MAX_STEPS,
    Start,
    no_gap,
    solve_fixed_rank,
    solve_problem,
)
from jaxmc._solvers.choice import Choice, choose_solver
from jaxmc._terms.datafits import DataFit
from jaxmc._terms.features import FeaturesLike
from jaxmc._terms.penalty import Penalty


def solve(
    problem: Problem,
    solver: Choice = None,
    *,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Solve a problem from `jaxmc.problems`, by a built-in solver or your own.

    The arguments are those of `solve_penalized`, which is this function after
    `jaxmc.problems.penalized`.

    Example:
        >>> problem = jaxmc.problems.penalized(jaxmc.observe(jnp.ones((2, 2))), 1.0)
        >>> round(float(jaxmc.solve(problem, "factored").predict(0, 0)), 3)
        0.5
    """
    making.check_problem(problem)
    options = tol, max_steps, max_rank, init, derivative_steps, check_derivative
    sol = solve_problem(problem, choose_solver(problem, solver), *options)
    if problem.penalty.is_linear or not jax.debug_nans.value:
        return sol
    return sol._replace(gap=jnp.full_like(sol.objective, no_gap()))


def solve_exact(
    obs: Observations,
    *,
    weights: Weights | None = None,
    penalty: Penalty | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
    solver: Choice = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ‖RXC‖* subject to X = M on the observed cells.

    The gap also bounds the relative residual ‖r‖/‖M‖. For the arguments, see
    `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe([[4.0, 2.0], [2.0, float("nan")]])
        >>> round(float(jaxmc.solve_exact(obs).predict(1, 1)), 2)
        1.0
    """
    problem = making.exact(obs, weights=weights, penalty=penalty)
    return solve(
        problem,
        solver,
        tol=tol,
        max_steps=max_steps,
        max_rank=max_rank,
        init=init,
        derivative_steps=derivative_steps,
        check_derivative=check_derivative,
    )


def solve_bounded(
    obs: Observations,
    delta: ArrayLike,
    *,
    weights: Weights | None = None,
    penalty: Penalty | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
    solver: Choice = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ‖RXC‖* subject to ‖r‖ ≤ δ, with r = M − X on the observed cells.

    The gap also bounds the violation (‖r‖ − δ)/‖M‖. For the other arguments, see
    `solve_penalized`.

    Example:
        >>> sol = jaxmc.solve_bounded(jaxmc.observe(jnp.ones((2, 2))), 0.5)
        >>> round(float(sol.objective), 2)
        1.5
    """
    problem = making.bounded(obs, delta, weights=weights, penalty=penalty)
    return solve(
        problem,
        solver,
        tol=tol,
        max_steps=max_steps,
        max_rank=max_rank,
        init=init,
        derivative_steps=derivative_steps,
        check_derivative=check_derivative,
    )


def solve_penalized(
    obs: Observations,
    lam: ArrayLike,
    *,
    weights: Weights | None = None,
    offsets: Ridge = None,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
    penalty: Penalty | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
    solver: Choice = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ½‖r‖² + λ‖RXC‖*, with r = M − X on the observed cells.

    Args:
        obs: The observations: cells on either layout, or linear measurements.
        lam: λ. From `lambda_max` upwards, X = 0.
        weights: The diagonals of R and C; all ones if left out.
        offsets: A penalty γ, or a pair for rows and columns. Fits a free mean, and
            row and column offsets a and b under ½γ‖a‖² + ½γ‖b‖², jointly with X.
        features: `Features` of the rows and columns, or a function that makes them
            from ``obs``. X is then [R⁻¹, F₁] Y [C⁻¹, F₂]ᵀ, with the penalty λ‖Y‖*, and
            a and b are [I, F₁] and [I, F₂] times vectors that bear their penalties.
        cell_weights: A factor for each cell's loss, shaped like ``obs.values`` and not
            negative.
        datafit: The loss of a cell in place of ½r², from `jaxmc.datafits`. The estimate
            is on the scale of its x: a logit, or the log of a rate.
        penalty: From `jaxmc.penalties`, in place of the nuclear norm.
        tol: The relative duality gap to reach: by default 1e-7 in float64 and
            1e-4 in float32.
        max_steps: The most steps to take.
        max_rank: A static cap on the rank; the tighter it is, the cheaper a step.
            By default there is none on the dense layout, and 128 on the sparse one.
        init: A solution to start from, for any λ, weights or observations of a
            matrix of this shape; or a matrix, which stands for the whole estimate.
        solver: ``"factored"``, ``"admm"`` or your own `jaxmc.solvers.Solver`; by
            default the one that is faster for the problem. All reach the same optimum,
            with the same certificate. ADMM takes no features or other losses, and
            the factored solver takes no constraint.
        derivative_steps: The most steps for each linear solve of a derivative.
        check_derivative: Whether to find ``sol.derivative_status``, which says why a
            derivative is NaN. It costs about as much as a gradient.

    Returns:
        A `Solution`. If it has not converged, a warning says what to do. Under jit and
        vmap there is none: check ``converged``, and read ``message``.

    Example:
        >>> sol = jaxmc.solve_penalized(jaxmc.observe(jnp.diag(jnp.arange(4.0))), 1.5)
        >>> [round(value, 2) for value in sol.singular_values.tolist()]
        [1.5, 0.5, 0.0, 0.0]
    """
    problem = making.penalized(
        obs,
        lam,
        weights=weights,
        offsets=offsets,
        features=features,
        cell_weights=cell_weights,
        datafit=datafit,
        penalty=penalty,
    )
    return solve(
        problem,
        solver,
        tol=tol,
        max_steps=max_steps,
        max_rank=max_rank,
        init=init,
        derivative_steps=derivative_steps,
        check_derivative=check_derivative,
    )


def solve_scaled(
    obs: Observations,
    lam: ArrayLike,
    *,
    weights: Weights | None = None,
    offsets: Ridge = None,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
    penalty: Penalty | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
    solver: Choice = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ‖r‖²/(qσ) + σ + λ‖RXC‖* over X and the noise level σ.

    A good λ does not depend on the noise: start from `noise_free_lambda`. Below
    some λ the estimate interpolates the data; then ``sigma`` is 0 and ``collapsed``
    is True. With ``offsets``, γ‖a‖² + γ‖b‖² is added to ‖r‖². Cell weights weigh
    the terms of ‖r‖², and the loss must be the squared one. For the other
    arguments, see `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe(jnp.diag(jnp.array([9.0, 1.0, 1.0, 1.0])))
        >>> sol = jaxmc.solve_scaled(obs, 0.4)
        >>> int(sol.rank), round(float(sol.sigma), 2)
        (1, 0.72)
    """
    problem = making.scaled(
        obs,
        lam,
        weights=weights,
        offsets=offsets,
        features=features,
        cell_weights=cell_weights,
        datafit=datafit,
        penalty=penalty,
    )
    return solve(
        problem,
        solver,
        tol=tol,
        max_steps=max_steps,
        max_rank=max_rank,
        init=init,
        derivative_steps=derivative_steps,
        check_derivative=check_derivative,
    )


def solve_robust(
    obs: Observations,
    *,
    weights: Weights | None = None,
    kappa: ArrayLike | None = None,
    mu: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Start = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ‖RXC‖* + κ‖S‖₁ + μ‖r − S‖ over X and the outliers S.

    This splits the data into a low-rank matrix, a few gross errors and small noise.
    The defaults serve whatever the size of either. The estimate is X, ``sol.outliers``
    is S, and ``sol.sigma`` is ‖r − S‖/√q. Under noise, S also takes the tails of that.
    Without noise ``sigma`` is 0, and there is no derivative.

    Args:
        obs: The observed cells, on either layout.
        kappa: κ; by default 1/√(p · max(n1, n2)), for the share p that is observed.
        mu: μ; by default √(min(n1, n2)/2).
        weights, tol, max_steps, max_rank, init, derivative_steps, check_derivative: As
            in `solve_penalized`.

    Example:
        >>> data = jnp.ones((20, 20)).at[3, 4].set(50.0)
        >>> sol = jaxmc.solve_robust(jaxmc.observe(data))
        >>> round(float(sol.predict(3, 4)), 2), round(float(sol.outliers[3, 4]), 1)
        (1.0, 49.0)
    """
    if not checked_observations(obs).holds_cells:
        raise ValueError(
            "solve_robust takes observed cells. For outliers among linear "
            "measurements, pass solve_penalized datafit=jaxmc.datafits.Huber(delta)."
        )
    short = min(obs.shape)
    if kappa is None:
        count = concrete(obs.count)
        kappa = (short / (obs.count.astype(float) if count is None else count)) ** 0.5
    mu = math.sqrt(short / 2) if mu is None else mu
    check_number("kappa", kappa, positive=True)
    check_number("mu", mu, positive=True)
    problem = checked_problem(obs, Robust, kappa, mu, weights=weights)
    return solve(
        problem,
        tol=tol,
        max_steps=max_steps,
        max_rank=max_rank,
        init=init,
        derivative_steps=derivative_steps,
        check_derivative=check_derivative,
    )


def solve_rank(
    obs: Observations,
    rank: int,
    *,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 500,
    init: Start = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ½‖r‖² over matrices X of at most this rank.

    It recovers a matrix from far fewer cells than `solve_exact`, and under noise it
    does not shrink the estimate. The problem is not convex, so ``dual`` is zero and
    ``gap`` is NaN, or inf under `jax.debug_nans`. ``converged`` says that the gradient
    is within ``tol``, and that the residual is either zero or small: X would still be a
    local minimum if the residual were twice as large. It does not say that the cells
    determine X.

    Args:
        obs: The observations: cells on either layout, or linear measurements.
        rank: The rank. It is static.
        tol: The size of the gradient to reach, as a change in the estimate relative to
            the data: by default 1e-10 in float64 and 1e-5 in float32.
        max_steps: The most Newton steps to take.
        init: A solution of any solver, or a matrix, to start from.
        derivative_steps, check_derivative: As in `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe([[1.0, 2.0], [3.0, float("nan")]])
        >>> round(float(jaxmc.solve_rank(obs, 1).predict(1, 1)), 2)
        6.0
    """
    problem = checked_problem(obs, FixedRank, 0)
    options = tol, max_steps, init, derivative_steps, check_derivative
    return solve_fixed_rank(problem, rank, *options, no_gap())
