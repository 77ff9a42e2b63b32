"""The ``jaxmc`` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from jaxmc._cli import complete_flags, sweep


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See {self.prog} --help.")
        sys.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jaxmc", description="Certified low-rank matrix completion.")
    parser.add_argument("--version", action="version", version=version("jaxmc"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    complete_flags.add_to(commands)
    sweep.add_to(commands)
    args = parser.parse_args(argv)
    # Piped results are the same bytes as files, whatever the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("default", RuntimeWarning)
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            args.run(args)
        except (ValueError, OSError, MemoryError, ImportError) as error:
            _say("error", error)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


def _say(kind: str, message: object) -> None:
    print(f"jaxmc: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
