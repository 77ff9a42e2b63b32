"""The ``jaxmc`` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from jaxmc._cli.interruption import INTERRUPTED
from jaxmc._files.streams import say
from jaxmc._host.cache import enable_compilation_cache


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See {self.prog} --help.")
        sys.exit(2)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        say("", sys.stdout, end="")  # flushes the help, before Python does so unguarded
        super().exit(status, message)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(_parse(argv))
    except KeyboardInterrupt:
        return INTERRUPTED


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    from jaxmc._cli import complete_flags  # here, so that Ctrl-C is caught as it loads

    parser = _Parser(prog="jaxmc", description="Certified low-rank matrix completion.")
    parser.add_argument("--version", action="version", version=version("jaxmc"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    complete_flags.add_to(commands)
    if list(sys.argv[1:] if argv is None else argv)[:1] != ["complete"]:
        from jaxmc._cli import effects, sweep  # here, since they load JAX

        effects.add_to(commands)
        sweep.add_to(commands)
    for command in commands.choices.values():
        command.add_argument(
            "--no-cache", action="store_true", help="keep no compiled code on disk"
        )
    # With arguments of its own, another program has called us, and must outlive us.
    parser.set_defaults(owns_process=argv is None)
    return parser.parse_args(argv)


def _run(args: argparse.Namespace) -> int:
    # Piped results are the same bytes as files, whatever the locale and the system.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    with warnings.catch_warnings():
        warnings.simplefilter("default", RuntimeWarning)
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        # A cache that the user has set up for JAX is left as it is.
        if not (args.no_cache or os.environ.get("JAX_COMPILATION_CACHE_DIR")):
            enable_compilation_cache()
        try:
            args.run(args)
        except (ValueError, OSError, MemoryError, ImportError) as error:
            _say("error", error)
            return 1
    return 0


def _say(kind: str, message: object) -> None:
    say(f"jaxmc: {kind}: {' '.join(str(message).split())}", sys.stderr)
