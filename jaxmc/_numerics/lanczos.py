"""Lanczos' method on a symmetric H: its top eigenvector, and a test of a bound."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import xp
from jaxmc._numerics.linalg import eigh
from jaxmc._numerics.loops import scan, while_loop

Matvec = Callable[[Array], Array]

# More steps prove levels closer to the top, and take longer to refuse the others.
MAX_STEPS = 1000
# A larger Krylov space needs fewer restarts, and more memory and orthogonalisation.
_KRYLOV_SIZE = 24
# Only a cluster at the top uses them all, and any vector in it has nearly the value.
_RESTARTS = 200


class _Recurrence(NamedTuple):
    """Two successive vectors of the basis, and the entry of H between them."""

    vector: Array
    last: Array
    beta: Array


def _begun(start: Array) -> _Recurrence:
    vector = divide(start, xp.linalg.norm(start))
    return _Recurrence(vector, 0 * start, xp.zeros((), start.dtype))


def _advanced(
    x: _Recurrence, image: Array, cleaned: Matvec = lambda rest: rest
) -> tuple[_Recurrence, Array]:
    """Given H times the vector. It comes with the entry on H's diagonal."""
    image = image - x.beta * x.last
    alpha = image @ x.vector
    rest = cleaned(image - alpha * x.vector)
    beta = xp.linalg.norm(rest)
    return _Recurrence(divide(rest, beta), x.vector, beta), alpha


def top_eigenpair(
    matvec: Matvec, start: Array, restarts: int = _RESTARTS
) -> tuple[Array, Array]:
    """The largest eigenvalue of a semidefinite H, from below, and its unit vector."""
    eps, index = xp.finfo(start.dtype).eps, xp.arange(min(len(start), _KRYLOV_SIZE))

    def extend(
        carry: tuple[Array, _Recurrence], j: Array
    ) -> tuple[tuple[Array, _Recurrence], Array]:
        basis = xp.where(index[:, None] == j, carry[1].vector, carry[0])
        image = matvec(carry[1].vector)

        def cleaned(rest: Array) -> Array:
            rest = rest - (basis @ rest) @ basis
            return rest * (xp.linalg.norm(rest) > 16 * eps * xp.linalg.norm(image))

        return (basis, _advanced(carry[1], image, cleaned)[0]), image

    def restart(carry: tuple) -> tuple:
        value, vector, _, count = carry
        empty = xp.zeros((len(index), len(start)), start.dtype)
        (basis, _), images = scan(extend, (empty, _begun(vector)), index)
        values, vectors = eigh(basis @ images.T)
        return values[-1], vectors[:, -1] @ basis, value, count + 1

    def is_rising(carry: tuple) -> Array:
        value, _, previous, count = carry
        return (value > previous * (1 + 4 * eps)) & (count < restarts)

    zero = xp.zeros((), start.dtype)
    value, vector, _, _ = while_loop(is_rising, restart, (zero, start, zero - 1, 0))
    return value, divide(vector, xp.linalg.norm(vector))


def is_below(
    matvec: Matvec,
    start: Array,
    level: Array | float,
    false_pass: float,
    is_wanted: Array,
) -> Array:
    """Whether H is shown to be below the level; no, unless that is wanted.

    The j-th Lanczos vector is p_j(H) v, and has length 1. While p_0 … p_j are all
    positive at the level, an eigenvector of H above the level therefore has an
    overlap of at most 1 / p_j(level) with the start v. A random v has an overlap
    below t with probability at most t √n.
    """
    threshold = math.sqrt(start.size) / false_pass

    def advance(carry: tuple) -> tuple:
        x, p, last_p, count = carry
        new, alpha = _advanced(x, matvec(x.vector))
        return new, ((level - alpha) * p - x.beta * last_p) / new.beta, p, count + 1

    def is_open(carry: tuple) -> Array:
        _, p, _, count = carry
        return is_wanted & (p > 0) & (p < threshold) & (count < MAX_STEPS)

    first = _begun(start)
    end = while_loop(is_open, advance, (first, first.beta + 1, first.beta, 0))
    return end[1] >= threshold
