"""MINRES (Paige and Saunders, 1975), for symmetric systems that are not definite."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.cg import add, inner
from jaxmc._numerics.loops import while_loop

T = TypeVar("T")


class _Lanczos(NamedTuple):
    """A basis vector, the same preconditioned, and its norm before scaling."""

    vector: Any
    preconditioned: Any
    norm: Array


class _Rotation(NamedTuple):
    """One that makes the Lanczos matrix triangular, and the direction that it gave."""

    cos: Array
    sin: Array
    direction: Any


def minres(
    matvec: Callable[[T], T],
    rhs: T,
    precondition: Callable[[T], T],
    tol: Array,
    max_steps: Array,
) -> tuple[T, Array]:
    """As `conjugate_gradients`. The preconditioner must not be indefinite."""

    def normalised(x: T) -> _Lanczos:
        image = precondition(x)
        norm = jnp.sqrt(jnp.maximum(inner(x, image), 0))
        x, image = jax.tree.map(lambda y: divide(y, norm), (x, image))
        return _Lanczos(x, image, norm)

    def advance(carry: tuple) -> tuple:
        x, residual, last, now, older, old, steps = carry
        image = matvec(now.preconditioned)
        diagonal = inner(image, now.preconditioned)
        new = normalised(add(add(image, -diagonal, now.vector), -now.norm, last))
        above = old.sin * diagonal + older.cos * old.cos * now.norm
        unrotated = old.cos * diagonal - older.cos * old.sin * now.norm
        pivot = jnp.hypot(unrotated, new.norm)
        direction = add(now.preconditioned, -above, old.direction)
        direction = add(direction, -older.sin * now.norm, older.direction)
        turn = _Rotation(
            *jax.tree.map(lambda y: y / pivot, (unrotated, new.norm, direction))
        )
        x = add(x, turn.cos * residual, turn.direction)
        return x, -turn.sin * residual, now.vector, new, old, turn, steps + 1

    first, zeros = normalised(rhs), jax.tree.map(jnp.zeros_like, rhs)
    unturned = _Rotation(jnp.ones_like(first.norm), jnp.zeros_like(first.norm), zeros)
    goal = tol * first.norm
    x = while_loop(
        lambda carry: (jnp.abs(carry[1]) > goal) & (carry[-1] < max_steps),
        advance,
        (zeros, first.norm, zeros, first, unturned, unturned, 0),
    )[0]
    # On a system without a solution, the recurrence's residual can fall by rounding.
    return x, normalised(add(rhs, -1, matvec(x))).norm <= 2 * goal
