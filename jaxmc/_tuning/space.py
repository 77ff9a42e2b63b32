"""Named hyperparameters, and the box of coordinates in which a search moves them.

A point is one flat vector, in the order of the declarations. Only `Space` knows which
of its coordinates belong to which name.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxmc._observations import Observations
from jaxmc._tuning.terms import Terms, Values


class Transform(NamedTuple):
    """From a value to its coordinate, and back. It must be increasing."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


LOG = Transform(jnp.log, jnp.exp)
IDENTITY = Transform(jnp.asarray, jnp.asarray)


class Context(NamedTuple):
    """What a declaration may depend on."""

    train: Observations
    scaled: bool
    terms: Terms | None
    later: Values  # the starts of those declared after it; None where not in use


class Declaration(NamedTuple):
    """The declaration of a scalar, an array or a pytree. Its start gives its shape.

    Attributes:
        checked: Raises on a bad value from the user, and returns a good one.
        start: The default start, given the unit.
        bounds: The least and the greatest value, in units.
        step: A typical step, in the coordinate.
        unit: The coordinate is the transform of the value over this.
        max_start: The greatest start, in units.
        fallback: The value, in units, to move towards until there is a gradient.
        has_plateaus: Whether the loss can be flat along it far from the minimum.
        is_optional: Whether it is in use only if the start gives its value, or True
            for the default. Otherwise it has no coordinates.
        shrinkage: The weight of its squared distance from the start, in steps.
    """

    name: str
    transform: Transform
    checked: Callable[[Any, Observations], Any]
    start: Callable[[Context, Array], ArrayLike]
    bounds: Callable[[Context], tuple[ArrayLike, ArrayLike]]
    step: Callable[[Context], ArrayLike]
    unit: Callable[[Context], ArrayLike] = lambda _: 1.0
    max_start: float = math.inf
    fallback: float = math.inf
    has_plateaus: bool = False
    is_optional: bool = False
    shrinkage: ArrayLike = 0.0


class Coordinates(NamedTuple):
    """The declarations, coordinate by coordinate. A fixed one has equal bounds."""

    start: Array
    lower: Array
    upper: Array
    step: Array
    fallback: Array  # inf where there is none
    has_plateaus: Array
    shrinkage: Array

    @property
    def free(self) -> Array:
        return self.lower < self.upper


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Space:
    """What is searched."""

    coordinates: Coordinates
    starts: Values
    units: Values
    terms: Terms | None
    transforms: tuple[tuple[str, Transform], ...] = dataclasses.field(
        metadata={"static": True}
    )
    unused: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def values(self, point: Array) -> Values:
        """The values at a point. Fixed ones keep those of the start exactly."""
        values, end = {}, 0
        for name, transform in self.transforms:
            start, unravel = ravel_pytree(self.starts[name])
            part = slice(end, end := end + start.size)
            moved = self.units[name] * transform.inverse(point[part])
            values[name] = unravel(jnp.where(self.coordinates.free[part], moved, start))
        return values | dict.fromkeys(self.unused)


def checked_start(
    declared: Sequence[Declaration], given: Mapping[str, Any], train: Observations
) -> Values:
    """The start of each hyperparameter that is in use; None stands for its default."""
    start: Values = {}
    for parameter in declared:
        value = given.get(parameter.name)
        if value is (True if parameter.is_optional else None):
            start[parameter.name] = None
        elif value is not None:
            start[parameter.name] = parameter.checked(value, train)
    return start


def make_space(
    declared: Sequence[Declaration],
    start: Values,
    fixed: tuple[str, ...],
    train: Observations,
    scaled: bool,
    terms: Terms | None,
) -> Space:
    """The space around a `checked_start`. Traceable."""
    dtype = train.values.dtype
    unused = tuple(p.name for p in declared if p.name not in start)
    used = [p for p in declared if p.name in start]
    starts: Values = {}
    units: Values = {}
    parts: list[Coordinates] = []
    for parameter in reversed(used):
        name = parameter.name
        context = Context(train, scaled, terms, starts | dict.fromkeys(unused))
        is_fixed = name in fixed
        # A fixed value needs no unit, which can take long to compile.
        unit = jnp.asarray(1 if is_fixed else parameter.unit(context), dtype)
        value = parameter.start(context, unit) if start[name] is None else start[name]
        starts[name] = jax.tree.map(lambda x: jnp.asarray(x).astype(dtype), value)
        units[name] = jnp.where(unit > 0, unit, 1)
        relative = ravel_pytree(starts[name])[0] / units[name]
        parts.insert(0, _coordinates(parameter, context, relative, is_fixed))
    flat = Coordinates(*map(jnp.concatenate, zip(*parts, strict=True)))
    transforms = tuple((p.name, p.transform) for p in used)
    return Space(flat, starts, units, terms, transforms, unused)


def _coordinates(
    parameter: Declaration, context: Context, start: Array, is_fixed: bool
) -> Coordinates:
    def flat(x: Any, dtype: Any = start.dtype) -> Array:
        return jnp.broadcast_to(jnp.asarray(x, dtype).ravel(), start.shape)

    point, lower, upper, max_start, fallback = (
        parameter.transform.forward(flat(x))
        for x in (
            start,
            *parameter.bounds(context),
            parameter.max_start,
            parameter.fallback,
        )
    )
    if is_fixed:
        point = lower = upper = jnp.nan_to_num(point)
    else:
        point = jnp.clip(point, lower, jnp.fmin(upper, max_start))
    step, has_plateaus = (
        flat(parameter.step(context)),
        flat(parameter.has_plateaus, bool),
    )
    shrinkage = flat(parameter.shrinkage)
    return Coordinates(point, lower, upper, step, fallback, has_plateaus, shrinkage)
