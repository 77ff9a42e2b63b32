"""Refusing, before it starts, a job that cannot fit in memory."""

from typing import TYPE_CHECKING

from jaxmc._host.limits import host_memory

if TYPE_CHECKING:
    from jax import Device


def capacity(device: "Device | None" = None) -> int:
    """The bytes of an accelerator's memory, or else those that the process may use."""
    stats = None if device is None else device.memory_stats()
    return int((stats or {}).get("bytes_limit") or host_memory())


def require(size: float, job: str, remedy: str, device: "Device | None" = None) -> None:
    if size > (limit := capacity(device)):
        raise MemoryError(
            f"{job} needs about {size / 2**30:,.1f} GiB of memory, but this process "
            f"may use {limit / 2**30:,.1f} GiB. {remedy}"
        )
