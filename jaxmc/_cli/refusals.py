"""Refuse the flags that could not be obeyed, before any file is read."""

import argparse
from typing import Any

from jaxmc._files.entries import PROPENSITY
from jaxmc._files.grids import ARRAYS, format_of
from jaxmc._methods.calibration import check_level
from jaxmc._methods.options import OPTION_NAMES
from jaxmc._numerics.checks import static_count
from jaxmc._tables.columns import CATEGORY, LABEL, NUMBER, TIME

# The options that a flag of their name passes on.
_OPTIONS = tuple(
    x
    for x in OPTION_NAMES
    if x not in ("progress", "categories", "columns", "missing_values", "bounds")
)
# This catches a mistyped number before it writes that many files.
_MAX_DRAWS = 1000


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: x for name in _OPTIONS if (x := getattr(args, name)) is not None}


def check_flags(args: argparse.Namespace) -> None:
    static_count("--min-count", args.min_count, least=0)
    static_count("--skip-rows", args.skip_rows, least=0)
    if args.interval is not None:
        check_level(args.interval)
    else:
        _refuse("There is no --interval", noiseless=args.noiseless)
    if args.model:
        fitting = [name for name in given_options(args) if name != "row_features"]
        fitting += ["draws"] * (args.draws is not None)
        fitting += ["bounds"] * bool(args.bounds)
        # These say how new rows and their features are read.
        read = [LABEL, TIME, *[NUMBER, CATEGORY] * bool(args.row_features)]
        fitting += ["column" for name, x in args.column if not (name and x in read)]
        fitting += ["save_rows"] * (args.save_rows and not args.entries)
        fitting += ["categories"] * bool(args.categories and not args.row_features)
        _refuse("--model is not fitted again", **dict.fromkeys(fitting, True))
    if not (args.file or (args.model and args.predict)):
        raise ValueError("Give a FILE, or --model with --predict.")
    if not args.save:
        _refuse("Without --save, no model is written", save_rows=args.save_rows)
    if not (args.model and args.file and args.entries):
        _refuse("No entries are added to a --model", replace_rows=args.replace_rows)
    _check_reading(args)
    if args.entries or args.predict:
        _check_entries(args)
    else:
        _check_table(args)


def _check_reading(args: argparse.Namespace) -> None:
    files = args.file, args.predict, args.validation, args.row_features
    kinds = {format_of(x) for x in (*files, args.col_features) if x}
    if "text" not in kinds:
        marks = {"separator": args.separator, "no_quotes": args.no_quotes}
        _refuse("No input is a text file", encoding=args.encoding, **marks)
    if kinds <= set(ARRAYS):
        _refuse("An array holds no text", decimal=args.decimal)
    kind = args.file and format_of(args.file)
    if kind != ".xlsx":
        _refuse("FILE is no .xlsx workbook", sheet=args.sheet is not None)
    if kind not in ("text", ".xlsx"):
        _refuse("FILE is neither text nor .xlsx", skip_rows=args.skip_rows)
    if not kinds & {"text", ".xlsx"} or not args.entries:
        if kind in ARRAYS:
            _refuse("An array has no header", header=args.header)
        if kind == ".parquet":
            _refuse("Parquet always has a header", no_header=args.header is False)


def _check_entries(args: argparse.Namespace) -> None:
    if len(args.entries or ()) < (3 if args.file else 2):
        raise ValueError("Name the columns with --entries, such as user,item,rating.")
    if args.draws is not None:
        raise ValueError("--draws is for tables. For pairs, see --interval.")
    _refuse("--entries names the ids", labels=args.labels)
    if not all(name.isdecimal() for name in args.entries):
        _refuse("--entries gives names in a header", no_header=args.header is False)
    wants_output = args.output or args.interval or args.status or args.min_count
    if not args.predict and (wants_output or args.escape_formulas):
        raise ValueError("There is nothing to write: name the pairs with --predict.")


def _check_table(args: argparse.Namespace) -> None:
    if args.validation:
        raise ValueError(
            "--validation is for lists of entries. For a table, see --folds."
        )
    if args.cell_weights not in (None, PROPENSITY):
        raise ValueError(
            "--cell-weights COLUMN is for lists of entries. A table takes propensity."
        )
    if args.draws is not None and not 1 <= args.draws <= _MAX_DRAWS:
        raise ValueError(
            f"--draws must be from 1 to {_MAX_DRAWS:,}, but is {args.draws}."
        )
    if (args.interval or args.status or args.draws) and not args.output:
        raise ValueError(
            "--interval, --status and --draws write files beside -o. Give -o."
        )
    if args.save and not args.output:
        if args.model and args.row_features:
            raise ValueError("--row-features serves to fill the table. Give -o.")
        unused = {"min_count": args.min_count, "escape_formulas": args.escape_formulas}
        _refuse("Without -o, --save writes only the model", **unused)


def _refuse(reason: str, **flags: Any) -> None:
    for name, is_given in flags.items():
        if is_given:
            raise ValueError(f"{reason}, so --{name.replace('_', '-')} cannot apply.")
