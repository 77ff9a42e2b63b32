"""The hyperparameters that are tuned: one declaration for each field of `Params`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.checks import check_number
from jaxmc._solvers.scales import lambda_max, noise_free_lambda
from jaxmc._terms.offsets import checked_ridge, likely_ridge
from jaxmc._tuning.space import IDENTITY, LOG, Context, Hyperparameter
from jaxmc._tuning.validation import learned_weights


def _number(name: str, **limits: Any) -> Any:
    def checked(value: Any, _: Any) -> Any:
        check_number(name, value, **limits)
        return value

    return checked


def _lambda_max(context: Context) -> Array:
    train, scaled, later = context
    weights = learned_weights(train, later["mix"])
    return lambda_max(train, weights=weights, offsets=later["offsets"], scaled=scaled)


def _first_lambda(context: Context, largest: Array) -> Array:
    """A smaller start is often nearer the best λ, but its solve has a higher rank."""
    train, scaled, later = context
    if not scaled:
        return 0.3 * largest
    weights = learned_weights(train, later["mix"])
    return 0.85 * noise_free_lambda(jax.random.key(0), train, weights=weights, draws=1)


def _lambda_bounds(context: Context) -> tuple[float, float]:
    """Below these, rounding error in the residual keeps the gap from its tolerance.

    The upper bound is loose, since λ_max moves with the other hyperparameters.
    """
    return 1e-5 if context.train.values.dtype == jnp.float64 else 1e-3, 1e3


# The order is that of the vector which a user's optimiser moves. A longer step crosses
# the range in fewer evaluations, but overshoots more often.
HYPERPARAMETERS = (
    Hyperparameter(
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
    Hyperparameter(
        "mix",
        IDENTITY,
        checked=_number("mix", at_most=1),
        # Either end is two steps away at most. Near 1 the solves are the slowest.
        start=lambda context, unit: 0.35,
        bounds=lambda context: (0.0, 1.0),
        step=lambda context: 0.35,
    ),
    Hyperparameter(
        "offsets",
        LOG,
        checked=checked_ridge,
        start=lambda context, unit: likely_ridge(context.train),
        # From nearly free offsets to nearly none: a wider range is flat at its ends.
        bounds=lambda context: (1e-2, 1e4),
        step=lambda context: 1.5,
        placeholder=(1.0, 1.0),
    ),
)
OPTIONAL = tuple(p.name for p in HYPERPARAMETERS if p.placeholder is not None)
