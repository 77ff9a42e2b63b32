"""``jaxmc complete``: fill a table, or fit entries and predict pairs.

Each job reads and checks every file, then fits, and only then writes.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._cli.interruption import ending_at_once
from jaxmc._cli.refusals import check_flags, given_options
from jaxmc._files.entries import position_of, positions_of, read_entries, read_pairs
from jaxmc._files.features import Subjects, of_entries, read_features
from jaxmc._files.grids import ARRAYS, Dialect, format_of, suffixes
from jaxmc._files.sheets import Sheet
from jaxmc._files.streams import say
from jaxmc._files.wide import Roles, Wide, read_wide
from jaxmc._files.writing import check_format, check_outputs, write_all
from jaxmc._host.warnings import warn, warnings_once
from jaxmc._methods.options import FitOptions
from jaxmc._model.fitting import check_draws, draw_tables, fit, fit_entries, fit_table
from jaxmc._model.model import Model, load
from jaxmc._tables.extremes import warn_of_extremes
from jaxmc._tables.ids import text_id
from jaxmc._tables.scaling import wants_scaling
from jaxmc._tables.table import (
    Hints,
    read_table,
    require_dense,
    statuses_like,
    warn_of_holes,
)

# The model, unless none was needed, and what to write where.
Outcome = tuple[Model | None, dict[Path | None, Sheet]]


@warnings_once()
def run(args: argparse.Namespace) -> None:
    is_market = args.file and format_of(args.file) == ".mtx"
    if is_market and (args.predict or not args.output):
        args.entries = args.entries or ["1", "2", "3"]
    check_flags(args)
    job = _entries_job if args.entries else _table_job
    paths = [args.output] if args.entries else _table_paths(args)
    sources = [args.file, args.predict, args.validation, args.model]
    sources += [args.row_features, args.col_features]
    check_outputs([path for path in (*paths, args.save) if path], sources)
    with ending_at_once(args.owns_process):
        saved = load(args.model)._with_text_ids() if args.model else None
        model, sheets = job(args, saved)
    if model and not args.quiet:
        say(model.report, sys.stderr if None in sheets else sys.stdout)
    models = {args.save: model.save} if model and args.save else {}
    write_all(sheets, models, args.escape_formulas)


def _entries_job(args: argparse.Namespace, saved: Model | None) -> Outcome:
    dialect = _dialect(args)._replace(header=args.header)
    ordered = FitOptions(ordered=args.ordered).ordered_axis
    ordered = 0 if saved and saved._state.fitted.orders_rows else ordered
    entries: Any = [], [], []
    if args.file:
        entries = read_entries(
            args.file, args.entries, _of_file(args), ordered, args.cell_weights
        )
    given = {"cell_weights": entries[3]} if entries[3:] else {}
    entries, wanted = entries[:3], list[Any]()
    if args.validation:
        given["validation"] = read_entries(
            args.validation, args.entries, dialect, ordered
        )
    if args.predict:
        pairs, *wanted = read_pairs(
            args.predict, args.entries, dialect, ordered, entries
        )
        _check_pairs(args, pairs)
    features = _features(
        args, of_entries(args.entries, entries, wanted), args.categories
    )
    if saved:
        model = saved.with_rows(entries, **features) if args.file or features else saved
    else:
        options = _options(args, entries[1], text_id) | features | given
        model = fit_entries(*entries, **options)
    if not args.predict:
        return model, {}
    results = _results(args, model, "predict", *wanted)
    return model, {args.output: _with_columns(args, pairs, results)}


def _check_pairs(args: argparse.Namespace, pairs: Sheet) -> None:
    if clash := {"prediction", *_extras(args)} & set(pairs.titles):
        raise ValueError(f"{args.predict} has a column {min(clash)}. Rename it.")
    samples = [0.0] + ["filled" if x == "status" else 0.0 for x in _extras(args)]
    check_format(args.output, _with_columns(args, pairs, samples))


def _with_columns(args: argparse.Namespace, pairs: Sheet, results: list) -> Sheet:
    new = dict(enumerate(results, pairs.cells.shape[1]))
    return pairs._replace(
        header=pairs.header and [*pairs.header, "prediction", *_extras(args)],
        cells=pd.concat([pairs.cells, pd.DataFrame(new, pairs.cells.index)], axis=1),
    )


def _table_job(args: argparse.Namespace, saved: Model | None) -> Outcome:
    wide, features, categories = _read_table(args, saved)
    table, is_wanted = wide.table, bool(args.output or not args.save)
    if is_wanted:
        check_format(args.output, wide.around(table))
    draws: list[pd.DataFrame] = []
    if saved:
        model, table = saved, table if wide.sheet.header else _named_like(saved, wide)
    else:
        numeric = table.columns[wide.is_numeric]
        options = _options(args, numeric, lambda x: _column_name(wide.sheet, x))
        options |= features | {"categories": categories}
        if _has_nothing_to_fill(args, wide, categories) and not args.save:
            return None, _table_sheets(args, wide, _as_it_is(args, wide))
        model, draws = _fit_and_draw(table, options, args)
    if not is_wanted:
        return model, {}
    results = _results(args, model, "transform", table, **features if saved else {})
    return model, _table_sheets(args, wide, [*results, *draws])


def _read_table(
    args: argparse.Namespace, saved: Model | None
) -> tuple[Wide, dict, Any]:
    """The table, its features, and the fit's option ``categories``."""
    uses_text = [x.lower() for x in args.categories] != ["none"]
    listed = args.categories * uses_text
    # With features, the flag is about their columns.
    has_features = bool(args.row_features or args.col_features)
    roles = Roles(args.labels, [] if has_features else listed)
    if saved:
        # An array's columns count from 0, and those of a file from 1.
        named = saved._state.fitted.categories.named
        roles = Roles(
            args.labels,
            [str(x + 1 if isinstance(x, int) else x) for x in named],
            set(saved.factors.columns.index),
            {x for x in saved.report.text_columns if isinstance(x, str)},
            saved.report.categories,
        )
    wide = read_wide(args.file, _of_file(args), roles)
    sheet, table = wide.sheet, wide.table
    require_dense(table.shape)
    table.attrs["totals"] = not args.no_totals
    fields = [x for x in wide.labels if not x.isdecimal()]
    rows = Subjects(table.index, fields, bool(wide.labels))
    others = [x for x in listed if has_features or not positions_of(sheet, [x])]
    features = _features(args, [rows, Subjects(table.columns[wide.is_numeric])], others)
    own = [sheet.name(k) for k in positions_of(sheet, roles.categories)]
    return wide, features, own or uses_text


def _has_nothing_to_fill(args: argparse.Namespace, wide: Wide, categories: Any) -> bool:
    named = FitOptions(categories=categories).named_categories
    is_filled = wide.is_numeric | wide.table.columns.isin(named) | bool(args.discrete)
    if wide.table.iloc[:, is_filled].isna().to_numpy().any():
        return False
    then = "It is fitted for --save." if args.save else "It is written with no fit."
    warn(
        f"{args.file} has no holes among its numbers. {then} If a value marks the "
        "missing cells, name it with --missing. For a list of ratings, see --entries."
    )
    return True


def _as_it_is(args: argparse.Namespace, wide: Wide) -> list[pd.DataFrame]:
    """The results for a table without holes."""
    table = read_table(wide.table, Hints())
    # This names a value that seems to mark the missing cells.
    warn_of_extremes(table.entries, wants_scaling(table.entries), "huber")
    warn_of_holes(table, {})
    status = statuses_like(table, np.empty(table.entries.shape, object), {})
    names = ["", *_extras(args), *[""] * (args.draws or 0)]
    return [status if name == "status" else wide.table for name in names]


def _fit_and_draw(
    frame: pd.DataFrame, given: dict[str, Any], args: argparse.Namespace
) -> tuple[Model, list]:
    if args.draws is None:
        return fit(frame, **given), []
    table = read_table(frame, (options := FitOptions(**given)).hints)
    check_draws(args.draws, table.entries.shape)
    model, replicates = fit_table(table, options)
    return model, draw_tables(
        table, model, replicates, args.draws, options, args.min_count
    )


def _table_sheets(args: argparse.Namespace, wide: Wide, results: list) -> dict:
    return dict(zip(_table_paths(args), map(wide.around, results), strict=True))


def _table_paths(args: argparse.Namespace) -> list[Path | None]:
    """The output, and the files beside it. Draws have names of one length, to sort."""
    if not (output := args.output):
        return [None]
    draws = args.draws or 0
    names = [f"draw{k:0{len(str(draws))}}" for k in range(1, draws + 1)]
    stem = output.name[: len(output.name) - len("".join(suffixes(output)))]
    paths = [output]
    for name in (*_extras(args), *names):
        is_text = name == "status" and format_of(output) in ARRAYS
        suffix = ".csv" if is_text else output.name[len(stem) :]
        paths.append(output.with_name(f"{stem}.{name}{suffix}"))
    return paths


def _named_like(model: Model, wide: Wide) -> pd.DataFrame:
    """Without a header, the columns are the model's, in order."""
    known, others = model.factors.columns.index, model.report.text_columns
    names, is_numeric = wide.table.columns.to_numpy(object, copy=True), wide.is_numeric
    if is_numeric.sum() != len(known):
        raise ValueError(
            f"The file has {is_numeric.sum()} numeric columns and no header, but the "
            f"model has {len(known)}."
        )
    names[is_numeric], names[~is_numeric] = known, None
    if np.sum(~is_numeric) == len(others):
        names[~is_numeric] = np.fromiter(map(str, others), object)
    return wide.table.set_axis(list(names), axis=1)


def _column_name(sheet: Sheet, given: str) -> str:
    return sheet.name(position_of(sheet, given, "--bounds"))


def _features(
    args: argparse.Namespace, sides: list[Subjects], categories: list[str]
) -> dict[str, pd.DataFrame]:
    """The tables that the flags name, as keywords of the fit."""
    files = {
        name: (path, side)
        for name, side in zip(("row_features", "col_features"), sides, strict=True)
        if (path := getattr(args, name))
    }
    return read_features(files, _dialect(args), categories)


def _results(
    args: argparse.Namespace, model: Model, verb: str, *cells: Any, **features: Any
) -> list:
    """The estimates, and then what `_extras` names."""
    keywords = {"min_count": args.min_count} | features
    results = [getattr(model, verb)(*cells, **keywords)]
    if args.interval:
        results += getattr(model, f"{verb}_interval")(*cells, args.interval, **keywords)
    if args.status:
        results.append(getattr(model, f"{verb}_status")(*cells, **keywords))
    return results


def _extras(args: argparse.Namespace) -> list[str]:
    return ["low", "high"] * bool(args.interval) + ["status"] * args.status


def _dialect(args: argparse.Namespace) -> Dialect:
    """The flags that hold for every file."""
    marks = args.separator, args.decimal, args.encoding
    return Dialect(
        *marks,
        missing=tuple(args.missing),
        quotes=not args.no_quotes,
        totals=not args.no_totals,
    )


def _of_file(args: argparse.Namespace) -> Dialect:
    own = {name: getattr(args, name) for name in ("skip_rows", "sheet", "header")}
    return _dialect(args)._replace(**own)


def _options(
    args: argparse.Namespace, columns: Iterable[str], find: Callable[[str], str]
) -> dict[str, Any]:
    """``find`` gives the label of the column that a flag names."""
    options = given_options(args) | {"progress": not args.quiet}
    if args.bounds:
        own = {find(name): x for name, x in args.bounds if name is not None}
        common = dict(args.bounds).get(None, "auto")
        rest = dict.fromkeys(columns, common) if own and common != "auto" else {}
        options["bounds"] = rest | own or common
    return options
