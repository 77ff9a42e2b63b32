"""Threads on the host: one for BLAS, and one for each core on parts of a product."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from jaxmc._host import limits

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

# The multiplications that are worth a thread. Fewer take no longer than waking it.
_MIN_WORK = 2**22
# The limit holds for the whole process, so the first caller sets it and the last lifts
# it. One that restored what it had found might restore another's limit.
_lock, _limit, _callers = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Hold BLAS to one thread. More gain nothing on thin matrices, and take cores."""
    global _callers
    with _lock:
        if not _callers:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _limit.close()


def count_for(work: int) -> int:
    """Return the number of threads among which to share so many multiplications."""
    return 1 if work < 2 * _MIN_WORK else min(work // _MIN_WORK, _cores())


def in_parallel(task: Callable[[int], None], count: int) -> None:
    """Call ``task`` with each number below ``count``, all at the same time."""
    # Each thread has its own handling of inf and NaN.
    handling = np.geterr()

    def as_caller(k: int) -> None:
        with np.errstate(**handling):
            task(k)

    others = _pool(os.getpid()).map(as_caller, range(1, count))
    task(0)
    list(others)


_cores = functools.cache(limits.cores)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's threads. A forked one would wait for its parent's."""
    return ThreadPoolExecutor(_cores())


# Finding the libraries takes longer than a small table's draw.
@functools.cache
def _controller() -> "ThreadpoolController":
    # Only loaded libraries are found, and JAX loads scipy's at its first factorisation.
    # Both imports are here so that the core needs neither.
    import scipy.linalg  # noqa: F401
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
