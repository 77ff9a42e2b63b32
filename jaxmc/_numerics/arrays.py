"""Array habits that the whole core shares: dtypes, precision and safe arithmetic."""

import enum
import functools
import math
import operator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

T = TypeVar("T")

# Longer blocks leave `totals` fewer partial sums to store, but lose more digits.
SUM_BLOCK = 32
# Equal terms round alike, so a float32 sum in sequence can be off by an eighth of its
# length in rounding errors. Longer sums are cut into blocks, which costs some time.
LONG_SUM = 2048
# The partial sums that a dot product keeps.
_LANES = 8
# Data drawn from the seed of a start vector can have that vector as a singular vector.
# So this is one that nobody would pick.
_PRIVATE_SEED = 0x5D1C_93E7_A46B_F028_71C5_0BE9_3F84_D6A2


class Code(enum.IntEnum):
    """Names for the values of an integer array."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        # An array cannot be hashed, and not every Python then compares it.
        return next((code for code in cls if code.value == value), None)


def as_float(x: Any) -> Array:
    """Convert to a float32 or float64 array; integers take JAX's default float."""
    if type(x) is np.ndarray and x.dtype in (np.float32, np.float64):
        return on_device(x, jax.dtypes.canonicalize_dtype(x.dtype))
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise TypeError("jaxmc works on real numbers, but got complex ones.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(jnp.result_type(float))
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def on_device(x: Any, dtype: Any) -> Array:
    """A copy in that dtype. For NumPy's arrays JAX would compile the conversion."""
    if not isinstance(x, np.ndarray | np.generic | int | float):
        return jnp.asarray(x).astype(dtype)
    # What overflows is inf, which the checks then name.
    with np.errstate(over="ignore"):
        return jax.device_put(np.array(x, dtype))


def float64(is_enabled: bool = True) -> AbstractContextManager[Any]:
    """A scope, for this thread alone, in which JAX computes in float64, or not."""
    # It left jax.experimental in version 0.8.
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(is_enabled)


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, with value and derivative zero where the denominator is zero."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def root(x: Array) -> Array:
    """The square root, with derivative zero at zero."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def magnitude(x: Array) -> Array:
    """A power of two near the largest entry: dividing by it loses no digits."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(x)))
    limits = jnp.finfo(x.dtype)
    exponent = jnp.clip(jnp.frexp(largest)[1], limits.minexp + 2, limits.maxexp - 2)
    return jnp.ldexp(jnp.ones((), x.dtype), exponent)


def loses_digits(length: int, dtype: Any) -> bool:
    """Whether a sum of this length has to be taken in blocks."""
    return length > LONG_SUM and dtype == jnp.float32


def dot(x: Array, y: Array) -> Array:
    """A dot product sums in sequence. A sum goes by a tree, but stores its terms."""
    if loses_digits(jnp.size(x) // _LANES, jnp.result_type(x, y)):
        return jnp.sum(x * y)
    return jnp.vdot(x, y, precision="highest")


def total(x: Array) -> Array:
    """A sum by a tree. Of a matrix, XLA would add up to 32 x 32 terms in sequence."""
    return jax.lax.optimization_barrier(x.ravel()).sum()


def squared(x: Array) -> Array:
    return dot(x, x)


def last_axis_sums(*terms: Array) -> tuple[Array, ...]:
    """In one pass: XLA fuses a reduction of several operands with what makes them."""
    zeros = tuple(jnp.zeros((), term.dtype) for term in terms)
    add = functools.partial(jax.tree.map, operator.add)
    return jax.lax.reduce(terms, zeros, add, (terms[0].ndim - 1,))


def totals(*terms: Array) -> list[Array]:
    """The sums of several matrices of one shape, none of which is stored.

    Rows are summed in sequence, so a row that is a multiple of ``SUM_BLOCK`` long is
    cut into such blocks, to lose fewer digits. It is slow to differentiate.
    """
    if terms[0].shape[-1] % SUM_BLOCK == 0:
        terms = tuple(term.reshape(len(term), -1, SUM_BLOCK) for term in terms)
    return [part.sum() for part in last_axis_sums(*terms)]


def cross(a: Array, b: Array) -> Array:
    """``a.T @ b`` for thin matrices. XLA's own transposed product is thrice as slow."""
    # Wide products are cut into blocks already, by the library that takes them.
    block = max(128, SUM_BLOCK * min(a.shape[-1], b.shape[-1]))
    if a.ndim == b.ndim == 2 and loses_digits(len(a), a.dtype) and len(a) > 2 * block:
        a, b = (jnp.pad(x, ((0, -len(x) % block), (0, 0))) for x in (a, b))
        a, b = (x.reshape(-1, block, x.shape[1]) for x in (a, b))
        return jnp.sum(jax.lax.optimization_barrier(a.mT) @ b, axis=0)
    return jax.lax.optimization_barrier(a.T) @ b


def norm(x: Array) -> Array:
    """The Frobenius norm, without overflow or underflow in the squares."""
    scale = magnitude(x)
    return scale * root(squared(x / scale))


def select(condition: Array, if_true: T, if_false: T) -> T:
    """``jnp.where`` over two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def nan_unless(condition: Array, tree: Any) -> Any:
    """As a product, so that it holds for the transpose too."""
    return jax.tree.map(
        lambda x: x * jnp.where(condition, 1, jnp.nan).astype(x.dtype), tree
    )


def standard_normal(key: Array, shape: tuple[int, ...], dtype: Any = float) -> Array:
    """The numbers of `jax.random.normal`.

    They are drawn flat, since LLVM takes seconds to unroll the loop over a short axis.
    """
    return jax.random.normal(key, (math.prod(shape),), dtype).reshape(shape)


def fixed_noise(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Array:
    """Gaussian start vectors that are the same on every call.

    Drawn by NumPy while tracing, since compiling JAX's generator takes a while.
    """
    rng = np.random.default_rng([_PRIVATE_SEED, seed])
    return jnp.asarray(rng.standard_normal(shape), dtype)
