"""An optax optimiser for a few bounded parameters and an expensive objective.

It is BFGS inside a trust region: there is no learning rate, and no line search to
spend evaluations on. Lengths are in units of each parameter's typical step.
"""

from typing import Any, NamedTuple

import optax
from jax import Array

from jaxmc._numerics.arrays import divide, select
from jaxmc._numerics.backend import xp
from jaxmc._numerics.loops import fori_loop

# It stops at a smaller predicted decrease, giving up digits to save evaluations.
_DECREASE_TOL = 1e-4
# A step this long may be the way off a plateau, and so is worth an evaluation unless
# the predicted decrease is below the second, stricter tolerance.
_PLATEAU_STEP, _STRICT_DECREASE_TOL = 0.5, 1e-6
# Longer steps reach a distant minimum sooner, but overshoot into expensive solves.
_FIRST_STEP, _MAX_RADIUS = 0.7, 2.0
# A parameter whose derivative is this many times below the largest takes a shorter
# first step. A higher ratio would move more of them, on less evidence.
_MAX_FIRST_CONDITION = 20
# Of the log loss in log λ, for a first step down in λ, where the rank grows.
# Noisy ratings have about this much. Less would try more points at a high rank.
_LEAST_CURVATURE = 0.04
# Sweeps of coordinate descent: accuracy on an ill-conditioned model, for time.
_SWEEPS = 100


class _Model(NamedTuple):
    """The best point so far, with the quadratic model around it."""

    point: Array
    value: Array
    gradient: Array
    hessian: Array
    radius: Array
    evaluations: Array
    earlier_hessian: Array | None = None  # from a search on like data


def continued(model: _Model, earlier: _Model) -> _Model:
    """Return a new model that takes its curvature from a search on like data.

    So its first step is a Newton step, and none is needed if the start is good.
    """
    return model._replace(earlier_hessian=earlier.hessian)


def trust_region(
    scale: Array, has_plateaus: Array, strength: Array, resolution: Array | float = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Make an optimiser whose ``update`` takes ``value``, ``lower`` and ``upper``.

    ``scale`` is the typical step in each parameter, and ``has_plateaus`` marks those
    along which the objective can be flat far from its minimum. ``strength`` is that of
    an `Evaluation`. A decrease below ``resolution`` is not worth a step. An update of
    zero means that it has converged.
    """

    def init(params: Array) -> _Model:
        zero = xp.zeros((), params.dtype)
        identity = xp.eye(params.size, dtype=params.dtype)
        return _Model(params, zero, 0 * params, identity, zero + 1, xp.int32(0))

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
        point, gradient = params / scale, grads * scale
        model = select(
            model.evaluations == 0,
            _first_model(model, point, value, gradient, strength * scale),
            _bfgs_update(model, point, value, gradient),
        )
        low = xp.maximum(lower / scale - model.point, -model.radius)
        high = xp.minimum(upper / scale - model.point, model.radius)
        step = _minimiser_in_box(model, low, high)
        decrease = -(model.gradient @ step + step @ model.hessian @ step / 2)
        is_short = xp.all(xp.abs(step) < _PLATEAU_STEP, where=has_plateaus)
        is_small = decrease < xp.maximum(resolution, _DECREASE_TOL)
        has_curvature = (model.evaluations > 1) | (model.earlier_hessian is not None)
        is_done = is_small & is_short & has_curvature
        is_done = is_done | (decrease < _STRICT_DECREASE_TOL)
        return xp.where(is_done, 0, (model.point + step) * scale - params), model

    return optax.GradientTransformationExtraArgs(init, update)


def _first_model(
    model: _Model, point: Array, value: Array, gradient: Array, strength: Array
) -> _Model:
    """Return a quadratic model whose minimum is `_FIRST_STEP` off in each parameter.

    The first of those is the strength of the penalty, which λ holds as the others move.
    """
    model = model._replace(
        point=point, value=value, gradient=gradient, evaluations=model.evaluations + 1
    )
    if model.earlier_hessian is not None:
        return model._replace(hessian=model.earlier_hessian)
    is_lam = xp.arange(len(point)) == 0
    others = xp.where(is_lam, 0, divide(strength, strength[0]))
    sizes = xp.abs(gradient - gradient[0] * others)
    curvatures = xp.maximum(sizes, xp.max(sizes) / _MAX_FIRST_CONDITION) / _FIRST_STEP
    least = _LEAST_CURVATURE * strength[0] ** 2 * (is_lam & (gradient > 0))
    change = xp.eye(len(point), dtype=point.dtype) + is_lam[:, None] * others
    return model._replace(hessian=change.T * xp.maximum(curvatures, least) @ change)


def _bfgs_update(model: _Model, point: Array, value: Array, gradient: Array) -> _Model:
    step, change = point - model.point, gradient - model.gradient
    image = model.hessian @ step
    # The curvature along the step, as the model predicted it and as it was measured.
    predicted, measured = step @ image, step @ change
    # Powell's damping (0.2, 0.8) keeps the model convex where the loss is not.
    damping = divide(0.8 * predicted, predicted - measured)
    damping = xp.where(measured < predicted / 5, damping, 1)
    change = damping * change + (1 - damping) * image
    measured = step @ change
    # Self-scaling: curvature overestimated here is likely to be so in other directions.
    scaling = xp.sqrt(xp.minimum(divide(measured, predicted), 1))
    hessian = scaling * (model.hessian - divide(xp.outer(image, image), predicted))
    hessian = hessian + divide(xp.outer(change, change), measured)

    length = xp.max(xp.abs(step))
    is_better = value < model.value
    # The region grows if the loss fell by half of what the model predicted.
    is_accurate = model.value - value > -(model.gradient @ step + predicted / 2) / 2
    grown = xp.minimum(xp.maximum(2 * length, model.radius), _MAX_RADIUS)
    radius = xp.select([~is_better, is_accurate], [length / 2, grown], model.radius)
    previous = model.point, model.value, model.gradient
    best = select(is_better, (point, value, gradient), previous)
    return _Model(*best, hessian, radius, model.evaluations + 1, model.earlier_hessian)


def _minimiser_in_box(model: _Model, low: Array, high: Array) -> Array:
    """The step to the model's minimum, by coordinate descent."""

    def relax(iteration: Array, step: Array) -> Array:
        i = iteration % step.size
        derivative = model.gradient[i] + model.hessian[i] @ step
        newton = step[i] - divide(derivative, model.hessian[i, i])
        return xp.where(xp.arange(step.size) == i, xp.clip(newton, low, high), step)

    return fori_loop(0, _SWEEPS * low.size, relax, xp.zeros_like(low))
