"""The spectral norm of a matrix S that holds given cells: its value, and bounds.

Everything works on G = SᵀS, so the columns should be the short side.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import divide, fixed_noise, magnitude, norm, squared
from jaxmc._numerics.linalg import eigh, inverse_factor, is_definite
from jaxmc._observations import Observations

# The longest short side on which a bound is proved by a Cholesky factorisation.
RIGOROUS_SIZE = 2048
# Beyond it, the chance that one Lanczos test passes a level that is too low.
_FALSE_PASS = 1e-6
_LANCZOS_STEPS = 1000
_KRYLOV_SIZE = 24
_RESTARTS = 200


def gram_product(obs: Observations, cells: Array, thin: Array) -> Array:
    """``G @ thin``."""
    return obs.rmatmul(cells, obs.matmul(cells, thin))


def spectral_norm(obs: Observations, cells: Array) -> Array:
    """‖S‖₂ to rounding error, by restarted Lanczos. Differentiable."""
    if obs.shape[0] < obs.shape[1]:
        obs, cells = obs.transpose(), cells.T
    scale = magnitude(cells)
    cells = cells / scale
    vector = _top_vector(*jax.lax.stop_gradient((obs, cells)))
    return scale * norm(obs.matmul(cells, vector[:, None]))


def _top_vector(obs: Observations, cells: Array) -> Array:
    n, eps = obs.shape[1], jnp.finfo(cells.dtype).eps
    size = min(n, _KRYLOV_SIZE)

    def extend(carry: tuple[Array, Array], j: Array) -> tuple[tuple, Array]:
        basis, vector = carry
        basis = basis.at[j].set(vector)
        image = rest = gram_product(obs, cells, vector[:, None])[:, 0]
        for _ in range(2):
            rest -= (basis @ rest) @ basis
        length = jnp.linalg.norm(rest)
        is_new = length > 16 * eps * jnp.linalg.norm(image)
        return (basis, jnp.where(is_new, divide(rest, length), 0)), image

    def restart(carry: tuple) -> tuple:
        vector, value, _, count = carry
        empty = jnp.zeros((size, n), cells.dtype)
        (basis, _), images = jax.lax.scan(extend, (empty, vector), jnp.arange(size))
        values, vectors = eigh(basis @ images.T)
        best = vectors[:, -1] @ basis
        return divide(best, jnp.linalg.norm(best)), values[-1], value, count + 1

    def is_rising(carry: tuple) -> Array:
        _, value, previous, count = carry
        return (value > previous * (1 + 4 * eps)) & (count < _RESTARTS)

    start, zero = fixed_noise((n,), cells.dtype), jnp.zeros((), cells.dtype)
    first = (start / jnp.linalg.norm(start), zero, zero - 1, 0)
    return jax.lax.while_loop(is_rising, restart, first)[0]


def norm_on(obs: Observations, cells: Array, basis: Array) -> Array:
    """‖S @ basis‖₂, which for orthonormal columns is at most ‖S‖₂."""
    image = obs.matmul(cells, basis)
    return jnp.sqrt(eigh(image.T @ image)[0][-1])


def upper_bound(
    obs: Observations,
    cells: Array,
    basis: Array,
    guess: Array,
    margin: Array,
    useful: Array | float = math.inf,
) -> Array:
    """The first of guess · (1 + margin · 4ᵏ) that is shown to be above ‖S‖₂.

    ``basis`` is orthonormal, and should nearly span the top right singular vectors.
    If only a margin up to ``useful`` is of use, that is the second and last to be
    tried, and the Frobenius norm stands in after it.
    """
    n = obs.shape[1]
    rounding = 2 * math.sqrt(n) * jnp.finfo(cells.dtype).eps
    if n <= RIGOROUS_SIZE:
        is_above = _cholesky_test(obs, cells)
    else:
        is_above = _lanczos_test(obs, cells, basis)
    ceiling = jnp.sqrt(squared(cells))

    def climb(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        margin, _, _ = carry
        level = guess * (1 + margin)
        proved = is_above(level**2)
        gives_up = (margin >= useful) | ~(level < ceiling)
        level = jnp.where(proved, level, jnp.maximum(level, ceiling))
        margin = jnp.where(useful < math.inf, useful, 4 * margin)
        return margin, level, proved | gives_up

    start = (jnp.maximum(margin, rounding), guess, jnp.array(False))
    _, level, _ = jax.lax.while_loop(lambda carry: ~carry[2], climb, start)
    return level * (1 + rounding)


def _cholesky_test(obs: Observations, cells: Array) -> Callable[[Array], Array]:
    gram = obs.gram(cells)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lambda level: is_definite(level * identity - gram)


def _lanczos_test(
    obs: Observations, cells: Array, basis: Array
) -> Callable[[Array], Array]:
    """Test level · I − G: on the basis by Cholesky, and beyond it by Lanczos."""
    n, width = basis.shape
    image = gram_product(obs, cells, basis)
    inside = basis.T @ image
    coupling = image - basis @ inside

    def deflate(vector: Array) -> Array:
        return vector - basis @ (vector @ basis)

    start = deflate(fixed_noise((n,), cells.dtype, seed=1))

    def is_above(level: Array) -> Array:
        identity = jnp.eye(width, dtype=cells.dtype)
        whiten = inverse_factor(level * identity - inside)
        definite = jnp.isfinite(whiten).all()
        if width == n:
            return definite
        lifted = whiten @ coupling.T

        def complement(vector: Array) -> Array:
            vector = deflate(vector)
            image = gram_product(obs, cells, vector[:, None])[:, 0]
            return deflate(image + (lifted @ vector) @ lifted)

        return is_below(complement, start, level, _FALSE_PASS, definite)

    return is_above


def is_below(
    matvec: Callable[[Array], Array],
    start: Array,
    level: Array | float,
    false_pass: float,
    hopeful: Array,
) -> Array:
    """Whether Lanczos shows a symmetric H to be below the level; no, unless hopeful.

    The j-th Lanczos vector is p_j(H) v, and has length 1. While p_0 … p_j are all
    positive at the level, an eigenvector of H above the level therefore has an
    overlap of at most 1 / p_j(level) with the start v. A random v has an overlap
    below t with probability at most t √n.
    """
    enough = math.sqrt(start.size) / false_pass

    def advance(carry: tuple) -> tuple:
        vector, last_vector, last_beta, p, last_p, count = carry
        image = matvec(vector) - last_beta * last_vector
        alpha = image @ vector
        rest = image - alpha * vector
        beta = jnp.linalg.norm(rest)
        next_p = ((level - alpha) * p - last_beta * last_p) / beta
        return divide(rest, beta), vector, beta, next_p, p, count + 1

    def is_open(carry: tuple) -> Array:
        p, count = carry[3], carry[5]
        return hopeful & (p > 0) & (p < enough) & (count < _LANCZOS_STEPS)

    zero = jnp.zeros((), start.dtype)
    first = (divide(start, jnp.linalg.norm(start)), 0 * start, zero, zero + 1, zero, 0)
    return jax.lax.while_loop(is_open, advance, first)[3] >= enough
