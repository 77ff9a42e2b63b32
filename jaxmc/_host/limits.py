"""The cores and the memory that this process may use, of those that its host has."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def cores(root: Path = Path("/")) -> int:
    """Count the cores within the process's affinity and its control groups' quotas."""
    if sys.platform == "linux":
        allowed = len(os.sched_getaffinity(0))
    elif sys.platform == "win32":
        allowed = len(psutil.Process().cpu_affinity())
    else:
        allowed = os.cpu_count() or 1
    quotas = [
        _numbers(group / "cpu.max")
        + _numbers(group / "cpu.cfs_quota_us")
        + _numbers(group / "cpu.cfs_period_us")
        for group in _control_groups(root, "cpu")
    ]
    # Where there is no quota, only the period is a number.
    return min([allowed, *(math.ceil(x[0] / x[1]) for x in quotas if len(x) == 2)])


def host_memory(root: Path = Path("/")) -> int:
    """Count the bytes within the control groups' limits and those of ``ulimit``."""
    limits = [psutil.virtual_memory().total]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max")
        limits += _numbers(group / "memory.limit_in_bytes")
    if sys.platform == "linux":
        process = psutil.Process()
        for kind, counted in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                # These count addresses, of which libraries reserve more than they use.
                used = process.memory_info()
                limits.append(limit - max(getattr(used, counted) - used.rss, 0))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of the process's control group and its parents, on Linux."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one tree, whose line names no controller.
        if not controllers or controller in controllers.split(","):
            tree, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            yield from (tree / x for x in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Read a file's limits, without the "max" or -1 that stands for none."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if os.access(path, os.R_OK) else ""
