"""Preconditioned conjugate gradients on pytrees, with the residual reported."""

import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import is_numpy, xp
from jaxmc._numerics.loops import while_loop
from jaxmc._numerics.meshes import varying_cast

T = TypeVar("T")


def inner(a: Any, b: Any) -> Any:
    return jax.tree.reduce(operator.add, jax.tree.map(xp.vdot, a, b), 0.0)


def add(a: T, factor: Array | float, b: T) -> T:
    """``a + factor * b``."""
    return jax.tree.map(lambda a, b: a + factor * b, a, b)


def conjugate_gradients(
    matvec: Callable[[T], T],
    rhs: T,
    precondition: Callable[[T], T],
    tol: Array | float,
    max_steps: Array | int,
    if_concave: Literal["go on", "stop", "fail"] = "go on",
) -> tuple[T, Array]:
    """x, and whether the residual fell to ``tol`` in the preconditioner's norm.

    At a direction of negative curvature it can stop where it is, or fail with NaN.
    """

    def advance(carry: tuple) -> tuple:
        x, residual, direction, square, steps = carry
        image = matvec(direction)
        length = square / inner(direction, image)
        if if_concave != "go on":
            length = xp.where(length > 0, length, 0 if if_concave == "stop" else xp.nan)
        residual = add(residual, -length, image)
        preconditioned = precondition(residual)
        new_square = inner(residual, preconditioned)
        x = add(x, length, direction)
        direction = add(preconditioned, divide(new_square, square), direction)
        steps = (
            xp.where(length == 0, max_steps, steps + 1)
            if if_concave == "stop"
            else steps + 1
        )
        return x, residual, direction, new_square, steps

    preconditioned = precondition(rhs)
    square = inner(rhs, preconditioned)
    goal = tol**2 * square
    x, _, _, square, _ = while_loop(
        lambda carry: (carry[3] > goal) & (carry[4] < max_steps),
        advance,
        (jax.tree.map(xp.zeros_like, rhs), rhs, preconditioned, square, 0),
    )
    return x, square <= goal


def linear_solve(matvec: Callable[[T], T], rhs: T, solve: Callable[[T], T]) -> T:
    """``solve(rhs)``, differentiated as the inverse of the symmetric ``matvec``.

    The leaves travel as one vector, since JAX can transpose the solve only if every
    leaf of the right-hand side depends on the tangent.
    """
    if is_numpy():
        return solve(rhs)
    flat, unravel = ravel_pytree(varying_cast(rhs, lambda: matvec(rhs))(rhs))

    def on_flat(function: Callable[[T], T], x: Array) -> Array:
        return ravel_pytree(function(unravel(x)))[0]

    # Jitted, so that it is traced once for the solve and its transpose.
    solve_flat = jax.jit(lambda x: on_flat(solve, x))
    answer = jax.lax.custom_linear_solve(
        lambda x: on_flat(matvec, x),
        flat,
        lambda _, x: solve_flat(x),
        symmetric=True,
    )
    return unravel(answer)
