"""Files that hold a table: where it starts, and which columns are labels."""

import functools
import re
import statistics
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxmc._cli.entries import match, numbered
from jaxmc._cli.numbers import numbers, without_markers
from jaxmc._cli.sheets import Dialect, Heads, Sheet, lacks_corner, read_sheet
from jaxmc._host.warnings import warn
from jaxmc._model.tables import looks_numeric


def read_wide(
    path: Path,
    dialect: Dialect,
    header: bool | None,
    labels: Sequence[str] | None,
    known: Container[str] = (),
) -> tuple[Sheet, pd.DataFrame]:
    """The file, and its table: floats, with the label columns as text.

    ``known`` are the numeric columns of a saved model.
    """
    sheet = read_sheet(path, dialect, functools.partial(_locate, path, dialect, header))
    width = sheet.cells.shape[1]
    is_label = np.array([not _is_numeric(sheet, k, dialect) for k in range(width)])
    if labels is None:
        is_label[0] |= _are_row_numbers(sheet) and sheet.name(0) not in known
    else:
        is_label[[_position(sheet, name) for name in labels]] = True
    if is_label.all():
        raise ValueError(
            f"{path} has no numeric column. See --separator, --decimal and --missing."
        )
    numeric = np.flatnonzero(~is_label).tolist()
    advice = "If the column holds labels, name it with --labels."
    values = numbers(sheet, numeric, dialect, advice)
    if _ends_in_totals(values):
        warn(
            f"Line {sheet.cells.index[-1]} of {path} holds the sums of the columns, "
            "and is taken for data. Remove it, or it will sway the estimates."
        )
    columns = dict(zip(numeric, values.T, strict=True))
    texts = {k: sheet.text(k).to_numpy() for k in range(width) if is_label[k]}
    table = pd.DataFrame(columns | texts)[range(width)].astype(
        dict.fromkeys(texts, "category")
    )
    table.index = pd.Index(
        functools.reduce(lambda a, b: a + " " + b, texts.values())
        if texts
        else [f"line {k}" for k in sheet.cells.index]
    )
    return sheet, table.set_axis([sheet.name(k) for k in range(width)], axis=1)


def _ends_in_totals(values: np.ndarray) -> bool:
    sums = np.nansum(values[:-1], axis=0)
    is_sum = np.isclose(values[-1], sums, rtol=1e-3, atol=0) & (sums != 0)
    return bool(len(values) > 3 and is_sum.sum() > max(len(sums) / 2, 1))


def _position(sheet: Sheet, name: str) -> int:
    found = match(sheet.path, sheet.header or [], [name])
    if not (found := found or numbered([name], sheet.cells.shape[1])):
        raise ValueError(f"--labels names {name}, which is no column of {sheet.path}.")
    return found[0]


def _distinct(text: pd.Series, dialect: Dialect) -> pd.Series:
    return without_markers(pd.Series(text.unique(), dtype=str), dialect).dropna()


def _is_numeric(sheet: Sheet, position: int, dialect: Dialect) -> bool:
    """A column that is half numbers counts, so that its other cells raise an error."""
    if (kind := sheet.cells[position].dtype.kind) != "O":
        return kind in "fiu"
    distinct = _distinct(sheet.text(position), dialect)
    if distinct.empty:
        return sheet.header is None or bool(sheet.header[position].strip())
    if looks_numeric(distinct):
        return True
    if position > 0 and looks_numeric(
        distinct.str.replace(r"(?<=\d) ?\D+$", "", regex=True)
    ):
        warn(
            f"Column {sheet.name(position)} holds numbers with text, such as "
            f"{distinct.iloc[0]!r}, and was passed through. Remove the text to fill it."
        )
    return False


def _are_row_numbers(sheet: Sheet) -> bool:
    """Whether the first column has no name, or a distinct integer on each line."""
    if sheet.header is None:
        return False
    text = sheet.text(0)
    is_index = text.is_unique and text.str.fullmatch(r"\d+").all()
    return bool(is_index and sheet.cells.shape[1] > 2) or not sheet.header[0].strip()


def _locate(
    path: Path, dialect: Dialect, header: bool | None, heads: Heads
) -> tuple[str, int, bool]:
    separator = next((mark for mark, head in heads.items() if _splits(head)), None)
    if separator is None:
        raise ValueError(
            f"{path} does not split into columns. See --separator and --skip-rows."
        )
    head = heads[separator]
    filled = {k: [bool(x.strip()) for x in fields] for k, fields in head.items()}
    width = max(sum(marks) for marks in filled.values())
    line = next(iter(head))
    # Titles fill at most half of a line, where a header fills all but one cell.
    full = next(
        k for k in head if sum(filled[k]) >= max(width - 1, 2) or k == max(head)
    )
    titles = [k for k in head if k < full]
    is_titled = titles and all(2 * sum(filled[k]) <= width + 1 for k in titles)
    if is_titled and _is_header(path, dialect, head, full, header):
        return separator, full, True
    if header is None:
        header = _is_header(path, dialect, head, line, None)
    return separator, line, header


def _splits(head: dict[int, list[str]]) -> bool:
    return statistics.median_high(map(len, head.values())) > 1


def _is_header(
    path: Path,
    dialect: Dialect,
    head: dict[int, list[str]],
    line: int,
    said: bool | None,
) -> bool:
    if said is not None:
        return said
    below = pd.DataFrame([x for k, x in head.items() if k > line]).fillna("")
    if below.empty:
        return True
    fields = [""] * lacks_corner(head, line) + head[line] + [""] * below.shape[1]
    first = pd.Series(fields, dtype=str).str.strip()
    distinct = {k: _distinct(below[k].str.strip(), dialect) for k in below}
    numeric = [k for k, x in distinct.items() if len(x) and looks_numeric(x)]
    tops = without_markers(first.reindex(numeric), dialect)
    named = tops.dropna()
    if not numeric or not all(
        looks_numeric(named.iloc[k : k + 1]) for k in range(len(named))
    ):
        return True
    if tops.iloc[1:].isna().any() or not named.is_unique:
        return False
    steps = [int(x) for x in named if re.fullmatch(r"\d+", x)]
    is_sequence = len(steps) == len(named) and steps in (
        sorted(steps),
        sorted(steps)[::-1],
    )
    has_labels = any(len(x) and k not in numeric for k, x in distinct.items())
    are_years = all(1000 <= x < 3000 for x in steps)
    if is_sequence and (has_labels or are_years or steps == list(range(len(steps)))):
        return True
    if has_labels and not first[0]:
        return True
    if is_sequence or has_labels:
        raise ValueError(
            f"Line {line + 1} of {path} could be a header or data. Say which, with "
            "--header or --no-header."
        )
    return False
