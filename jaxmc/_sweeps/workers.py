"""Threads that each take the next job when they are free.

On a CPU they share one device, and so one compilation of each program.
"""

import atexit
import contextlib
import contextvars
import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Generic, NamedTuple, TypeVar

import jax

from jaxmc._host.threads import one_thread
from jaxmc._numerics import xla
from jaxmc._numerics.arrays import float64
from jaxmc._numerics.settings import core_settings
from jaxmc._sweeps.precision import float64_device

Job = TypeVar("Job")
T = TypeVar("T")

_stop: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("stop")
# The workers that Ctrl-C has left inside a call, which nothing can interrupt.
_abandoned: set[threading.Thread] = set()
# How long a script that Ctrl-C has ended waits for them. A longer wait outlasts more
# compilations, and keeps the user waiting for a long solve.
_EXIT_SECONDS = 5


class Collected(NamedTuple, Generic[T]):
    """The results since the last call, whether all workers have ended, and an error."""

    results: list[T]
    finished: bool
    error: BaseException | None


class _Stopped(BaseException):
    """Ends a worker. It is no `Exception`, which would count as a plug-in's fault."""


def check_stop() -> None:
    """End this worker's job, if its sweep has ended."""
    if (stop := _stop.get(None)) is not None and stop.is_set():
        raise _Stopped


@contextlib.contextmanager
def working(
    jobs: Iterator[Job],
    work: Callable[[Job, jax.Device], Iterable[list[T]]],
    count: int,
) -> Iterator[Callable[[float | None], Collected[T]]]:
    """Start the jobs. Yields a function that waits some seconds for their results.

    A job is given its worker's device. It runs in float64, on a device that has it,
    and under none of the JAX settings of the calling thread, such as its mesh.
    """
    _join_abandoned()
    done: queue.SimpleQueue[list[T]] = queue.SimpleQueue()
    lock, stop, devices = threading.Lock(), threading.Event(), xla.default_devices()
    devices = devices[:1] if devices[0].platform == "cpu" else devices

    def next_job() -> Job | None:
        check_stop()
        with lock:
            return next(jobs, None)

    @core_settings
    def serve(device: jax.Device, ending: futures.Future[None]) -> None:
        _stop.set(stop)
        try:
            with one_thread(), float64(), jax.default_device(float64_device(device)):
                for job in iter(next_job, None):
                    for results in work(job, device):
                        done.put(results)
            ending.set_result(None)
        except BaseException as error:
            ending.set_exception(error)

    def collect(seconds: float | None) -> Collected[T]:
        ended, running = futures.wait(endings, seconds, futures.FIRST_EXCEPTION)
        results = [x for _ in range(done.qsize()) for x in done.get()]
        error = next(filter(None, (ending.exception() for ending in ended)), None)
        return Collected(results, not running, error)

    endings: list[futures.Future[None]] = [futures.Future() for _ in range(count)]
    # A pool's threads would hold the process open after Ctrl-C.
    threads = [
        threading.Thread(target=serve, args=args, daemon=True)
        for args in zip(itertools.cycle(devices), endings)
    ]
    is_interrupted = False
    try:
        for thread in threads:
            thread.start()
        yield collect
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        stop.set()
        _abandoned.update(filter(threading.Thread.is_alive, threads))
        if not is_interrupted:
            _join_abandoned()


def _join_abandoned() -> None:
    for thread in _abandoned.copy():
        check_stop()  # a worker that runs a sweep of its own may be among them
        thread.join()
        _abandoned.discard(thread)


@atexit.register
def _join_at_exit() -> None:
    """Wait for the workers, but only briefly if Ctrl-C has ended the program.

    A normal exit unloads XLA, which must be idle by then. Ctrl-C's does not, but a
    worker that returns to Python while it shuts down makes the process abort.
    """
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        _join_abandoned()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in _abandoned.copy():
        thread.join(max(deadline - time.monotonic(), 0))
