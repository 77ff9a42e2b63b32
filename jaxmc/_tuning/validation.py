"""The held-out loss of a fit, as a function of its hyperparameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import divide, dot, norm, root
from jaxmc._numerics.backend import xp
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._problems.making import Ridge, checked_problem
from jaxmc._problems.objectives import Penalized, Scaled
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._solvers.api import solve_penalized, solve_scaled
from jaxmc._solvers.scales import sigma_update
from jaxmc._terms.datafits import DataFit
from jaxmc._tuning.callbacks import with_callers_promotion
from jaxmc._tuning.terms import Terms, Values, solver_arguments, with_constants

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


def as_values(params: Any, terms: Terms | None) -> Values:
    """Return hyperparameters as a dict. Names beyond `Params` need ``terms``."""
    if not isinstance(params, Mapping):
        return Params(
            params.lam, params.mix, getattr(params, "offsets", None)
        )._asdict()
    own = {k: x for k, x in params.items() if k not in Params._fields}
    if own and terms is None:
        raise TypeError(
            f"Got an unexpected hyperparameter {next(iter(own))!r}. The built-in ones "
            "are lam, mix and offsets; for your own, pass terms= as well."
        )
    return Params(**{k: x for k, x in params.items() if k not in own})._asdict() | own


def problem_with(
    values: Values, obs: Observations, scaled: bool, terms: Terms | None
) -> tuple[Problem, Any]:
    """The problem, and the weights of the held-out cells."""
    arguments, held_out_weights = solver_arguments(values, obs, terms)
    kind = Scaled if scaled else Penalized
    return checked_problem(obs, kind, values["lam"], **arguments), held_out_weights


def solve_with(
    values: Values, obs: Observations, scaled: bool, terms: Terms | None, **options: Any
) -> Solution:
    arguments, _ = solver_arguments(values, checked_observations(obs), terms)
    solver = solve_scaled if scaled else solve_penalized
    return solver(obs, values["lam"], **arguments, **options)


@core_settings
def held_out_loss(
    sol: Solution,
    held_out: Observations,
    loss: Loss | None,
    datafit: DataFit | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    if loss is None and datafit is not None and not datafit.is_squared:
        loss = datafit._held_out_loss
    if weights is not None:
        weights = held_out.as_cells("held-out weights", weights)
        weights = weights / weights.sum()
    if loss is None and weights is None:
        return sigma_update(held_out, sol)
    if loss is None:
        return norm(
            root(xp.asarray(weights)) * held_out.residual(sol._at_cells(held_out))
        )
    # Cells that are not held out show the loss a real pair, and so cannot make NaN.
    where = held_out.observed
    pairs = sol._at_cells(held_out), held_out.values
    losses = loss(*(xp.where(where, x, x.ravel()[where.argmax()]) for x in pairs))
    if xp.shape(losses) != where.shape:
        raise ValueError(
            "loss(predicted, observed) must return one loss for each cell, as "
            f"optax.huber_loss does, but returned shape {xp.shape(losses)}. "
            "Leave the mean to jaxmc."
        )
    return xp.mean(losses, where=where) if weights is None else dot(weights, losses)


def held_out_slope(
    sol: Solution, held_out: Observations, datafit: DataFit, weights: Array | None
) -> Array:
    """The derivative of the default `held_out_loss` in the estimate at each cell."""
    shares = held_out.restrict(1.0 if weights is None else weights)
    slope = datafit._held_out_slope(sol._at_cells(held_out), held_out.values)
    slope = shares / shares.sum() * slope
    if not datafit.is_squared:
        return slope
    return divide(slope, held_out_loss(sol, held_out, None, datafit, weights))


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
    terms: Terms | None = None,
    **options: Any,
) -> tuple[Array, Solution]:
    """The RMSE on ``held_out`` of a fit to ``train``, and that fit.

    The weights come from the pattern of ``train`` alone. Pure and differentiable.

    Args:
        params: A `Params`, or a dict with ``lam``, ``mix`` and perhaps ``offsets``.
            With ``terms`` it may hold any other names, each with an array or a pytree.
        train, held_out: As from `split`.
        scaled: Whether to use `solve_scaled` in place of `solve_penalized`.
        loss: ``loss(predicted, observed)`` gives a loss for each cell, such as
            ``optax.huber_loss``. Its mean takes the place of the RMSE. Under a data fit
            other than squares the default is that fit's own loss or, for Huber's, the
            absolute error.
        terms: ``terms(params, train)`` gives a dict with any of the solver's
            ``features``, ``cell_weights``, ``datafit``, ``penalty`` and ``weights``,
            and of ``held_out_weights``, which weigh the cells of the loss. It must be
            pure.
        options: Other keywords of `solve_penalized`, such as ``tol``, ``init`` or fixed
            ``features``.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((24, 16)))
        >>> train, held_out = jaxmc.split(jax.random.key(0), obs, 0.2)
        >>> slope = jax.grad(jaxmc.validation_loss, has_aux=True)
        >>> gradient, sol = slope({"lam": 1.0, "mix": 0.5}, train, held_out)
        >>> bool(gradient["lam"] > 0)  # without noise, a smaller λ is better
        True
    """
    check_held_out(train, held_out)
    values = as_values(params, terms)
    constants = {
        k: options.pop(k, None)
        for k in ("features", "cell_weights", "datafit", "penalty")
    }
    terms = with_constants(terms, **constants)
    arguments, weights = solver_arguments(values, train, terms)
    solver = solve_scaled if scaled else solve_penalized
    sol = solver(train, values["lam"], **arguments, **options)
    loss = with_callers_promotion(loss)
    return held_out_loss(sol, held_out, loss, arguments.get("datafit"), weights), sol
