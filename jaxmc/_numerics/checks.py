"""Checks of input. Concrete values raise; traced ones are left to a status."""

import operator
import sys
from typing import Any, cast

import numpy as np


def concrete(x: Any) -> np.ndarray | None:
    """The values of ``x``, or None if a JAX transformation or other hosts hide them."""
    # Filling a table needs no JAX, and need not wait for its import.
    if (jax := sys.modules.get("jax")) is None:
        return np.asarray(x)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        return None
    if isinstance(x, jax.Array) and not (
        x.is_fully_addressable or x.is_fully_replicated
    ):
        return None
    # Ctrl-C ends this wait, but not that of the conversion.
    return np.asarray(x.block_until_ready() if isinstance(x, jax.Array) else x)


def first(where: np.ndarray) -> tuple[int, ...]:
    """The index of the first True."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(where), where.shape))


def concrete_real(name: str, x: Any) -> np.ndarray | None:
    """`concrete` for real numbers. Others raise, also if they are traced."""
    values = concrete(x)
    dtype = x.dtype if values is None else values.dtype
    if dtype.kind == "c":
        raise TypeError(f"{name} cannot be complex: jaxmc works on real numbers only.")
    if dtype.kind in "OSUMm":
        found = repr(x) if np.ndim(x) == 0 else f"dtype {dtype}"
        raise TypeError(f"{name} must be of a float or integer type, not {found}.")
    return values


def _one_number(name: str, x: object) -> np.ndarray | None:
    if np.ndim(cast(float, x)) != 0:
        raise ValueError(
            f"{name} must be one number, but has shape {np.shape(cast(float, x))}. "
            "Use jax.vmap to run over several."
        )
    return concrete_real(name, x)


def check_real(name: str, x: object) -> None:
    """Require one finite number."""
    if (value := _one_number(name, x)) is not None and not np.isfinite(value):
        raise ValueError(f"{name} must be finite, but is {value}.")


def check_number(
    name: str, x: Any, *, positive: bool = False, at_most: float = np.inf
) -> None:
    """Require one finite number that is not negative, or is above zero."""
    value = _one_number(name, x)
    if value is None:
        return
    if not (np.isfinite(value) and (value > 0 if positive else value >= 0)):
        wanted = "positive" if positive else "not negative"
        raise ValueError(f"{name} must be finite and {wanted}, but is {value}.")
    if value > at_most:
        raise ValueError(f"{name} must be at most {at_most:g}, but is {value}.")


def check_vector(name: str, x: Any, length: int | None = None) -> None:
    """Require a vector of finite numbers, none of them negative."""
    shape = np.shape(x)
    if len(shape) != 1 or length not in (None, shape[0]):
        wanted = "a vector" if length is None else f"a vector of length {length}"
        advice = " Use jax.vmap to run over several." if len(shape) > 1 else ""
        raise ValueError(f"{name} must be {wanted}, but the shape is {shape}.{advice}")
    values = concrete_real(name, x)
    if values is not None and (bad := ~(np.isfinite(values) & (values >= 0))).any():
        (i,) = first(bad)
        raise ValueError(
            f"{name} must be finite and not negative, but entry {i} is {values[i]}."
        )


def check_indices(name: str, indices: Any, size: int) -> None:
    """Require integers in ``range(size)``."""
    from jax.numpy import asarray

    values = concrete(indices)
    dtype = asarray(indices).dtype if values is None else values.dtype
    if np.size(indices) and not np.issubdtype(dtype, np.integer):
        raise TypeError(
            f"{name} must be integer indices, but the dtype is {dtype}. "
            "jaxmc.fit_entries takes ids of any type."
        )
    if values is not None and (bad := (values < 0) | (values >= size)).any():
        raise ValueError(
            f"{name} holds the index {values[first(bad)]}, which is out of range: "
            f"indices run from 0 to {size - 1}."
        )


def static_count(name: str, x: Any, least: int = 1) -> int:
    """Require an integer that is known while tracing, because it sets a shape."""
    try:
        count = operator.index(x)
    except TypeError:
        raise TypeError(
            f"{name} cannot be traced, since it sets the size of arrays. Make it a "
            "static argument of jax.jit, or close over it."
            if concrete(x) is None
            else f"{name} must be an integer, but is the {type(x).__name__} {x!r}."
        ) from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, but is {count}.")
    return count


def static_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Require the two sides of a matrix."""
    if np.shape(shape) != (2,):
        raise ValueError(f"The shape must be (rows, columns), but is {shape}.")
    n_rows, n_cols = (static_count("Each side of the shape", n) for n in shape)
    return n_rows, n_cols


def static_rank(rank: Any, shape: tuple[int, ...]) -> int:
    """Require a rank that a matrix of this shape can have."""
    count = static_count("The rank", rank)
    if count > min(shape):
        raise ValueError(
            f"The rank {count} is above the size: a {shape[0]} x {shape[1]} matrix "
            f"has a rank of at most {min(shape)}."
        )
    return count
