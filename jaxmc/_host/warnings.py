"""Warnings that point at the user's line, however deep they arise."""

import contextlib
import contextvars
import inspect
import os
import warnings
from collections.abc import Iterator

# A context manager that decorates a function puts a frame of contextlib before it.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__
_given: contextvars.ContextVar[set[str]] = contextvars.ContextVar("given")


def warn(message: str, kind: str | None = None) -> None:
    """Messages of one ``kind`` count as repeats, though their figures differ."""
    if (key := kind or message) in (given := _given.get(set())):
        return
    given.add(key)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


@contextlib.contextmanager
def warnings_once() -> Iterator[None]:
    """Inside it, a message that is repeated is given only the first time."""
    token = _given.set(_given.get(set()))
    try:
        yield
    finally:
        _given.reset(token)
