"""Results as files, in the format that their names give."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io

from jaxmc._cli.sheets import Sheet
from jaxmc._cli.streams import writing_to
from jaxmc._host.atomic import replacing
from jaxmc._host.warnings import warn

# The limits of the .xlsx format, less one row for the header.
_WORKBOOK_SHAPE = (1_048_575, 16_384)


def check_outputs(outputs: list[Path], sources: Iterable[Path | None]) -> None:
    """Before the fit, so that a fault costs no waiting."""
    taken = {source.resolve(): source for source in sources if source}
    for output in outputs:
        if output.is_dir() or not os.access(output.parent, os.W_OK):
            raise ValueError(
                f"{output} must be a file in a folder that can be written to."
            )
        if (other := taken.get(output.resolve())) is not None:
            raise ValueError(f"The output would replace {other}. Choose another name.")
        taken[output.resolve()] = output


def write_all(sheets: Mapping[Path | None, Sheet]) -> None:
    """No file is replaced until all are written. None is standard output."""
    with contextlib.ExitStack() as drafts:
        for path, sheet in sheets.items():
            kind = "" if path is None else path.suffix.lower()
            target = writing_to(sys.stdout) if path is None else replacing(path)
            draft: Any = drafts.enter_context(target)
            if kind in _WRITERS:
                with draft.open("wb") as file:
                    _WRITERS[kind](sheet, file)
            else:
                _write_text(sheet, draft, "\t" if kind == ".tsv" else ",")


def _write_text(sheet: Sheet, file: Any, separator: str) -> None:
    header: Any = sheet.header or False
    sheet.cells.to_csv(
        file, sep=separator, header=header, index=False, float_format=_shortest
    )
    texts = [x for _, x in sheet.cells.items() if x.dtype.kind == "O"]
    if any(
        x.astype(str).str.startswith("=").any() for x in [pd.Series(header), *texts]
    ):
        warn(
            "A label starts with =, which a spreadsheet takes for a formula in a text "
            "file. To open it in one, write to a name that ends in .xlsx."
        )


def _shortest(number: Any) -> str:
    return repr(float(number)).removesuffix(".0")


def _write_workbook(sheet: Sheet, file: Any) -> None:
    import openpyxl

    if any(np.greater(sheet.cells.shape, _WORKBOOK_SHAPE)):
        raise ValueError("The result is too large for .xlsx. Write .csv or .parquet.")
    book = openpyxl.Workbook(write_only=True)
    page = book.create_sheet()

    def cell(value: Any) -> Any:
        if isinstance(value, float) and np.isinf(value):
            value = str(value)
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        if openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.search(value):
            raise ValueError(
                f"{value!r} has a character that .xlsx forbids. Write .csv."
            )
        text = openpyxl.cell.WriteOnlyCell(page, value)
        text.data_type = "s"  # never a formula
        return text

    rows = [sheet.header] if sheet.header else []
    for row in [
        list(map(cell, row)) for row in (*rows, *sheet.cells.astype(object).to_numpy())
    ]:
        page.append(row)
    book.save(file)


def _write_parquet(sheet: Sheet, file: Any) -> None:
    cells = sheet.cells.infer_objects()
    cells = cells.astype({k: "string" for k, x in cells.items() if x.dtype == object})
    names = [sheet.name(k) for k in range(cells.shape[1])]
    cells.set_axis(names, axis=1).to_parquet(file, index=False)


def _matrix(sheet: Sheet) -> np.ndarray:
    try:
        return sheet.cells.to_numpy().astype(float)
    except (TypeError, ValueError):
        raise ValueError("That format holds no labels. Write .csv instead.") from None


_WRITERS = {
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
    ".npy": lambda sheet, file: np.save(file, _matrix(sheet)),
    ".mtx": lambda sheet, file: scipy.io.mmwrite(file, _matrix(sheet)),
}
