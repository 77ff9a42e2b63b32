"""``jaxmc sweep``: certified recovery trials over a grid."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxmc._cli.streams import say
from jaxmc._sweeps.builtin import BUILT_IN

# Each worker compiles its own programs and holds its own trials, which more cores repay
# only on long sweeps.
_MAX_DEFAULT_WORKERS = 8
# This catches a mistyped number before it starts that many threads.
_MAX_WORKERS = 256
_COLUMNS = ["trials", "recovered", "failed", "undecided", "revealed"]


def add_to(commands: Any) -> None:
    summary = "run recovery trials over a grid, each with a proved verdict"
    parser = commands.add_parser(
        "sweep", help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    add = parser.add_argument_group("the grid (lists are comma-separated)").add_argument
    add("--size", required=True, type=_list(_shape), help="such as 500 or 200x800")
    add("--ranks", required=True, type=_list(int), help="such as 5,25")
    add("--rates", required=True, type=_list(float), help="draws for each cell")
    add("--exponents", type=_list(float), default=[1.2], help="default: 1.2")
    add(
        "--weights",
        type=_list(str),
        default=["empirical"],
        help=f"any of {', '.join(BUILT_IN['weights'])} (default: empirical)",
    )
    add = parser.add_argument
    add("--trials", type=int, default=40, help="at each point (default: 40)")
    add("--method", choices=BUILT_IN["method"], default="certificate")
    add("--seed", type=int, default=0)
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="run again to resume, or to add trials",
    )
    add("--chunk", type=int, help="trials to vmap together (default: by size)")
    add("--workers", type=int, help="CPU devices (default: one a core, at most 8)")
    add("--quiet", action="store_true", help="show no progress bar or table")


def run(args: argparse.Namespace) -> None:
    from jaxmc import sweeps
    from jaxmc._sweeps.grid import POINT

    _use_cores(args.workers)
    options = ("exponents", "weights", "trials", "method", "seed", "chunk")
    trials = sweeps.run(
        args.size,
        args.ranks,
        args.rates,
        folder=args.output,
        progress=not args.quiet,
        **{name: getattr(args, name) for name in options},
    )
    if not args.quiet:
        table = sweeps.summarize(trials)[POINT + _COLUMNS]
        say(table.to_string(index=False, float_format="{:.3g}".format), sys.stdout)


def _use_cores(workers: int | None) -> None:
    """Whole trials side by side are faster than one trial spread over the cores."""
    if workers is None:
        workers = min(psutil.cpu_count() or 1, _MAX_DEFAULT_WORKERS)
    if not 1 <= workers <= _MAX_WORKERS:
        raise ValueError(
            f"--workers must be from 1 to {_MAX_WORKERS}, but is {workers}."
        )
    # A program that has already used JAX keeps the devices that it has.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", workers)


def _list(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_all(text: str) -> list[Any]:
        try:
            return [parse(x.strip().lower()) for x in text.strip(", ").split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(f"cannot read {text!r}") from None

    return parse_all


def _shape(text: str) -> tuple[int, int]:
    rows, cross, cols = text.replace("×", "x").partition("x")
    return int(rows), int(cols if cross else rows)
