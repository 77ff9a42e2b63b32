"""The spectral norm of a matrix S that is linear in given cells: its value, and bounds.

Everything works on G = SᵀS, so the columns should be the short side.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import (
    LONG_SUM,
    cross,
    divide,
    fixed_noise,
    magnitude,
    norm,
    squared,
)
from jaxmc._numerics.cg import conjugate_gradients, linear_solve
from jaxmc._numerics.derivatives import with_rule
from jaxmc._numerics.linalg import eigh, inverse_factor, is_definite
from jaxmc._numerics.loops import scan, while_loop
from jaxmc._numerics.settings import core_settings

# The longest short side on which a bound is proved by a Cholesky factorisation, whose
# time grows with the cube of it.
RIGOROUS_SIZE = 2048
# Beyond it, the chance that one Lanczos test passes a level that is too low. The
# test's steps grow with the logarithm of its inverse.
FALSE_PASS = 1e-6
# More steps prove levels closer to the norm, and take longer to refuse the others.
_LANCZOS_STEPS = 1000
# A larger Krylov space needs fewer restarts, and more memory and orthogonalisation.
_KRYLOV_SIZE = 24
# Only a cluster at the top uses them all, and any vector in it gives nearly the norm.
_RESTARTS = 200


class Products(Protocol):
    """A layout, or a layout between feature maps."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def matmul(self, cells: Array, thin: Array) -> Array: ...

    def rmatmul(self, cells: Array, thin: Array) -> Array: ...

    def gram(self, cells: Array) -> Array:
        """A small matrix with the nonzero eigenvalues of G, or larger ones."""


def _gram_product(obs: Products, cells: Array, thin: Array) -> Array:
    """``G @ thin``."""
    return obs.rmatmul(cells, obs.matmul(cells, thin))


def spectral_norm(obs: Products, cells: Array, n: int) -> Array:
    """‖S‖₂ to rounding error, by restarted Lanczos on its n columns. Differentiable."""
    scale = magnitude(cells)
    return scale * _norm(n, obs, cells / scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _norm(n: int, obs: Products, cells: Array) -> Array:
    return norm(obs.matmul(cells, _top_vector(n, obs, cells)[:, None]))


@_norm.defjvp
@core_settings
def _norm_jvp(n: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The norm is stationary in the vector, so only a second derivative moves that."""
    vector = _top_vector(n, *primals)[:, None]
    return jax.jvp(lambda obs, x: norm(obs.matmul(x, vector)), primals, tangents)


def _top_vector(n: int, obs: Products, cells: Array) -> Array:
    vector = _lanczos(n, *jax.lax.stop_gradient((obs, cells)))
    return with_rule(_vector_tangent, (obs, cells), vector)


def _lanczos(n: int, obs: Products, cells: Array) -> Array:
    eps = jnp.finfo(cells.dtype).eps
    size = min(n, _KRYLOV_SIZE)

    def extend(carry: tuple[Array, Array], j: Array) -> tuple[tuple, Array]:
        basis, vector = carry
        basis = basis.at[j].set(vector)
        image = rest = _gram_product(obs, cells, vector[:, None])[:, 0]
        for _ in range(2):
            rest -= (basis @ rest) @ basis
        length = jnp.linalg.norm(rest)
        is_new = length > 16 * eps * jnp.linalg.norm(image)
        return (basis, jnp.where(is_new, divide(rest, length), 0)), image

    def restart(carry: tuple) -> tuple:
        vector, value, _, count = carry
        empty = jnp.zeros((size, n), cells.dtype)
        (basis, _), images = scan(extend, (empty, vector), jnp.arange(size))
        values, vectors = eigh(basis @ images.T)
        best = vectors[:, -1] @ basis
        return divide(best, jnp.linalg.norm(best)), values[-1], value, count + 1

    def is_rising(carry: tuple) -> Array:
        _, value, previous, count = carry
        return (value > previous * (1 + 4 * eps)) & (count < _RESTARTS)

    start, zero = fixed_noise((n,), cells.dtype), jnp.zeros((), cells.dtype)
    first = (start / jnp.linalg.norm(start), zero, zero - 1, 0)
    return while_loop(is_rising, restart, first)[0]


def _vector_tangent(primals: tuple, tangents: tuple, vector: Array) -> Array:
    obs, cells = primals
    image, change = jax.jvp(
        lambda obs, x: _gram_product(obs, x, vector[:, None])[:, 0], primals, tangents
    )

    def shifted(x: Array) -> Array:
        lifted = (vector @ image) * (x + vector * (vector @ x))
        return lifted - _gram_product(obs, cells, x[:, None])[:, 0]

    def solve(rhs: Array) -> Array:
        tol = jnp.finfo(rhs.dtype).eps ** 0.6
        x, solved = conjugate_gradients(shifted, rhs, lambda x: x, tol, _LANCZOS_STEPS)
        return jnp.where(solved, x, jnp.nan)

    return linear_solve(shifted, change - vector * (vector @ change), solve)


def thin_norm(thin: Array) -> Array:
    """The spectral norm of a matrix of few columns."""
    return jnp.sqrt(eigh(cross(thin, thin))[0][-1])


def upper_bound(
    obs: Products,
    cells: Array,
    basis: Array,
    guess: Array,
    margin: Array,
    max_margin: Array | float = math.inf,
    gain: Array | float = 1,
) -> Array:
    """The first of guess · (1 + margin · 4ᵏ) that is shown to be above ‖S‖₂.

    ``basis`` is orthonormal, and should nearly span the top right singular vectors.
    Given a ``max_margin``, that is the second and last margin to be tried,
    and after it stands the cells' norm times ``gain``, which must bound ‖S‖₂.
    """
    n = obs.shape[1]
    # For the factorisation, and for the Gram matrix's sums over the long side.
    in_sequence = max(min(obs.shape[0], LONG_SUM), math.sqrt(obs.shape[0]))
    rounding = (2 * math.sqrt(n) + in_sequence / 16) * jnp.finfo(cells.dtype).eps
    if n <= RIGOROUS_SIZE:
        is_above = _cholesky_test(obs, cells)
    else:
        is_above = _lanczos_test(obs, cells, basis)
    ceiling = gain * jnp.sqrt(squared(cells))

    def try_level(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        margin, _, _ = carry
        level = guess * (1 + margin)
        proved = is_above(level**2)
        is_last = (margin >= max_margin) | ~(level < ceiling)
        level = jnp.where(proved, level, jnp.maximum(level, ceiling))
        margin = jnp.where(max_margin < math.inf, max_margin, 4 * margin)
        return margin, level, proved | is_last

    start = (jnp.maximum(margin, rounding), guess, jnp.array(False))
    _, level, _ = while_loop(lambda carry: ~carry[2], try_level, start)
    return level * (1 + rounding)


def _cholesky_test(obs: Products, cells: Array) -> Callable[[Array], Array]:
    gram = obs.gram(cells)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lambda level: is_definite(level * identity - gram)


def _lanczos_test(
    obs: Products, cells: Array, basis: Array
) -> Callable[[Array], Array]:
    """Test level · I − G: on the basis by Cholesky, and beyond it by Lanczos."""
    n, width = basis.shape
    image = _gram_product(obs, cells, basis)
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
            image = _gram_product(obs, cells, vector[:, None])[:, 0]
            return deflate(image + (lifted @ vector) @ lifted)

        return is_below(complement, start, level, FALSE_PASS, definite)

    return is_above


def is_below(
    matvec: Callable[[Array], Array],
    start: Array,
    level: Array | float,
    false_pass: float,
    is_wanted: Array,
) -> Array:
    """Whether Lanczos shows a symmetric H to be below the level; no, unless wanted.

    The j-th Lanczos vector is p_j(H) v, and has length 1. While p_0 … p_j are all
    positive at the level, an eigenvector of H above the level therefore has an
    overlap of at most 1 / p_j(level) with the start v. A random v has an overlap
    below t with probability at most t √n.
    """
    threshold = math.sqrt(start.size) / false_pass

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
        return is_wanted & (p > 0) & (p < threshold) & (count < _LANCZOS_STEPS)

    zero = jnp.zeros((), start.dtype)
    first = (divide(start, jnp.linalg.norm(start)), 0 * start, zero, zero + 1, zero, 0)
    return while_loop(is_open, advance, first)[3] >= threshold
