"""Running batches on every worker and host, with progress and checkpoints."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import jax
import pandas as pd
from jax.typing import DTypeLike

from jaxmc._host.processes import exchange_or_raise
from jaxmc._host.progress import progress_bar
from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._sweeps import folder as disk
from jaxmc._sweeps.batch import Batch, Row, run_batch
from jaxmc._sweeps.grid import Grid, Rival, Setting, check_size, coordinates
from jaxmc._sweeps.precision import starts_in_float32
from jaxmc._sweeps.results import tidy
from jaxmc._sweeps.sizing import Chunk, count_workers, plan_chunk
from jaxmc._sweeps.traces import limit_traces
from jaxmc._sweeps.workers import Collected, working

# Between collections of results, before the first and after it. A shorter wait reports
# sooner, and makes the processes of a job synchronise more often.
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.02, 0.5
# Checkpoints take one part in this many of the time. With more, a kill loses more.
_CHECKPOINT_RATIO = 100


class Execution(NamedTuple):
    """The arguments of a sweep that change none of its instances."""

    folder: str | os.PathLike[str] | None
    chunk: int | None
    workers: int | None
    progress: bool
    dtype: DTypeLike | None


class Runner(contextlib.ExitStack):
    """Holds a sweep's rows, by their coordinates. On exit, all of them are stored."""

    def __init__(
        self, grid: Grid, total: int, execution: Execution, *, is_adaptive: bool
    ) -> None:
        super().__init__()
        folder, chunk, workers, progress, dtype = execution
        self.grid, self._workers = grid, count_workers(grid, workers)
        self._is_float32 = starts_in_float32(dtype)
        others = sorted(grid.method.keys() - {"certificate"})
        if self._is_float32 and dtype is not None and others:
            warn(
                f"dtype applies to the method certificate, so {', '.join(others)} "
                "will be given float64. A function of your own can convert its input."
            )
        self._settings = grid.describe(is_adaptive)
        chunks = [plan_chunk(grid, x, chunk, self._workers) for x in grid.shapes]
        check_size(grid, total)
        is_first = jax.process_index() == 0
        self.path = Path(folder) if folder is not None and is_first else None
        stored, error = [], None
        try:
            if self.path is not None:
                stored = disk.claim(self.path, self._settings).to_dict("records")
        except (ValueError, OSError) as refusal:
            error = refusal
        # All processes must cut the trials into the same batches.
        message = [stored, chunks, self._workers * jax.process_count()]
        rows, chunks, self.all_workers = exchange_or_raise(message, error)[0]
        self._chunks = dict(zip(grid.shapes, map(Chunk._make, chunks), strict=True))
        self._columns = grid.columns()
        self.rows: dict[tuple, Row] = {self._place(row): row for row in rows}
        self._saved, self._due = len(self.rows), 0.0
        self._shows_progress = progress and is_first
        self._total = None if is_adaptive else total

    def __enter__(self) -> Self:
        self.enter_context(one_thread())
        initial = min(len(self.rows), self._total or len(self.rows))
        style = {"total": self._total, "unit": " trials", "smoothing": 0}
        bar = progress_bar(self._shows_progress, initial=initial, **style)
        self._progress = self.enter_context(bar)
        self.callback(self._store)
        return self

    def batches(
        self, setting: Setting, rivals: list[Rival], rates: list[float], trials: range
    ) -> Iterator[Batch]:
        """Split the trials into batches, short enough that every worker gets one."""
        chunk, total = self._chunks[setting.shape], self.grid.curves() * len(trials)
        step = min(chunk.length, -(-total // (len(rivals) * self.all_workers)))
        for first in range(0, len(trials), step):
            yield Batch(setting, rivals, rates, trials[first : first + step], chunk)

    def run(self, batches: Iterable[Batch]) -> None:
        """Add the rows of these batches that are missing."""
        limit_traces()
        stored = set(self.rows)

        def unfinished(batch: Batch) -> Batch:
            places = list(itertools.product(batch.rates, batch.trials))
            rivals = [
                rival
                for rival in batch.rivals
                if any(
                    coordinates(batch.setting, rival, *x) not in stored for x in places
                )
            ]
            return batch._replace(rivals=rivals)

        missing = (batch for batch in map(unfinished, batches) if batch.rivals)
        jobs = itertools.islice(missing, jax.process_index(), None, jax.process_count())

        def work(batch: Batch, device: jax.Device) -> Iterator[list[Row]]:
            return run_batch(self.grid, batch, device if self._is_float32 else None)

        with working(jobs, work, self._workers) as collect:
            try:
                self._gather(collect)
            finally:
                self._add(collect(0).results)  # those that came just before Ctrl-C

    def table(self, rows: Iterable[Row]) -> pd.DataFrame:
        table = tidy(pd.DataFrame(list(rows)), self._settings)
        if "invalid" in table and table.invalid.any():
            warn(
                f"{table.invalid.sum():,} trials had invalid input, and are undecided. "
                "Weights must be finite, and positive on every observed row and "
                "column; a certificate needs a noiseless matrix of exactly the given "
                "rank."
            )
        return table

    def _gather(self, collect: Callable[[float], Collected[Row]]) -> None:
        """Add every process's rows as they come, and store them from time to time."""
        before, finished, store_error = len(self.rows), False, None
        while not finished:
            is_first = len(self.rows) == before
            news = collect(_FIRST_POLL_SECONDS if is_first else _POLL_SECONDS)
            self._add(news.results)  # before an error is raised, so that they are kept
            replies = exchange_or_raise(news[:2], news.error or store_error)
            for rows, _ in replies:
                self._add(rows)
            finished = all(is_finished for _, is_finished in replies)
            try:
                if time.monotonic() > self._due:
                    self._store()
            except (OSError, ValueError) as error:
                store_error = error

    def _place(self, row: Row) -> tuple:
        return tuple(map(row.__getitem__, self._columns))

    def _add(self, rows: list[Row]) -> None:
        before = len(self.rows)
        for row in rows:
            self.rows.setdefault(self._place(row), row)
        self._progress.update(len(self.rows) - before)

    def _store(self) -> None:
        if self.path is not None and len(self.rows) > self._saved:
            start = time.monotonic()
            fresh = list(itertools.islice(self.rows.values(), self._saved, None))
            disk.store(self.path, pd.DataFrame(fresh), self._settings)
            self._saved = len(self.rows)
            self._due = start + _CHECKPOINT_RATIO * (time.monotonic() - start)
