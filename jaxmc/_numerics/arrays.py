"""Array habits that the whole core shares: dtypes, precision and safe arithmetic."""

import enum
import functools
import math
import operator
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.experimental
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._host.starts import start_generator
from jaxmc._numerics.backend import barrier, is_numpy, stop_gradient, xp

T = TypeVar("T")

# Longer blocks leave `totals` fewer partial sums to store, but lose more digits.
SUM_BLOCK = 32
# Equal terms round alike, so a float32 sum in sequence can be off by an eighth of its
# length in rounding errors. Longer sums are cut into blocks, which costs some time.
LONG_SUM = 2048
# The partial sums that a dot product keeps.
_LANES = 8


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
    x = xp.asarray(x)
    if xp.iscomplexobj(x):
        raise TypeError("jaxmc works on real numbers, but got complex ones.")
    if not xp.issubdtype(x.dtype, xp.floating):
        return x.astype(xp.result_type(float))
    return x.astype(xp.float64 if x.dtype == xp.float64 else xp.float32)


def on_device(x: Any, dtype: Any) -> Array:
    """A copy in that dtype. For NumPy's arrays JAX would compile the conversion."""
    if is_numpy() or not isinstance(x, np.ndarray | np.generic | int | float):
        return xp.asarray(x).astype(dtype, copy=False)
    # What overflows is inf, which the checks then name.
    with np.errstate(over="ignore"):
        return jax.device_put(np.array(x, dtype))


def float64(is_enabled: bool = True) -> AbstractContextManager[Any]:
    """A scope, for this thread alone, in which JAX computes in float64, or not."""
    # It left jax.experimental in version 0.8.
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(is_enabled)


def is_float(x: Any) -> bool:
    return bool(xp.issubdtype(x.dtype, xp.floating))


def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, with value and derivative zero where the denominator is zero."""
    zero = denominator == 0
    if is_numpy() and not np.any(zero):  # it spares two passes
        return xp.divide(numerator, denominator)
    return xp.where(zero, 0, numerator / xp.where(zero, 1, denominator))


def root(x: Array) -> Array:
    """The square root, with derivative zero at zero."""
    zero = x == 0
    return xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, x)))


def magnitude(x: Array) -> Array:
    """A power of two near the largest entry: dividing by it loses no digits."""
    largest = stop_gradient(xp.max(xp.abs(x)))
    limits = xp.finfo(x.dtype)
    exponent = xp.clip(xp.frexp(largest)[1], limits.minexp + 2, limits.maxexp - 2)
    return xp.ldexp(xp.ones((), x.dtype), exponent)


def loses_digits(length: int, dtype: Any) -> bool:
    """Whether a sum of this length has to be taken in blocks."""
    return length > LONG_SUM and dtype == xp.float32


def dot(x: Array, y: Array) -> Array:
    """A dot product sums in sequence. A sum goes by a tree, but stores its terms."""
    if loses_digits(xp.size(x) // _LANES, xp.result_type(x, y)):
        return xp.sum(x * y)
    return xp.vdot(x, y) if is_numpy() else xp.vdot(x, y, precision="highest")


def total(x: Array) -> Array:
    """A sum by a tree. Of a matrix, XLA would add up to 32 x 32 terms in sequence."""
    return barrier(x.ravel()).sum()


def squared(x: Array) -> Array:
    return dot(x, x)


def last_axis_sums(*terms: Array) -> tuple[Array, ...]:
    """In one pass: XLA fuses a reduction of several operands with what makes them."""
    zeros = tuple(xp.zeros((), term.dtype) for term in terms)
    add = functools.partial(jax.tree.map, operator.add)
    return jax.lax.reduce(terms, zeros, add, (terms[0].ndim - 1,))


def totals(*terms: Array) -> list[Array]:
    """The sums of several matrices of one shape, none of which is stored.

    Rows are summed in sequence, so a row that is a multiple of ``SUM_BLOCK`` long is
    cut into such blocks, to lose fewer digits. It is slow to differentiate.
    """
    if terms[0].ndim == 1 or is_numpy():
        return [term.sum() for term in terms]
    if terms[0].shape[-1] % SUM_BLOCK == 0:
        terms = tuple(term.reshape(len(term), -1, SUM_BLOCK) for term in terms)
    return [part.sum() for part in last_axis_sums(*terms)]


def column_sums(thin: Array) -> Array:
    """NumPy's own sum over the rows takes six times as long as this product."""
    return xp.ones(len(thin), thin.dtype) @ thin if is_numpy() else thin.sum(axis=0)


def cross(a: Array, b: Array) -> Array:
    """``a.T @ b`` for thin matrices. XLA's own transposed product is thrice as slow."""
    if is_numpy():
        return a.T @ b
    # Wide products are cut into blocks already, by the library that takes them.
    block = max(128, SUM_BLOCK * min(a.shape[-1], b.shape[-1]))
    if a.ndim == b.ndim == 2 and loses_digits(len(a), a.dtype) and len(a) > 2 * block:
        a, b = (xp.pad(x, ((0, -len(x) % block), (0, 0))) for x in (a, b))
        a, b = (x.reshape(-1, block, x.shape[1]) for x in (a, b))
        return xp.sum(barrier(a.mT) @ b, axis=0)
    return barrier(a.T) @ b


def norm(x: Array) -> Array:
    """The Frobenius norm, without overflow or underflow in the squares."""
    scale = magnitude(x)
    return scale * root(squared(x / scale))


def select(condition: Array, if_true: T, if_false: T) -> T:
    """``where`` over two pytrees of one structure."""
    if is_numpy():
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


def first_that_holds(conditions: Mapping[Any, Array], otherwise: ArrayLike) -> Array:
    """The integer key of the first true condition, in fewer kernels than an argmax."""
    result = xp.asarray(otherwise, np.int32)
    for code, holds in reversed([*conditions.items()]):
        result = xp.where(holds, np.int32(code), result)
    return result


def places(x: Array) -> Array:
    """Where each entry would stand in descending order. It takes no sort."""
    index = np.arange(len(x))
    is_ahead = xp.where(index[:, None] < index, x[:, None] >= x, x[:, None] > x)
    return is_ahead.sum(axis=0, dtype=np.int32)


def nan_unless(condition: Array, tree: Any) -> Any:
    """As a product, so that it holds for the transpose too."""
    return jax.tree.map(
        lambda x: x * xp.where(condition, 1, xp.nan).astype(x.dtype), tree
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
    return xp.asarray(start_generator(seed).standard_normal(shape), dtype)


def fixed_basis(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Random orthonormal columns that are the same on every call."""
    return xp.asarray(np.linalg.qr(start_generator().standard_normal(shape))[0], dtype)
