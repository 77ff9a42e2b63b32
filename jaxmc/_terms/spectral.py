"""The spectral norm of a matrix S that is linear in given cells: its value, and bounds.

Everything works on G = SᵀS, so the columns should be the short side.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics import lanczos
from jaxmc._numerics.arrays import (
    LONG_SUM,
    cross,
    fixed_noise,
    magnitude,
    norm,
    squared,
)
from jaxmc._numerics.backend import either, is_numpy, stop_gradient, xp
from jaxmc._numerics.cg import conjugate_gradients, linear_solve
from jaxmc._numerics.derivatives import with_rule
from jaxmc._numerics.linalg import inverse_factor, is_definite, largest_singular_value
from jaxmc._numerics.loops import while_loop
from jaxmc._numerics.settings import core_settings

# The longest short side on which a bound is proved by a Cholesky factorisation, whose
# time grows with the cube of it.
RIGOROUS_SIZE = 2048
# Beyond it, the chance that one Lanczos test passes a level that is too low. The
# test's steps grow with the logarithm of its inverse.
FALSE_PASS = 1e-6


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
    return scale * either(_norm, _norm.fun)(n, obs, cells / scale)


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
    fixed = stop_gradient((obs, cells))
    _, vector = lanczos.top_eigenpair(
        lambda x: _gram_product(*fixed, x[:, None])[:, 0],
        fixed_noise((n,), cells.dtype),
    )
    return with_rule(_vector_tangent, (obs, cells), vector)


def _vector_tangent(primals: tuple, tangents: tuple, vector: Array) -> Array:
    obs, cells = primals
    image, change = jax.jvp(
        lambda obs, x: _gram_product(obs, x, vector[:, None])[:, 0], primals, tangents
    )

    def shifted(x: Array) -> Array:
        lifted = (vector @ image) * (x + vector * (vector @ x))
        return lifted - _gram_product(obs, cells, x[:, None])[:, 0]

    def solve(rhs: Array) -> Array:
        tol = xp.finfo(rhs.dtype).eps ** 0.6
        x, solved = conjugate_gradients(
            shifted, rhs, lambda x: x, tol, lanczos.MAX_STEPS
        )
        return xp.where(solved, x, xp.nan)

    return linear_solve(shifted, change - vector * (vector @ change), solve)


def thin_norm(thin: Array) -> Array:
    """The spectral norm of a matrix of few columns."""
    return xp.sqrt(largest_singular_value(cross(thin, thin)))


def rounding(shape: tuple[int, int], dtype: DTypeLike) -> float:
    """The relative error of `upper_bound`: of its factorisation, and of long sums."""
    in_sequence = max(min(shape[0], LONG_SUM), math.sqrt(shape[0]))
    if is_numpy():  # which takes the sums in float64
        in_sequence = in_sequence * (dtype == np.float64)
    return (2 * math.sqrt(shape[1]) + in_sequence / 16) * float(xp.finfo(dtype).eps)


def upper_bound(
    obs: Products,
    cells: Array,
    basis: Array,
    guess: Array,
    margin: Array,
    max_margin: Array | float = math.inf,
    gain: Array | float = 1,
) -> Array:
    """The first of guess · (1 + margin · 4ᵏ) that is above ‖S‖₂, but for `rounding`.

    ``basis`` is orthonormal, and should nearly span the top right singular vectors.
    Given a ``max_margin``, that is the second and last margin to be tried,
    and after it stands the cells' norm times ``gain``, which must bound ‖S‖₂.
    """
    least, ceiling = rounding(obs.shape, cells.dtype), gain * xp.sqrt(squared(cells))
    if is_numpy():
        cells = cells.astype(np.float64)
    if obs.shape[1] <= RIGOROUS_SIZE:
        is_above = _cholesky_test(obs, cells)
    else:
        is_above = _lanczos_test(obs, cells, basis)

    def try_level(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        margin, _, _ = carry
        level = guess * (1 + margin)
        proved = is_above(level**2)
        is_last = (margin >= max_margin) | ~(level < ceiling)
        level = xp.where(proved, level, xp.maximum(level, ceiling))
        margin = xp.where(max_margin < math.inf, max_margin, 4 * margin)
        return margin, level, proved | is_last

    start = (xp.maximum(margin, least), guess, xp.array(False))
    return while_loop(lambda carry: ~carry[2], try_level, start)[1]


def _cholesky_test(obs: Products, cells: Array) -> Callable[[Array], Array]:
    gram = obs.gram(cells)
    identity = xp.eye(len(gram), dtype=gram.dtype)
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
        identity = xp.eye(width, dtype=cells.dtype)
        whiten = inverse_factor(level * identity - inside)
        definite = xp.isfinite(whiten).all()
        if width == n:
            return definite
        lifted = whiten @ coupling.T

        def complement(vector: Array) -> Array:
            vector = deflate(vector)
            image = _gram_product(obs, cells, vector[:, None])[:, 0]
            return deflate(image + (lifted @ vector) @ lifted)

        return lanczos.is_below(complement, start, level, FALSE_PASS, definite)

    return is_above
