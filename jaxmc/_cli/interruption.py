"""Ctrl-C during compiled code, which Python would notice only when that returns."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

INTERRUPTED = 128 + signal.SIGINT


@contextlib.contextmanager
def leaving_threads(is_wanted: bool) -> Iterator[None]:
    """Let Ctrl-C clean up, and then end the process without waiting for its threads."""
    try:
        yield
    except KeyboardInterrupt:
        if is_wanted:
            os._exit(INTERRUPTED)
        raise


@contextlib.contextmanager
def ending_at_once(is_wanted: bool) -> Iterator[None]:
    """Let Ctrl-C end the process with no cleaning up. Write no file inside this."""
    if not is_wanted or threading.current_thread() is not threading.main_thread():
        yield
        return
    # Python's low-level handler writes each signal's number to this pair of sockets.
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        while received := reader.recv(1):
            if received[0] == signal.SIGINT:
                os._exit(INTERRUPTED)

    watcher = threading.Thread(target=watch, daemon=True)
    earlier = signal.set_wakeup_fd(writer.fileno())
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        writer.close()
        watcher.join()
        reader.close()
