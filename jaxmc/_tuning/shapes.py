"""Penalties by name, and the scale of a concave one as a hyperparameter."""

from collections.abc import Callable, Mapping

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations
from jaxmc._problems.making import Ridge
from jaxmc._problems.problem import Problem
from jaxmc._solvers.scales import lambda_max
from jaxmc._terms.concave import MCP, Log
from jaxmc._terms.penalty import Nuclear, Penalty
from jaxmc._terms.semidefinite import PSD
from jaxmc._tuning.space import Hyperparameter
from jaxmc._tuning.terms import Terms, Values, with_constants

Family = Callable[[Array | float], Penalty]

SCALE = "scale"
_FAMILIES: dict[str, Family] = {"log": Log, "mcp": MCP}
_FIXED: dict[str, Penalty] = {"nuclear": Nuclear(), "psd": PSD()}
# The start and the bounds, over the data's largest singular value. Below the first
# bound a penalty counts the rank, and above the second it is the nuclear norm.
_START, _LOW, _HIGH = 0.3, 1e-3, 1e2


def family_of(penalty: Penalty | str | None) -> Family | None:
    """Return the class of a penalty whose scale is to be tuned."""
    if not isinstance(penalty, str) or penalty in _FIXED:
        return None
    if penalty not in _FAMILIES:
        names = ", ".join(map(repr, [*_FAMILIES, *_FIXED]))
        raise ValueError(
            f"penalty must be one of {names}, or an instance from jaxmc.penalties, but "
            f"is {penalty!r}."
        )
    return _FAMILIES[penalty]


def fixed_penalty(penalty: Penalty | str | None) -> Penalty | None:
    return _FIXED[penalty] if isinstance(penalty, str) else penalty


@core_settings
def scale_start(problem: Problem, start: Values, offsets: Ridge) -> Values:
    """Return the scale's hyperparameter, around the user's start if there is one."""
    if isinstance(given := start.get(SCALE), Hyperparameter):
        return {SCALE: given}
    obs, ridge = problem.obs, None if offsets is None or offsets is False else 1.0
    # λ_max is the largest singular value times the loss's mean curvature.
    weights, datafit = problem.cell_weights, problem.datafit
    largest = lambda_max(obs, offsets=ridge, cell_weights=weights, datafit=datafit)
    cells = problem.model_curvature(obs.values * 0 + problem.first_mean() * bool(ridge))
    curvature = np.sum(np.asarray(obs.squared_on_cells(cells)[1])) / np.prod(obs.shape)
    size = float(largest) / float(curvature) or 1.0
    return {SCALE: scale_around(size, given)}


def scale_around(size: float, first: float | None = None) -> Hyperparameter:
    """Return the scale for data whose largest singular value is about this size."""
    first = _START * size if first is None else first
    low, high = min(_LOW * size, first), max(_HIGH * size, first)
    return Hyperparameter(first, True, low, high, 1.0)


def with_family(terms: Terms | None, family: Family | None) -> Terms | None:
    """Return terms that also give this kind of penalty, at the scale being tried."""
    return terms if family is None else Partial(_SHAPED[family], terms)


def _shaped(family: Family) -> Callable[..., Mapping[str, object]]:
    def shaped(
        terms: Terms | None, values: Values, obs: Observations
    ) -> Mapping[str, object]:
        joined = with_constants(terms, penalty=family(values[SCALE]))
        assert joined is not None
        return joined(values, obs)

    return shaped


# One function for each, since programs are kept by that.
_SHAPED = {family: _shaped(family) for family in _FAMILIES.values()}
