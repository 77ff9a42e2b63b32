"""``jaxmc complete``: fill a table, or fit entries and predict pairs.

Each job reads and checks every file, then fits, and only then writes.
"""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._cli import columns, file_flags
from jaxmc._cli.interruption import ending_at_once
from jaxmc._cli.refusals import check_flags, given_options
from jaxmc._files.entries import EntryFile, read_entries, read_pairs
from jaxmc._files.features import feature_table, subjects_of
from jaxmc._files.grids import Dialect, format_of
from jaxmc._files.layout import Subjects, naming_sheets, read_sheet
from jaxmc._files.sheets import Sheet
from jaxmc._files.streams import say
from jaxmc._files.tables import known_to_model, known_to_user, table_in
from jaxmc._files.writing import check_format, check_outputs, paths_beside, write_all
from jaxmc._host.warnings import warn, warnings_once
from jaxmc._methods.options import FitOptions
from jaxmc._model.fitting import (
    check_draws,
    draw_tables,
    fit_entries,
    fit_table,
    is_whole,
)
from jaxmc._model.model import Model, load
from jaxmc._tables.codes import as_codes, without_codes
from jaxmc._tables.extremes import warn_of_extremes
from jaxmc._tables.ids import text_id
from jaxmc._tables.scaling import wants_scaling
from jaxmc._tables.table import Table, read_table, statuses_like, warn_of_holes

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
    models = {}
    if model and args.save:
        keeps_rows = args.save_rows or (saved and len(saved._state.rows.axis.ids) > 0)
        models[args.save] = functools.partial(model.save, rows=keeps_rows or None)
    write_all(sheets, models, args.escape_formulas)


def _entries_job(args: argparse.Namespace, saved: Model | None) -> Outcome:
    args = argparse.Namespace(**vars(args) | {"missing": columns.entry_markers(args)})
    names, said = args.entries, columns.said_of_columns(args, None)
    dialect = _dialect(args, saved)._replace(header=args.header)
    ordered = FitOptions(ordered=args.ordered).ordered_axis
    ordered = 0 if saved and saved._state.fitted.orders_rows else ordered
    entries = EntryFile(pd.Series(dtype=str), pd.Series(dtype=str), np.zeros(0))
    if args.file:
        own = file_flags.of_file(args, _dialect(args, saved))
        entries = read_entries(args.file, names, own, ordered, args.cell_weights)
    options = _options(args) | columns.entry_options(said, entries.cols)
    options["missing_values"] = entries.missing_values
    if entries.weights is not None:
        options["cell_weights"] = entries.weights
    if args.validation:
        options["validation"] = read_entries(args.validation, names, dialect, ordered)[
            :3
        ]
    ids = [entries[:2]]
    if args.predict:
        pairs = read_pairs(args.predict, names, dialect, ordered, entries)
        added = ["prediction", *_extras(args)]
        samples = {x: "filled" if x == "status" else 0.0 for x in added}
        check_format(args.output, pairs.beside(samples))
        ids.append(pairs[:2])
    sides = [subjects_of(*x) for x in zip(names, *ids, strict=False)]
    features = _features(args, sides, said, _dialect(args, saved))
    if saved is None:
        model = fit_entries(*entries[:3], **options | features)
    elif args.file or features:
        model = saved.with_rows(entries[:3], replace=args.replace_rows, **features)
    else:
        model = saved
    if not args.predict:
        return model, {}
    results = _results(args, model, "predict", pairs.rows, pairs.cols)
    return model, {args.output: pairs.beside(dict(zip(added, results, strict=True)))}


def _table_job(args: argparse.Namespace, saved: Model | None) -> Outcome:
    dialect = file_flags.of_file(args, _dialect(args, saved))._replace(
        has_bare_rows=bool(args.row_features)
    )
    is_ordered = saved._state.fitted.orders_rows if saved else args.ordered == "rows"
    with naming_sheets(args.file, dialect):
        sheet = read_sheet(args.file, dialect)
        said = columns.said_of_columns(args, sheet)
        if saved:
            known = known_to_model(sheet, said.roles, saved)
        else:
            known = known_to_user(sheet, said.roles, said.of_all is None)
        has_places = is_ordered or bool(args.row_features)
        file = table_in(sheet, known, has_places, is_new=saved is not None)
    own = columns.codes_by_column(args, sheet, known.labels)
    codes = as_codes({**(saved._state.missing_values if saved else {}), **own})
    is_kept = np.ones(len(file.roles), bool)
    file = file._replace(frame=without_codes(file.frame, codes, is_kept))
    features = _features(args, file.subjects, said, _dialect(args, saved))
    if is_wanted := bool(args.output or not args.save):
        check_format(args.output, file.around(file.frame))
    model, results, draws = saved, [], list[pd.DataFrame]()
    if saved is None:
        given = _options(args) | columns.table_options(said, file, known.labels)
        given |= features | {"missing_values": {**codes, None: file.missing_values}}
        options = FitOptions(categories=columns.uses_text(args)).updated("fit", given)
        table, features = read_table(file.frame, options.hints), {}
        model, draws = _fit_and_draw(args, table, options)
        results = [] if model else _as_it_is(args, table)
    if not is_wanted:
        return model, {}
    if model:
        results = _results(args, model, "transform", file.frame, **features) + draws
    return model, dict(zip(_table_paths(args), map(file.around, results), strict=True))


def _fit_and_draw(
    args: argparse.Namespace, table: Table, options: FitOptions
) -> tuple[Model | None, list[pd.DataFrame]]:
    """Return the model and its draws. A table without holes is fitted only to save."""
    fills_categories = options.discrete or bool(args.draws)
    if is_whole(table, options, fills_categories) and not args.noiseless:
        then = "It is fitted for --save." if args.save else "It is written with no fit."
        warn(
            f"{args.file} has no holes among its numbers. {then} If a value marks the "
            "missing cells, name it with --missing. For a list of ratings, see "
            "--entries."
        )
        if not args.save:
            return None, []
    if args.draws:
        check_draws(args.draws, table.entries.shape)
    model, replicates = fit_table(table, options)
    if not args.draws:
        return model, []
    draws = draw_tables(table, model, replicates, args.draws, options, args.min_count)
    return model, draws


def _as_it_is(args: argparse.Namespace, table: Table) -> list[pd.DataFrame]:
    """Return a result for each output of a table without holes."""
    # This names a value that seems to mark the missing cells.
    warn_of_extremes(table.entries, wants_scaling(table.entries), "huber")
    warn_of_holes(table, {})
    status = statuses_like(table, np.empty(table.entries.shape, object), {})
    names = ["", *_extras(args), *[""] * (args.draws or 0)]
    return [status if name == "status" else table.frame for name in names]


def _table_paths(args: argparse.Namespace) -> list[Path | None]:
    """Return the output and the files beside it. Draws' numbers are padded, to sort."""
    if not args.output:
        return [None]
    count = args.draws or 0
    draws = [f"draw{k:0{len(str(count))}}" for k in range(1, count + 1)]
    return [args.output, *paths_beside(args.output, _extras(args) + draws)]


def _features(
    args: argparse.Namespace,
    sides: Sequence[Subjects],
    said: columns.Said,
    dialect: Dialect,
) -> dict[str, pd.DataFrame]:
    """Read the files of features, as keywords of the fit."""
    dialect = dialect._replace(has_bare_rows=True)
    files = {
        name: (read_sheet(path, dialect, side), side)
        for name, side in zip(("row_features", "col_features"), sides, strict=True)
        if (path := getattr(args, name))
    }
    columns.check_features(said, [sheet for sheet, _ in files.values()])
    return {name: feature_table(*x, said.features) for name, x in files.items()}


def _results(
    args: argparse.Namespace, model: Model, verb: str, *cells: Any, **features: Any
) -> list:
    """Return the estimates, and then each result that `_extras` names."""
    keywords = {"min_count": args.min_count} | features
    results = [getattr(model, verb)(*cells, **keywords)]
    if args.interval:
        interval = getattr(model, f"{verb}_interval")
        results += interval(*cells, args.interval, noiseless=args.noiseless, **keywords)
    if args.status:
        results.append(getattr(model, f"{verb}_status")(*cells, **keywords))
    return results


def _extras(args: argparse.Namespace) -> list[str]:
    return ["low", "high"] * bool(args.interval) + ["status"] * args.status


def _dialect(args: argparse.Namespace, saved: Model | None) -> Dialect:
    """Return the flags that hold for every file, with a saved model's markers."""
    known = saved._state.missing_values.get(None, ()) if saved else ()
    missing = (*args.missing, *map(text_id, known))
    return file_flags.of_all_files(args)._replace(
        missing=missing, totals=not args.no_totals
    )


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return given_options(args) | {"progress": not args.quiet}
