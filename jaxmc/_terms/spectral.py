"""The spectral norm of a matrix S that is linear in given cells: its value, and bounds.

Everything works on G = SᵀS, so the columns should be the short side.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics import lanczos
from jaxmc._numerics.arrays import (
    LONG_SUM,
    cross,
    fixed_noise,
    norm,
)
from jaxmc._numerics.backend import either, is_numpy, stop_gradient, xp
from jaxmc._numerics.cg import conjugate_gradients, linear_solve
from jaxmc._numerics.derivatives import with_rule
from jaxmc._numerics.linalg import inverse_factor, is_definite, largest_singular_value
from jaxmc._numerics.loops import one_by_one, while_loop
from jaxmc._numerics.settings import core_settings

# The longest short side on which a bound is proved by a Cholesky factorisation, whose
# time grows with the cube of it.
RIGOROUS_SIZE = 2048
# Beyond it, the chance that one Lanczos test passes a level that is too low. The
# test's steps grow with the logarithm of its inverse.
FALSE_PASS = 1e-6
# The columns of a square formed at once: more take fewer passes, and more memory.
_BLOCK = 64


class Products(Protocol):
    """The operations of S, given its cells."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def matmul(self, cells: Array, thin: Array) -> Array: ...

    def rmatmul(self, cells: Array, thin: Array) -> Array: ...

    def gram(self, cells: Array) -> Array | None:
        """A small matrix with the nonzero eigenvalues of G, or larger ones, if any."""

    def ceiling(self, cells: Array) -> Array:
        """A cheap bound on ‖S‖₂."""


class Matrix(NamedTuple):
    """S, whose norm counts only as far as it is above ``shift``."""

    products: Products
    cells: Array
    shift: Array | float = 0.0

    def times(self, thin: Array) -> Array:
        return self.products.matmul(self.cells, thin)

    def transposed_times(self, thin: Array) -> Array:
        return self.products.rmatmul(self.cells, thin)

    def norm(self, n: int) -> Array:
        """Find it to rounding error, by Lanczos on the n columns. Differentiable."""
        return either(_norm, _norm.fun)(n, self.products, self.cells) - self.shift

    def norm_on(self, basis: Array) -> Array:
        """Underestimate it, from orthonormal right vectors."""
        return thin_norm(self.times(basis)) - self.shift

    def bound(
        self, basis: Array, guess: Array, margin: Array, max_margin: Array
    ) -> Array:
        """Return its `upper_bound`."""
        share = guess / (guess + self.shift)
        margins = share * margin, share * max_margin
        level = upper_bound(*self[:2], basis, guess + self.shift, *margins)
        # The caller allows for the rounding of the rest.
        return level - self.shift * (1 - rounding(self.products.shape, guess.dtype))


def _gram_product(obs: Products, cells: Array, thin: Array) -> Array:
    """``G @ thin``."""
    return obs.rmatmul(cells, obs.matmul(cells, thin))


def by_blocks(product: Callable[[Array], Array], matrix: Array) -> Array:
    """``product(matrix)``, without a long matrix of as many columns."""
    (n, width), block = matrix.shape, min(matrix.shape[1], _BLOCK)
    parts = xp.pad(matrix.T, ((0, -width % block), (0, 0))).reshape(-1, block, n)
    images = one_by_one(lambda part: product(part.T).T, parts)
    return images.reshape(-1, n)[:width].T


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
    # Beyond that size only a block of the basis is factorised.
    factored = math.sqrt(min(shape[1], RIGOROUS_SIZE))
    return (2 * factored + in_sequence / 16) * float(xp.finfo(dtype).eps)


def upper_bound(
    obs: Products,
    cells: Array,
    basis: Array,
    guess: Array,
    margin: Array,
    max_margin: Array | float = math.inf,
) -> Array:
    """The first of guess · (1 + margin · 4ᵏ) that is above ‖S‖₂, but for `rounding`.

    ``basis`` is orthonormal, and should nearly span the top right singular vectors.
    Given a ``max_margin``, that is the second and last margin to be tried,
    and after it stands the products' ceiling.
    """
    least, ceiling = rounding(obs.shape, cells.dtype), obs.ceiling(cells)
    if is_numpy():
        cells = cells.astype(np.float64)
    if obs.shape[1] <= RIGOROUS_SIZE and (gram := obs.gram(cells)) is not None:
        is_above = _cholesky_test(gram)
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


def _cholesky_test(gram: Array) -> Callable[[Array], Array]:
    identity = xp.eye(len(gram), dtype=gram.dtype)
    return lambda level: is_definite(level * identity - gram)


def _lanczos_test(
    obs: Products, cells: Array, basis: Array
) -> Callable[[Array], Array]:
    """Test level · I − G: on the basis by Cholesky, and beyond it by Lanczos."""
    n, width = basis.shape
    image = _gram_product(obs, cells, basis)
    inside = cross(basis, image)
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
