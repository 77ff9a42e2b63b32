"""``jaxmc complete``: fit a file of entries, and predict a file of pairs."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._atomic import replacing
from jaxmc._cli.reading import Dialect, Table, ids, numbers, read_table
from jaxmc._model.fitting import fit_entries


def add_to(commands: Any) -> None:
    summary = "fit a list of entries, such as ratings, and predict other pairs"
    parser = commands.add_parser(
        "complete", help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("file", type=Path, help="a delimited text file with one entry a line")
    add(
        "--entries",
        required=True,
        type=_three_names,
        metavar="ROW,COLUMN,VALUE",
        help="names in the header or, without one, column numbers from 1",
    )
    add("--predict", type=Path, metavar="FILE", help="pairs, in the same columns")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--quiet", action="store_true", help="show no progress bar or report")

    add = parser.add_argument_group("fitting (what is not fixed is tuned)").add_argument
    add("--lam", type=float, help="fix lambda")
    add("--mix", type=float, help="fix the mix: 0 is no weighting, 1 fully empirical")
    add(
        "--offsets",
        type=_penalties,
        default=True,
        metavar="PENALTY[,PENALTY]",
        help="fix the penalties of row and column offsets; 'none' fits none",
    )
    add("--validation", type=Path, metavar="FILE", help="entries to tune on")
    add("--folds", type=int, metavar="K", help="tune by K-fold cross-validation")
    add(
        "--bounds",
        type=_bounds,
        default="auto",
        metavar="LOW,HIGH",
        help="clip predictions (either may be empty), or 'none'; by default ratings "
        "stay within their range",
    )
    add("--max-rank", type=int, help="default: 508")
    add("--tol", type=float, default=1e-4, help="the duality gap (default: 1e-4)")
    add("--seed", type=int, default=0, help="draws the held-out entries")

    add = parser.add_argument_group("reading").add_argument
    add("--separator", type=_separator, help="one character, 'tab' or 'space'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--encoding", default=Dialect().encoding, help="default: UTF-8")
    add("--skip-rows", type=int, default=0, metavar="N", help="at the top of FILE")
    add("--missing", action="append", default=[], metavar="MARKER", help="such as -99")


def run(args: argparse.Namespace) -> None:
    _check_output(args)
    dialect = Dialect(
        args.separator, args.decimal, args.encoding, 0, tuple(args.missing)
    )
    entries = _entries(
        args.file, args.entries, dialect._replace(skip_rows=args.skip_rows)
    )
    validation = args.validation and _entries(args.validation, args.entries, dialect)
    # Read before the fit, so that a fault in it costs no waiting.
    pairs = args.predict and read_table(args.predict, args.entries[:2], dialect)
    wanted = pairs and (ids(pairs, 0), ids(pairs, 1))
    if pairs and "prediction" in (pairs.header or ()):
        raise ValueError(f"{args.predict} has a column prediction already. Rename it.")
    options = ("lam", "mix", "offsets", "folds", "bounds", "max_rank", "tol", "seed")
    model = fit_entries(
        *entries,
        validation=validation,
        progress=not args.quiet,
        **{name: getattr(args, name) for name in options},
    )
    if not args.quiet:
        print(
            model.report, file=sys.stderr if pairs and not args.output else sys.stdout
        )
    if pairs:
        _write(pairs, model.predict(*wanted), args.output)


def _entries(
    path: Path, names: list[str], dialect: Dialect
) -> tuple[pd.Series, pd.Series, pd.Series]:
    table = read_table(path, names, dialect)
    values = numbers(table, 2, dialect)
    return ids(table, 0), ids(table, 1), values


def _check_output(args: argparse.Namespace) -> None:
    output = args.output
    if output is None:
        return
    if args.predict is None:
        raise ValueError("There is nothing to write: name the pairs with --predict.")
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ValueError(f"{output} must be a file in a folder that can be written to.")
    for source in filter(None, (args.file, args.predict, args.validation)):
        if output.exists() and output.samefile(source):
            raise ValueError(f"The output would replace {source}. Choose another name.")


def _write(pairs: Table, predictions: np.ndarray, output: Path | None) -> None:
    table = pairs.cells.assign(prediction=predictions)
    header: Any = False if pairs.header is None else [*pairs.header, "prediction"]
    if output is None:
        table.to_csv(sys.stdout, header=header, index=False)
        return
    separator = "\t" if output.suffix.lower() == ".tsv" else ","
    with replacing(output) as draft:
        table.to_csv(draft, sep=separator, header=header, index=False)


def _three_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(set(names)) != 3 or len(names) != 3 or not all(names):
        raise argparse.ArgumentTypeError("give three columns, such as user,item,rating")
    return names


def _penalties(text: str) -> bool | float | tuple[float, ...]:
    if text.lower() == "none":
        return False
    try:
        return tuple(map(float, text.split(","))) if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give one or two numbers, or none") from None


def _bounds(text: str) -> Any:
    if text.lower() in ("auto", "none"):
        return {"auto": "auto", "none": None}[text.lower()]
    try:
        low, high = (float(end) if end else None for end in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError("give LOW,HIGH such as 1,5 or 0,") from None
    return low, high


def _separator(text: str) -> str:
    separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(text.lower(), text)
    if len(separator) != 1:
        raise argparse.ArgumentTypeError("give one character, tab or space")
    return separator
