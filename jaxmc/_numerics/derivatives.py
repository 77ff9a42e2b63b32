"""Rules for derivatives that hold under every transformation.

A rule cannot rely on custom rules inside it: JAX drops them in a differentiated scan,
and wherever they take a tangent in reverse mode. But it keeps those in the matrix of a
`jax.lax.custom_linear_solve`, and evaluates that matrix only to differentiate it. That
is also its one operation that takes a transpose of one's own under vmap. So each part
here is such a solve, with a matrix that merely swaps or keeps its vectors.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc._numerics.backend import is_numpy
from jaxmc._numerics.meshes import automatically_sharded, varying_axes, varying_over
from jaxmc._numerics.programs import is_staged
from jaxmc._numerics.settings import core_settings

T = TypeVar("T")
X = TypeVar("X")


def with_rule(tangent: Callable[[X, X, T], T], inputs: X, value: T) -> T:
    """Give ``value`` the derivative ``tangent(inputs, d_inputs, value)``, and no other.

    Higher derivatives are those of that function. The leaves of ``value`` are floats.
    """
    if is_numpy():
        return value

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
    """Give a constant that equals ``compute()`` the derivatives of that.

    It solves [[value − compute(), 1], [1, 0]] (a, b) = (value, 1) for b.
    """

    def product(pairs: T) -> T:
        def one(x: Array, computed: Array, pair: Array) -> Array:
            return jnp.stack([(x - computed) * pair[0] + pair[1], pair[0]])

        return jax.tree.map(one, value, compute(), pairs)

    return _second_unknown(product, value, jax.tree.map(jnp.ones_like, value))


def solve_identity(linear: Callable[[X, T], T], point: X, rhs: T) -> T:
    """Solve ``linear(point, x) = rhs``, where that map A is the identity at this point.

    The result is ``rhs``, with derivatives that follow the change of A with the point.
    It solves [[0, A], [Aᵀ, 0]] (a, x) = (rhs, 0), and traces A only for a derivative.
    """
    flat, unravel = ravel_pytree(rhs)

    def product(point: X, pair: Array) -> Array:
        def on_vector(x: Array) -> Array:
            return ravel_pytree(linear(point, unravel(x)))[0]

        a, x = pair
        return jnp.stack([on_vector(x), *jax.linear_transpose(on_vector, x)(a)])

    deferred = jax.custom_jvp(lambda _, pair: _swapped(pair))
    deferred.defjvp(core_settings(lambda *both: jax.jvp(product, *both)))
    zeros = jnp.zeros_like(flat)
    return unravel(_second_unknown(lambda pair: deferred(point, pair), flat, zeros))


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


def _second_unknown(product: Callable[[T], T], first: T, second: T) -> T:
    # Stacked, since JAX cannot transpose a solve of which some sides are constants.
    pairs = jax.lax.custom_linear_solve(
        product,
        jax.tree.map(lambda *sides: jnp.stack(sides), first, second),
        lambda _, pairs: jax.tree.map(_swapped, pairs),
        symmetric=True,
    )
    return jax.tree.map(lambda pair: pair[1], pairs)


def _swapped(pair: Array) -> Array:
    return jnp.stack([pair[1], pair[0]])
