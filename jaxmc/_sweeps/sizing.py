"""How many trials run in one call, and how many calls side by side."""

import math
from typing import NamedTuple

from jaxmc._host import limits, memory
from jaxmc._numerics import xla
from jaxmc._numerics.checks import static_count
from jaxmc._sweeps.grid import Grid, Shape
from jaxmc.sampling._gaussian import MAX_GAUSSIAN_CELLS

# A chunk holds at most this many cells and trials. A longer one shares the overhead of
# its calls among more trials, until its arrays outgrow the cache.
_CPU_CHUNK, _ACCELERATOR_CHUNK = (2**17, 64), (2**24, 128)
# The same for the trials of a chunk that are vmapped together, which wait for the
# slowest of them. On a CPU that costs what vmap gains, so its programs loop over them.
_CPU_GROUP, _ACCELERATOR_GROUP = (1, 1), (2**22, 32)
# A trial's peak memory, in copies of the matrix and of the r x r blocks of its rows and
# columns. Too few risk running out of memory, and too many refuse jobs that would fit.
_MATRIX_COPIES, _BLOCK_COPIES = 32, 8
# The defaults take at most one part in this many of the memory, to leave room for other
# programs at the price of shorter chunks and fewer workers.
_MEMORY_RATIO = 4
# This catches a mistyped number before it starts that many threads.
_MAX_WORKERS = 256


class Chunk(NamedTuple):
    length: int  # of its arrays
    width: int  # the trials that are vmapped together


def count_workers(grid: Grid, workers: int | None) -> int:
    """Count a worker for each accelerator, or else each core that memory allows."""
    devices = xla.default_devices()
    if workers is not None:
        if not 1 <= static_count("workers", workers) <= _MAX_WORKERS:
            raise ValueError(
                f"workers must be from 1 to {_MAX_WORKERS}, not {workers}."
            )
        return int(workers)
    if devices[0].platform != "cpu":
        return len(devices)
    largest = max(_trial_bytes(grid, shape) for shape in grid.shapes)
    fitting = memory.capacity() // (_MEMORY_RATIO * largest)
    return max(min(limits.cores(), fitting), 1)


def plan_chunk(grid: Grid, shape: Shape, length: int | None, workers: int) -> Chunk:
    """Refuses what would not fit in memory."""
    devices, cells = xla.default_devices(), math.prod(shape)
    is_cpu = devices[0].platform == "cpu"
    sharing = workers if is_cpu else -(-workers // len(devices))
    trial_bytes = sharing * _trial_bytes(grid, shape)
    if length is None:
        max_cells, max_trials = _CPU_CHUNK if is_cpu else _ACCELERATOR_CHUNK
        fitting = memory.capacity(devices[0]) // (_MEMORY_RATIO * trial_bytes)
        length = max(min(max_cells // cells, max_trials, fitting), 1)
    length = static_count("chunk", length)
    job = f"Running {shape[0]} x {shape[1]} matrices of rank {grid.ranks[-1]}, "
    job += f"{length * sharing} at a time,"
    remedy = "Lower the size, rank, chunk or workers."
    memory.require(length * trial_bytes, job, remedy, devices[0])
    max_cells, max_trials = _CPU_GROUP if is_cpu else _ACCELERATOR_GROUP
    width = max(min(max_cells // cells, max_trials, length), 1)
    return Chunk(length, width)


def _trial_bytes(grid: Grid, shape: Shape) -> int:
    cells, blocks = math.prod(shape), sum(shape) * grid.ranks[-1] ** 2
    others = 3 * len(grid.rates) * cells
    # The Gaussian operator, and the copies that make it orthonormal.
    others += 32 * min(cells, MAX_GAUSSIAN_CELLS) ** 2 * ("gaussian" in grid.sampler)
    return 8 * (_MATRIX_COPIES * cells + _BLOCK_COPIES * blocks) + others
