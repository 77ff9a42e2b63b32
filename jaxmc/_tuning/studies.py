"""Many independent searches, on every core, in batches that hold no finished one."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmc._host import limits
from jaxmc._host.threads import one_thread
from jaxmc._numerics import xla
from jaxmc._numerics.arrays import float64
from jaxmc._numerics.checks import concrete, static_count
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._observations.base import check_values
from jaxmc._tuning.tuner import (
    MAX_EVALUATIONS,
    SolveLimits,
    Start,
    Tuner,
    TunerState,
    parted,
    resume,
    updated,
)
from jaxmc._tuning.validation import check_held_out

# On an accelerator. More fill it better, and wait longer for their slowest solve.
_CHUNK = 256


def tune_many(
    train: Observations,
    held_out: Observations,
    *,
    tuner: Tuner | None = None,
    start: Start = None,
    max_evaluations: int = MAX_EVALUATIONS,
    chunk: int | None = None,
) -> TunerState:
    """Tune many problems as ``jax.vmap(tuner.run)`` does, but not in lockstep.

    It runs on the host. After each solve, the searches that have not ended are grouped
    anew. A CPU gains nothing from a batch, so by default each core takes whole
    searches.

    Args:
        train, held_out: Observations with a leading axis, as `jax.vmap` returns them.
        tuner: A `Tuner`; by default, ``Tuner()``.
        start, max_evaluations: As in `Tuner.run`, and the same for all searches.
        chunk: The searches in one batch: by default 1 on a CPU, and otherwise 256.

    Example:
        >>> def make(key):
        ...     obs = jaxmc.observe(1 + jax.random.normal(key, (24, 16)))
        ...     return jaxmc.split(key, obs, 0.2)
        >>> splits = jax.vmap(make)(jax.random.split(jax.random.key(0), 3))
        >>> jaxmc.tune_many(*splits).params.lam.shape
        (3,)
    """
    tuner, count = tuner or Tuner(), _checked_count(train, held_out)
    limit = static_count("max_evaluations", max_evaluations)
    is_cpu = xla.is_cpu()
    size = (1 if is_cpu else _CHUNK) if chunk is None else static_count("chunk", chunk)
    size, splits = min(size, count), jax.device_get((train, held_out))
    options = parted(tuner, train)
    states = jax.tree.map(np.array, jax.vmap(lambda obs: tuner.init(obs, start))(train))
    # Such scopes hold for one thread.
    device = xla.chosen_device()
    has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    precision = float64 if has_x64 else contextlib.nullcontext

    def advance(members: np.ndarray) -> None:
        index = members[0] if size == 1 else np.resize(members, size)
        inputs = jax.tree.map(lambda x: x[index], (states, *splits))
        with precision(), jax.default_device(device):
            new = jax.device_get(_advanced(size > 1, *options, *inputs, limit))
        jax.tree.map(lambda whole, part: whole.__setitem__(index, part), states, new)

    with one_thread(), ThreadPoolExecutor(limits.cores() if is_cpu else 1) as pool:
        while (
            active := np.flatnonzero(~states.done & (states.evaluations < limit))
        ).size:
            # Solves take longer the higher their rank, so like ones go together.
            active = active[
                np.argsort(np.sum(states.solution.singular_values[active] > 0, 1))
            ]
            list(pool.map(advance, np.split(active, range(size, active.size, size))))
    return jax.device_put(states)


def _checked_count(train: Any, held_out: Any) -> int:
    for obs in (train, held_out):
        if not isinstance(obs, Observations):
            raise TypeError(
                f"Expected stacked observations, but got a {type(obs).__name__}. Make "
                "them with jax.vmap, or stack a list of them with "
                "jax.tree.map(lambda *x: jnp.stack(x), *that_list)."
            )
        if concrete(obs.values) is None:
            raise TypeError(
                "tune_many takes concrete observations. Under jit, use Tuner.run."
            )
        if len(obs.stack_shape) != 1 or obs.stack_shape != train.stack_shape:
            raise ValueError(
                "train and held_out need one leading axis of one length, but their "
                f"values have shapes {train.values.shape} and {held_out.values.shape}. "
                "Make them with jax.vmap."
            )
        check_values(obs)
    jax.vmap(check_held_out)(train, held_out)
    return len(train.values)


@program("tuner", "is_batch", is_hot=True)
def _advanced(
    is_batch: bool,
    tuner: Tuner,
    solve_limits: SolveLimits,
    state: TunerState,
    train: Observations,
    held_out: Observations,
    max_evaluations: Array,
) -> TunerState:
    """Run one update of a batch, or all updates of a single search."""
    if is_batch:
        update = functools.partial(updated, tuner, solve_limits)
        return jax.vmap(update)(state, train, held_out)
    return resume(tuner, solve_limits, state, train, held_out, max_evaluations)
