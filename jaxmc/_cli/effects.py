"""``jaxmc effects``: the effect of a treatment, from a long table."""

import argparse
import importlib
import sys
from pathlib import Path

import pandas as pd

from jaxmc._cli import file_flags
from jaxmc._cli.interruption import ending_at_once
from jaxmc._files.grids import Dialect
from jaxmc._files.panels import read_long_table
from jaxmc._files.sheets import Sheet
from jaxmc._files.streams import say
from jaxmc._files.writing import Writer, check_format, check_outputs, write_all
from jaxmc._numerics.checks import static_count
from jaxmc._panels.api import FITS_PER, METHODS, effects
from jaxmc._panels.result import Effects

_COLUMNS = {
    "unit": "the column of units, by its name or its number from 1",
    "time": "the column of times: numbers or dates",
    "outcome": "the column of outcomes",
    "treated": "the column that is 1 while a unit is under treatment, and else 0",
}
_OPTIONS = "method", "per", "lam", "time_decay", "unit_decay", "placebos", "seed"
_PICTURES = ".png", ".pdf", ".svg", ".jpg", ".jpeg"


def add_to(commands: argparse._SubParsersAction) -> None:
    summary = "estimate the effect of a treatment on a panel, with its interval"
    parser = commands.add_parser(
        "effects", help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "file",
        type=Path,
        help="a line for each unit and time: delimited text, .xlsx or .parquet",
    )
    for name, meaning in _COLUMNS.items():
        add(f"--{name}", required=True, metavar="COLUMN", help=meaning)
    add(
        "--covariates",
        type=file_flags.names,
        action="extend",
        default=[],
        metavar="COLUMNS",
        help="columns of numbers that also move the outcome, such as price,income",
    )

    output = parser.add_argument_group("output")
    add = output.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the effects by time since treatment",
    )
    add(
        "--counterfactual",
        type=Path,
        metavar="FILE",
        help="the treated units' outcomes without it",
    )
    add(
        "--plot", type=Path, metavar="FILE", help=f"a figure, in {', '.join(_PICTURES)}"
    )
    file_flags.add_escape_flag(output)
    add("--quiet", action="store_true", help="show no progress bar or summary")

    add = parser.add_argument_group("fitting (what is not fixed is tuned)").add_argument
    add("--method", type=str.lower, choices=METHODS, help="default: blend")
    add("--per", type=str.lower, choices=FITS_PER, help="what gets a fit of its own")
    add("--lam", type=float, help="fix TROP's penalty; inf fits no low-rank part")
    add("--time-decay", type=float, help="fix how fast its weights fall in time")
    add("--unit-decay", type=float, help="and with the distance between units")
    add("--placebos", type=int, metavar="N", help="for the standard errors")
    add("--seed", type=int, help="draws the placebos")

    file_flags.add_flags(parser, "whether FILE has one").add_argument(
        "--missing",
        action="append",
        default=[],
        metavar="MARKER",
        help="a cell that marks a missing value, such as -999; repeat it for each",
    )


def run(args: argparse.Namespace) -> None:
    dialect = _checked_dialect(args)
    wanted = [getattr(args, name) for name in _COLUMNS] + args.covariates
    table = read_long_table(args.file, wanted, dialect)
    options = {name: x for name in _OPTIONS if (x := getattr(args, name)) is not None}
    options |= dict(zip(_COLUMNS, table.columns, strict=False))
    covariates = table.columns[len(_COLUMNS) :]
    with ending_at_once(args.owns_process):
        result = effects(
            table, covariates=covariates, progress=not args.quiet, **options
        )
    if not args.quiet:
        say(result, sys.stdout)
    tables = {args.output: result.by_time, args.counterfactual: result.cells}
    sheets = {path: _sheet(args, dialect, x) for path, x in tables.items() if path}
    plots = {args.plot: _plot(result, args.plot)} if args.plot else {}
    write_all(sheets, plots, args.escape_formulas)


def _checked_dialect(args: argparse.Namespace) -> Dialect:
    """Refuse what could not be written, before any file is read."""
    static_count("--skip-rows", args.skip_rows, least=0)
    dialect = file_flags.of_file(args, file_flags.of_all_files(args))
    paths = args.output, args.counterfactual, args.plot
    check_outputs([x for x in paths if x], [args.file])
    if args.quiet and not any(paths):
        raise ValueError("With --quiet and no output, there is no result. Give -o.")
    for path, sample in zip(paths, (0.0, "label"), strict=False):
        check_format(path, _sheet(args, dialect, pd.DataFrame({"x": [sample]})))
    if args.plot:
        importlib.import_module("jaxmc.plots")
        if args.plot.suffix.lower() not in _PICTURES:
            raise ValueError(f"The name of --plot must end in one of {_PICTURES}.")
    return dialect


def _sheet(args: argparse.Namespace, dialect: Dialect, table: pd.DataFrame) -> Sheet:
    header = [*(x or "index" for x in table.index.names), *table.columns]
    cells = table.reset_index(allow_duplicates=True)
    return Sheet(args.file, dialect, header, cells.set_axis(range(len(header)), axis=1))


def _plot(result: Effects, path: Path) -> Writer:
    from matplotlib.figure import Figure  # which, unlike pyplot, needs no display

    from jaxmc import plots

    figure = Figure((7, 6.4), layout="constrained")
    plots.effects(result, ax=figure.subplots(2, sharex=True))
    return lambda draft: figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)
