"""Where the table in a file starts, and whether it has a header."""

import statistics
from itertools import zip_longest
from pathlib import Path

from jaxmc._files.grids import HEAD_COLUMNS, Dialect
from jaxmc._files.numbers import distinct_values, markers
from jaxmc._files.sheets import Head, lacks_corner
from jaxmc._tables.dtypes import looks_numeric

# Sorted integers in this range make a header. A wider range would take more rows of
# data for one, and a narrower one would ask for --header more often.
_YEARS = range(1000, 3000)
_ADVICE = "Say which, with --header or --no-header."


def locate_table(
    path: Path, dialect: Dialect, head: Head, advice: str = _ADVICE
) -> tuple[int, bool]:
    """The first line of the table, and whether that is a header."""
    if not splits(head):
        raise ValueError(
            f"{path} does not split into columns. See --separator and --skip-rows."
        )
    filled = {k: sum(map(bool, fields)) for k, fields in head.items()}
    width = max(filled.values())
    # Titles fill at most half of a line, where a header fills all but one cell.
    full = next(k for k in head if filled[k] >= max(width - 1, 2) or k == max(head))
    titles = [k for k in head if k < full]
    is_titled = titles and all(2 * filled[k] <= width + 1 for k in titles)
    if is_titled and is_header(path, dialect, head, full, advice):
        return full, True
    return min(head), is_header(path, dialect, head, min(head), advice)


def splits(head: Head) -> bool:
    return statistics.median_high(map(len, head.values())) > 1


def is_header(path: Path, dialect: Dialect, head: Head, line: int, advice: str) -> bool:
    if dialect.header is not None:
        return dialect.header
    rows = [x[:HEAD_COLUMNS] for k, x in head.items() if k > line]
    missing = markers(dialect)
    columns = [distinct_values(x, dialect) for x in zip_longest(*rows, fillvalue="")]
    first = [""] * lacks_corner(head, line) + head[line] + [""] * len(columns)
    numeric = [k for k, x in enumerate(columns) if x and looks_numeric(x)]
    named = [first[k] for k in numeric if first[k].lower() not in missing]
    if not numeric or not all(looks_numeric([x]) for x in named):
        return True
    has_holes = any(first[k].lower() in missing for k in numeric[1:])
    if has_holes or len(set(named)) < len(named):
        return False
    integers = [int(x) for x in named if x.isdecimal()]
    is_sorted = sorted(integers) in (integers, integers[::-1])
    is_sequence = is_sorted and len(integers) == len(named)
    has_labels = sum(map(bool, columns)) > len(numeric)
    are_years = all(x in _YEARS for x in integers)
    are_positions = integers == list(range(len(integers)))
    if is_sequence and (has_labels or are_years or are_positions):
        return True
    if has_labels and not first[0]:
        return True
    if is_sequence or has_labels:
        raise ValueError(f"Line {line} of {path} could be a header or data. {advice}")
    return False
