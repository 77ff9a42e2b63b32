"""The built-in hyperparameters, and the `Space` of those and a user's own."""

import dataclasses
import math

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import fixed_noise, standard_normal
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.checks import check_number
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._solvers.scales import lambda_max, noise_lambda
from jaxmc._terms.offsets import NoOffsets, checked_ridge, likely_ridge
from jaxmc._tuning.space import (
    Coordinates,
    Hyperparameter,
    Space,
    checked_own,
    coordinates,
)
from jaxmc._tuning.terms import Terms, Values, solver_arguments
from jaxmc._tuning.validation import Params, problem_with

# Either end is two steps away at most. Near 1 the solves are the slowest.
_FIRST_MIX = 0.35


def checked_start(given: Values, train: Observations) -> Values:
    """The start of each hyperparameter that is in use; None stands for its default.

    The offsets are in use only if their penalty is given, or True for the default.
    """
    start = {name: given.get(name) for name in ("lam", "mix")}
    if start["lam"] is not None:
        check_number("lam", start["lam"], positive=True)
    if start["mix"] is not None:
        check_number("mix", start["mix"], at_most=1)
    if (ridge := given.get("offsets")) is not None:
        start["offsets"] = None if ridge is True else checked_ridge(ridge, train)
    own = {k: checked_own(k, x) for k, x in given.items() if k not in Params._fields}
    return start | own


@program("fixed", "scaled")
def make_space(
    start: Values,
    fixed: tuple[str, ...],
    train: Observations,
    scaled: bool,
    terms: Terms | None,
    shrinkage: ArrayLike,
) -> Space:
    """The space around a `checked_start`.

    The order of the coordinates is that which a user's optimiser moves: the fields of
    `Params`, and then their own hyperparameters by name. A longer step crosses a range
    in fewer evaluations, but overshoots more often.
    """
    dtype = train.values.dtype
    values: Values = {"lam": 1.0, "mix": 0.0, "offsets": None}
    parts: dict[str, tuple[bool, Coordinates]] = {}

    def add(name: str, x: Hyperparameter, shrinkage: ArrayLike = 0.0) -> None:
        values[name] = jax.tree.map(lambda x: xp.asarray(x).astype(dtype), x.start)
        x = dataclasses.replace(x, start=values[name])
        parts[name] = x.log, coordinates(x, name in fixed, shrinkage)

    # From the last to the first, since each default may depend on those after it.
    for name in sorted(start.keys() - set(Params._fields), reverse=True):
        add(name, start[name], shrinkage)
    if "offsets" in start:
        ridge = start["offsets"]
        ridge = _first_ridge(values, train, terms) if ridge is None else ridge
        # From nearly free offsets to nearly none: a wider range is flat at its ends.
        add("offsets", Hyperparameter(ridge, True, 1e-2, 1e4, 1.5))
    mix = _FIRST_MIX if start["mix"] is None else start["mix"]
    add("mix", Hyperparameter(mix, False, 0.0, 1.0, 0.35))
    given = start["lam"], "lam" in fixed
    values["lam"], unit, of_lam = _lambda(*given, values, train, scaled, terms)
    parts["lam"] = True, of_lam
    logs, each = zip(*reversed(parts.values()), strict=True)
    box = Coordinates(*map(xp.concatenate, zip(*each, strict=True)))
    return Space(box, values, unit, tuple(zip(reversed(parts), logs, strict=True)))


def _first_ridge(values: Values, train: Observations, terms: Terms | None) -> Array:
    """Return the offsets' likely penalties, times the loss's curvature at the mean."""
    datafit = problem_with(values, train, False, terms)[0].datafit
    mean = xp.mean(train.values, where=train.observed)
    return likely_ridge(train) * datafit._model_curvature(datafit._link(mean), mean)


def _lambda(
    lam: ArrayLike | None,
    is_fixed: bool,
    values: Values,
    train: Observations,
    scaled: bool,
    terms: Terms | None,
) -> tuple[Array, Array, Coordinates]:
    """Return λ's start, its unit and its coordinates, given the others' starts.

    In units of the first λ_max, the search is the same for data of any scale.
    """
    dtype = train.values.dtype
    largest = xp.ones((), dtype)
    if not is_fixed:  # which needs no unit, and that can take long to compile
        largest = lambda_max(
            train, scaled=scaled, **solver_arguments(values, train, terms)[0]
        )
    if lam is None:
        # A smaller start is often nearer, but solves at a higher rank.
        lam = 0.85 * _noise_lambda(values, train, terms) if scaled else 0.3 * largest
    lam, unit = xp.asarray(lam).astype(dtype), xp.where(largest > 0, largest, 1)
    # Below the first, rounding error in the residual keeps the gap from its tolerance.
    # The second is loose, since λ_max moves with the other hyperparameters.
    bounds = 1e-5 if dtype == xp.float64 else 1e-3, 1e3
    # The useful λs of the scaled problem lie within a factor of two.
    step = 0.15 if scaled else 1.0
    # From λ_max upwards X = 0, and the gradient is zero.
    ratio = lam / unit if is_fixed else xp.minimum(lam / unit, math.exp(-0.2))
    box = coordinates(Hyperparameter(ratio, True, *bounds, step), is_fixed)
    # The solver converges most easily at λ_max.
    at_unit = xp.zeros_like(box.start)
    return lam, unit, box._replace(fallback=at_unit, has_plateaus=~box.has_plateaus)


def _noise_lambda(values: Values, train: Observations, terms: Terms | None) -> Array:
    problem = problem_with(values, train, True, terms)[0]._replace(offsets=NoOffsets())
    layout = train.values.shape, train.values.dtype
    # A constant of this size would be part of the compiled program.
    noise = (
        fixed_noise(*layout)
        if is_numpy()
        else standard_normal(jax.random.key(0), *layout)
    )
    return noise_lambda(problem, noise)
