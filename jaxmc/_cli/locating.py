"""Where the table in a file starts, and whether it has a header."""

import re
import statistics
from pathlib import Path

import pandas as pd

from jaxmc._cli.numbers import distinct_values, without_markers
from jaxmc._cli.sheets import Dialect, Heads, lacks_corner
from jaxmc._model.tables import looks_numeric

# Sorted integers in this range make a header. A wider range would take more rows of
# data for one, and a narrower one would ask for --header more often.
_YEARS = range(1000, 3000)
_ADVICE = "Say which, with --header or --no-header."


def locate_table(
    path: Path,
    dialect: Dialect,
    header: bool | None,
    heads: Heads,
    advice: str = _ADVICE,
) -> tuple[str, int, bool]:
    """The separator, the first line of the table, and whether that is a header."""
    separator = next((mark for mark, head in heads.items() if splits(head)), None)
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
    if is_titled and is_header(path, dialect, head, full, header, advice):
        return separator, full, True
    if header is None:
        header = is_header(path, dialect, head, line, None, advice)
    return separator, line, header


def splits(head: dict[int, list[str]]) -> bool:
    return statistics.median_high(map(len, head.values())) > 1


def is_header(
    path: Path,
    dialect: Dialect,
    head: dict[int, list[str]],
    line: int,
    declared: bool | None,
    advice: str,
) -> bool:
    if declared is not None:
        return declared
    below = pd.DataFrame([x for k, x in head.items() if k > line]).fillna("")
    if below.empty:
        return True
    fields = [""] * lacks_corner(head, line) + head[line] + [""] * below.shape[1]
    first = pd.Series(fields, dtype=str).str.strip()
    distinct = {k: distinct_values(below[k].str.strip(), dialect) for k in below}
    numeric = [k for k, x in distinct.items() if len(x) and looks_numeric(x)]
    top_cells = without_markers(first.reindex(numeric), dialect)
    named = top_cells.dropna()
    if not numeric or not all(
        looks_numeric(named.iloc[k : k + 1]) for k in range(len(named))
    ):
        return True
    if top_cells.iloc[1:].isna().any() or not named.is_unique:
        return False
    integers = [int(x) for x in named if re.fullmatch(r"\d+", x)]
    is_sequence = len(integers) == len(named) and integers in (
        sorted(integers),
        sorted(integers)[::-1],
    )
    has_labels = any(len(x) and k not in numeric for k, x in distinct.items())
    are_years = all(x in _YEARS for x in integers)
    are_positions = integers == list(range(len(integers)))
    if is_sequence and (has_labels or are_years or are_positions):
        return True
    if has_labels and not first[0]:
        return True
    if is_sequence or has_labels:
        raise ValueError(
            f"Line {line + 1} of {path} could be a header or data. {advice}"
        )
    return False
