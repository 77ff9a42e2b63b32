"""Running a function on those trials of a chunk that need it.

A chunk's arrays have one fixed length, so each function compiles once. The trials that
need the function are regrouped inside that program, and the others cost nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics import xla
from jaxmc._numerics.programs import kept_jit
from jaxmc._sweeps.workers import check_stop

T = TypeVar("T")
# The positional and the keyword arguments of a function of one trial.
Arguments = tuple[tuple[object, ...], Mapping[str, object]]


class Stack(NamedTuple):
    """An argument whose arrays have an entry for each trial of the chunk."""

    arrays: object


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """An argument that stays a Python value while tracing."""

    value: Hashable


def compiled(
    function: Callable[..., T],
    needed: np.ndarray,
    args: tuple[object, ...],
    keywords: Mapping[str, object] | None = None,
    *,
    width: int = 1,
    is_small: bool = True,
) -> T:
    """The function's stacked results, with ``width`` trials vmapped at a time.

    Where it is not needed, they mean nothing. A function of a solver's size is not
    small, so fewer of its programs are kept.
    """
    check_stop()
    (numbers,), width = np.nonzero(needed), min(width, needed.size)
    # A short last group repeats its last trial.
    order = np.full(-(-needed.size // width) * width, numbers[-1])
    order[: numbers.size] = numbers
    groups, count = order.reshape(-1, width), np.int32(-(-numbers.size // width))
    size = max(np.size(x) for x in jax.tree.leaves(args))
    options = xla.worker_options(size <= xla.MAX_ONE_THREAD_SIZE * needed.size)
    inputs = function, groups, count, (args, keywords or {})
    return kept_jit(_regrouped, (0,), inputs, options, is_small)(*inputs)


def on_host(
    function: Callable[..., T],
    needed: np.ndarray,
    args: tuple[object, ...],
    keywords: Mapping[str, object],
) -> T:
    """Call an untraceable function on each trial's NumPy arrays, and stack results."""

    def pick(x: Array, trial: int) -> Array | np.ndarray:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x[trial] if is_key else np.array(np.asarray(x)[trial])

    found = {}
    for trial in np.flatnonzero(needed).tolist():
        check_stop()
        picked = functools.partial(pick, trial=trial)
        found[trial] = _call(function, (args, keywords), picked)
    filler = next(iter(found.values()))
    results = (found.get(trial, filler) for trial in range(needed.size))
    return jax.tree.map(lambda *x: np.stack(x), *results)


def to_host(arrays: T) -> T:
    return jax.tree.map(np.asarray, arrays)


def _call(
    function: Callable[..., T], arguments: Arguments, pick: Callable[[Array], object]
) -> T:
    def unwrap(x: object) -> object:
        if isinstance(x, Stack):
            return jax.tree.map(pick, x.arrays)
        return x.value if isinstance(x, Static) else x

    args, keywords = arguments
    return function(*map(unwrap, args), **{k: unwrap(x) for k, x in keywords.items()})


def _regrouped(
    function: Callable[..., T],
    groups: Array,
    count: Array,
    arguments: Arguments,
) -> T:
    @jax.jit  # so that it is traced once
    def one(trial: Array) -> T:
        pick = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False)
        found = _call(function, arguments, lambda x: pick(x, trial))
        return jax.tree.map(jnp.asarray, found)

    if groups.size == 1:
        found = _call(function, arguments, lambda x: x[0])
        return jax.tree.map(lambda x: jnp.asarray(x)[None], found)
    length = len(jax.tree.leaves([x for x in arguments[0] if isinstance(x, Stack)])[0])
    shapes = jax.eval_shape(one, groups[0, 0])
    empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)

    def add_group(k: Array, results: T) -> T:
        # The loops of a single trial are cheaper without vmap.
        trials = groups[k] if groups.shape[1] > 1 else groups[k, 0]
        found = jax.vmap(one)(trials) if trials.ndim else one(trials)
        return jax.tree.map(lambda old, new: old.at[trials].set(new), results, found)

    return jax.lax.fori_loop(0, count, add_group, empty)
