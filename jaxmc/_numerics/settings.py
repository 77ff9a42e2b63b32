"""The JAX settings that the core is written for, whatever the caller's are."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxmc._numerics.backend import is_numpy

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=type)


def core_settings(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with full-precision products and NumPy's rules of promotion.

    Accelerators would round float32 products to TF32 or bfloat16. The strict modes and
    `jax.debug_nans` are for the caller's own code: the core broadcasts, multiplies by
    masks, and uses NaN for a figure that does not exist, all on purpose.

    A custom derivative is traced after its caller has returned, so it needs this too.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_numpy():
            return function(*args, **kwargs)
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
        ):
            return function(*args, **kwargs)

    return wrapped


def under_core_settings(cls: C) -> C:
    """Let a class's public methods take integers and broadcast, in the strict modes."""
    for name, method in list(vars(cls).items()):
        if callable(method) and not name.startswith("_"):
            setattr(cls, name, core_settings(method))
    return cls
