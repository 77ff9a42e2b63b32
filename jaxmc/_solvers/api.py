"""The solvers: they check their arguments and hand over to a loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics.arrays import on_device
from jaxmc._numerics.checks import check_number, concrete, static_count, static_rank
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, checked_cell_weights, checked_weights
from jaxmc._solvers import fixed_rank, stages
from jaxmc._solvers.choice import choose_solver
from jaxmc._solvers.implicit import differentiable, with_derivative_status
from jaxmc._solvers.objectives import Bounded, Exact, FixedRank, Penalized, Scaled
from jaxmc._solvers.optimum import DERIVATIVE_STEPS, Accuracy
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution, Status, default_tol
from jaxmc._solvers.solver import Solver
from jaxmc._terms.datafits import DataFit, checked_datafit
from jaxmc._terms.features import FeaturesLike, checked_features
from jaxmc._terms.offsets import checked_offsets
from jaxmc._terms.penalty import WeightedNuclearNorm

MAX_STEPS = 20_000

Ridge = ArrayLike | tuple[ArrayLike, ArrayLike] | None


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
        A `Solution`. Check its ``converged``; ``message`` says what to do if not.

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
    does not shrink the estimate. The problem is not convex, so ``gap`` is NaN and
    ``dual`` is zero. ``converged`` says that the gradient is within ``tol``, and that
    the residual is either zero or small: X would still be a local minimum if the
    residual were twice as large. It does not say that the cells determine X.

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
    rank, dtype = static_rank(rank, obs.shape), obs.values.dtype
    tol = fixed_rank.default_tol(dtype) if tol is None else tol
    accuracy = _accuracy(tol, derivative_steps, dtype)
    start = fixed_rank.start(obs, rank, init and _checked_start(init, obs))
    return _with_derivative(
        lambda problem, settings: fixed_rank.solve(problem.obs, *settings, rank),
        (rank,),
        problem,
        accuracy,
        (start, accuracy.tol, _steps("max_steps", max_steps)),
        check_derivative,
    )


def solve_problem(
    problem: Problem,
    solver: Solver,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
    derivative_steps: ArrayLike = DERIVATIVE_STEPS,
    check_derivative: bool = False,
) -> Solution:
    """Any problem by any solver: certified, up the rank caps, and differentiable."""
    obs, dtype = problem.obs, problem.obs.values.dtype
    tol = default_tol(dtype) if tol is None else tol
    accuracy = _accuracy(tol, derivative_steps, dtype)
    if max_rank is not None:
        max_rank = static_count("max_rank", max_rank)
    caps = stages.rank_caps(obs, max_rank)
    start = None if init is None else _checked_start(init, obs)
    return _with_derivative(
        lambda problem, settings: stages.solve(solver, caps, problem, *settings),
        caps,
        problem,
        accuracy,
        (start, accuracy.tol, _steps("max_steps", max_steps)),
        check_derivative,
    )


def _with_derivative(
    solve: Callable[[Problem, Any], Solution],
    widths: tuple[int, ...],
    problem: Problem,
    accuracy: Accuracy,
    settings: Any,
    is_checked: bool,
) -> Solution:
    sol = differentiable(solve, widths, False, problem, accuracy, settings)
    return with_derivative_status(problem, sol, accuracy, widths) if is_checked else sol


def checked_problem(
    obs: Observations,
    kind: Any,
    parameter: Any,
    weights: Weights | None,
    offsets: Ridge,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
) -> Problem:
    dtype = checked_observations(obs).values.dtype
    names = [field.name for field in dataclasses.fields(kind)]
    objective = kind(*(_number(name, parameter, dtype) for name in names))
    blocks, fit = checked_features(features, obs), checked_datafit(datafit, obs)
    if kind is not Penalized and not fit.is_squared:
        raise ValueError(
            "The scaled problem estimates a Gaussian noise level, and is convex only "
            "under the squared loss. Use solve_penalized for this one."
        )
    return Problem(
        obs,
        objective,
        WeightedNuclearNorm(checked_weights(weights, obs), blocks),
        checked_offsets(offsets, obs, blocks),
        fit,
        checked_cell_weights(cell_weights, obs),
    )


def _number(name: str, x: Any, dtype: DTypeLike) -> Array:
    check_number(name, x)
    return on_device(x, dtype)


def _steps(name: str, steps: ArrayLike) -> Array:
    check_number(name, steps, positive=True, at_most=2**31 - 1)
    return on_device(steps, jnp.int32)


def _accuracy(
    tol: ArrayLike, derivative_steps: ArrayLike, dtype: DTypeLike
) -> Accuracy:
    steps = _steps("derivative_steps", derivative_steps)
    return Accuracy(_number("tol", tol, dtype), steps)


def _checked_start(init: Solution, obs: Observations) -> Solution:
    if not isinstance(init, Solution):
        raise TypeError(f"init must be a Solution, but is a {type(init).__name__}.")
    if init.shape != obs.shape or init.left.ndim != 2:
        raise ValueError(
            f"init must be one solution of shape {obs.shape}, but its factors have "
            f"shapes {init.left.shape} and {init.right.shape}."
        )
    status = concrete(init.status)
    if status is not None and status == Status.INVALID_INPUT:
        raise ValueError("init comes from invalid input, and holds NaN. Leave it out.")
    if init.dual.shape != obs.values.shape:
        init = init._replace(dual=jnp.zeros_like(obs.values))
    dtype, init = obs.values.dtype, init._replace(derivative_status=None)
    return jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(dtype), init)
