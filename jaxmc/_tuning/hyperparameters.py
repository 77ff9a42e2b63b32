"""The hyperparameters that are tuned: the fields of `Params`, and a user's own."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.checks import check_number, concrete, concrete_real
from jaxmc._solvers.scales import lambda_max, noise_free_lambda
from jaxmc._terms.datafits import Squared
from jaxmc._terms.offsets import checked_ridge, likely_ridge
from jaxmc._tuning.space import IDENTITY, LOG, Context, Declaration
from jaxmc._tuning.terms import solver_arguments

# Either end is two steps away at most. Near 1 the solves are the slowest.
FIRST_MIX = 0.35


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Hyperparameter:
    """A hyperparameter of your own, for the ``start`` of `tune` or of a `Tuner`.

    A bare number, array or pytree there stands for ``Hyperparameter(value)``.

    Args:
        start: A number, an array, or a pytree of them such as a network's parameters.
        log: Whether it is positive, and moves by its logarithm, as a scale should.
        low, high: Its bounds.
        step: A typical move, in the value or in its logarithm.

    Example:
        >>> jaxmc.Hyperparameter(1.0, log=True, high=100.0).start
        1.0
    """

    start: Any
    log: bool = dataclasses.field(default=False, metadata={"static": True})
    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf
    step: ArrayLike = 1.0


def checked_own(name: str, given: Any) -> Hyperparameter:
    own = given if isinstance(given, Hyperparameter) else Hyperparameter(given)
    own = dataclasses.replace(own, start=jax.tree.map(as_float, own.start))
    start = concrete(ravel_pytree(own.start)[0])
    low, high, step = (
        concrete_real(f"The bounds and step of {name}", x)
        for x in (own.low, own.high, own.step)
    )
    if start is None or low is None or high is None or step is None:
        return own
    is_inside = (start >= low.astype(start.dtype).ravel()) & (
        start > 0 if own.log else True
    )
    is_inside &= (start <= high.astype(start.dtype).ravel()) & np.isfinite(start)
    if not (start.size and is_inside.all() and np.all(step > 0)):
        raise ValueError(
            f"The hyperparameter {name} needs a finite start within its bounds, which "
            f"is positive if log=True, and a positive step, but is {given!r}."
        )
    return own


def own_declaration(
    name: str, own: Hyperparameter, shrinkage: ArrayLike
) -> Declaration:
    low = jnp.maximum(own.low, 0) if own.log else own.low
    return Declaration(
        name,
        LOG if own.log else IDENTITY,
        checked=lambda value, train: value,
        start=lambda context, unit: own.start,
        bounds=lambda context: (low, own.high),
        step=lambda context: own.step,
        shrinkage=shrinkage,
    )


def _number(name: str, **limits: Any) -> Any:
    def checked(value: Any, _: Any) -> Any:
        check_number(name, value, **limits)
        return value

    return checked


def _arguments(context: Context) -> dict[str, Any]:
    """Return the solver's arguments at the start, with stand-ins for unknown values."""
    values = {"lam": 1.0, "mix": 0.0, "offsets": None} | context.later
    return solver_arguments(values, context.train, context.terms)[0]


def _lambda_max(context: Context) -> Array:
    return lambda_max(context.train, scaled=context.scaled, **_arguments(context))


def _first_lambda(context: Context, largest: Array) -> Array:
    """Return λ's start. A smaller one is often nearer, but solves at a higher rank."""
    if not context.scaled:
        return 0.3 * largest
    given, key = _arguments(context), jax.random.key(0)
    terms = {name: given.get(name) for name in ("weights", "features", "cell_weights")}
    return 0.85 * noise_free_lambda(key, context.train, draws=1, **terms)


def _first_ridge(context: Context, _: Array) -> Array:
    """Return the offsets' likely penalties, times the loss's curvature at the mean."""
    train, datafit = context.train, _arguments(context).get("datafit") or Squared()
    mean = jnp.mean(train.values, where=train.observed)
    return likely_ridge(train) * datafit._model_curvature(datafit._link(mean), mean)


def _lambda_bounds(context: Context) -> tuple[float, float]:
    """Below these, rounding error in the residual keeps the gap from its tolerance.

    The upper bound is loose, since λ_max moves with the other hyperparameters.
    """
    return 1e-5 if context.train.values.dtype == jnp.float64 else 1e-3, 1e3


# The order is that of the vector which a user's optimiser moves; their own
# hyperparameters follow, by name. A longer step crosses the range in fewer evaluations,
# but overshoots more often.
HYPERPARAMETERS = (
    Declaration(
        "lam",
        LOG,
        checked=_number("lam", positive=True),
        start=_first_lambda,
        bounds=_lambda_bounds,
        # The useful λs of the scaled problem lie within a factor of two.
        step=lambda context: 0.15 if context.scaled else 1.0,
        # In units of the first λ_max, the search is the same for data of any scale.
        unit=_lambda_max,
        # From λ_max upwards X = 0, and the gradient is zero.
        max_start=math.exp(-0.2),
        # The solver converges most easily at λ_max.
        fallback=1.0,
        has_plateaus=True,
    ),
    Declaration(
        "mix",
        IDENTITY,
        checked=_number("mix", at_most=1),
        start=lambda context, unit: FIRST_MIX,
        bounds=lambda context: (0.0, 1.0),
        step=lambda context: 0.35,
    ),
    Declaration(
        "offsets",
        LOG,
        checked=checked_ridge,
        start=_first_ridge,
        # From nearly free offsets to nearly none: a wider range is flat at its ends.
        bounds=lambda context: (1e-2, 1e4),
        step=lambda context: 1.5,
        is_optional=True,
    ),
)
OPTIONAL = tuple(p.name for p in HYPERPARAMETERS if p.is_optional)
