"""Running a chunk of trials at every rate, for every weighting and method."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmc._observations.dense import checked_mask
from jaxmc._observations.weights import Marginals
from jaxmc._sweeps import builtin, samplers
from jaxmc._sweeps.columns import RESERVED
from jaxmc._sweeps.grid import Grid, Rival, Setting, coordinates
from jaxmc._sweeps.parts import Value
from jaxmc._sweeps.sizing import Chunk
from jaxmc._sweeps.stacks import Stack, Static, compiled, to_host
from jaxmc._sweeps.traces import note_traced
from jaxmc._sweeps.verdicts import Columns, certify_rates
from jaxmc.sampling import Measurements, Sample

Row = dict[str, Value]


class Batch(NamedTuple):
    setting: Setting
    rivals: list[Rival]
    rates: list[float]  # ascending
    trials: range
    chunk: Chunk

    @property
    def needed(self) -> np.ndarray:
        """Which places of the chunk hold a trial."""
        return np.arange(self.chunk.length) < len(self.trials)


class Instances(NamedTuple):
    keys: Array  # for the methods
    matrices: Array
    samples: list[Sample | Measurements]  # for each rate, on the host


def instances(grid: Grid, batch: Batch) -> Instances:
    note_traced(batch.setting)
    (shape, rank, exponent, name, parameters), needed = batch.setting, batch.needed
    (matrix,), sampler = grid.matrix.values(), grid.sampler[name]
    numbers = batch.trials.start + np.arange(needed.size)
    # Not the rate: a trial's draws at one rate extend those at the rate below.
    places = np.array([[*shape, rank, trial] for trial in numbers], np.uint32)
    matrix_keys, sample_keys, keys = _keys(np.int64(grid.seed), places)
    width = batch.chunk.width
    args: tuple = Stack(matrix_keys), Static(shape), Static(rank)
    matrices = jax.device_put(matrix(needed, args, parameters, width))
    if np.shape(matrices)[1:] != shape:
        raise ValueError(f"matrix gave shape {np.shape(matrices)[1:]}, not {shape}.")
    samples, counts = [], jax.device_put(np.zeros(matrices.shape, np.int32))
    sample: object
    for rate in batch.rates:
        if sampler.function is samplers.with_replacement:
            args = Stack(sample_keys), Stack(counts), rate, exponent
            counts, sample = compiled(samplers.draw_more, needed, args, width=width)
        else:
            args = Stack(sample_keys), Stack(matrices), Static(rank), rate, exponent
            sample = sampler(needed, args, parameters, width)
        samples.append(_checked_sample(to_host(sample), shape))
    return Instances(keys, matrices, samples)


def run_batch(
    grid: Grid, batch: Batch, float32_device: jax.Device | None
) -> Iterator[list[Row]]:
    """A row for each trial, rate and rival, as they come. See `certify_rates`."""
    made, names = instances(grid, batch), grid.columns()
    revealed = [x.observed.mean(axis=(1, 2)).tolist() for x in made.samples]
    for rival in batch.rivals:
        for is_new, columns in _outcomes(grid, batch, made, rival, float32_device):
            values = (column[is_new].tolist() for column in columns.values())
            rows = []
            for (k, i), *found in zip(
                np.argwhere(is_new).tolist(), *values, strict=True
            ):
                place = coordinates(
                    batch.setting, rival, batch.rates[k], batch.trials[i]
                )
                row = dict(zip(names, place, strict=True), revealed=revealed[k][i])
                rows.append(row | dict(zip(columns, found, strict=True)))
            yield rows


def _outcomes(
    grid: Grid,
    batch: Batch,
    made: Instances,
    rival: Rival,
    float32_device: jax.Device | None,
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Yield masks of newly decided trials and their columns, by rate and trial."""
    rank, parameters = batch.setting.rank, batch.setting.parameters
    needed, method, width = batch.needed, grid.method[rival.method], batch.chunk.width
    weights: list[object] = [None] * len(batch.rates)
    if method.is_weighted:
        weigh = grid.weights[rival.weights]
        weights = [weigh(needed, (Stack(x),), parameters, width) for x in made.samples]
    if method.function is builtin.certificate and isinstance(made.samples[0], Sample):
        masks = np.stack([sample.observed for sample in made.samples])
        stacked = jax.tree.map(lambda *x: np.stack(x), *to_host(weights))
        trials = made.matrices, masks, stacked, np.array(batch.rates)
        yield from certify_rates(*trials, rank, needed, width, float32_device)
        return
    for k, sample in enumerate(made.samples):
        stacks = map(Stack, (made.keys, made.matrices, sample, weights[k]))
        rate = {"rate": batch.rates[k]} if method.names("rate") else {}
        found = method(needed, (*stacks, Static(rank)), parameters | rate, width)
        is_new = (np.arange(len(batch.rates)) == k)[:, None] & needed
        columns = _checked_columns(to_host(found), {*RESERVED, *parameters})
        yield (
            is_new,
            {key: np.broadcast_to(x, is_new.shape) for key, x in columns.items()},
        )


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _keys(seed: Array, place: Array) -> tuple[Array, ...]:
    root = jax.random.key(seed, impl="threefry2x32")
    key, _ = jax.lax.scan(lambda k, x: (jax.random.fold_in(k, x), ()), root, place)
    return tuple(jax.random.split(key, 3))


def _checked_sample(sample: object, shape: tuple[int, int]) -> Sample | Measurements:
    """Return a stack of samples. A bare mask stands for both its marginals too."""
    if isinstance(sample, np.ndarray):
        masks = _checked_masks(sample, shape)
        counts = np.maximum(masks.sum(axis=(1, 2)), 1)[:, None]
        shares = Marginals._make(masks.sum(axis=k) / counts for k in (2, 1))
        return Sample._make([masks, shares, shares])
    if not isinstance(sample, Sample | Measurements):
        raise TypeError("A sampler must return a mask, or a jaxmc.sampling.Sample.")
    return type(sample)._make(
        [_checked_masks(np.asarray(sample[0]), shape), *sample[1:]]
    )


def _checked_masks(masks: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if masks.dtype == bool and masks.shape[1:] == shape:
        return masks
    return np.stack([checked_mask(mask, shape) for mask in masks])


def _checked_columns(found: object, reserved: set[str]) -> Columns:
    if not isinstance(found, Mapping) or not all(
        str(name).isidentifier()
        and name not in reserved
        and isinstance(column, np.ndarray)
        and column.ndim == 1
        and column.dtype.kind in "biuf"
        for name, column in found.items()
    ):
        raise ValueError(
            "A trial function must return a dict of single numbers, under names "
            f"that are identifiers, and none of {', '.join(sorted(reserved))}. "
            "Wrap a function that returns a matrix in jaxmc.sweeps.solver."
        )
    return dict(found)
