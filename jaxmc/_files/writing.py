"""Results as files, in the format that their names give."""

import contextlib
import datetime
import decimal
import functools
import gc
import io
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.io

from jaxmc._files.cells import PLAIN
from jaxmc._files.grids import ARRAYS, format_of, plain_cell, suffixes
from jaxmc._files.sheets import Sheet
from jaxmc._files.streams import writing_to
from jaxmc._host.atomic import check_writable, replace_all
from jaxmc._host.warnings import warn
from jaxmc._tables.ids import text_id

if TYPE_CHECKING:
    import pyarrow

Writer = Callable[[Any], object]

# The limits of the .xlsx format: its shape, less one row for the header; the length of
# a text; and the integers that a spreadsheet does not round.
_WORKBOOK_SHAPE, _MAX_CELL_LENGTH, _MAX_INTEGER = (1_048_575, 16_384), 32_767, 10**15
_FORMULA = r"\s*[-=+@]\s*\S"


def paths_beside(output: Path, names: Sequence[str]) -> list[Path]:
    """Return a path for each further result, such as filled.low.csv for filled.csv."""
    stem = output.name[: len(output.name) - len("".join(suffixes(output)))]
    # An array cannot hold statuses.
    own = {"status": ".csv"} if format_of(output) in ARRAYS else {}
    suffix = output.name[len(stem) :]
    return [output.with_name(f"{stem}.{x}{own.get(x, suffix)}") for x in names]


def check_outputs(outputs: list[Path], sources: Iterable[Path | None]) -> None:
    """Refuse an output that cannot be written, or would replace an input or another."""
    inputs = [x for x in sources if x]
    # Where names ignore case, only the file system can tell that two are one file.
    files = [x for x in inputs if x.is_file()]
    taken: dict[str, Path] = {}
    for output in outputs:
        same = [x for x in inputs if x.resolve() == output.resolve()]
        same += [x for x in files if os.path.isfile(output) and x.samefile(output)]
        key = str(output.resolve()).casefold()
        if other := next(iter(same), taken.get(key)):
            raise ValueError(f"The output would replace {other}. Choose another name.")
        check_writable(output)
        taken[key] = output


def check_format(path: Path | None, sheet: Sheet) -> None:
    """Refuse a path whose format cannot hold a result like this sheet."""
    if path is None:
        return
    kind, compression = suffixes(path)
    if kind in (".xls", ".ods") or (compression and format_of(path) != "text"):
        raise ValueError(
            f"{path} is in a format that is not written. Use .xlsx, .parquet, .npy, "
            ".mtx, or text, which may be compressed."
        )
    if kind in _WRITERS:
        try:
            _WRITERS[kind](sheet)
        except ValueError as error:
            raise ValueError(f"{path} cannot hold the result: {error}") from None


def write_all(
    sheets: Mapping[Path | None, Sheet],
    others: Mapping[Path, Writer],
    escapes: bool | None,
) -> None:
    """Write all of the files, or replace none. The path None is standard output.

    ``escapes`` says whether text files get an apostrophe before what looks like a
    formula. By default, the text that was inert in its source does.
    """

    def write(path: Path | None, target: Any) -> None:
        if path and (kind := format_of(path)) != "text":
            _WRITERS[kind](sheets[path])(target)
        else:
            _write_text(_guarded(_with_asides(sheets[path]), escapes), path, target)

    if None in sheets:
        with writing_to(sys.stdout) as stream:
            write(None, stream)
    replace_all({**others, **{x: functools.partial(write, x) for x in sheets if x}})


def _with_asides(sheet: Sheet) -> Sheet:
    """Put a file's separator rows and notes back among its rows of data."""
    if (asides := sheet.asides) is None or asides.empty:
        return sheet
    cells = sheet.cells.reindex(sheet.cells.index.union(asides.index))
    for k in np.flatnonzero((asides != "").any()).tolist():
        column = np.frompyfunc(plain_cell, 1, 1)(cells[k].to_numpy(object))
        column[cells.index.get_indexer(asides.index)] = asides[k]
        cells.isetitem(k, column)
    return sheet._replace(cells=cells, asides=None)


def _write_text(sheet: Sheet, path: Path | None, target: Any) -> None:
    kind, compression = suffixes(path or Path())
    options: Any = {"header": sheet.header or False, "index": False}
    # An archive would otherwise name its content after the draft.
    if path and compression == ".zip":
        options["compression"] = {"method": "zip", "archive_name": path.stem}
    if path and compression == ".gz":
        options["compression"] = {"method": "gzip", "filename": path.stem}
    # Python quotes a cell for a carriage return only where lines end with one.
    if any("\r" in str(x) for x in _texts(sheet)):
        options["lineterminator"] = "\r\n"
    options |= {"sep": "\t" if kind == ".tsv" else ",", "float_format": _shortest}
    with target.open("wb") if compression == ".gz" else nullcontext(target) as file:
        sheet.cells.to_csv(file, **options)


def _shortest(number: Any) -> str:
    return str(number).removesuffix(".0")


def _texts(sheet: Sheet) -> set[str]:
    cells = sheet.cells.iloc[:, [x.kind == "O" for x in sheet.cells.dtypes]]
    found = (*(sheet.header or ()), *cells.to_numpy(object).ravel())
    return {x for x in found if isinstance(x, str)}


def _guarded(sheet: Sheet, escapes: bool | None) -> Sheet:
    """Escape the text that a spreadsheet would run, since a text file has no types."""
    texts = pd.Series(list(_texts(sheet)), dtype=str)
    risky = set(
        texts[texts.str.match(_FORMULA) & ~texts.str.strip().str.fullmatch(PLAIN)]
    )
    if escapes is None and format_of(sheet.path) == "text":
        if live := risky - set(sheet.foreign):
            warn(
                f"A spreadsheet would take labels such as {min(live)!r} for formulas "
                "in a text file. To open it in one, write to a name that ends in "
                ".xlsx, or pass --escape-formulas."
            )
        risky -= live
    if escapes is False or not risky:
        return sheet

    def escaped(x: Any) -> Any:
        return f"'{x}" if isinstance(x, str) and x in risky else x

    cells = sheet.cells.copy()
    for k in np.flatnonzero([x.kind == "O" for x in cells.dtypes]).tolist():
        cells.isetitem(k, np.frompyfunc(escaped, 1, 1)(cells[k].to_numpy(object)))
    return sheet._replace(
        header=sheet.header and list(map(escaped, sheet.header)), cells=cells
    )


def _workbook(sheet: Sheet) -> Writer:
    import openpyxl

    sheet = _with_asides(sheet)
    if any(np.greater(sheet.cells.shape, _WORKBOOK_SHAPE)):
        raise ValueError("it is too large for .xlsx. Write .csv or .parquet.")
    for text in _texts(sheet):
        is_long = len(text) > _MAX_CELL_LENGTH
        if is_long or openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.search(text):
            fault = "is too long" if is_long else "has a character that is forbidden"
            raise ValueError(f"{text[:80]!r} {fault} in .xlsx. Write .csv.")

    def cell(page: Any, value: Any) -> Any:
        if (plain := _for_workbook(value)) is None:
            return None
        # openpyxl would keep only 16 digits of a number, and take text for a formula.
        is_float = isinstance(plain, float)
        typed = openpyxl.cell.WriteOnlyCell(page, repr(plain) if is_float else plain)
        if is_float or isinstance(plain, str):
            typed.data_type = "n" if is_float else "s"
        return typed

    def content() -> bytes:
        book = openpyxl.Workbook(write_only=True)
        page = book.create_sheet()
        header = [sheet.header] if sheet.header else []
        for row in (*header, *sheet.cells.astype(object).to_numpy()):
            page.append([cell(page, x) for x in row])
        book.save(file := io.BytesIO())
        return file.getvalue()

    return lambda path: path.write_bytes(_quietly(content))


def _quietly(call: Callable[[], bytes]) -> bytes:
    """Call openpyxl, and mute its temporary files, which fail again on a full disk."""
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        try:
            return call()
        except OSError as error:
            reason = error.args
        gc.collect()
        raise OSError(*reason)
    finally:
        sys.unraisablehook = hook


def _for_workbook(x: Any) -> Any:
    """Return a cell in a type that a workbook has, or else as text."""
    x = x.item() if isinstance(x, np.generic) else x
    if pd.isna(x) is True or (isinstance(x, str) and not x):
        return None
    if isinstance(x, float | decimal.Decimal):
        return float(x) if np.isfinite(float(x)) else str(x)
    if isinstance(x, numbers.Integral):
        return x if abs(int(x)) < _MAX_INTEGER else str(x)
    if getattr(x, "tzinfo", None):
        return x.isoformat()
    is_time = isinstance(x, datetime.date | datetime.time | datetime.timedelta)
    return x if is_time else str(x)


def _parquet(sheet: Sheet) -> Writer:
    import pyarrow.parquet

    frame, origin = sheet.cells.copy(), sheet.origin
    names = pd.Index([sheet.name(k) for k in range(frame.shape[1])])
    frame = frame.astype({k: np.int64 for k in sheet.whole if frame[k].dtype == float})
    for k in np.flatnonzero(frame.dtypes == "object").tolist():
        column = frame[k] if origin else _typed(frame[k])
        try:
            pyarrow.array(column, from_pandas=True)
        except (pyarrow.ArrowException, OverflowError):  # it has several types
            column = column.astype("string")
        frame.isetitem(k, column.array)
    if origin:
        frame = frame.iloc[:, origin.levels :].set_axis(origin.rows)
        names = names[origin.levels :]
        names = origin.columns if len(names) == len(origin.columns) else names
    if not names.is_unique:
        name = names[names.duplicated()][0]
        raise ValueError(f"it has more than one column {name}. Rename one.")
    frame = frame.set_axis(names, axis=1)
    table = pyarrow.Table.from_pandas(frame, preserve_index=None if origin else False)
    if origin:
        table = _like_schema(table, origin.schema)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            pyarrow.parquet.write_table(table, file)

    return write


def _like_schema(table: "pyarrow.Table", schema: "pyarrow.Schema") -> "pyarrow.Table":
    """Give a table a schema's metadata, and its types unless the fills need others."""
    import pyarrow

    for field in schema:
        if (k := table.schema.get_field_index(field.name)) < 0:
            continue
        column = table[k]
        with contextlib.suppress(pyarrow.ArrowException):
            column = column.cast(field.type)
        is_nullable = field.nullable or column.null_count > 0
        kept = field.with_type(column.type).with_nullable(is_nullable)
        table = table.set_column(k, kept, column)
    # The entry that pandas makes describes the columns as they are now.
    metadata = (schema.metadata or {}) | {b"pandas": table.schema.metadata[b"pandas"]}
    if b"pandas" not in (schema.metadata or {}):
        del metadata[b"pandas"]
    return table.replace_schema_metadata(metadata or None)


def _typed(labels: pd.Series) -> pd.Series:
    """Return labels as numbers if that keeps their spelling; empty text is null."""
    text = labels.astype(str)
    if text.str.fullmatch("0|-?[1-9][0-9]*", na=False).all():
        with contextlib.suppress(OverflowError):
            return labels.astype(np.int64)
    elif text.str.fullmatch(PLAIN, na=False).all():
        floats = [float(x) for x in text]
        if all(x in (repr(y), text_id(y)) for x, y in zip(text, floats, strict=True)):
            return pd.Series(floats, labels.index)
    return labels.mask(labels.isin([""]))


def _array(save: Callable[[Any, np.ndarray], object], sheet: Sheet) -> Writer:
    matrix = sheet.cells.to_numpy()
    if matrix.dtype.kind not in "fiu":
        labels = sheet.cells.iloc[:, [x.kind != "f" for x in sheet.cells.dtypes]]
        if not all(map(_is_float, labels.to_numpy(object).ravel())):
            raise ValueError("that format holds no labels. Write .csv instead.")
        matrix = sheet.cells.to_numpy(float, na_value=np.nan)

    def write(path: Path) -> None:
        save(file := io.BytesIO(), matrix)
        path.write_bytes(file.getvalue())

    return write


def _is_float(x: Any) -> bool:
    """Return whether a float holds this label without rounding it."""
    try:
        return pd.isna(x) is True or decimal.Decimal(str(x)) == decimal.Decimal(
            repr(float(x))
        )
    except (TypeError, ValueError, ArithmeticError):
        return False


# Each checks that the format holds a sheet, and returns the function that writes it.
_WRITERS: dict[str, Callable[[Sheet], Writer]] = {
    ".xlsx": _workbook,
    ".parquet": _parquet,
    ".npy": functools.partial(_array, np.save),
    ".mtx": functools.partial(_array, scipy.io.mmwrite),
}
