"""The five solvers, as users call them."""

import math

import jax
from jax.typing import ArrayLike

from jaxmc._derivative.optimum import DERIVATIVE_STEPS
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights
from jaxmc._problems.objectives import Bounded, Exact, FixedRank, Penalized, Scaled
from jaxmc._problems.solution import Solution
from jaxmc._solvers.calls import (
    MAX_STEPS,
    Ridge,
    checked_problem,
    solve_fixed_rank,
    solve_problem,
)
from jaxmc._solvers.choice import choose_solver
from jaxmc._terms.datafits import DataFit
from jaxmc._terms.features import FeaturesLike


def solve_exact(
    obs: Observations,
    *,
    weights: Weights | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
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
    problem = checked_problem(obs, Exact, None, weights, None)
    return solve_problem(
        problem,
        choose_solver(problem),
        tol,
        max_steps,
        max_rank,
        init,
        derivative_steps,
        check_derivative,
    )


def solve_bounded(
    obs: Observations,
    delta: ArrayLike,
    *,
    weights: Weights | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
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
    problem = checked_problem(obs, Bounded, delta, weights, None)
    return solve_problem(
        problem,
        choose_solver(problem),
        tol,
        max_steps,
        max_rank,
        init,
        derivative_steps,
        check_derivative,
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
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
    solver: str | None = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Minimise ½‖r‖² + λ‖RXC‖*, with r = M − X on the observed cells.

    Args:
        obs: The observations, on either layout.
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
        tol: The relative duality gap to reach: by default 1e-7 in float64 and
            1e-4 in float32.
        max_steps: The most steps to take.
        max_rank: A static cap on the rank; the tighter it is, the cheaper a step.
            By default there is none on the dense layout, and 128 on the sparse one.
        init: A solution to start from, for any λ, weights or observations of a
            matrix of this shape.
        solver: ``"factored"`` or ``"admm"``; by default the one that is faster for
            the problem. Both reach the same optimum, with the same certificate. Only
            the first takes features, cell weights and other losses.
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
    problem = checked_problem(
        obs, Penalized, lam, weights, offsets, features, cell_weights, datafit
    )
    chosen = choose_solver(problem, solver)
    return solve_problem(
        problem,
        chosen,
        tol,
        max_steps,
        max_rank,
        init,
        derivative_steps,
        check_derivative,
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
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
    solver: str | None = None,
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
    problem = checked_problem(
        obs, Scaled, lam, weights, offsets, features, cell_weights, datafit
    )
    chosen = choose_solver(problem, solver)
    return solve_problem(
        problem,
        chosen,
        tol,
        max_steps,
        max_rank,
        init,
        derivative_steps,
        check_derivative,
    )


def solve_rank(
    obs: Observations,
    rank: int,
    *,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 500,
    init: Solution | None = None,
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
        obs: The observations, on either layout.
        rank: The rank. It is static.
        tol: The size of the gradient to reach, as a change in the estimate relative to
            the data: by default 1e-10 in float64 and 1e-5 in float32.
        max_steps: The most Newton steps to take.
        init: A solution of any solver to start from.
        derivative_steps, check_derivative: As in `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe([[1.0, 2.0], [3.0, float("nan")]])
        >>> round(float(jaxmc.solve_rank(obs, 1).predict(1, 1)), 2)
        6.0
    """
    problem = checked_problem(obs, FixedRank, 0, None, None)
    # That mode would take a gap of NaN for a fault, once it leaves a program.
    gap = math.inf if jax.debug_nans.value else math.nan
    return solve_fixed_rank(
        problem, rank, tol, max_steps, init, derivative_steps, check_derivative, gap
    )
