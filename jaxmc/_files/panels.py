"""A file with a line for each unit and time, as the long table that `effects` takes."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from jaxmc._files.cells import markers, numbers, with_points
from jaxmc._files.entries import named_columns, timed_ids
from jaxmc._files.grids import Dialect
from jaxmc._files.layout import naming_sheets
from jaxmc._files.sheets import Sheet


def read_long_table(path: Path, names: Sequence[str], dialect: Dialect) -> pd.DataFrame:
    """Read the unit, time, outcome, treatment and covariates, under their titles."""
    with naming_sheets(path, dialect):
        sheet, chosen = named_columns(path, names, dialect)
    unit, time, outcome, treated, *covariates = chosen
    words = {k: _words(sheet, k) for k in (treated, *covariates)}
    flags = [k for k in covariates if words[k].dropna().isin(["true", "false"]).all()]
    numeric = [k for k in (outcome, *covariates) if k not in flags]
    columns = {
        unit: sheet.ids(unit, "unit").array,
        time: timed_ids(sheet, time, "time").array,
        treated: with_points(words[treated]).array,
        **{k: words[k].map({"true": 1.0, "false": 0.0}).to_numpy(float) for k in flags},
        **dict(zip(numeric, numbers(sheet, numeric).values.T, strict=True)),
    }
    table = pd.DataFrame(columns, sheet.cells.index)[chosen]
    return table.set_axis([sheet.name(k) for k in chosen], axis=1)


def _words(sheet: Sheet, position: int) -> pd.Series:
    text = sheet.text(position).str.lower()
    return text.mask(text.isin(markers(sheet.dialect)))
