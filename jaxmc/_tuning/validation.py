"""The held-out loss of a fit, as a function of its hyperparameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, marginals, smoothed_weights
from jaxmc._solvers.api import (
    Ridge,
    checked_problem,
    solve_penalized,
    solve_scaled,
)
from jaxmc._solvers.implicit import differentiable
from jaxmc._solvers.objectives import Penalized, Scaled
from jaxmc._solvers.problem import Problem
from jaxmc._solvers.scales import sigma_update
from jaxmc._solvers.solution import Solution

Loss = Callable[[Array, Array], Array]


class Params(NamedTuple):
    """Hyperparameters. A dict with these keys serves as well.

    Attributes:
        lam: λ.
        mix: The mix of `smoothed_weights`.
        offsets: The offsets' penalty or pair of penalties; None for no offsets.

    Example:
        >>> jaxmc.Params(lam=2.0, mix=0.5)
        Params(lam=2.0, mix=0.5, offsets=None)
    """

    lam: ArrayLike
    mix: ArrayLike = 0.0
    offsets: Ridge = None


def as_params(params: Any) -> Params:
    if isinstance(params, Mapping):
        return Params(**params)
    return Params(params.lam, params.mix, getattr(params, "offsets", None))


def learned_weights(obs: Observations, mix: ArrayLike) -> Weights:
    return smoothed_weights(marginals(obs), mix)


def problem_with(params: Params, obs: Observations, scaled: bool) -> Problem:
    kind, weights = Scaled if scaled else Penalized, learned_weights(obs, params.mix)
    return checked_problem(obs, kind, params.lam, weights, params.offsets)


def solve_with(
    params: Params, obs: Observations, scaled: bool, **options: Any
) -> Solution:
    solver = solve_scaled if scaled else solve_penalized
    weights = learned_weights(checked_observations(obs), params.mix)
    return solver(obs, params.lam, weights=weights, offsets=params.offsets, **options)


def held_out_loss(sol: Solution, held_out: Observations, loss: Loss | None) -> Array:
    if loss is None:
        return sigma_update(held_out, sol)
    # Cells that are not held out show the loss a real pair, and so cannot make NaN.
    where = held_out.observed
    pairs = sol._at_cells(held_out), held_out.values
    losses = loss(*(jnp.where(where, x, x.ravel()[where.argmax()]) for x in pairs))
    if jnp.shape(losses) != where.shape:
        raise ValueError(
            "loss(predicted, observed) must return one loss for each cell, as "
            f"optax.huber_loss does, but returned shape {jnp.shape(losses)}. "
            "Leave the mean to jaxmc."
        )
    return jnp.mean(losses, where=where)


def check_held_out(train: Observations, held_out: Observations) -> None:
    if checked_observations(held_out).shape != checked_observations(train).shape:
        raise ValueError(
            f"The held-out observations have shape {held_out.shape}, but the training "
            f"ones have shape {train.shape}."
        )


def validation_loss(
    params: Params | Mapping[str, Any],
    train: Observations,
    held_out: Observations,
    *,
    scaled: bool = False,
    loss: Loss | None = None,
    **options: Any,
) -> tuple[Array, Solution]:
    """The RMSE on ``held_out`` of a fit to ``train``, and that fit.

    The weights come from the pattern of ``train`` alone. Pure and differentiable.

    Args:
        params: A `Params`, or a dict with ``lam``, ``mix`` and perhaps ``offsets``.
        train, held_out: As from `split`.
        scaled: Whether to use `solve_scaled` in place of `solve_penalized`.
        loss: ``loss(predicted, observed)`` gives a loss for each cell, such as
            ``optax.huber_loss``. Its mean takes the place of the RMSE.
        options: ``tol``, ``max_steps``, ``max_rank``, ``init`` and ``solver``, as in
            `solve_penalized`.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((24, 16)))
        >>> train, held_out = jaxmc.split(jax.random.key(0), obs, 0.2)
        >>> slope = jax.grad(jaxmc.validation_loss, has_aux=True)
        >>> gradient, sol = slope({"lam": 1.0, "mix": 0.5}, train, held_out)
        >>> bool(gradient["lam"] > 0)  # without noise, a smaller λ is better
        True
    """
    check_held_out(train, held_out)
    sol = solve_with(as_params(params), train, scaled, **options)
    return held_out_loss(sol, held_out, loss), sol


def loss_at_optimum(
    params: Params,
    train: Observations,
    held_out: Observations,
    sol: Solution,
    tol: Array,
    scaled: bool,
    loss: Loss | None,
) -> Array:
    """`validation_loss`, with a rough derivative, from a solution already at hand."""
    problem, widths = problem_with(params, train, scaled), (sol.left.shape[1],)
    sol = differentiable(lambda _, known: known, widths, True, problem, tol, sol)
    return held_out_loss(sol, held_out, loss)
