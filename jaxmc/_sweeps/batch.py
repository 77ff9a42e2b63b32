"""Running a chunk of trials at one point of the grid, on one device."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._host import memory
from jaxmc._observations.dense import checked_mask
from jaxmc._sweeps.grid import TRIAL, Function, Grid, GridPoint, Shape
from jaxmc.sampling import Sample

# A chunk holds at most this many cells and trials. A longer one shares the overhead of
# a call, but all its trials wait for the slowest. A CPU gains from vmap only while the
# matrices are small; see the benchmarks.
_CPU_CHUNK, _ACCELERATOR_CHUNK = (2**12, 8), (2**23, 64)
# A trial's peak memory, in copies of the matrix and of the r x r blocks of its rows and
# columns. Too few risk running out of memory, and too many refuse jobs that would fit.
_MATRIX_COPIES, _BLOCK_COPIES = 32, 8
# A default chunk takes at most one part in this many of the memory, to leave room for
# other programs at the price of shorter chunks.
_MEMORY_RATIO = 4


class Batch(NamedTuple):
    point: GridPoint
    first: int  # trial
    length: int


def chunk_length(grid: Grid, shape: Shape, chunk: int | None) -> int:
    """How many trials to vmap together. Refuses what would not fit in memory."""
    devices = jax.local_devices()
    is_cpu, rank = devices[0].platform == "cpu", grid.ranks[-1]
    max_cells, max_trials = _CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK
    floats = _MATRIX_COPIES * math.prod(shape) + _BLOCK_COPIES * sum(shape) * rank**2
    # CPU devices share one memory.
    trial_bytes = 8 * floats * (len(devices) if is_cpu else 1)
    if chunk is None:
        fitting = memory.capacity(devices[0]) // (_MEMORY_RATIO * trial_bytes)
        chunk = max(min(max_cells // math.prod(shape), max_trials, fitting), 1)
    job = f"Running {shape[0]} x {shape[1]} matrices of rank {rank}, {chunk} at a time,"
    memory.require(
        chunk * trial_bytes, job, "Lower the size, rank or chunk.", devices[0]
    )
    return chunk


def instances(grid: Grid, batch: Batch) -> tuple[Array, Array, Sample]:
    """The trials' keys, matrices and samples."""
    (matrix,), (sampler,) = grid.matrix.values(), grid.sampler.values()
    shape, rank, exponent, rate = batch.point
    trials = np.arange(batch.first, batch.first + batch.length, dtype=np.uint32)
    seed = np.int64(grid.seed)
    return _instances(seed, trials, rate, exponent, shape, rank, matrix, sampler)


def run_batch(grid: Grid, batch: Batch) -> list[dict[str, Any]]:
    """One row for each trial and weighting."""
    (method,), (shape, rank, exponent, rate) = grid.method.values(), batch.point
    keys, matrices, samples = instances(grid, batch)
    revealed = np.asarray(samples.observed).mean(axis=(1, 2)).tolist()
    rows = []
    for name, weighting in grid.weights.items():
        weights = _weigh(samples, weighting)
        found = _outcomes(keys, matrices, samples, weights, rank, method)
        columns = {key: np.asarray(column).tolist() for key, column in found.items()}
        for i, share in enumerate(revealed):
            coordinates = (*shape, rank, exponent, rate, name, batch.first + i)
            row = dict(zip(TRIAL, coordinates, strict=True), revealed=share)
            rows.append(row | {key: column[i] for key, column in columns.items()})
    return rows


def _over_trials(function: Callable[..., Any], *stacks: Any) -> Any:
    """vmap, but for a single trial, whose loops are cheaper without it."""
    if len(jax.tree.leaves(stacks)[0]) > 1:
        return jax.vmap(function)(*stacks)
    result = function(*jax.tree.map(lambda x: x[0], stacks))
    return jax.tree.map(lambda x: jnp.expand_dims(x, 0), result)


@functools.partial(jax.jit, static_argnames=("shape", "rank", "matrix", "sampler"))
def _instances(
    seed: Array,
    trials: Array,
    rate: Array,
    exponent: Array,
    shape: Shape,
    rank: int,
    matrix: Function,
    sampler: Function,
) -> tuple[Array, Array, Sample]:
    def one(trial: Array) -> tuple[Array, Array, Sample]:
        # Not the rate: a trial's draws at one rate extend those at the rate below.
        coordinates = jnp.array([*shape, rank, trial], jnp.uint32)
        root = jax.random.key(seed, impl="threefry2x32")
        key, _ = jax.lax.scan(
            lambda k, x: (jax.random.fold_in(k, x), ()), root, coordinates
        )
        matrix_key, sample_key, trial_key = jax.random.split(key, 3)
        planted = matrix(matrix_key, shape, rank)
        if jnp.shape(planted) != shape:
            raise ValueError(f"matrix gave shape {jnp.shape(planted)}, not {shape}.")
        sample = sampler(sample_key, planted, rank, rate, exponent)
        if not isinstance(sample, Sample):
            raise TypeError("A sampler must return a jaxmc.sampling.Sample.")
        mask = checked_mask(sample.observed, shape)
        return trial_key, planted, sample._replace(observed=mask)

    return _over_trials(one, trials)


@functools.partial(jax.jit, static_argnames="weighting")
def _weigh(samples: Sample, weighting: Function) -> Any:
    return _over_trials(weighting, samples)


@functools.partial(jax.jit, static_argnames=("rank", "method"))
def _outcomes(
    keys: Array,
    matrices: Array,
    samples: Sample,
    weights: Any,
    rank: int,
    method: Function,
) -> dict[str, Array]:
    def one(*instance: Any) -> dict[str, Array]:
        found = method(*instance, rank)
        reserved = {*TRIAL, "revealed", "trials", "undecided"}
        if not isinstance(found, Mapping) or not all(
            str(name).isidentifier() and name not in reserved and jnp.ndim(value) == 0
            for name, value in found.items()
        ):
            raise ValueError(
                "A trial function must return a dict of single numbers, under names "
                f"that are identifiers, and none of {', '.join(sorted(reserved))}."
            )
        return {name: jnp.asarray(value) for name, value in found.items()}

    return _over_trials(one, keys, matrices, samples, weights)
