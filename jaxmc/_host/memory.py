"""Refusing, before it starts, a job that cannot fit in memory."""

from typing import Any

import psutil


def capacity(device: Any = None) -> int:
    """The bytes of an accelerator's memory, or else of the host's."""
    stats = None if device is None else device.memory_stats()
    return int((stats or {}).get("bytes_limit", psutil.virtual_memory().total))


def require(size: float, job: str, remedy: str, device: Any = None) -> None:
    if size > (limit := capacity(device)):
        raise MemoryError(
            f"{job} needs about {size / 2**30:,.0f} GiB of memory, but there are "
            f"{limit / 2**30:,.0f} GiB. {remedy}"
        )
