"""Every factorisation that the core takes, in a form that cannot hang.

LAPACK never returns from some matrices that hold inf. And in jaxlib 0.9.1 to 0.11.1
a batched call waits for the CPU's thread pool from inside it, so two at once can
deadlock two cores. On a CPU, batches are therefore taken one matrix at a time.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.lax.linalg import SvdAlgorithm

from jaxmc._numerics import xla
from jaxmc._numerics.arrays import divide
from jaxmc._numerics.backend import either, is_numpy, xp
from jaxmc._numerics.loops import fori_loop
from jaxmc._numerics.settings import core_settings

T = TypeVar("T")


def _one_at_a_time(function: Callable[..., T]) -> Callable[..., T]:
    sequential = sequential_vmap(function)

    @jax.custom_jvp
    @functools.wraps(function)
    def wrapped(*arrays: Array) -> T:
        if jax.default_backend() == "cpu":  # no accelerator, so trace one form only
            return sequential(*arrays)
        # `jax.default_device`, or the arrays' own device, may still choose the CPU.
        return jax.lax.platform_dependent(*arrays, cpu=sequential, default=function)

    # A derivative is traced later, outside the caller's choice of precision.
    wrapped.defjvp(core_settings(functools.partial(jax.jvp, function)))
    return either(jax.jit(wrapped), function)


def _avoids_threads(x: Array) -> bool:
    """Whether to take a somewhat slower route on which OpenBLAS starts no threads.

    Its threads spin after each call, and halve the speed of XLA's on two cores. It
    starts none for smaller matrices, and larger ones gain from them.
    """
    return not is_numpy() and xla.is_cpu() and 32 <= min(x.shape) <= max(x.shape) <= 64


def _zero_unless_finite(x: Array) -> tuple[Array, Array]:
    """The matrix and 0 or, if it is not finite, zeros and NaN."""
    is_finite = xp.isfinite(x).all()
    return xp.where(is_finite, x, 0), xp.where(is_finite, 0, xp.nan).astype(
        xp.finfo(x.dtype).dtype
    )


@_one_at_a_time
def thin_svd(x: Array) -> tuple[Array, Array, Array]:
    """``u, s, vt`` of ``x``; ``s`` is NaN if ``x`` is not finite."""
    x, nan_or_zero = _zero_unless_finite(x)
    if _avoids_threads(x):
        u, s, vt = jax.lax.linalg.svd(x, full_matrices=False, algorithm=SvdAlgorithm.QR)
    else:
        u, s, vt = xp.linalg.svd(x, full_matrices=False)
    return u, s + nan_or_zero, vt


@_one_at_a_time
def largest_singular_value(x: Array) -> Array:
    """NaN if ``x`` is not finite. Without vectors it takes a third of `eigh`'s time."""
    x, nan_or_zero = _zero_unless_finite(x)
    return xp.linalg.svd(x, compute_uv=False)[0] + nan_or_zero


@_one_at_a_time
def eigh(x: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues, NaN if ``x`` is not finite, and the vectors."""
    x, nan_or_zero = _zero_unless_finite(x)
    values, vectors = xp.linalg.eigh(x)
    return values + nan_or_zero, vectors


@_one_at_a_time
def qr(x: Array) -> tuple[Array, Array]:
    q, r = xp.linalg.qr(x)
    return q, r


def as_factors(left: Array, right: Array | None = None) -> tuple[Array, Array]:
    """Return two factors as they are, or a matrix with the smaller identity."""
    if right is not None:
        return left, right
    identity = xp.eye(min(left.shape), dtype=left.dtype)
    return (left, identity) if len(identity) == left.shape[1] else (identity, left.T)


def factored_svd(
    a: Array, b: Array, is_exact: bool = False
) -> tuple[Array, Array, Array]:
    """``u, s, v`` of ``a @ b.T``. Unless exact, values within rounding error are 0."""
    basis, triangle = qr(b)
    u, s, vt = thin_svd(a @ triangle.T)
    rounding = 0 if is_exact else (8 + len(s) ** 0.5) * xp.finfo(s.dtype).eps
    return u, xp.where(s <= rounding * s[0], 0, s), basis @ vt.T


def _lower_factor(x: Array) -> Array:
    if not is_numpy():
        return jax.lax.linalg.cholesky(x, symmetrize_input=False)
    try:
        return xp.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        return xp.full_like(x, xp.nan)


@_one_at_a_time
def is_definite(x: Array) -> Array:
    return xp.all(xp.diagonal(_lower_factor(x)) > 0)


@_one_at_a_time
def cholesky(x: Array) -> Array:
    """The lower factor; NaN unless ``x`` is positive definite."""
    return _lower_factor(x)


@_one_at_a_time
def inverse_factor(x: Array) -> Array:
    """The triangular L with L x Lᵀ = I; NaN unless ``x`` is positive definite."""
    factor, identity = _lower_factor(x), xp.eye(len(x), dtype=x.dtype)
    if is_numpy():
        return xp.linalg.inv(factor.T).T
    solve = functools.partial(jax.scipy.linalg.solve_triangular, factor, lower=True)
    if not _avoids_threads(x) or len(x) % 8:
        return solve(identity)
    blocks = jax.lax.map(lambda rows: solve(rows.T).T, identity.reshape(-1, 8, len(x)))
    return blocks.reshape(x.shape).T


def inverse_factors(blocks: Array, rank: Array | None = None) -> Array:
    """`inverse_factor` of many small matrices at once, in plain array operations.

    It is Cholesky's elimination in place: the columns already eliminated hold those of
    L below the pivots, and the rest the Schur complement. If a ``rank`` is given, the
    matrices must be diagonal beyond that many columns.
    """
    if is_numpy() and xp.isfinite(factors := _lower_factor(blocks)).all():
        return xp.linalg.inv(factors.mT).mT
    index = np.arange(blocks.shape[-1])

    def eliminate(k: Array, x: Array) -> Array:
        row, is_pivot, is_below = x[k], (index == k)[:, None], (index > k)[:, None]
        update = (row / row[k])[:, None] * xp.where(is_pivot, 1, row)
        return xp.where(is_below[..., None], xp.where(is_pivot, 0, x) - update, x)

    # With the blocks on the last axis, each operation runs over all of them.
    count = len(index) if rank is None else rank
    x = fori_loop(0, count, eliminate, blocks.transpose(1, 2, 0)).transpose(2, 0, 1)
    is_diagonal = index[:, None] == index
    pivots = xp.sum(xp.where(is_diagonal, x, 0), axis=2, keepdims=True)
    return xp.where(index[:, None] > index, x, is_diagonal.astype(x.dtype)) / xp.sqrt(
        pivots
    )


def whitening(gram: Array) -> Array:
    """W that makes the columns of A @ W orthonormal, from AᵀA.

    If A's columns are nearly orthogonal then, scaled to length 1, they are well
    conditioned, and the Gram matrix loses no digits. Dependent columns come out
    shorter than 1.
    """
    identity = xp.eye(len(gram), dtype=gram.dtype)
    squares, limits = xp.diagonal(gram), xp.finfo(gram.dtype)
    # Near underflow a column's products are wrong, so it counts as zero.
    is_nonzero = squares > limits.tiny / limits.eps**2
    unit = divide(1, xp.sqrt(xp.where(is_nonzero, squares, 0)))
    gram = gram * unit[:, None] * unit
    jitter = 4 * (len(gram) + 8) * limits.eps
    inverse = inverse_factor(gram + jitter * identity)
    # A Newton–Schulz step takes the jitter out again.
    correction = identity + jitter / 2 * inverse @ inverse.T
    return unit[:, None] * (inverse.T @ correction)
