"""The four solvers: they check their arguments and hand over to the one loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics.checks import check_number, concrete, static_count
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, checked_weights
from jaxmc._solvers import stages
from jaxmc._solvers.implicit import differentiable
from jaxmc._solvers.objectives import Bounded, Exact, Objective, Penalized, Scaled
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.solution import Solution, Status, default_tol
from jaxmc._terms.offsets import checked_ridge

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
) -> Solution:
    """Minimise ‖RXC‖* subject to X = M on the observed cells.

    The gap also bounds the relative residual ‖r‖/‖M‖. For the arguments, see
    `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe([[4.0, 2.0], [2.0, float("nan")]])
        >>> round(float(jaxmc.solve_exact(obs).predict(1, 1)), 2)
        1.0
    """
    return _solve(obs, Exact, None, weights, None, tol, max_steps, max_rank, init)


def solve_bounded(
    obs: Observations,
    delta: ArrayLike,
    *,
    weights: Weights | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
) -> Solution:
    """Minimise ‖RXC‖* subject to ‖r‖ ≤ δ, with r = M − X on the observed cells.

    The gap also bounds the violation (‖r‖ − δ)/‖M‖. For the other arguments, see
    `solve_penalized`.

    Example:
        >>> sol = jaxmc.solve_bounded(jaxmc.observe(jnp.ones((2, 2))), 0.5)
        >>> round(float(sol.objective), 2)
        1.5
    """
    return _solve(obs, Bounded, delta, weights, None, tol, max_steps, max_rank, init)


def solve_penalized(
    obs: Observations,
    lam: ArrayLike,
    *,
    weights: Weights | None = None,
    offsets: Ridge = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
) -> Solution:
    """Minimise ½‖r‖² + λ‖RXC‖*, with r = M − X on the observed cells.

    Args:
        obs: The observations, on either layout.
        lam: λ. From `lambda_max` upwards, X = 0.
        weights: The diagonals of R and C; all ones if left out.
        offsets: A penalty γ, or a pair for rows and columns. Fits a free mean, and
            row and column offsets a and b under ½γ‖a‖² + ½γ‖b‖², jointly with X.
        tol: The relative duality gap to reach: by default 1e-7 in float64 and
            1e-4 in float32.
        max_steps: The most steps to take.
        max_rank: A static cap on the rank; the tighter it is, the cheaper a step.
            By default there is none on the dense layout, and 128 on the sparse one.
        init: A solution to start from, for any λ, weights or observations of a
            matrix of this shape.

    Returns:
        A `Solution`. Check its ``converged``; ``message`` says what to do if not.

    Example:
        >>> sol = jaxmc.solve_penalized(jaxmc.observe(jnp.diag(jnp.arange(4.0))), 1.5)
        >>> [round(value, 2) for value in sol.singular_values.tolist()]
        [1.5, 0.5, 0.0, 0.0]
    """
    return _solve(obs, Penalized, lam, weights, offsets, tol, max_steps, max_rank, init)


def solve_scaled(
    obs: Observations,
    lam: ArrayLike,
    *,
    weights: Weights | None = None,
    offsets: Ridge = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    init: Solution | None = None,
) -> Solution:
    """Minimise ‖r‖²/(qσ) + σ + λ‖RXC‖* over X and the noise level σ.

    A good λ does not depend on the noise: start from `noise_free_lambda`. Below
    some λ the estimate interpolates the data; then ``sigma`` is 0 and ``collapsed``
    is True. With ``offsets``, γ‖a‖² + γ‖b‖² is added to ‖r‖². For the other
    arguments, see `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe(jnp.diag(jnp.array([9.0, 1.0, 1.0, 1.0])))
        >>> sol = jaxmc.solve_scaled(obs, 0.4)
        >>> int(sol.rank), round(float(sol.sigma), 2)
        (1, 0.72)
    """
    return _solve(obs, Scaled, lam, weights, offsets, tol, max_steps, max_rank, init)


def _solve(
    obs: Observations,
    kind: type[Objective],
    parameter: Any,
    weights: Weights | None,
    offsets: Ridge,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
    max_rank: int | None,
    init: Solution | None,
) -> Solution:
    problem = checked_problem(obs, kind, parameter, weights, offsets)
    dtype = obs.values.dtype
    tolerance = _number("tol", default_tol(dtype) if tol is None else tol, dtype)
    check_number("max_steps", max_steps, positive=True, at_most=2**31 - 1)
    if max_rank is not None:
        max_rank = static_count("max_rank", max_rank)
    caps = stages.rank_caps(obs, max_rank)
    start = None if init is None else _checked_start(init, obs)
    return differentiable(
        lambda problem, settings: stages.solve(caps, problem, *settings),
        caps,
        False,
        problem,
        tolerance,
        (start, tolerance, jnp.asarray(max_steps).astype(jnp.int32)),
    )


def checked_problem(
    obs: Observations,
    kind: type[Objective],
    parameter: Any,
    weights: Weights | None,
    offsets: Ridge,
) -> Problem:
    dtype = checked_observations(obs).values.dtype
    objective = kind(*(_number(name, parameter, dtype) for name in kind._fields))
    return Problem(
        obs, checked_weights(weights, obs), objective, checked_ridge(offsets, obs)
    )


def _number(name: str, x: Any, dtype: DTypeLike) -> Array:
    check_number(name, x)
    return jnp.asarray(x).astype(dtype)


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
    dtype = obs.values.dtype
    return jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(dtype), init)
