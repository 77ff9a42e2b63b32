"""A user's functions, as the tuner's programs take and call them."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from jax.tree_util import Partial

F = TypeVar("F")


def as_pytree(x: F) -> F:
    """Make a plain function a static part of a pytree. Leave anything else alone."""
    if callable(x) and jax.tree.leaves(x) == [x]:
        return cast(F, Partial(x))
    return x


def with_callers_promotion(function: F) -> F:
    """Keep a function under the rules of promotion that hold now.

    The core lifts JAX's strict modes for its own code, but they must go on checking the
    user's. The result is hashable if the function is, and a pytree if that is one.
    """
    rules = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value
    if not callable(function) or rules == ("allow", "standard"):
        return function
    return cast(F, _Promoting(function, *rules))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Promoting:
    function: Callable[..., object]
    rank: str = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: object) -> object:
        with jax.numpy_rank_promotion(self.rank), jax.numpy_dtype_promotion(self.dtype):
            return self.function(*args)
