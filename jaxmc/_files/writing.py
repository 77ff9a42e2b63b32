"""Results as files, in the format that their names give."""

import contextlib
import datetime
import decimal
import functools
import gc
import io
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io

from jaxmc._files.grids import format_of, suffixes
from jaxmc._files.numbers import PLAIN
from jaxmc._files.sheets import Sheet
from jaxmc._files.streams import writing_to
from jaxmc._host.atomic import check_writable, replace_all
from jaxmc._host.warnings import warn

Writer = Callable[[Any], object]

# The limits of the .xlsx format: its shape, less one row for the header; the length of
# a text; and the integers that a spreadsheet does not round.
_WORKBOOK_SHAPE, _MAX_CELL_LENGTH, _MAX_INTEGER = (1_048_575, 16_384), 32_767, 10**15
_FORMULA = r"\s*[-=+@]\s*\S"


def check_outputs(outputs: list[Path], sources: Iterable[Path | None]) -> None:
    """Before the fit, so that a fault costs no waiting."""
    taken = {source.resolve(): source for source in sources if source}
    for output in outputs:
        if (other := taken.get(output.resolve())) is not None:
            raise ValueError(f"The output would replace {other}. Choose another name.")
        check_writable(output)
        taken[output.resolve()] = output


def check_format(path: Path | None, sheet: Sheet) -> None:
    """Whether that format can hold a result like this sheet."""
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
    sheets: Mapping[Path | None, Sheet], others: Mapping[Path, Writer], escapes: bool
) -> None:
    """No file is replaced until all are written. None is standard output."""

    def write(path: Path | None, target: Any) -> None:
        if path and (kind := format_of(path)) != "text":
            _WRITERS[kind](sheets[path])(target)
        else:
            _write_text(_guarded(sheets[path], escapes), path, target)

    if None in sheets:
        with writing_to(sys.stdout) as stream:
            write(None, stream)
    replace_all({**others, **{x: functools.partial(write, x) for x in sheets if x}})


def _write_text(sheet: Sheet, path: Path | None, target: Any) -> None:
    kind, compression = suffixes(path or Path())
    options: Any = {"header": sheet.header or False, "index": False}
    if path and compression == ".zip":
        options["compression"] = {"method": "zip", "archive_name": path.stem}
    # Python quotes a cell for a carriage return only where lines end with one.
    if any("\r" in str(x) for x in _texts(sheet)):
        options["lineterminator"] = "\r\n"
    sheet.cells.to_csv(
        target, sep="\t" if kind == ".tsv" else ",", float_format=_shortest, **options
    )


def _shortest(number: Any) -> str:
    return str(number).removesuffix(".0")


def _texts(sheet: Sheet) -> set[str]:
    cells = sheet.cells.iloc[:, [x.kind == "O" for x in sheet.cells.dtypes]]
    found = (*(sheet.header or ()), *cells.to_numpy(object).ravel())
    return {x for x in found if isinstance(x, str)}


def _guarded(sheet: Sheet, escapes: bool) -> Sheet:
    """A text file has no types, so a spreadsheet runs what looks like a formula."""
    texts = pd.Series(list(_texts(sheet)), dtype=str)
    risky = set(
        texts[texts.str.match(_FORMULA) & ~texts.str.strip().str.fullmatch(PLAIN)]
    )
    if risky and not escapes:
        warn(
            f"A spreadsheet would take labels such as {min(risky)!r} for formulas in a "
            "text file. To open it in one, write to a name that ends in .xlsx, or pass "
            "--escape-formulas."
        )
    if not (risky and escapes):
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
    """On a full disk, openpyxl's temporary files fail again as they are collected."""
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
    """What a workbook has no type for becomes text."""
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
    for field in origin.schema if origin else ():
        k = table.schema.get_field_index(field.name)
        if k >= 0 and table.field(k).type != field.type:
            # The stored type, unless the fills need another.
            with contextlib.suppress(pyarrow.ArrowException):
                table = table.set_column(k, field.name, table[k].cast(field.type))

    def write(path: Path) -> None:
        with path.open("wb") as file:
            pyarrow.parquet.write_table(table, file)

    return write


def _typed(labels: pd.Series) -> pd.Series:
    """Ids become integers where those are spelled the same, and empty text a null."""
    if labels.astype(str).str.fullmatch("0|-?[1-9][0-9]*", na=False).all():
        with contextlib.suppress(OverflowError):
            return labels.astype(np.int64)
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
    """Whether a float holds this label without rounding it."""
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
