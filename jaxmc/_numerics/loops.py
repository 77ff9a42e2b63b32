"""JAX's loops, in a form that also runs inside `jax.shard_map`.

There a carry may not start as a constant and then vary from device to device. So these
loops let all of it vary from the start.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.meshes import varying_cast

T = TypeVar("T")
X = TypeVar("X")
Y = TypeVar("Y")


def while_loop(goes_on: Callable[[T], Array], step: Callable[[T], T], first: T) -> T:
    cast = varying_cast(first, lambda: (goes_on(first), step(first)))
    return jax.lax.while_loop(goes_on, lambda x: cast(step(x)), cast(first))


def fori_loop(
    begin: Array | int, end: Array | int, step: Callable[[Array, T], T], first: T
) -> T:
    cast = varying_cast((first, begin, end), lambda: step(jnp.asarray(begin), first))
    return jax.lax.fori_loop(begin, end, lambda k, x: cast(step(k, x)), cast(first))


def scan(step: Callable[[T, X], tuple[T, Y]], first: T, xs: X) -> tuple[T, Y]:
    cast = varying_cast(
        (first, xs), lambda: step(first, jax.tree.map(lambda x: x[0], xs))
    )

    def cast_step(carry: T, x: X) -> tuple[T, Y]:
        carry, y = step(carry, x)
        return cast(carry), y

    return jax.lax.scan(cast_step, cast(first), xs)


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """``lax.cond`` that, under vmap, is skipped unless some member needs it.

    Then it runs for all of them, so give a long loop no steps for the others.
    """
    return while_loop(
        lambda carry: carry[0],
        lambda _: (jnp.zeros_like(condition), compute()),
        (condition, otherwise),
    )[1]
