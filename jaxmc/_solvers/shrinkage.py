"""How much `fixed_rank` shrinks each singular value in its search, and for how long."""

from typing import NamedTuple

from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import xp

# Both are multiples of the residual's spectral norm: the penalty on a tiny component,
# and the sampled size at which that has halved. Larger ones recover from fewer cells,
# but are slow to admit weak components.
_STRENGTH, _HALVING_SIZE = 0.65, 4.0
# After this many steps in which ‖r‖² has not fallen by this share, each further one
# weakens the penalty by this factor. Hastier values end a search on noisy data in fewer
# steps, and give up on more matrices that it would have found.
_PATIENCE, _PROGRESS, _FACTOR = 4, 0.03, 0.75
# Where a search ends. Going on finds a few more matrices, and prolongs each failure.
_LEAST_STRENGTH, _MAX_STEPS = 0.02, 200


class Schedule(NamedTuple):
    strength: Array  # zero once the search has ended
    record: Array  # ‖r‖² when it last made progress
    idle_steps: Array  # since then


def initial(dtype: DTypeLike) -> Schedule:
    strength = xp.asarray(_STRENGTH, dtype)
    return Schedule(strength, strength + xp.inf, xp.int32(0))


def penalties(schedule: Schedule, sizes: Array, level: Array) -> Array:
    """The slope of a log-determinant at these sizes, for a residual of this norm."""
    return schedule.strength * level / (1 + divide(sizes, _HALVING_SIZE * level))


def advance(last: Schedule, squares: Array, goal: Array, steps: Array) -> Schedule:
    """Given ‖r‖² before this step, and the ‖r‖² that counts as zero."""
    has_fallen = squares < (1 - _PROGRESS) * last.record
    idle_steps = xp.where(has_fallen, 0, last.idle_steps + 1)
    strength = last.strength * xp.where(idle_steps < _PATIENCE, 1, _FACTOR)
    # A weak component has been admitted, and the next may need the same search.
    has_halved = squares < last.record / 2
    strength = xp.where(has_halved, xp.minimum(strength / _FACTOR, _STRENGTH), strength)
    goes_on = (strength > _LEAST_STRENGTH) & (steps < _MAX_STEPS) & (squares > goal)
    record = xp.where(has_fallen, squares, last.record)
    return Schedule(strength * goes_on, record, idle_steps)
