"""``jaxmc sweep``: recovery trials over a grid, or near the transition."""

import argparse
import functools
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from jaxmc._cli.interruption import leaving_threads
from jaxmc._files.streams import say
from jaxmc._host.atomic import replacing
from jaxmc._sweeps.builtin import BUILT_IN
from jaxmc._sweeps.parts import Plugin, Value

T = TypeVar("T")

_PLOTS = {
    "recovery": "recovery_curves",
    "phase": "phase_diagram",
    "error": "error_curves",
}
_DEFAULTS = {
    "method": "certificate",
    "weights": "empirical",
    "sampler": "with-replacement",
    "matrix": "gaussian",
}
# The summary has more columns, which would not fit a terminal.
_UNPRINTED = ["low", "high", "invalid", "margin", "steps"]


def add_to(commands: argparse._SubParsersAction) -> None:
    summary = "compare methods, weightings and samplers on random recovery trials"
    parser = commands.add_parser(
        "sweep", help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    add = parser.add_argument_group("the grid (lists are comma-separated)").add_argument
    add("--size", required=True, type=_list(_shape), help="such as 500 or 200x800")
    add("--ranks", required=True, type=_list(int), help="such as 5,25")
    add("--rates", required=True, type=_list(float), help="draws for each cell")
    add("--exponents", type=_list(float), default=[1.2], help="default: 1.2")
    for kind, default in _DEFAULTS.items():
        add(
            f"--{kind}",
            type=_list(str),
            default=[default],
            help=f"{'one' if kind == 'matrix' else 'any'} of "
            f"{', '.join(BUILT_IN[kind])} and FILE.py:FUNCTION (default: {default})",
        )
    add(
        "--parameter",
        type=_parameter,
        action="append",
        default=[],
        metavar="NAME=VALUES",
        help="one more axis, such as noise=0.01,0.1; may be repeated",
    )
    add = parser.add_argument
    add(
        "--trials",
        type=int,
        help="at each point (default: 40); with --precision, the most for each curve "
        "(default: 2000)",
    )
    add(
        "--precision",
        type=float,
        help="such as 0.03: run trials only near the 50%% point, between the least and "
        "the greatest rate, until it is known to ± that share",
    )
    add("--seed", type=int, default=0)
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="run again to resume, or to add trials",
    )
    add(
        "--plot",
        type=_list(_plot),
        default=[],
        help=f"any of {', '.join(_PLOTS)}: each is drawn to FOLDER/NAME.png",
    )
    add("--chunk", type=int, help="trials in one call (default: by size)")
    add("--workers", type=int, help="threads (default: one for each core)")
    add(
        "--dtype",
        choices=["float32", "float64"],
        help="the precision that certificates try first (default: float32 on a device "
        "whose float64 is slow)",
    )
    add("--quiet", action="store_true", help="show no progress bar or table")


def run(args: argparse.Namespace) -> None:
    from jaxmc import sweeps

    if args.plot:
        from jaxmc import plots  # first, in case matplotlib is missing
    parameters = dict(args.parameter)
    if len(parameters) < len(args.parameter):
        raise ValueError("A --parameter is given twice. Put its values in one list.")
    options = {name: getattr(args, name) for name in ("exponents", "seed", "chunk")}
    options |= {"parameters": parameters, "workers": args.workers, "dtype": args.dtype}
    options |= {"folder": args.output, "progress": not args.quiet}
    options |= {} if args.trials is None else {"trials": args.trials}
    read = functools.cache(runpy.run_path)
    for kind in _DEFAULTS:
        options[kind] = [_plugin(text, read) for text in getattr(args, kind)]
    grid = args.size, args.ranks, args.rates
    with leaving_threads(args.owns_process):
        if args.precision is None:
            trials = sweeps.run(*grid, **options)
            table = sweeps.summarize(trials).drop(columns=_UNPRINTED, errors="ignore")
        else:
            table, trials = sweeps.locate(*grid, precision=args.precision, **options)
    if not args.quiet:
        alike = [x for x in ("method", "sampler") if table[x].nunique() == 1]
        table = table.drop(columns=alike)
        text = table.to_string(index=False, float_format="{:.4g}".format, na_rep="")
        say(text, sys.stdout)
    for name in args.plot:
        with replacing(args.output / f"{name}.png") as draft:
            getattr(plots, _PLOTS[name])(trials).savefig(draft)


def _plugin(text: str, read: Callable[[str], dict[str, object]]) -> Plugin:
    """Return a built-in's name, or load the function that FILE.py:FUNCTION names."""
    path, colon, name = text.rpartition(":")
    if not colon:
        return text.lower()
    if not callable(function := read(path).get(name)):
        raise ValueError(f"{path} defines no function named {name}.")
    return {name: function}


def _list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse_all(text: str) -> list[T]:
        try:
            return [parse(x.strip()) for x in text.strip(", ").split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(f"cannot read {text!r}") from None

    return parse_all


def _shape(text: str) -> tuple[int, int]:
    rows, cross, cols = text.lower().replace("×", "x").partition("x")
    return int(rows), int(cols if cross else rows)


def _plot(text: str) -> str:
    if text.lower() not in _PLOTS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(_PLOTS)}")
    return text.lower()


def _parameter(text: str) -> tuple[str, Sequence[Value]]:
    name, _, values = text.partition("=")
    if not values.strip(", "):
        raise argparse.ArgumentTypeError(f"write NAME=VALUES, not {text!r}")
    for parse in (int, float):
        try:
            return name.strip(), _list(parse)(values)
        except argparse.ArgumentTypeError:
            continue
    return name.strip(), _list(str)(values)
