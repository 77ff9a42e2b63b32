"""`xp`, the array library of the core's formulas: JAX's or, within `in_numpy`, NumPy.

XLA takes seconds to compile a solver, and NumPy runs the same code on small data in a
fraction of that. Code that uses `xp` must therefore suit both. It never assigns to an
array, not even by ``+=``, and it takes its loops from `loops`.
"""

import contextlib
import importlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

# NumPy's narrowest types, which yield to any array's as Python's numbers do in JAX.
_YIELDING = {bool: np.bool_, int: np.int16, float: np.float32}


def _where(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if type(x) in _YIELDING and type(y) in _YIELDING:
        return np.where(condition, _YIELDING[type(x)](x), _YIELDING[type(y)](y))
    return np.where(condition, x, y)


def _sum(x: np.ndarray, axis: int | None = None, **options: object) -> object:
    """Return `numpy.sum`, with float32 rows added in float64.

    NumPy adds rows in sequence, which in float32 loses enough to falsify a gap.
    """
    add: Callable[..., np.ndarray] = np.sum
    if axis == 0 and x.dtype == np.float32:
        return add(x, 0, np.float64, **options).astype(x.dtype)
    return add(x, axis, **options)


def _norm(x: np.ndarray, axis: int | None = None) -> object:
    if axis == 0 and x.dtype == np.float32:
        return np.sqrt(np.sum(x * x, 0, np.float64)).astype(x.dtype)
    return np.linalg.norm(x, axis=axis)


_IN_PLACE_OF_NUMPYS = {
    "where": _where,
    "sum": _sum,
    "linalg": types.SimpleNamespace(**vars(np.linalg) | {"norm": _norm}),
}


class _Library(threading.local):
    is_numpy = False

    def __getattr__(self, name: str) -> object:
        if not self.is_numpy:
            return getattr(jnp, name)
        if name == "fft":  # NumPy's takes six times as long in float32
            return importlib.import_module("scipy.fft")
        return _IN_PLACE_OF_NUMPYS.get(name) or getattr(np, name)


_library = _Library()
if TYPE_CHECKING:
    import jax.numpy as xp
else:
    xp = _library


def is_numpy() -> bool:
    return _library.is_numpy


@contextlib.contextmanager
def in_numpy(is_enabled: bool = True) -> Iterator[None]:
    """A scope, for this thread alone, in which `xp` is NumPy, or is not."""
    before, _library.is_numpy = _library.is_numpy, is_enabled
    try:
        # The core makes inf and NaN on purpose, and reports them by a status.
        with np.errstate(all="ignore"):
            yield
    finally:
        _library.is_numpy = before


def either(of_jax: Callable[P, T], of_numpy: Callable[..., object]) -> Callable[P, T]:
    """Return a function that calls the one for the library in use."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        chosen = of_numpy if _library.is_numpy else of_jax
        return chosen(*args, **kwargs)  # type: ignore[return-value]

    return call


def stop_gradient(tree: T) -> T:
    return tree if _library.is_numpy else jax.lax.stop_gradient(tree)


def barrier(tree: T) -> T:
    """Keep XLA from fusing what makes these arrays with what reads them."""
    return tree if _library.is_numpy else jax.lax.optimization_barrier(tree)
