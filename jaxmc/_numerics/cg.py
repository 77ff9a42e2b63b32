"""Preconditioned conjugate gradients on pytrees, with the residual reported."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide

T = TypeVar("T")


def inner(a: Any, b: Any) -> Array:
    return jax.tree.reduce(jnp.add, jax.tree.map(jnp.vdot, a, b))


def add(a: T, factor: Array | float, b: T) -> T:
    """``a + factor * b``."""
    return jax.tree.map(lambda a, b: a + factor * b, a, b)


def conjugate_gradients(
    matvec: Callable[[T], T],
    rhs: T,
    precondition: Callable[[T], T],
    tol: Array | float,
    max_steps: Array | int,
) -> tuple[T, Array]:
    """x, and whether the residual fell to ``tol`` in the preconditioner's norm."""

    def advance(carry: tuple) -> tuple:
        x, residual, direction, energy, steps = carry
        image = matvec(direction)
        length = energy / inner(direction, image)
        residual = add(residual, -length, image)
        guess = precondition(residual)
        new_energy = inner(residual, guess)
        x = add(x, length, direction)
        direction = add(guess, divide(new_energy, energy), direction)
        return x, residual, direction, new_energy, steps + 1

    guess = precondition(rhs)
    energy = inner(rhs, guess)
    goal = tol**2 * energy
    x, _, _, energy, _ = jax.lax.while_loop(
        lambda carry: (carry[3] > goal) & (carry[4] < max_steps),
        advance,
        (jax.tree.map(jnp.zeros_like, rhs), rhs, guess, energy, 0),
    )
    return x, energy <= goal
