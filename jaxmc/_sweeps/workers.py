"""Threads that each take the next job when they are free.

On a CPU they share one device, and so one compilation of each program.
"""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax

from jaxmc._numerics.arrays import float64


class Collected(NamedTuple):
    """The rows since the last call, whether all workers have ended, and any error."""

    rows: list[Any]
    finished: bool
    error: BaseException | None


@contextlib.contextmanager
def working(
    jobs: Iterator[Any], work: Callable[[Any], Iterator[list[Any]]], count: int
) -> Iterator[Callable[[float], Collected]]:
    """Start the jobs. Yields a function that waits some seconds for their rows."""
    done: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    lock, stop, devices = threading.Lock(), threading.Event(), jax.local_devices()
    devices = devices[:1] if devices[0].platform == "cpu" else devices

    def next_job() -> Any:
        with lock:
            return None if stop.is_set() else next(jobs, None)

    def serve(device: Any) -> None:
        with float64(), jax.default_device(device):
            for job in iter(next_job, None):
                for rows in work(job):
                    done.put(rows)
                    if stop.is_set():
                        return

    def collect(seconds: float) -> Collected:
        ended, running = futures.wait(workers, seconds, futures.FIRST_EXCEPTION)
        rows = [row for _ in range(done.qsize()) for row in done.get()]
        error = next(filter(None, (worker.exception() for worker in ended)), None)
        return Collected(rows, not running, error)

    with futures.ThreadPoolExecutor(count) as pool:
        places = itertools.islice(itertools.cycle(devices), count)
        workers = [pool.submit(serve, device) for device in places]
        try:
            yield collect
        finally:
            stop.set()
