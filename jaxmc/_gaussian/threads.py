"""One BLAS thread. The matrices here are small, so more would wait for each other."""

import contextlib
import functools
from collections.abc import Iterator

import threadpoolctl

# Finding the libraries takes longer than a small table's draw.
_controller = functools.cache(threadpoolctl.ThreadpoolController)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with _controller().limit(limits=1, user_api="blas"):
        yield
