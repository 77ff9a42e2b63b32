"""Writing files so that a failure leaves their earlier contents whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and move the draft over ``path`` on success."""
    with _naming(path), _draft_of(path) as draft:
        yield draft
        if draft != path:
            _finish(draft, path)
            draft.replace(path.resolve())


def replace_all(writers: Mapping[Path, Callable[[Path], object]]) -> None:
    """Have each function write a draft, and then replace all of the files or none."""
    with contextlib.ExitStack() as drafts, contextlib.ExitStack() as undoing:
        moves = {}
        for path, write in writers.items():
            draft = drafts.enter_context(_draft_of(path))
            # A pipe's reader may leave early, and the files are still wanted.
            with _naming(path), contextlib.suppress(BrokenPipeError):
                write(draft)
                if draft != path:
                    _finish(draft, path)
                    moves[path] = draft
        for path, draft in moves.items():
            target, earlier = path.resolve(), drafts.enter_context(_draft_of(path))
            with _naming(path):
                if target.exists():
                    _keep(target, earlier)
                    undoing.callback(earlier.replace, target)
                else:
                    undoing.callback(target.unlink, missing_ok=True)
                draft.replace(target)
        undoing.pop_all()


def check_writable(path: Path) -> None:
    """Try its draft, since permissions alone do not tell."""
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise ValueError(f"{path} must be a file in a folder that exists.")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only. Choose another name.")
    with _naming(path), _draft_of(path) as draft:
        if draft != path:
            draft.touch()


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    if path.exists() and not path.is_file():
        yield path  # a pipe or a device has no contents to keep
        return
    # Threads share a process id, and so do containers. With a draft for each writer,
    # the last rename leaves one writer's whole file, and needs no lock.
    draft = path.resolve().with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """An error of the system names the user's file, and not its draft or none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise OSError(f"{path} cannot be written: {error}") from None
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from None


def _finish(draft: Path, path: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, draft)


def _keep(path: Path, copy: Path) -> None:
    try:
        os.link(path, copy)
    except OSError:  # some file systems have no links
        shutil.copy2(path, copy)
