"""From named hyperparameters to the arguments of a solver."""

from collections.abc import Callable, Mapping
from typing import Any

from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxmc._numerics.checks import check_number
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights, marginals, smoothed_weights
from jaxmc._tuning.callbacks import as_pytree, with_callers_promotion

Values = dict[str, Any]
# A user's function from the values and the training cells to some of `_KEYS`. As a
# `Partial` its arrays are traced, so other data of the same shape compile nothing.
Terms = Callable[[Values, Observations], Mapping[str, Any]]

_KEYS = (
    "weights",
    "features",
    "cell_weights",
    "datafit",
    "penalty",
    "held_out_weights",
)


def learned_weights(obs: Observations, mix: ArrayLike) -> Weights:
    check_number("mix", mix, at_most=1)
    return _learned_weights(obs, mix)


@program(is_small=True)
def _learned_weights(obs: Observations, mix: ArrayLike) -> Weights:
    return smoothed_weights(marginals(obs), mix)


def with_constants(terms: Terms | None, **constants: Any) -> Terms | None:
    """Return ``terms`` as a pytree that also gives the constants that are not None."""
    given = {key: as_pytree(x) for key, x in constants.items() if x is not None}
    terms = with_callers_promotion(as_pytree(terms))
    return Partial(_joined, given, terms) if given else terms


def solver_arguments(
    values: Values, obs: Observations, terms: Terms | None
) -> tuple[dict[str, Any], Any]:
    """The keywords that define the objective, and the weights of the held-out cells."""
    arguments = {} if terms is None else evaluated(terms, values, obs)
    if arguments.get("weights") is None:
        arguments["weights"] = learned_weights(obs, values["mix"])
    held_out_weights = arguments.pop("held_out_weights", None)
    return arguments | {"offsets": values["offsets"]}, held_out_weights


@program(is_small=True)
def evaluated(terms: Terms, values: Values, obs: Observations) -> dict[str, Any]:
    """Return the keywords that the terms give for these values and cells."""
    given = _checked(terms(values, obs))
    if callable(given.get("features")):
        given["features"] = given["features"](obs)
    return given


def _joined(
    constants: dict[str, Any], terms: Terms | None, values: Values, obs: Observations
) -> dict[str, Any]:
    given = {} if terms is None else _checked(terms(values, obs))
    if both := given.keys() & constants.keys():
        raise ValueError(f"Give {min(both)} as an argument or from terms, not both.")
    return constants | given


def _checked(given: Any) -> dict[str, Any]:
    if not (isinstance(given, Mapping) and set(given) <= set(_KEYS)):
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise ValueError(
            f"terms must return a dict with any of the keys {', '.join(_KEYS)}, but "
            f"returned {found}."
        )
    return dict(given)
