"""The way of a search into NumPy and back, with a user's terms still in JAX."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxmc._numerics.backend import in_numpy
from jaxmc._observations import Observations
from jaxmc._observations.splitting import Split
from jaxmc._observations.weights import checked_cell_weights, checked_weights
from jaxmc._solvers.uncompiled import (
    Compression,
    Outgrown,
    suits_numpy,
    to_numpy,
)
from jaxmc._terms.features import checked_features
from jaxmc._tuning.evaluation import Fold
from jaxmc._tuning.space import Hyperparameter
from jaxmc._tuning.terms import Terms, Values, evaluated, with_constants

# In NumPy each of a user's own numbers costs a gradient a few products. Up to this many
# that is quicker than to compile, which takes half a minute or more.
_MAX_OWN_NUMBERS = 16


def are_few(start: Mapping[str, object]) -> bool:
    """Return whether the hyperparameters are few enough for NumPy's gradient."""
    firsts = [x.start if isinstance(x, Hyperparameter) else x for x in start.values()]
    return sum(map(np.size, jax.tree.leaves(firsts))) <= _MAX_OWN_NUMBERS


def compressed_search(
    obs: Observations,
    splits: list[Split],
    constants: Mapping[str, object],
    terms: Terms | None,
) -> tuple[Compression, Terms | None, list[Fold]]:
    """Return all the observations with their terms, and the folds, for NumPy."""

    def terms_of(part: Observations, data: Compression) -> Terms | None:
        def converted(given: Mapping[str, object]) -> dict[str, object]:
            return _converted(given, part, data)

        def of_user(values: Values, _: Observations) -> dict[str, object]:
            assert terms is not None
            with in_numpy(False):
                return converted(evaluated(terms, values, part))

        return with_constants(terms and of_user, **converted(constants))

    whole, folds = Compression.of(obs), []
    for train, held_out in splits:
        data = Compression.of(train)
        folds.append(
            Fold(data.obs, Compression.of(held_out).obs, terms_of(train, data))
        )
    return whole, terms_of(obs, whole), folds


def _converted(
    given: Mapping[str, object], obs: Observations, data: Compression
) -> dict[str, object]:
    """Return a solver's keywords for the compressed observations, or give up."""
    parts: dict = {key: x for key, x in given.items() if x is not None}
    if callable(features := parts.get("features")):
        parts["features"] = features(obs)
    for key, checked in _CHECKS.items():
        if key in parts:
            parts[key] = checked(parts[key], obs)
    # NumPy's gradient takes the weights of the held-out cells for constants.
    if "held_out_weights" in parts or not suits_numpy(parts):
        raise Outgrown
    weights = data.cells(parts.pop("cell_weights", None))
    return to_numpy(parts) | ({} if weights is None else {"cell_weights": weights})


_CHECKS: dict[str, Callable[..., object]] = {
    "weights": checked_weights,
    "features": checked_features,
    "cell_weights": checked_cell_weights,
}
