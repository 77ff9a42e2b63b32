"""An optax optimiser for a few bounded parameters, where each evaluation is dear.

It is BFGS inside a trust region: there is no learning rate, and no line search to
spend evaluations on.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxmc._numerics.arrays import divide, select

# The predicted gain below which it stands still.
_ENOUGH = 1e-4
_FIRST_STEP = 0.7
_LONGEST_STEP = 2.0


class _State(NamedTuple):
    """The best point so far with its quadratic model, in units of ``scale``."""

    point: Array
    value: Array
    slope: Array
    curvature: Array
    radius: Array
    seen: Array


def trust_region(scale: Array) -> optax.GradientTransformationExtraArgs:
    """``update`` takes the ``value``, and the bounds ``lower`` and ``upper``.

    ``scale`` is the length of a bold step in each parameter. An update of zero means
    that it has converged.
    """

    def init(params: Array) -> _State:
        zero = jnp.zeros((), params.dtype)
        identity = jnp.eye(params.size, dtype=params.dtype)
        return _State(params, zero, 0 * params, identity, zero + 1, jnp.int32(0))

    def update(
        grads: Array,
        state: _State,
        params: Array,
        *,
        value: Array,
        lower: Array,
        upper: Array,
        **_: Any,
    ) -> tuple[Array, _State]:
        point, slope = params / scale, grads * scale
        state = select(
            state.seen == 0,
            _first(state, point, value, slope),
            _learn(state, point, value, slope),
        )
        low = jnp.maximum(lower / scale - state.point, -state.radius)
        high = jnp.minimum(upper / scale - state.point, state.radius)
        step = _least_in_box(state, low, high)
        gain = -(state.slope @ step + step @ state.curvature @ step / 2)
        # In the first parameter, λ, a long step may be the way off a flat stretch.
        is_done = (gain < _ENOUGH) & (jnp.abs(step[0]) < 0.5) & (state.seen > 1)
        is_done |= gain < _ENOUGH / 100
        return jnp.where(is_done, 0, (state.point + step) * scale - params), state

    return optax.GradientTransformationExtraArgs(init, update)


def _first(state: _State, point: Array, value: Array, slope: Array) -> _State:
    """A model whose minimum lies a fair step away in every parameter that matters."""
    steepness = jnp.maximum(jnp.abs(slope), jnp.max(jnp.abs(slope)) / 20)
    curvature = jnp.diag(steepness / _FIRST_STEP)
    return _State(point, value, slope, curvature, state.radius, state.seen + 1)


def _learn(state: _State, point: Array, value: Array, slope: Array) -> _State:
    step, change = point - state.point, slope - state.slope
    image = state.curvature @ step
    expected = step @ image
    # Powell's damping keeps the model convex where the loss is not.
    found = step @ change
    blend = jnp.where(found < expected / 5, divide(0.8 * expected, expected - found), 1)
    change = blend * change + (1 - blend) * image
    found = step @ change
    # A model that was too stiff here is likely to be so in other directions too.
    soften = jnp.sqrt(jnp.minimum(divide(found, expected), 1))
    curvature = soften * (state.curvature - divide(jnp.outer(image, image), expected))
    curvature += divide(jnp.outer(change, change), found)

    length = jnp.max(jnp.abs(step))
    is_better = value < state.value
    is_trusted = state.value - value > -(state.slope @ step + expected / 2) / 2
    grown = jnp.minimum(jnp.maximum(2 * length, state.radius), _LONGEST_STEP)
    radius = jnp.select([~is_better, is_trusted], [length / 2, grown], state.radius)
    best = select(is_better, (point, value, slope), state[:3])
    return _State(*best, curvature, radius, state.seen + 1)


def _least_in_box(model: _State, low: Array, high: Array) -> Array:
    """The model's minimiser, by coordinate descent."""

    def relax(turn: Array, step: Array) -> Array:
        i = turn % step.size
        pull = divide(model.slope[i] + model.curvature[i] @ step, model.curvature[i, i])
        return step.at[i].set(jnp.clip(step[i] - pull, low[i], high[i]))

    return jax.lax.fori_loop(0, 100 * low.size, relax, jnp.zeros_like(low))
