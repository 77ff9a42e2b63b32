"""The flags of ``jaxmc complete``."""

import argparse
from pathlib import Path
from typing import Any

from jaxmc._cli import complete, file_flags
from jaxmc._files.entries import PROPENSITY
from jaxmc._methods.options import DEFAULT_TOL
from jaxmc._tables.columns import NUMBER, ROLES
from jaxmc._tables.ranges import Range
from jaxmc._tables.table import REAL


def add_to(commands: Any) -> None:
    summary = "fill the holes of a table, or fit a list of entries and predict pairs"
    parser = commands.add_parser(
        "complete", help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=complete.run)
    add = parser.add_argument
    add(
        "file",
        type=Path,
        nargs="?",
        help="delimited text, .xlsx, .parquet, .npy or .mtx; perhaps in .gz, "
        ".bz2, .xz or .zip",
    )
    add(
        "--entries",
        type=_entry_names,
        metavar="ROW,COLUMN,VALUE",
        help="the file has one entry a line: give names in the header or, without "
        "one, column numbers from 1",
    )
    add("--predict", type=Path, metavar="FILE", help="pairs, in the same columns")
    add("--model", type=Path, metavar="FILE", help="use a saved model, with no refit")
    add(
        "--replace-rows",
        action="store_true",
        help="with --model, a known row's new entries replace all of its old ones",
    )

    add = parser.add_argument_group(
        "columns (what is not said is guessed)"
    ).add_argument
    add(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="[NAME=]KIND",
        help="what a column of the table or of the features is: number, real (a number "
        "without bounds), LOW,HIGH, category, label or time; repeat it for each; "
        "without a name, it holds for all numbers",
    )
    add(
        "--labels",
        type=file_flags.names,
        default=[],
        metavar="COLUMNS",
        help="short for --column NAME=label, for each of these",
    )
    add(
        "--categories",
        type=file_flags.names,
        default=[],
        metavar="COLUMNS",
        help="likewise for categories; with features, it names columns of those; "
        "'none' keeps a table's text from informing its numbers",
    )
    add(
        "--bounds",
        type=_bounds,
        action="append",
        default=[],
        metavar="[NAME=]LOW,HIGH",
        help="keep estimates within these (either end may be empty), or 'none'; repeat "
        "it for each column that has its own",
    )
    add(
        "--missing",
        action="append",
        default=[],
        metavar="MARKER",
        help="a cell that marks a hole, such as -999 or ?, or age=99 for one column; "
        "repeat it for each",
    )

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--save", type=Path, metavar="FILE", help="save the model")
    add(
        "--save-rows",
        action="store_true",
        help="also save a table's rows, which --predict needs; their values can be "
        "worked out from the file",
    )
    add("--interval", type=float, metavar="LEVEL", help="add intervals, such as 0.9")
    add(
        "--noiseless", action="store_true", help="make them for the value without noise"
    )
    add("--status", action="store_true", help="add observed, filled or undetermined")
    add(
        "--min-count",
        type=int,
        default=0,
        metavar="N",
        help="leave undetermined cells empty, and rows and columns with fewer entries",
    )
    add(
        "--draws",
        type=int,
        metavar="N",
        help="also write N random completions beside -o, for multiple imputation",
    )
    add(
        "--discrete",
        action="store_true",
        default=None,
        help="give binary and whole-number columns such values, and fill categories",
    )
    file_flags.add_escape_flag(output)
    add("--quiet", action="store_true", help="show no progress bar or report")

    add = parser.add_argument_group("fitting (what is not fixed is tuned)").add_argument
    add(
        "--method",
        type=str.lower,
        choices=["auto", "gaussian", "weighted", "pattern"],
        help="the covariance of a table's columns; or a nuclear norm, with one weight "
        "for each row and column, or with the whole sampling pattern",
    )
    add(
        "--loss",
        type=str.lower,
        choices=["squared", "huber", "logistic", "poisson"],
        help="huber for outliers, logistic for values in [0, 1], poisson for counts",
    )
    add(
        "--ordered",
        type=str.lower,
        choices=["rows", "columns"],
        help="neighbours along that side are alike, as in time",
    )
    add(
        "--season",
        type=_seasons,
        metavar="STEPS",
        help="with --ordered, after how many steps the series repeat, such as 24,168, "
        "or 'none'; by default that is found",
    )
    add(
        "--cell-weights",
        type=_cell_weights,
        metavar="propensity|COLUMN",
        help="weight each value by the inverse of its estimated chance of being "
        "observed, or by a column of the entries (a name, or a number from 1)",
    )
    add("--scale", action=argparse.BooleanOptionalAction, help="standardise columns")
    add("--lam", type=float, help="fix lambda")
    add("--mix", type=float, help="fix the mix: 0 is no weighting, 1 fully empirical")
    add(
        "--offsets",
        type=_penalties,
        metavar="PENALTY[,PENALTY]",
        help="fix the penalties of row and column offsets; 'none' fits none",
    )
    add("--validation", type=Path, metavar="FILE", help="entries to tune on")
    add("--folds", type=int, metavar="K", help="tune by K-fold cross-validation")
    add("--max-rank", type=int, help="the most that the rank may grow to")
    add("--tol", type=float, help=f"the duality gap (default: {DEFAULT_TOL:g})")
    add("--seed", type=int, help="draws the held-out entries, and --draws")

    add = parser.add_argument_group("side information").add_argument
    add(
        "--row-features",
        type=Path,
        metavar="FILE",
        help="a line for each row id, with numbers, categories or a|b tags; with "
        "--model, it describes the new rows",
    )
    add("--col-features", type=Path, metavar="FILE", help="the same for column ids")

    of_header = (
        "whether FILE has one and, with --entries, the files of pairs and of validation"
    )
    add = file_flags.add_flags(parser, of_header).add_argument
    add("--no-totals", action="store_true", help="a row of sums is data too")


def _seasons(text: str) -> list[float] | None:
    if text.lower() in ("auto", "none"):
        return None if text.lower() == "auto" else []
    try:
        return [float(x) for x in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("give numbers of steps, or none") from None


def _entry_names(text: str) -> list[str]:
    names = file_flags.names(text)
    if len(names) not in (2, 3) or len(set(names)) != len(names):
        raise argparse.ArgumentTypeError("give three columns, such as user,item,rating")
    return names


def _cell_weights(text: str) -> str:
    name = text.strip()
    return PROPENSITY if name.lower() == PROPENSITY else name


def _penalties(text: str) -> bool | float | tuple[float, ...]:
    if text.lower() == "none":
        return False
    try:
        return tuple(map(float, text.split(","))) if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give one or two numbers, or none") from None


def _column(text: str) -> tuple[str | None, str | Range]:
    """Return the column's name, if one is given, and its role or its range."""
    name, _, kind = (x.strip() for x in text.rpartition("="))
    if kind.lower() in ((*ROLES, REAL) if name else (NUMBER, REAL)):
        return name or None, kind.lower()
    if "," in kind:
        return _bounds(text)
    raise argparse.ArgumentTypeError(
        "give number, real or LOW,HIGH; or NAME= before one of those, or before "
        "category, label or time"
    )


def _bounds(text: str) -> tuple[str | None, str | Range]:
    """Return the column's name, if one is given, and its range."""
    column, _, ends = (x.strip() for x in text.rpartition("="))
    name = column or None
    if ends.lower() == "none":
        return name, (None, None)
    if ends.lower() == "auto" and name is None:
        return None, "auto"
    try:
        low, high = (float(end) if end.strip() else None for end in ends.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            "give LOW,HIGH or NAME=LOW,HIGH, such as 1,5 or age=0,"
        ) from None
    return name, (low, high)
