"""Named hyperparameters, and the box of coordinates in which a search moves them.

A point is one flat vector. Only `Space` knows which of its coordinates belong to which
name.
"""

import dataclasses
import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.backend import xp
from jaxmc._numerics.checks import concrete, concrete_real
from jaxmc._tuning.terms import Values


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
    leaves = list(map(concrete, jax.tree.leaves(own.start)))
    low, high, step = (
        concrete_real(f"The bounds and step of {name}", x)
        for x in (own.low, own.high, own.step)
    )
    if any(x is None for x in leaves) or low is None or high is None or step is None:
        return own
    start = np.concatenate(
        [np.zeros(0, np.float32), *map(np.ravel, cast(list, leaves))]
    )
    is_inside = (start >= low.astype(start.dtype).ravel()) & (
        start > 0 if own.log else True
    )
    is_inside = is_inside & (
        (start <= high.astype(start.dtype).ravel()) & np.isfinite(start)
    )
    if not (start.size and is_inside.all() and np.all(step > 0)):
        raise ValueError(
            f"The hyperparameter {name} needs a finite start within its bounds, which "
            f"is positive if log=True, and a positive step, but is {given!r}."
        )
    return own


class Coordinates(NamedTuple):
    """What a search knows of each coordinate. A fixed one has equal bounds."""

    start: Array
    lower: Array
    upper: Array
    step: Array
    fallback: Array  # where to move until there is a gradient; inf for nowhere
    has_plateaus: Array  # whether the loss can be flat along it far from the minimum
    shrinkage: Array  # the weight of its squared distance from the start, in steps

    @property
    def free(self) -> Array:
        return self.lower < self.upper


def coordinates(
    x: Hyperparameter, is_fixed: bool, shrinkage: ArrayLike = 0.0
) -> Coordinates:
    start = xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(x.start)])

    def spread(value: ArrayLike) -> Array:
        return xp.broadcast_to(xp.asarray(value, start.dtype).ravel(), start.shape)

    point, lower, upper = start, spread(x.low), spread(x.high)
    if x.log:
        point, lower, upper = xp.log(point), xp.log(xp.maximum(lower, 0)), xp.log(upper)
    if is_fixed:
        point = lower = upper = xp.nan_to_num(point)
    step, nowhere, no = spread(x.step), spread(math.inf), xp.zeros(start.shape, bool)
    point = xp.clip(point, lower, upper)
    return Coordinates(point, lower, upper, step, nowhere, no, spread(shrinkage))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Space:
    """What is searched."""

    coordinates: Coordinates
    starts: Values  # None for one that is not in use
    lam_unit: Array  # λ's coordinate is the logarithm of its ratio to this
    # The names in the order of the coordinates, each with whether it moves by its log.
    names: tuple[tuple[str, bool], ...] = dataclasses.field(metadata={"static": True})

    def values(self, point: Array) -> Values:
        """The values at a point. Fixed ones keep those of the start exactly."""
        values, end = dict(self.starts), 0
        for name, is_log in self.names:
            (starts, structure), leaves = jax.tree.flatten(values[name]), []
            for start in starts:
                part = slice(end, end := end + start.size)
                moved = xp.exp(point[part]) if is_log else point[part]
                moved = self.lam_unit * moved if name == "lam" else moved
                chosen = xp.where(self.coordinates.free[part], moved, start.ravel())
                leaves.append(chosen.reshape(start.shape))
            values[name] = jax.tree.unflatten(structure, leaves)
        return values
