"""A sweep from start to end: what is left to do, progress, and checkpoints."""

import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmc._host.processes import exchange_or_raise
from jaxmc._host.progress import progress_bar
from jaxmc._host.warnings import warn
from jaxmc._numerics.arrays import float64
from jaxmc._numerics.checks import static_count
from jaxmc._sweeps import folder as disk
from jaxmc._sweeps.batch import Batch, chunk_length, instances, run_batch
from jaxmc._sweeps.grid import TRIAL, Grid, Plugin, Shape, check_trials, make_grid
from jaxmc._sweeps.results import tidy
from jaxmc._sweeps.workers import working
from jaxmc.sampling import Sample

Row = dict[str, Any]
# Between collections of results. A shorter wait reports sooner, and makes the processes
# of a job synchronise more often.
_POLL_SECONDS = 0.5
# Between progress lines in a log, where each one stays.
_LOG_SECONDS = 10
_CHECKPOINT_RATIO = 100


def run(
    size: int | Shape | list[int | Shape],
    ranks: int | Sequence[int],
    rates: float | Sequence[float],
    *,
    exponents: float | Sequence[float] = 1.2,
    weights: Plugin | Sequence[Plugin] = "empirical",
    trials: int = 40,
    method: Plugin = "certificate",
    matrix: Plugin = "gaussian",
    sampler: Plugin = "with-replacement",
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    chunk: int | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Run ``trials`` trials at each point of a grid, in float64, on every device.

    A plug-in is the name of a built-in, a named function, or ``{name: function}``.
    Functions must be traceable; ``shape`` and ``rank`` are static.

    Args:
        size: n, a tuple ``(n_rows, n_cols)``, or a list of either.
        ranks: Those of the planted matrix.
        rates: Draws with replacement, divided by the number of cells.
        exponents: Of the power law of the rows' and the columns' marginals.
        weights: Any of "uniform", "true", "empirical", "paper-smoothed" and
            ``weighting(sample) -> Weights``. They share their instances.
        method: "certificate" (`certify_recovery`), "solve" (the paper's way), or
            ``trial(key, matrix, sample, weights, rank) -> dict`` of single numbers.
        matrix: "gaussian", or ``matrix(key, shape, rank) -> array``.
        sampler: "with-replacement", or
            ``sampler(key, matrix, rank, rate, exponent) -> sampling.Sample``.
        seed: With the shape, the rank and a trial's number, it fixes that trial's keys.
        folder: Where results are kept as they come. A second call runs only the
            trials that are missing, and may change nothing but ``trials``.
        chunk: How many trials to vmap together; by default it follows the size.
        progress: Whether to show a progress bar.

    Returns:
        One row for each trial and weighting, with the settings in ``attrs``.

    Example:
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> len(trials), bool((trials.recovered | trials.failed).all())
        (16, True)
    """
    plugins = {"weights": weights, "method": method, "matrix": matrix}
    grid = make_grid(size, ranks, rates, exponents, seed, sampler=sampler, **plugins)
    chunk = None if chunk is None else static_count("chunk", chunk)
    lengths = {shape: chunk_length(grid, shape, chunk) for shape in grid.shapes}
    trials = check_trials(grid, trials)
    is_first = jax.process_index() == 0
    path = Path(folder) if folder is not None and is_first else None
    rows: list[Any] = []
    error = None
    try:
        if path is not None:
            rows = disk.claim(path, grid.settings()).to_dict("records")
    except (ValueError, OSError) as refusal:
        error = refusal
    rows, lengths_list = exchange_or_raise([rows, list(lengths.values())], error)[0]
    rows = [row for row in rows if row["trial"] < trials]
    lengths = dict(zip(lengths, lengths_list, strict=True))
    done = {_coordinates(row) for row in rows}

    def work(batch: Batch) -> list[Row]:
        fresh = (row for row in run_batch(grid, batch) if row["trial"] < trials)
        return [row for row in fresh if _coordinates(row) not in done]

    jobs = _missing(grid, trials, lengths, done)
    jobs = itertools.islice(jobs, jax.process_index(), None, jax.process_count())
    bar = progress_bar(
        progress and is_first,
        total=trials * grid.size(),
        initial=len(rows),
        unit=" trials",
        smoothing=0,
        mininterval=_POLL_SECONDS,
    )
    with bar, working(jobs, work) as collect:
        _gather(rows, functools.partial(collect, _POLL_SECONDS), path, bar)
    table = tidy(pd.DataFrame(rows), grid.settings())
    if "invalid" in table and table.invalid.any():
        warn(
            f"{table.invalid.sum():,} trials had invalid input, and are undecided. "
            "Weights must be finite, and positive on every observed row and column; "
            "a certificate needs a noiseless matrix of exactly the given rank."
        )
    return table


def instance(
    size: int | Shape,
    rank: int,
    rate: float,
    trial: int = 0,
    *,
    exponent: float = 1.2,
    matrix: Plugin = "gaussian",
    sampler: Plugin = "with-replacement",
    seed: int = 0,
) -> tuple[np.ndarray, Sample]:
    """The matrix and the sample of one trial of `run`, as NumPy arrays.

    Example:
        >>> matrix, sample = jaxmc.sweeps.instance(20, 1, 0.5, trial=3)
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8)
        >>> bool(sample.observed.mean() == trials.revealed[3])
        True
    """
    plugins = {"matrix": matrix, "sampler": sampler}
    plugins |= {"weights": "uniform", "method": "certificate"}
    grid = make_grid(size, rank, rate, exponent, seed, **plugins)
    (point,) = grid.points()
    length = chunk_length(grid, point.shape, check_trials(grid, 1))
    with float64():
        batch = Batch(point, static_count("trial", trial, least=0), length)
        return jax.tree.map(lambda x: np.asarray(x)[0], instances(grid, batch)[1:])


def _coordinates(row: Row) -> tuple:
    return tuple(row[name] for name in TRIAL)


def _missing(
    grid: Grid, trials: int, lengths: dict[Shape, int], done: set[tuple]
) -> Iterator[Batch]:
    """The chunks that lack a trial, in an order that fills the grid evenly.

    Chunks are always whole and aligned, so a resumed trial is rounded the same way.
    """
    for first in range(trials):
        for point in grid.points():
            if first % (length := lengths[point.shape]) == 0:
                numbers = range(first, min(first + length, trials))
                wanted = itertools.product(grid.weights, numbers)
                if any((*point.shape, *point[1:], *x) not in done for x in wanted):
                    yield Batch(point, first, length)


def _gather(rows: list[Row], collect: Any, path: Path | None, bar: Any) -> None:
    """Add every process's rows until all are finished, with checkpoints on the way."""
    saved, due, finished = 0, 0.0, False
    store_error: OSError | ValueError | None = None
    try:
        while not finished:
            progress = collect()
            replies = exchange_or_raise(progress[:2], progress.error or store_error)
            for fresh, _ in replies:
                rows += fresh
                bar.update(len(fresh))
            finished = all(is_finished for _, is_finished in replies)
            if path is not None and len(rows) > saved and time.monotonic() > due:
                start = time.monotonic()
                try:
                    disk.store(path, pd.DataFrame(rows))
                    saved = len(rows)
                except (OSError, ValueError) as error:
                    store_error = error
                due = start + _CHECKPOINT_RATIO * (time.monotonic() - start)
    finally:
        if path is not None and len(rows) > saved:
            disk.store(path, pd.DataFrame(rows))
