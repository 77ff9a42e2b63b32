"""Parts that make a `jax.custom_jvp` rule differentiable, at no cost to first order.

A rule cannot rely on custom rules inside it: JAX drops them in a differentiated scan,
and wherever they take a tangent in reverse mode. But it keeps those in the matrix of a
`jax.lax.custom_linear_solve`, and evaluates that matrix only to differentiate it. So
each part here is such a solve, with a symmetric matrix that merely swaps two vectors.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc._numerics.settings import core_settings

P = TypeVar("P")
T = TypeVar("T")


def with_derivatives_of(compute: Callable[[], T], value: T) -> T:
    """Give a constant that equals ``compute()`` the derivatives of that.

    It solves [[value − compute(), 1], [1, 0]] (a, b) = (value, 1) for b.
    """
    flat, unravel = ravel_pytree(value)

    def product(pair: Array) -> Array:
        a, b = pair
        return jnp.stack([(flat - ravel_pytree(compute())[0]) * a + b, a])

    return unravel(_second_unknown(product, flat, jnp.ones_like(flat)))


def solve_identity(linear: Callable[[P, T], T], point: P, rhs: T) -> T:
    """Solve ``linear(point, x) = rhs``, where that map A is the identity at this point.

    The result is ``rhs``, with derivatives that follow the change of A with the point.
    It solves [[0, A], [Aᵀ, 0]] (a, x) = (rhs, 0), and traces A only for a derivative.
    """
    flat, unravel = ravel_pytree(rhs)

    def product(point: P, pair: Array) -> Array:
        def on_vector(x: Array) -> Array:
            return ravel_pytree(linear(point, unravel(x)))[0]

        a, x = pair
        return jnp.stack([on_vector(x), *jax.linear_transpose(on_vector, x)(a)])

    deferred = jax.custom_jvp(lambda _, pair: _swapped(pair))
    deferred.defjvp(core_settings(lambda *both: jax.jvp(product, *both)))
    zeros = jnp.zeros_like(flat)
    return unravel(_second_unknown(lambda pair: deferred(point, pair), flat, zeros))


def _second_unknown(product: Callable[[Array], Array], *sides: Array) -> Array:
    # One array, since JAX cannot transpose a solve of which some sides are constants.
    return jax.lax.custom_linear_solve(
        product, jnp.stack(sides), lambda _, pair: _swapped(pair), symmetric=True
    )[1]


def _swapped(pair: Array) -> Array:
    return jnp.stack([pair[1], pair[0]])
