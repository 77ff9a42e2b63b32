"""`jax.jit` for entry points: small problems compile quickly, and old code is dropped.

JAX keeps every program that it has compiled for as long as the function lives. A solver
holds up to 2,500 memory maps, and Linux ends a process at 65,530. So each set of shapes
gets a function of its own here, and only the most recently used ones are kept.
"""

import collections
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc._numerics import xla
from jaxmc._numerics.backend import is_numpy
from jaxmc._numerics.meshes import automatically_sharded, varying_axes, varying_over
from jaxmc._numerics.settings import core_settings

# The room for programs. A small one takes one place, and a solver or its like several.
# More would spare a loop over many shapes its recompilations, for 100 MiB and 2,500
# maps a solver.
PLACES, LARGE_PLACES = 120, 6
# If no array is larger, a CPU runs the code unoptimised. That compiles in under a third
# of the time, and runs in thrice the time: seconds saved once, for 10 ms in each solve.
_MAX_UNOPTIMISED_SIZE = 2**14

# Each jitted function with its places, from the least recently used.
_kept: collections.OrderedDict = collections.OrderedDict()
_lock = threading.Lock()


def program(
    *static: str, is_small: bool = False, is_hot: bool = False
) -> Callable[[Callable], Any]:
    """Compile a function of positional arguments, of which those named are static.

    It runs under `core_settings`, and within `in_numpy` it is simply called. A hot one
    is called many times by a worker on each core, outside `jax.jit`. So it is
    optimised, however tiny its arrays.
    """

    def decorate(function: Any) -> Any:
        names = list(inspect.signature(function).parameters)
        positions = tuple(map(names.index, static))

        @functools.wraps(function)
        @core_settings
        def call(*args: Any) -> Any:
            if is_numpy():
                return function(*args)
            leaves = jax.tree.leaves(_traced(args, positions))
            options = None
            if is_hot:
                size = max(map(np.size, leaves))
                options = xla.worker_options(size <= xla.MAX_ONE_THREAD_SIZE)
            elif _is_tiny(leaves) and _is_top_level(leaves):
                options = xla.quick_options()
            return kept_jit(function, positions, args, options, is_small)(*args)

        return call

    return decorate


def kept_jit(
    function: Callable,
    static: tuple[int, ...],
    args: tuple,
    options: xla.Options | None,
    is_small: bool,
) -> Callable:
    """Return the function jitted for these arguments' shapes, and drop the oldest."""
    leaves, structure = jax.tree.flatten(_traced(args, static))
    arrays = tuple((np.shape(x), getattr(x, "dtype", None)) for x in leaves)
    key = function, tuple(options or ()), structure, arrays, *(args[k] for k in static)
    with _lock:
        if key not in _kept:
            places = 1 if is_small else LARGE_PLACES
            while places + sum(taken for _, taken in _kept.values()) > PLACES:
                _kept.popitem(last=False)[1][0].clear_cache()
            _kept[key] = _jit(function, static, options), places
        _kept.move_to_end(key)
        return _kept[key][0]


def _traced(args: tuple, static: tuple[int, ...]) -> list:
    return [x for k, x in enumerate(args) if k not in static]


def _jit(function: Callable, static: tuple[int, ...], options: dict | None) -> Any:
    @functools.wraps(function)
    def copy(*args: Any) -> Any:
        def of_traced(*traced: Any) -> Any:
            # Some of JAX's rules fail on a mixture of varying and constant operands.
            supply = iter(varying_over(varying_axes(traced), traced))
            return function(
                *(x if k in static else next(supply) for k, x in enumerate(args))
            )

        return automatically_sharded(of_traced, *_traced(args, static))

    return jax.jit(copy, static_argnums=static, compiler_options=options)


def _is_tiny(leaves: list) -> bool:
    is_short = all(np.size(x) <= _MAX_UNOPTIMISED_SIZE for x in leaves)
    return is_short and xla.is_cpu()


def _is_top_level(leaves: list) -> bool:
    """Only such a call may have options."""
    return not (any(isinstance(x, jax.core.Tracer) for x in leaves) or is_staged())


def is_staged() -> bool:
    """Whether this call is being traced for `jit` or a loop, as a constant then is."""
    return isinstance(jax.device_put(np.False_), jax.core.Tracer)
