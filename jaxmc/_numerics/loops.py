"""JAX's loops, in a form that also runs within `in_numpy` and `jax.shard_map`.

In the second, a carry may not start as a constant and then vary from device to device.
So these loops let all of it vary from the start.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxmc._numerics import xla
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.meshes import varying_cast

T = TypeVar("T")
X = TypeVar("X")
Y = TypeVar("Y")


def while_loop(goes_on: Callable[[T], Array], step: Callable[[T], T], first: T) -> T:
    if is_numpy():
        while goes_on(first):
            first = step(first)
        return first
    cast = varying_cast(first, lambda: (goes_on(first), step(first)))
    return jax.lax.while_loop(goes_on, lambda x: cast(step(x)), cast(first))


def fori_loop(
    begin: Array | int, end: Array | int, step: Callable[[Array, T], T], first: T
) -> T:
    if is_numpy():
        for k in xp.arange(begin, end):
            first = step(k, first)
        return first
    cast = varying_cast((first, begin, end), lambda: step(xp.asarray(begin), first))
    return jax.lax.fori_loop(begin, end, lambda k, x: cast(step(k, x)), cast(first))


def scan(step: Callable[[T, X], tuple[T, Y]], first: T, xs: X) -> tuple[T, Y]:
    if is_numpy():
        (leaves, structure), ys = jax.tree.flatten(xs), []
        for x in zip(*leaves, strict=True):
            first, y = step(first, jax.tree.unflatten(structure, x))
            ys.append(y)
        return first, jax.tree.map(lambda *each: np.stack(each), *ys)
    cast = varying_cast(
        (first, xs), lambda: step(first, jax.tree.map(lambda x: x[0], xs))
    )

    def cast_step(carry: T, x: X) -> tuple[T, Y]:
        carry, y = step(carry, x)
        return cast(carry), y

    return jax.lax.scan(cast_step, cast(first), xs)


def one_by_one(function: Callable[[X], Y], xs: X) -> Y:
    """`jax.lax.map`."""
    return scan(lambda _, x: (None, function(x)), None, xs)[1]


def cond(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_numpy():
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


@custom_vmap
def _any_member(holds: Array) -> Array:
    return holds


@_any_member.def_vmap
def _of_batch(size: int, is_batched: list[bool], holds: Array) -> tuple[Array, bool]:
    return _any_member(holds.any()), False


def any_member(holds: Array) -> Array:
    """The condition or, under vmap, whether it holds for any member of the batch."""
    return holds if is_numpy() else _any_member(holds)


def in_turn(compute: Callable[[], T]) -> T:
    """``compute()``, which vmap runs member by member on a single CPU device."""
    if is_numpy() or not xla.is_cpu() or jax.device_count() > 1:
        return compute()
    # What it closes over must become arguments, or vmap could not see their axes.
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    run = sequential_vmap(lambda x: jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, x))())
    return jax.tree.unflatten(jax.tree.structure(shapes), run(list(traced.consts)))


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """``lax.cond`` that, under vmap, is skipped unless some member needs it.

    Then it runs for all of them, so give a long loop no steps for the others.
    """
    return while_loop(
        lambda carry: carry[0],
        lambda _: (xp.zeros_like(condition), compute()),
        (condition, otherwise),
    )[1]
