"""Standard output and error, whose reader may leave before the end, as `head` does."""

import contextlib
import os
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def writing_to(stream: TextIO) -> Iterator[TextIO]:
    """Yield the stream. If its reader has left, drop the rest and raise no error."""
    try:
        yield stream
        stream.flush()
    except BrokenPipeError:
        # Python flushes the stream again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: object, stream: TextIO | None, end: str = "\n") -> None:
    """Print to a stream, unless it is None, as one that was never open is."""
    if stream is not None:
        with writing_to(stream):
            print(text, file=stream, end=end)
