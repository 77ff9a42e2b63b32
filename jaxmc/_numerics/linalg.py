"""Every factorisation that the core takes, in a form that cannot hang.

LAPACK never returns from some matrices that hold inf. And in jaxlib 0.9.1 to 0.11.1
a batched call waits for the CPU's thread pool from inside it, so two at once can
deadlock two cores. On a CPU, batches are therefore taken one matrix at a time.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

T = TypeVar("T")


def _one_at_a_time(function: Callable[..., T]) -> Callable[..., T]:
    sequential = jax.custom_jvp(sequential_vmap(function))
    sequential.defjvp(functools.partial(jax.jvp, function))

    @functools.wraps(function)
    def wrapped(*arrays: Array) -> T:
        return (sequential if jax.default_backend() == "cpu" else function)(*arrays)

    return jax.jit(wrapped)


def _zero_unless_finite(x: Array) -> tuple[Array, Array]:
    """The matrix and 0 or, if it is not finite, zeros and NaN."""
    is_finite = jnp.isfinite(x).all()
    return jnp.where(is_finite, x, 0), jnp.where(is_finite, 0, jnp.nan).astype(x.dtype)


@_one_at_a_time
def thin_svd(x: Array) -> tuple[Array, Array, Array]:
    """``u, s, vt`` of ``x``; ``s`` is NaN if ``x`` is not finite."""
    x, nan_or_zero = _zero_unless_finite(x)
    u, s, vt = jnp.linalg.svd(x, full_matrices=False)
    return u, s + nan_or_zero, vt


@_one_at_a_time
def eigh(x: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues, NaN if ``x`` is not finite, and the vectors."""
    x, nan_or_zero = _zero_unless_finite(x)
    values, vectors = jnp.linalg.eigh(x)
    return values + nan_or_zero, vectors


@_one_at_a_time
def qr(x: Array) -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(x)
    return q, r


@_one_at_a_time
def is_definite(x: Array) -> Array:
    factor = jax.lax.linalg.cholesky(x, symmetrize_input=False)
    return jnp.all(jnp.diagonal(factor) > 0)


@_one_at_a_time
def inverse_factor(x: Array) -> Array:
    """The triangular L with L x Lᵀ = I; NaN unless ``x`` is positive definite."""
    factor, identity = jnp.linalg.cholesky(x), jnp.eye(len(x), dtype=x.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
