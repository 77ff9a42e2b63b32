"""One BLAS thread. More gain nothing on thin matrices, and take XLA's cores."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with _controller().limit(limits=1, user_api="blas"):
        yield


# Finding the libraries takes longer than a small table's draw.
@functools.cache
def _controller() -> Any:
    # Only loaded libraries are found, and JAX loads scipy's at its first factorisation.
    # Both imports are here so that the core needs neither.
    import scipy.linalg  # noqa: F401
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
