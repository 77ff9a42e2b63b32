"""Rules for derivatives that hold under every transformation.

When JAX differentiates a scan, it drops the custom rules that are left inside, so a
further derivative would be wrong. It does keep those inside a linear solve, which is
also its one operation that takes a transpose of one's own under vmap.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc._numerics.meshes import automatically_sharded, varying_axes, varying_over
from jaxmc._numerics.programs import is_staged
from jaxmc._numerics.settings import core_settings

T = TypeVar("T")
X = TypeVar("X")


def with_rule(tangent: Callable[[X, X, T], T], inputs: X, value: T) -> T:
    """Give ``value`` the derivative ``tangent(inputs, d_inputs, value)``, and no other.

    Higher derivatives are those of that function. The leaves of ``value`` are floats.
    """

    @jax.custom_jvp
    def bare(inputs: X, value: T) -> T:
        return value

    def protected(inputs: X, value: T) -> T:
        return with_derivatives_of(lambda: bare(inputs, value), value)

    @jax.custom_jvp
    def lasting(inputs: X, value: T) -> T:
        return automatically_sharded(protected, inputs, value) if is_staged() else value

    @core_settings
    def rule(primals: tuple[X, T], tangents: tuple[X, T]) -> tuple[T, T]:
        value = lasting(primals[0], jax.lax.stop_gradient(primals[1]))
        return value, tangent(primals[0], tangents[0], value)

    bare.defjvp(rule)
    lasting.defjvp(rule)
    value = jax.lax.stop_gradient(value)
    return lasting(inputs, varying_over(varying_axes((inputs, value)), value))


def with_derivatives_of(compute: Callable[[], T], value: T) -> T:
    """Give a constant that equals ``compute()`` the derivatives of that."""

    @core_settings
    def shear(pair: tuple[T, Array]) -> tuple[T, Array]:
        tree, one = pair
        moved = jax.tree.map(lambda x, a, b: x + one * (a - b), tree, value, compute())
        return moved, one

    one = jnp.ones((), jax.tree.leaves(value)[0].dtype)
    return undo_identity(shear, (value, one))[0]


def undo_identity(linear: Callable[[T], T], tree: T) -> T:
    """Invert a linear map that is the identity here, though not nearby.

    That takes no work: the map is evaluated only if the result is differentiated.
    """
    # As one vector, since JAX cannot transpose a solve with some constant leaves.
    flat, unravel = ravel_pytree(tree)
    return unravel(
        jax.lax.custom_linear_solve(
            lambda x: ravel_pytree(linear(unravel(x)))[0],
            flat,
            solve=lambda _, x: x,
            transpose_solve=lambda _, x: x,
        )
    )


def undefined_unless(exists: Array, tangent: Array) -> Array:
    """NaN for a tangent that does not exist, and for its cotangent unless that is zero.

    So a member of a batch that a loss masks out leaves the gradient alone.
    """
    return jax.lax.custom_linear_solve(
        lambda x: x,
        tangent,
        solve=lambda _, x: jnp.where(exists, x, jnp.nan),
        transpose_solve=lambda _, x: jnp.where(exists | (x == 0), x, jnp.nan),
    )
