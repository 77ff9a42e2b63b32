"""Preconditioned conjugate gradients on pytrees, with the residual reported."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.loops import while_loop
from jaxmc._numerics.meshes import varying_cast

T = TypeVar("T")


def inner(a: Any, b: Any) -> Any:
    return jax.tree.reduce(operator.add, jax.tree.map(jnp.vdot, a, b), 0.0)


def add(a: T, factor: Array | float, b: T) -> T:
    """``a + factor * b``."""
    return jax.tree.map(lambda a, b: a + factor * b, a, b)


def conjugate_gradients(
    matvec: Callable[[T], T],
    rhs: T,
    precondition: Callable[[T], T],
    tol: Array | float,
    max_steps: Array | int,
    must_be_convex: bool = False,
) -> tuple[T, Array]:
    """x, and whether the residual fell to ``tol`` in the preconditioner's norm.

    If the matrix ``must_be_convex``, a direction of negative curvature makes x NaN.
    """

    def advance(carry: tuple) -> tuple:
        x, residual, direction, square, steps = carry
        image = matvec(direction)
        length = square / inner(direction, image)
        if must_be_convex:
            length = jnp.where(length > 0, length, jnp.nan)
        residual = add(residual, -length, image)
        preconditioned = precondition(residual)
        new_square = inner(residual, preconditioned)
        x = add(x, length, direction)
        direction = add(preconditioned, divide(new_square, square), direction)
        return x, residual, direction, new_square, steps + 1

    preconditioned = precondition(rhs)
    square = inner(rhs, preconditioned)
    goal = tol**2 * square
    x, _, _, square, _ = while_loop(
        lambda carry: (carry[3] > goal) & (carry[4] < max_steps),
        advance,
        (jax.tree.map(jnp.zeros_like, rhs), rhs, preconditioned, square, 0),
    )
    return x, square <= goal


def linear_solve(matvec: Callable[[T], T], rhs: T, solve: Callable[[T], T]) -> T:
    """``solve(rhs)``, differentiated as the inverse of the symmetric ``matvec``.

    The leaves travel as one vector, since JAX can transpose the solve only if every
    leaf of the right-hand side depends on the tangent.
    """
    flat, unravel = ravel_pytree(varying_cast(rhs, lambda: matvec(rhs))(rhs))

    def on_flat(function: Callable[[T], T], x: Array) -> Array:
        return ravel_pytree(function(unravel(x)))[0]

    answer = jax.lax.custom_linear_solve(
        lambda x: on_flat(matvec, x),
        flat,
        lambda _, x: on_flat(solve, x),
        symmetric=True,
    )
    return unravel(answer)
