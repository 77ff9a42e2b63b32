"""Files of side information: a line for each id, and a column for each feature."""

import functools
from collections.abc import Mapping, Sequence

import pandas as pd

from jaxmc._files.cells import typed_columns
from jaxmc._files.layout import Subjects
from jaxmc._files.sheets import Sheet, match
from jaxmc._tables.columns import TIME


def subjects_of(name: str, *ids: pd.Series) -> Subjects:
    """Return one side's ids in the entries and pairs, whose column is ``name``."""
    distinct = pd.concat([x.drop_duplicates() for x in ids])
    return Subjects(pd.Index(distinct), [name] * (not name.isdecimal()))


def feature_table(
    sheet: Sheet, subjects: Subjects, roles: Mapping[str, str]
) -> pd.DataFrame:
    """Return a file's features, indexed by id. ``roles`` may name other files' too."""
    if subjects.has_labels:
        skipped = match(sheet.path, sheet.titles, subjects.names) or [0]
        ids = _ids(sheet, skipped, subjects)
    else:
        sheet = sheet.with_empty_rows()
        skipped, ids = [], _in_order(sheet, subjects)
    # pandas and R write row numbers under no name.
    skipped += [0] * bool(sheet.header and not sheet.titles[0])
    kept = [k for k in range(sheet.cells.shape[1]) if k not in skipped]
    names = pd.Index([sheet.name(k) for k in kept])
    if names.empty:
        raise ValueError(f"{sheet.path} has ids but no features. See --separator.")
    if not names.is_unique:
        name = names[names.duplicated()][0]
        raise ValueError(f"{sheet.path} has more than one column {name}. Rename one.")
    found = ((sheet.find(name, by_number=False), x) for name, x in roles.items())
    # A feature that is a time is used for its value, so its cells keep their type.
    given = {k: role for k, role in found if k is not None and role != TIME}
    table, _ = typed_columns(sheet, kept, given, {}, needs_dates=True)
    table = table.set_axis(ids).set_axis(names, axis=1)
    columns = {sheet.name(k): role for k, role in given.items()}
    table.attrs = {"totals": sheet.dialect.totals, "columns": columns}
    return table


def _ids(sheet: Sheet, positions: Sequence[int], subjects: Subjects) -> pd.Index:
    """Return the rows' ids. Several columns make one id, as they do in a table."""
    parts = [sheet.ids(k, "id") for k in positions]
    ids = functools.reduce(lambda a, b: a + " " + b, parts)
    if (is_repeat := ids.duplicated()).any():
        line = ids.index[int(is_repeat.argmax())]
        raise ValueError(
            f"{sheet.path}, line {line}: the id {ids[line]!r} in column "
            f"{sheet.name(positions[0])} is repeated from line "
            f"{(ids == ids[line]).idxmax()}. Keep one line for each id."
        )
    if not ids.isin(subjects.ids).any():
        remedy = f", or name their column {', '.join(subjects.names)}"
        example = next(iter(subjects.ids), "")
        raise ValueError(
            f"{sheet.path} has none of the ids in the data, such as {example!r}: its "
            f"column {sheet.name(positions[0])} starts with {ids.iloc[0]!r}. Write "
            f"them alike, and put them first{remedy * bool(subjects.names)}."
        )
    # A name shows that the ids were put in the index on purpose.
    return pd.Index(ids, name=sheet.name(positions[0]))


def _in_order(sheet: Sheet, subjects: Subjects) -> pd.Index:
    if len(sheet.cells) != len(subjects.ids):
        raise ValueError(
            f"The table's rows have no labels, so {sheet.path} is matched in order, "
            f"but it has {len(sheet.cells):,} rows for the table's "
            f"{len(subjects.ids):,}. Give it one for each, with NA in an empty one, or "
            "give both files a column of ids (see --labels)."
        )
    return subjects.ids
