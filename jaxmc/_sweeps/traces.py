"""Bounding what JAX keeps of the tracing of a sweep's programs.

Dropping a program does not drop the traces of the `jax.numpy` functions inside it.
They take about 5 MiB for each size and rank, and only `jax.clear_caches` frees them.
"""

import ctypes
import sys

import jax

from jaxmc._sweeps.grid import Setting, Shape

# Clearing also costs the caller's own programs a compilation, so it should be rare.
_MAX_TRACED = 48

_traced: set[tuple[Shape, int]] = set()


def note_traced(setting: Setting) -> None:
    _traced.add((setting.shape, setting.rank))


def limit_traces() -> None:
    """Clear JAX's caches if sweeps have traced many sizes and ranks since they were."""
    if len(_traced) > _MAX_TRACED:
        _traced.clear()
        jax.clear_caches()
        _return_free_memory()


def _return_free_memory() -> None:
    """Give the system the memory that glibc holds free.

    It keeps a heap for each thread, and the next workers may be given other heaps.
    """
    if sys.platform == "linux" and (
        trim := getattr(ctypes.CDLL(None), "malloc_trim", None)
    ):
        trim(0)
