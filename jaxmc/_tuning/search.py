"""The next point: an optimiser's step in a box, safeguarded by bisection."""

from typing import Any, NamedTuple

import optax
from jax import Array

from jaxmc._numerics.arrays import select
from jaxmc._numerics.backend import xp
from jaxmc._numerics.settings import core_settings
from jaxmc._tuning.lbfgs import lbfgs
from jaxmc._tuning.space import Coordinates
from jaxmc._tuning.trust_region import trust_region

# The search ends after this many steps without a decrease, since its best point. More
# would let an optimiser with momentum return from further away, at a solve each.
_PATIENCE = 10
# A smaller relative decrease counts as none, lest solver error prolong the search.
_MIN_DECREASE = 1e-5
# How often to backtrack from X = 0 before accepting it. Each costs a solve, and guards
# against a step that merely overshot λ_max.
_MAX_BACKTRACKS = 2
# The search ends at a step this short. Bisection gains less from a solve than the
# optimiser does, so it ends sooner.
_STEP_TOL, _BISECTION_TOL = 1e-5, 2e-3
# Below this share of the first loss, the optimiser's objective is linear in the loss,
# not logarithmic. A smaller share would make it steeper where a loss crosses zero.
_LINEAR_RANGE = 1e-6
# The decrease that is worth a step, over the gap of the solves, whose error in the loss
# is about a fiftieth of that gap. A lower ratio takes more steps for the last digits.
_RESOLUTION = 0.05
# Up to this many coordinates the optimiser keeps a whole Hessian. That needs fewer
# evaluations, but its own time and memory grow with the square.
_MAX_DENSE = 32


class Evaluation(NamedTuple):
    loss: Array
    gradient: Array  # NaN if σ̂ collapsed or the solver did not converge
    rank: Array
    converged: Array
    # The gradient of the logarithm of the penalty, while the estimate stays as it is.
    strength: Array


class Search(NamedTuple):
    """It holds no NaN: `jax.debug_nans` would refuse it as a jitted result."""

    point: Array  # to evaluate next
    accepted: Array  # the last point that had a gradient; inf before there is one
    best: Array
    best_loss: Array  # this and the next include the shrinkage
    last_loss: Array
    best_held_out: Array
    loss_scale: Array
    optimiser_state: Any
    backtracks: Array
    stalled_steps: Array
    done: Array


def _or_default(
    optimiser: Any, box: Coordinates, strength: Array, gap: Array | float = 0.0
) -> optax.GradientTransformation:
    if optimiser is not None:
        return optimiser
    if box.step.size > _MAX_DENSE:
        return lbfgs(box.step)
    return trust_region(
        box.step, box.has_plateaus, xp.where(box.free, strength, 0), _RESOLUTION * gap
    )


def _shrunk(
    evaluation: Evaluation, point: Array, box: Coordinates
) -> tuple[Array, Array]:
    """Return the loss and its gradient, penalised for the distance from the start."""
    loss, distance = evaluation.loss, (point - box.start) / box.step
    share, slope = box.shrinkage @ distance**2 / 2, box.shrinkage * distance / box.step
    gradient = evaluation.gradient * (1 + xp.sign(loss) * share) + abs(loss) * slope
    return loss + abs(loss) * share, gradient


def initial_search(
    box: Coordinates, optimiser: optax.GradientTransformation | None
) -> Search:
    point = box.start
    zero, loss = xp.int32(0), xp.full((), xp.inf, point.dtype)
    return Search(
        point=point,
        accepted=xp.full_like(point, xp.inf),
        best=point,
        best_loss=loss,
        last_loss=loss,
        best_held_out=loss,
        loss_scale=xp.zeros_like(loss),
        optimiser_state=_or_default(optimiser, box, 0 * point).init(point),
        backtracks=zero,
        stalled_steps=zero,
        done=xp.array(False),
    )


@core_settings
def advance(
    search: Search,
    evaluation: Evaluation,
    box: Coordinates,
    optimiser: optax.GradientTransformation | None,
    gap: Array | float = 0.0,
) -> Search:
    """Take in the evaluation of ``search.point``, from solves to that ``gap``."""
    held_out, _, rank, converged, strength = evaluation
    loss, gradient = _shrunk(evaluation, search.point, box)
    point, has_accepted = search.point, xp.isfinite(search.accepted).all()
    gradient = xp.where(box.free, gradient, 0)
    backtracks = (rank == 0) & has_accepted & (search.backtracks < _MAX_BACKTRACKS)
    backtracks = backtracks & (box.free & xp.isfinite(box.fallback)).any()
    has_gradient = xp.isfinite(gradient).all() & converged & ~backtracks

    # The optimiser sees the logarithm of the loss, continued through zero.
    scale = xp.where(has_accepted, search.loss_scale, xp.abs(loss) * _LINEAR_RANGE)
    scale = xp.where(scale > 0, scale, 1)
    chosen = optax.with_extra_args_support(_or_default(optimiser, box, strength, gap))
    updates, state = chosen.update(
        gradient / xp.hypot(loss, scale),
        search.optimiser_state,
        point,
        value=xp.arcsinh(loss / scale),
        lower=box.lower,
        upper=box.upper,
    )
    # Without a gradient, bisect: towards the last accepted point, or else the fallback.
    fallback = xp.where(xp.isinf(box.fallback), point, box.fallback)
    target = xp.where(has_accepted, search.accepted, fallback)
    following = xp.where(has_gradient, point + updates, (point + target) / 2)
    following = xp.clip(following, box.lower, box.upper).astype(point.dtype)
    tol = xp.where(has_gradient, _STEP_TOL, _BISECTION_TOL)
    has_stopped = xp.max(xp.abs(following - point)) < tol

    is_best = converged & (loss < search.best_loss)
    with_margin = xp.where(converged, loss + _MIN_DECREASE * abs(loss), xp.inf)
    # An optimiser with momentum overshoots, and takes a while to come back down.
    stalled = search.stalled_steps + ~(with_margin < search.last_loss)
    stalled = xp.where((with_margin < search.best_loss) | ~has_accepted, 0, stalled)
    return Search(
        point=following,
        accepted=xp.where(has_gradient, point, search.accepted),
        best=xp.where(is_best, point, search.best),
        best_loss=xp.where(is_best, loss, search.best_loss),
        last_loss=loss,
        best_held_out=xp.where(is_best, held_out, search.best_held_out),
        loss_scale=scale,
        optimiser_state=select(has_gradient, state, search.optimiser_state),
        backtracks=search.backtracks + backtracks,
        stalled_steps=stalled,
        done=has_stopped | (stalled >= _PATIENCE),
    )
