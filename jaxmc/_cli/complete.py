"""``jaxmc complete``: fill a table, or fit entries and predict pairs."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._cli.entries import PROPENSITY, positions_of, read_entries, read_pairs
from jaxmc._cli.features import Subjects, of_entries, of_table, read_features
from jaxmc._cli.sheets import Dialect, Sheet
from jaxmc._cli.streams import say
from jaxmc._cli.wide import read_wide
from jaxmc._cli.writing import check_outputs, write_all
from jaxmc._host.warnings import warnings_once
from jaxmc._model.drawing import check_draws, draw_tables
from jaxmc._model.fitting import fit, fit_entries, fit_table, read_table
from jaxmc._model.intervals import check_level
from jaxmc._model.model import Model, load
from jaxmc._model.options import OPTION_NAMES, FitOptions
from jaxmc._model.tables import require_dense
from jaxmc._numerics.checks import static_count

# The options that a flag of their name passes on as it is.
_OPTIONS = tuple(x for x in OPTION_NAMES if x not in ("progress", "categories"))
_ARRAYS = (".npy", ".mtx")
# This catches a mistyped number before it writes that many files.
_MAX_DRAWS = 1000


@warnings_once()
def run(args: argparse.Namespace) -> None:
    static_count("--min-count", args.min_count, least=0)
    static_count("--skip-rows", args.skip_rows, least=0)
    if args.interval is not None:
        check_level(args.interval)
    refused = [name for name in _given_options(args) if name != "row_features"]
    refused += ["draws"] * (args.draws is not None)
    refused += ["categories"] * bool(args.categories and not args.row_features)
    if args.model and refused:
        flag = refused[0].replace("_", "-")
        raise ValueError(f"--model is not fitted again, so --{flag} cannot apply.")
    if not (args.file or (args.model and args.predict)):
        raise ValueError("Give a FILE, or --model with --predict.")
    if (
        args.file
        and args.file.suffix.lower() == ".mtx"
        and (args.predict or not args.output)
    ):
        args.entries = args.entries or ["1", "2", "3"]
    dialect = Dialect(
        args.separator, args.decimal, args.encoding, 0, tuple(args.missing)
    )
    if args.entries or args.predict:
        _run_entries(args, dialect)
    else:
        _run_table(args, dialect)


def _run_entries(args: argparse.Namespace, dialect: Dialect) -> None:
    if len(args.entries or ()) < (3 if args.file else 2):
        raise ValueError("Name the columns with --entries, such as user,item,rating.")
    if args.draws is not None:
        raise ValueError("--draws is for tables. For pairs, see --interval.")
    if not args.predict and (args.output or args.interval or args.status):
        raise ValueError("There is nothing to write: name the pairs with --predict.")
    _check_outputs(args, [args.output])
    entries: Any = [], [], []
    if args.file:
        of_file = _of_file(args, dialect)
        entries = read_entries(args.file, args.entries, of_file, args.cell_weights)
    weights = {"cell_weights": entries[3]} if entries[3:] else {}
    entries = entries[:3]
    validation = args.validation and read_entries(
        args.validation, args.entries, dialect
    )
    # Read before the fit, so that a fault in it costs no waiting.
    wanted: list[Any] = []
    if args.predict:
        pairs, *wanted = read_pairs(args.predict, args.entries, dialect)
        added = ["prediction", *_extras(args)]
        if clash := set(added) & set(pairs.header or ()):
            raise ValueError(f"{args.predict} has a column {min(clash)}. Rename it.")
    features = _features(
        args, dialect, of_entries(args.entries, entries, wanted), args.categories
    )
    if args.model:
        model = load(args.model)._with_text_ids()
        model = model.with_rows(entries, **features) if args.file or features else model
    else:
        read = features | weights | {"validation": validation}
        model = fit_entries(*entries, **_options(args) | read)
    _report_and_save(args, model, is_piping=args.predict and not args.output)
    if args.predict:
        columns = _results(args, model, "predict", *wanted)
        cells = np.arange(len(columns)) + pairs.cells.shape[1]
        new = pd.DataFrame(dict(zip(cells, columns, strict=True)), pairs.cells.index)
        header = pairs.header and [*pairs.header, *added]
        write_all({args.output: Sheet(pairs.path, header, pairs.cells.join(new))})


def _run_table(args: argparse.Namespace, dialect: Dialect) -> None:
    if args.validation:
        raise ValueError(
            "--validation is for lists of entries. For a table, see --folds."
        )
    if args.cell_weights not in (None, PROPENSITY):
        raise ValueError(
            "--cell-weights COLUMN is for lists of entries. A table takes propensity."
        )
    if args.model and args.row_features and args.save and not args.output:
        raise ValueError("--row-features serves to fill the table. Give -o.")
    if (_extras(args) or args.draws is not None) and not args.output:
        raise ValueError(
            "--interval, --status and --draws write files beside -o. Give -o."
        )
    names = [*_extras(args), *_draw_names(args.draws)]
    paths = [args.output, *(_beside(args.output, name) for name in names)]
    _check_outputs(args, paths)
    saved = args.model and load(args.model)._with_text_ids()
    known = saved.factors.columns.index if saved else ()
    uses_text = [x.lower() for x in args.categories] != ["none"]
    # With features, the flag is about their columns.
    has_features = bool(args.row_features or args.col_features)
    named = args.categories if uses_text and not has_features else []
    named = list(map(_as_flag, saved._state.categories.named)) if saved else named
    texts = (
        [x for x in saved.report.text_columns if isinstance(x, str)] if saved else []
    )
    sheet, table = read_wide(
        args.file,
        _of_file(args, dialect),
        args.header,
        args.labels,
        known,
        named,
        texts,
    )
    require_dense(table.shape)
    own = [sheet.name(k) for k in positions_of(sheet, named)]
    others = [
        x
        for x in args.categories * uses_text
        if has_features or not positions_of(sheet, [x])
    ]
    features = _features(args, dialect, of_table(table, own), others)
    if saved:
        table = _named_like(saved, table) if sheet.header is None else table
        model, draws = saved, list[Any]()
    else:
        options = _options(args) | features | {"categories": own or uses_text}
        model, draws = _fit_and_draw(table, options, args)
    is_piping = not (args.output or args.save)
    _report_and_save(args, model, is_piping)
    if args.output or is_piping:
        results = _results(args, model, "transform", table, **features if saved else {})
        sheets = (_around(sheet, table, x) for x in (*results, *draws))
        write_all(dict(zip(paths, sheets, strict=True)))


def _fit_and_draw(
    frame: pd.DataFrame, given: dict[str, Any], args: argparse.Namespace
) -> tuple[Model, list]:
    if args.draws is None:
        return fit(frame, **given), []
    table = read_table(frame, options := FitOptions(**given))
    check_draws(args.draws, table.entries.shape)
    model, replicates = fit_table(table, options)
    return model, draw_tables(table, replicates, args.draws, options, args.min_count)


def _draw_names(draws: int | None) -> list[str]:
    """Of one length, so that they sort."""
    if draws is None:
        return []
    if not 1 <= draws <= _MAX_DRAWS:
        raise ValueError(f"--draws must be from 1 to {_MAX_DRAWS:,}, but is {draws}.")
    return [f"draw{k:0{len(str(draws))}}" for k in range(1, draws + 1)]


def _features(
    args: argparse.Namespace,
    dialect: Dialect,
    sides: list[Subjects],
    categories: list[str],
) -> dict[str, pd.DataFrame]:
    """The tables that the flags name, as keywords of the fit."""
    files = {
        name: (path, side)
        for name, side in zip(("row_features", "col_features"), sides, strict=True)
        if (path := getattr(args, name))
    }
    return read_features(files, dialect, categories)


def _as_flag(label: Any) -> str:
    """An array's columns count from 0, and those of a file from 1."""
    return str(label + 1 if isinstance(label, int) else label)


def _named_like(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Without a header, the columns are the model's, in order."""
    known, others = model.factors.columns.index, model.report.text_columns
    names = table.columns.to_numpy(object, copy=True)
    is_numeric = (table.dtypes == "float64").to_numpy()
    if is_numeric.sum() != len(known):
        raise ValueError(
            f"The file has {is_numeric.sum()} numeric columns and no header, but the "
            f"model has {len(known)}."
        )
    names[is_numeric], names[~is_numeric] = known, None
    if np.sum(~is_numeric) == len(others):
        names[~is_numeric] = np.fromiter(map(str, others), object)
    return table.set_axis(list(names), axis=1)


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


def _beside(output: Path, name: str) -> Path:
    is_text = name == "status" and output.suffix.lower() in _ARRAYS
    return output.with_suffix(f".{name}{'.csv' if is_text else output.suffix}")


def _around(sheet: Sheet, table: pd.DataFrame, result: pd.DataFrame) -> Sheet:
    """The file's labels as they were typed, around the result and its filled levels."""

    def column(k: int) -> Any:
        old, new = table.iloc[:, k], result.iloc[:, k]
        if old.dtype == "float64":
            return new.to_numpy()
        if not (is_filled := (old.isna() & new.notna()).to_numpy()).any():
            return sheet.cells[k]
        # A level is written as the file has it elsewhere, in that cell's type.
        levels = old.reset_index(drop=True).dropna().drop_duplicates()
        found = pd.Index(levels.astype(object)).get_indexer(
            pd.Index(new.astype(object))
        )
        if (found[is_filled] < 0).any():
            return sheet.cells[k].astype(object).mask(is_filled, new.to_numpy(object))
        return sheet.cells[k].array.take(
            np.where(is_filled, levels.index[found], np.arange(len(old)))
        )

    columns = {k: column(k) for k in range(table.shape[1])}
    return sheet._replace(cells=pd.DataFrame(columns, sheet.cells.index))


def _of_file(args: argparse.Namespace, dialect: Dialect) -> Dialect:
    return dialect._replace(skip_rows=args.skip_rows, sheet=args.sheet)


def _given_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: x for name in _OPTIONS if (x := getattr(args, name)) is not None}


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return _given_options(args) | {"progress": not args.quiet}


def _check_outputs(args: argparse.Namespace, paths: list[Path | None]) -> None:
    sources = [args.file, args.predict, args.validation, args.model]
    sources += [args.row_features, args.col_features]
    check_outputs([path for path in (*paths, args.save) if path], sources)


def _report_and_save(args: argparse.Namespace, model: Model, is_piping: bool) -> None:
    if not args.quiet:
        say(model.report, sys.stderr if is_piping else sys.stdout)
    if args.save:
        model.save(args.save)
