"""From a user's arguments to a checked problem."""

import dataclasses
from typing import TypedDict, Unpack

import jax
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import on_device
from jaxmc._numerics.checks import check_number
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.weights import Weights, checked_cell_weights, checked_weights
from jaxmc._problems.objectives import Bounded, Exact, Penalized, Scaled
from jaxmc._problems.problem import Problem
from jaxmc._terms.datafits import DataFit, checked_datafit
from jaxmc._terms.features import FeaturesLike, checked_features
from jaxmc._terms.offsets import checked_offsets
from jaxmc._terms.penalty import Penalty, checked_penalty
from jaxmc._terms.weighting import Weighting

Ridge = ArrayLike | tuple[ArrayLike, ArrayLike] | None
_OF_LINES = "offsets", "features"


class Parts(TypedDict, total=False):
    """The optional parts of a problem."""

    weights: Weights | None
    offsets: Ridge
    features: FeaturesLike
    cell_weights: ArrayLike | None
    datafit: DataFit | None
    penalty: Penalty | None


def exact(
    obs: Observations, *, weights: Weights | None = None, penalty: Penalty | None = None
) -> Problem:
    """The problem of `jaxmc.solve_exact`.

    Example:
        >>> problem = jaxmc.problems.exact(jaxmc.observe(jnp.ones((2, 2))))
        >>> round(float(jaxmc.solve(problem).objective), 2)
        2.0
    """
    return checked_problem(obs, Exact, weights=weights, penalty=penalty)


def bounded(
    obs: Observations,
    delta: ArrayLike,
    *,
    weights: Weights | None = None,
    penalty: Penalty | None = None,
) -> Problem:
    """The problem of `jaxmc.solve_bounded`.

    Example:
        >>> float(jaxmc.problems.bounded(jaxmc.observe(jnp.ones((2, 2))), 0.5).delta)
        0.5
    """
    return checked_problem(obs, Bounded, delta, weights=weights, penalty=penalty)


def penalized(obs: Observations, lam: ArrayLike, **parts: Unpack[Parts]) -> Problem:
    """The problem of `jaxmc.solve_penalized`.

    It takes ``weights``, ``offsets``, ``features``, ``cell_weights``, ``datafit`` and
    ``penalty``.

    Example:
        >>> problem = jaxmc.problems.penalized(jaxmc.observe(jnp.ones((2, 2))), 1.0)
        >>> round(float(jaxmc.solve(problem).objective), 2)
        1.5
    """
    return checked_problem(obs, Penalized, lam, **parts)


def scaled(obs: Observations, lam: ArrayLike, **parts: Unpack[Parts]) -> Problem:
    """The problem of `jaxmc.solve_scaled`, with the keywords of `penalized`.

    Example:
        >>> problem = jaxmc.problems.scaled(jaxmc.observe(jnp.ones((2, 2))), 2.0)
        >>> round(float(jaxmc.solve(problem).sigma), 2)
        1.0
    """
    return checked_problem(obs, Scaled, lam, **parts)


@core_settings
def checked_problem(
    obs: Observations, kind: type, *parameters: ArrayLike, **parts: Unpack[Parts]
) -> Problem:
    """Return the problem with this kind of objective, in the dtype of ``obs``."""
    if unknown := parts.keys() - Parts.__annotations__.keys():
        raise TypeError(
            f"A problem has no part {min(unknown)!r}. It takes "
            f"{', '.join(Parts.__annotations__)}; other options go to jaxmc.solve."
        )
    dtype = checked_observations(obs).values.dtype
    for field, number in zip(dataclasses.fields(kind), parameters, strict=True):
        check_number(field.name, number)
    objective = kind(*(on_device(number, dtype) for number in parameters))
    if not obs.holds_cells and jax.tree.leaves([parts.get(x) for x in _OF_LINES]):
        raise ValueError(
            "Offsets and features describe the rows and columns of observed cells, so "
            "linear measurements take neither. Leave them out."
        )
    features = checked_features(parts.get("features"), obs)
    datafit = checked_datafit(parts.get("datafit"), obs)
    penalty = checked_penalty(parts.get("penalty"), obs)
    if kind is not Penalized and not datafit.is_squared:
        raise ValueError(
            "The scaled problem estimates a Gaussian noise level, and is convex only "
            "under the squared loss. Use solve_penalized for this one."
        )
    if any(features) and penalty.is_symmetric:
        raise ValueError(f"The penalty {type(penalty).__name__} takes no features.")
    weights = penalty._weights(checked_weights(parts.get("weights"), obs))
    return Problem(
        obs,
        objective,
        Weighting(weights, features),
        checked_offsets(parts.get("offsets"), obs, features),
        datafit,
        checked_cell_weights(parts.get("cell_weights"), obs),
        penalty,
    )


def check_problem(problem: object) -> None:
    """Require one problem, and not a stack of them."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"Expected a problem, but got {type(problem).__name__}. Make one with "
            "jaxmc.problems.penalized, scaled, exact or bounded."
        )
    checked_observations(problem.obs)
