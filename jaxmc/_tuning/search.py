"""Where to look next: an optimiser, kept in bounds and off the plateaus of λ.

A point is the vector (log λ, mix, log γ_row, log γ_col), with λ in units of its
first λ_max, so that the search is the same for data of any scale.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxmc._numerics.arrays import select
from jaxmc._tuning.trust_region import trust_region
from jaxmc._tuning.validation import Params

NAMES = ("lam", "mix", "offsets", "offsets")
_RIDGE_RANGE = (1e-2, 1e4)
# The search ends after this many steps that did not descend, since its best point.
_PATIENCE = 10
_LEAST_GAIN = 1e-5
# How often to back off from X = 0 before believing that it is best.
_DOUBTS = 2


class Space(NamedTuple):
    """What is searched. Fixed parameters keep the values of ``start`` exactly."""

    start: Params
    unit: Array
    lower: Array
    upper: Array

    @property
    def free(self) -> Array:
        return self.lower < self.upper

    def params(self, point: Array) -> Params:
        lam = jnp.where(self.free[0], self.unit * jnp.exp(point[0]), self.start.lam)
        offsets = self.start.offsets
        if offsets is not None:
            offsets = jnp.where(self.free[2:], jnp.exp(point[2:]), jnp.asarray(offsets))
        return Params(lam, point[1], offsets)


class Evaluation(NamedTuple):
    loss: Array
    slope: Array  # NaN if σ̂ collapsed or the solver did not converge
    rank: Array
    converged: Array


class Search(NamedTuple):
    point: Array  # to evaluate next
    anchor: Array  # the last point that had a slope; NaN before there is one
    best: Array
    loss: Array  # at the best point
    last: Array  # the loss of the last evaluation
    unit: Array  # of the loss
    optimiser: Any
    doubts: Array
    idle: Array
    done: Array


def make_space(
    start: Params, lambda_max: Array, fixed: tuple[str, ...]
) -> tuple[Space, Array]:
    """The space, and its first point."""
    dtype = lambda_max.dtype
    unit = jnp.where(lambda_max > 0, lambda_max, 1)
    ridge = jnp.ones(2, dtype) if start.offsets is None else jnp.asarray(start.offsets)
    point = jnp.array([jnp.log(start.lam / unit), start.mix, *jnp.log(ridge)], dtype)
    # Below this λ, rounding error in the residual keeps the gap from its tolerance.
    least = 1e-5 if dtype == jnp.float64 else 1e-3
    low, high = _RIDGE_RANGE
    lower = jnp.log(jnp.array([least, 1, low, low], dtype))
    upper = jnp.log(jnp.array([1e3, 1, high, high], dtype)).at[1].set(1)
    held = fixed if start.offsets is not None else (*fixed, "offsets")
    is_fixed = jnp.array([name in held for name in NAMES])
    # A start beyond λ_max would see no slope.
    inside = jnp.clip(point, lower, upper.at[0].set(-0.2))
    point = jnp.where(is_fixed, jnp.nan_to_num(point), inside)
    lower, upper = (jnp.where(is_fixed, point, bound) for bound in (lower, upper))
    return Space(start, unit, lower, upper), point


def default_optimiser(scaled: bool, dtype: Any) -> optax.GradientTransformation:
    # The useful λs of the scaled problem lie within a factor of two.
    return trust_region(jnp.array([0.15 if scaled else 1, 0.35, 1.5, 1.5], dtype))


def begin(point: Array, optimiser: optax.GradientTransformation) -> Search:
    zero, loss = jnp.int32(0), jnp.full((), jnp.inf, point.dtype)
    return Search(
        point=point,
        anchor=jnp.full_like(point, jnp.nan),
        best=point,
        loss=loss,
        last=loss,
        unit=jnp.zeros_like(loss),
        optimiser=optimiser.init(point),
        doubts=zero,
        idle=zero,
        done=jnp.array(False),
    )


def advance(
    search: Search,
    seen: Evaluation,
    space: Space,
    optimiser: optax.GradientTransformation,
) -> Search:
    """Take in the evaluation of ``search.point``."""
    point, is_anchored = search.point, ~jnp.isnan(search.anchor[0])
    slope = jnp.where(space.free, seen.slope, 0)
    is_doubted = (seen.rank == 0) & is_anchored & (search.doubts < _DOUBTS)
    has_slope = jnp.isfinite(slope).all() & seen.converged & ~is_doubted

    # The optimiser sees the logarithm of the loss, continued through zero.
    unit = jnp.where(is_anchored, search.unit, jnp.abs(seen.loss) * 1e-6)
    unit = jnp.where(unit > 0, unit, 1)
    updates, state = optax.with_extra_args_support(optimiser).update(
        slope / jnp.hypot(seen.loss, unit),
        search.optimiser,
        point,
        value=jnp.arcsinh(seen.loss / unit),
        lower=space.lower,
        upper=space.upper,
    )
    # Without a slope, bisect: towards the last good point, or else up to λ_max.
    refuge = jnp.where(is_anchored, search.anchor, point.at[0].set(0))
    following = jnp.where(has_slope, point + updates, (point + refuge) / 2)
    following = jnp.clip(following, space.lower, space.upper).astype(point.dtype)
    has_stopped = jnp.max(jnp.abs(following - point)) < jnp.where(has_slope, 1e-5, 2e-3)

    is_best = seen.converged & (seen.loss < search.loss)
    clearly = jnp.where(
        seen.converged, seen.loss + _LEAST_GAIN * abs(seen.loss), jnp.inf
    )
    # An optimiser with momentum overshoots, and takes a while to come back down.
    idle = search.idle + ~(clearly < search.last)
    idle = jnp.where((clearly < search.loss) | ~is_anchored, 0, idle)
    return Search(
        point=following,
        anchor=jnp.where(has_slope, point, search.anchor),
        best=jnp.where(is_best, point, search.best),
        loss=jnp.where(is_best, seen.loss, search.loss),
        last=seen.loss,
        unit=unit,
        optimiser=select(has_slope, state, search.optimiser),
        doubts=search.doubts + is_doubted,
        idle=idle,
        done=has_stopped | (idle >= _PATIENCE),
    )
