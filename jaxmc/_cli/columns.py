"""``--column`` and the other flags that name columns, as a fit's options."""

import argparse
import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxmc._files.sheets import Sheet
from jaxmc._files.tables import TableFile
from jaxmc._tables.columns import CATEGORY, LABEL
from jaxmc._tables.ids import folded, text_id
from jaxmc._tables.ranges import Range
from jaxmc._tables.table import Hints

_CODE_OF_COLUMN = re.compile(r"(.+)=([-+]?\d+(?:[.,]\d+)?)")


class Said(NamedTuple):
    """The flags about columns, sorted by the file that they are about."""

    kinds: dict[int, str | Range]  # of a table's columns, by position
    of_all: str | None  # "number" or "real", for all other numbers
    bounds: dict[str | None, str | Range]  # by name, and under None for all others
    features: dict[str, str]  # the roles of features, by name
    flags: dict[str, str]  # the flag that gave each of those

    @property
    def roles(self) -> dict[int, str]:
        return Hints(self.kinds).roles


def said_of_columns(args: argparse.Namespace, table: Sheet | None) -> Said:
    """Sort the flags for a table, or for entries if it is None.

    Among entries, the name of the values stands for all numbers.
    """
    has_features = bool(args.row_features or args.col_features)
    given = [("--column", *x) for x in args.column]
    given += [("--labels", x, LABEL) for x in args.labels]
    given += [("--categories", x, CATEGORY) for x in args.categories if uses_text(args)]
    said, of_all = Said({}, None, dict(args.bounds), {}, {}), None
    values = [] if table else list(map(folded, args.entries[2:]))
    for flag, name, kind in given:
        name = None if name and folded(name) in values else name
        is_range = not isinstance(kind, str)
        if is_range and (name is None or table is None):
            said.bounds[name] = kind
        elif name is None:
            of_all = str(kind)
        elif table and (
            is_range
            or not has_features
            or (flag != "--categories" and table.find(name) is not None)
        ):
            said.kinds[table.position(name, flag)] = kind
        else:
            said.features[name], said.flags[name] = Hints({0: kind}).roles[0], flag
    return said._replace(of_all=of_all)


def codes_by_column(
    args: argparse.Namespace, table: Sheet, labels: list[str]
) -> dict[str, list[float]]:
    """Return the numbers of each ``--missing COLUMN=NUMBER``, by the column's label."""
    codes: dict[str, list[float]] = {}
    for marker in args.missing:
        if found := _CODE_OF_COLUMN.fullmatch(marker):
            label = labels[table.position(found[1], "--missing")]
            codes.setdefault(label, []).append(float(found[2].replace(",", ".")))
    return codes


def entry_markers(args: argparse.Namespace) -> list[str]:
    """Return the markers of ``--missing`` for entries, whose values are one column."""
    name, markers = args.entries[-1], []
    for marker in args.missing:
        found = _CODE_OF_COLUMN.fullmatch(marker)
        if found and found[1].strip().casefold() != name.strip().casefold():
            raise ValueError(
                f"--missing names {found[1]}, but with --entries only the values, in "
                f"{name}, can be missing. Pass --missing={found[2]}."
            )
        markers.append(found[2] if found else marker)
    return markers


def uses_text(args: argparse.Namespace) -> bool:
    """Return whether a table's text may inform its numbers."""
    return [x.lower() for x in args.categories] != ["none"]


def check_features(said: Said, sheets: list[Sheet]) -> None:
    """Refuse a name that was left for the files of features, if none of them has it."""
    for name, flag in said.flags.items():
        if all(x.find(name, by_number=False) is None for x in sheets):
            raise ValueError(
                f"{flag} names {name}, which is no column of a table, of "
                "--row-features or of --col-features."
            )


def table_options(said: Said, table: TableFile, labels: list[str]) -> dict[str, object]:
    """Return the options ``columns`` and ``bounds`` for a table with these labels."""
    columns = {labels[k]: x for k, x in said.kinds.items() if k in table.positions}
    if columns and said.of_all:
        columns = dict.fromkeys(table.numbers, said.of_all) | columns
    sheet = table.sheet
    own = {
        labels[sheet.position(k, "--bounds")]: x for k, x in said.bounds.items() if k
    }
    return {
        "columns": columns or said.of_all,
        "bounds": _bounds(said, own, table.numbers),
    }


def entry_options(said: Said, col_ids: Iterable[str]) -> dict[str, object]:
    """Return the options ``columns`` and ``bounds`` for entries."""
    own = {text_id(name): x for name, x in said.bounds.items() if name}
    return {"columns": said.of_all, "bounds": _bounds(said, own, col_ids)}


def _bounds(said: Said, own: dict[str, str | Range], labels: Iterable[str]) -> object:
    common = said.bounds.get(None, "auto")
    rest = dict.fromkeys(labels, common) if own and common != "auto" else {}
    return rest | own or common
