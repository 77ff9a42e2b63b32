"""One thread for each local device, each taking the next job when it is free."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax
from threadpoolctl import threadpool_limits

from jaxmc._numerics.arrays import float64


class Collected(NamedTuple):
    """The rows since the last call, whether all workers have ended, and any error."""

    rows: list[Any]
    finished: bool
    error: BaseException | None


@contextlib.contextmanager
def working(
    jobs: Iterator[Any], work: Callable[[Any], list[Any]]
) -> Iterator[Callable[[float], Collected]]:
    """Start the jobs. Yields a function that waits some seconds for their rows."""
    done: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    lock, stop, devices = threading.Lock(), threading.Event(), jax.local_devices()

    def serve(device: Any) -> None:
        with float64(), jax.default_device(device):
            while not stop.is_set():
                with lock:
                    job = next(jobs, None)
                if job is None:
                    return
                done.put(work(job))

    def collect(seconds: float) -> Collected:
        ended, running = futures.wait(workers, seconds, futures.FIRST_EXCEPTION)
        rows = [row for _ in range(done.qsize()) for row in done.get()]
        error = next(filter(None, (worker.exception() for worker in ended)), None)
        return Collected(rows, not running, error)

    # BLAS threads that wait for work would take the cores from XLA's.
    with threadpool_limits(1, "blas"), futures.ThreadPoolExecutor(len(devices)) as pool:
        workers = [pool.submit(serve, device) for device in devices]
        try:
            yield collect
        finally:
            stop.set()
