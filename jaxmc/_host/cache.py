"""Keeping compiled programs on disk, for later processes."""

import atexit
import contextlib
import os
import platform
import sys
import time
import warnings
from pathlib import Path

import platformdirs

# A solver takes about 1 MB for each shape. A larger cache spares more compilations.
MAX_BYTES = 2**29
# JAX never replaces a damaged entry, so all entries expire. A shorter life would mend
# them sooner, and compile the sound ones more often.
_MAX_AGE_SECONDS = 30 * 24 * 3600


def enable_compilation_cache(
    folder: str | os.PathLike[str] | None = None, *, max_bytes: int = MAX_BYTES
) -> Path | None:
    """Keep what JAX compiles on disk, so that later processes need not compile it.

    It holds for all of the process's JAX programs. Entries that are damaged, or that
    cannot be written, cost only time. JAX runs what it finds there, so choose a folder
    that others cannot write to.

    Args:
        folder: By default, jaxmc's folder in the user's cache folder.
        max_bytes: Now and when the process ends, the oldest entries are removed until
            the rest are within this size.

    Returns:
        The folder, or None if it cannot be made.

    Example:
        >>> jaxmc.enable_compilation_cache()  # doctest: +SKIP
        PosixPath('/home/me/.cache/jaxmc')
    """
    root = platformdirs.user_cache_path("jaxmc") if folder is None else Path(folder)
    root = root.expanduser()
    # Code is compiled for one processor, and a home folder may serve several machines.
    own = root.absolute() / f"compiled-{platform.node()}"
    try:
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    _prune(own.parent, max_bytes)
    atexit.register(_prune, own.parent, max_bytes)
    warnings.filterwarnings("ignore", "Error .*ing persistent compilation cache entry")
    _configure(compilation_cache_dir=str(own), persistent_cache_min_compile_time_secs=0)
    return root


def _configure(**settings: object) -> None:
    """Without importing JAX, which a run that compiles nothing need not wait for."""
    if (jax := sys.modules.get("jax")) is None:
        os.environ.update({f"JAX_{k.upper()}": str(x) for k, x in settings.items()})
        return
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    for name, value in settings.items():
        jax.config.update(f"jax_{name}", value)
    reset_cache()


def _prune(root: Path, max_bytes: int) -> None:
    entries = []
    for path in root.glob("compiled-*/*-cache"):
        with contextlib.suppress(OSError):  # another process may be pruning too
            entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    total, expiry = 0, time.time() - _MAX_AGE_SECONDS
    for written, size, path in sorted(entries, reverse=True):
        if (total := total + size) > max_bytes or written < expiry:
            with contextlib.suppress(OSError):
                path.unlink()
