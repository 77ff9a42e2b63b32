"""An optax optimiser for many bounded parameters and an expensive objective.

It is limited-memory BFGS with a bounded step, used as `trust_region` is.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxmc._numerics.arrays import divide, select

# More pairs model the curvature better, for two vectors of memory each.
_PAIRS = 10
# It stops at a smaller predicted decrease, giving up digits to save evaluations.
_DECREASE_TOL = 1e-5
# Longer steps reach a distant minimum sooner, but overshoot into expensive solves.
_FIRST_RADIUS, _MAX_RADIUS = 0.7, 2.0


class _Model(NamedTuple):
    """The best point so far, and the last steps with their changes of gradient."""

    point: Array
    value: Array
    gradient: Array
    steps: Array  # the newest first; zero where there is none
    changes: Array
    radius: Array


def lbfgs(scale: Array) -> optax.GradientTransformationExtraArgs:
    def init(params: Array) -> _Model:
        zero = jnp.zeros((), params.dtype)
        pairs = jnp.zeros((_PAIRS, params.size), params.dtype)
        point = params / scale
        return _Model(
            point, zero + jnp.inf, 0 * point, pairs, pairs, zero + _FIRST_RADIUS
        )

    def update(
        grads: Array,
        model: _Model,
        params: Array,
        *,
        value: Array,
        lower: Array,
        upper: Array,
        **_: Any,
    ) -> tuple[Array, _Model]:
        model = _updated(model, params / scale, value, grads * scale)
        low, high = lower / scale - model.point, upper / scale - model.point
        is_free = jnp.where(model.gradient > 0, low < 0, high > 0)
        step = is_free * _direction(model, is_free * model.gradient)
        # Without a pair, the direction has no length of its own.
        length = jnp.max(jnp.abs(step))
        limit = jnp.where(model.steps.any(), length, jnp.inf)
        step = jnp.clip(
            step * divide(jnp.minimum(model.radius, limit), length), low, high
        )
        is_done = jnp.abs(model.gradient @ step) / 2 < _DECREASE_TOL
        return jnp.where(is_done, 0, (model.point + step) * scale - params), model

    return optax.GradientTransformationExtraArgs(init, update)


def _updated(model: _Model, point: Array, value: Array, gradient: Array) -> _Model:
    is_first, is_better = jnp.isinf(model.value), value < model.value
    pair = point - model.point, gradient - model.gradient
    old = model.steps, model.changes
    new = tuple(jnp.roll(x, 1, 0).at[0].set(z) for x, z in zip(old, pair, strict=True))
    pairs = select(~is_first & (pair[0] @ pair[1] > 0), new, old)
    length = jnp.max(jnp.abs(pair[0]))
    grown = jnp.minimum(jnp.maximum(2 * length, model.radius), _MAX_RADIUS)
    previous = model.point, model.value, model.gradient
    best = select(is_better, (point, value, gradient), previous)
    return _Model(*best, pairs[0], pairs[1], jnp.where(is_better, grown, length / 2))


def _direction(model: _Model, gradient: Array) -> Array:
    """Minus the inverse Hessian times the gradient, by the two-loop recursion."""
    steps, changes = model.steps, model.changes
    inverses, shares = divide(1, jnp.sum(steps * changes, axis=1)), []
    for k in range(_PAIRS):
        shares.append(inverses[k] * (steps[k] @ gradient))
        gradient -= shares[k] * changes[k]
    size = divide(steps[0] @ changes[0], changes[0] @ changes[0])
    gradient *= jnp.where(size > 0, size, 1)
    for k in reversed(range(_PAIRS)):
        gradient += (shares[k] - inverses[k] * (changes[k] @ gradient)) * steps[k]
    return -gradient
