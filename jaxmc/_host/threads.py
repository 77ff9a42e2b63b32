"""One BLAS thread. More gain nothing on thin matrices, and take XLA's cores."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

# The limit holds for the whole process, so the first caller sets it and the last lifts
# it. One that restored what it had found might restore another's limit.
_lock, _limit, _callers = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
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


# Finding the libraries takes longer than a small table's draw.
@functools.cache
def _controller() -> "ThreadpoolController":
    # Only loaded libraries are found, and JAX loads scipy's at its first factorisation.
    # Both imports are here so that the core needs neither.
    import scipy.linalg  # noqa: F401
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
