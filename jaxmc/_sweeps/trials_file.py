"""Reading trials.csv, as a sweep wrote it or as a spreadsheet saved it again."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxmc._sweeps.columns import NAMES, POINT
from jaxmc._sweeps.grid import NO_WEIGHTS, Description
from jaxmc._sweeps.parts import Value, listed
from jaxmc._sweeps.results import tidy

# A spreadsheet keeps six digits or more of a number, unless it is told to round.
_ROUNDING = 1e-5
_TRUTHS = {"true": True, "false": False}


def read_trials(path: Path, settings: Description) -> pd.DataFrame:
    """Read the trials of a sweep with these settings. A missing file has none."""
    place = [*POINT, *NAMES, *settings["parameters"], "trial", "revealed"]
    if not path.exists():
        return pd.DataFrame(columns=place)
    try:
        cells = _cells(path.read_bytes())
        if "sampler" not in cells and "method" not in cells:
            cells = _from_version_1(cells, settings)
        if missing := [name for name in place if name not in cells]:
            raise ValueError(f"its first line lacks the column {missing[0]}")
        table = _parsed(cells[[*place, *cells.columns.difference(place)]], settings)
        _check_complete(table, place)
        return tidy(table, {})
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not in UTF-8. Save it as CSV UTF-8.") from None
    except ValueError as error:
        raise ValueError(
            f"{path} is damaged ({str(error).strip()}). Mend or remove the bad rows, "
            "or remove the file, and run the sweep again to make up for them."
        ) from None


def _cells(data: bytes) -> pd.DataFrame:
    """Split the file into cells of text, indexed by the numbers of their lines."""
    header = re.split(b"[\r\n]", data, maxsplit=1)[0].decode("utf-8-sig")
    # A row that is cut inside a number would still read as a whole one.
    if not data.endswith((b"\n", b"\r")):
        raise ValueError("no line break ends the last row, so it may be cut short")
    if "n_rows" not in header:
        raise ValueError(f"its first line must name the columns, but is {header!r:.60}")
    cells = pd.read_csv(
        io.BytesIO(data),
        sep=max(",;\t|", key=header.count),  # no column's name holds one of them
        dtype=object,
        keep_default_na=False,
        na_values=[""],
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    if not isinstance(cells.index, pd.RangeIndex):
        raise ValueError("line 2 has more cells than the first line has names")
    cells.index += 2
    cells = cells.rename(columns=str.strip).dropna(how="all")
    for name in cells.columns:
        if not name.isidentifier() and cells.pop(name).notna().any():
            raise ValueError(f"no sweep writes the column {name!r}")
    return cells


def _from_version_1(cells: pd.DataFrame, settings: Description) -> pd.DataFrame:
    """Add the columns that version 1 lacks: method, sampler and proved_at."""
    method, sampler = settings["method"], settings["sampler"]
    if not (isinstance(method, str) and isinstance(sampler, str)):
        return cells
    cells = cells.assign(method=method, sampler=sampler)
    is_certified = method == "certificate"
    return cells.assign(proved_at=cells.get("rate")) if is_certified else cells


def _parsed(cells: pd.DataFrame, settings: Description) -> pd.DataFrame:
    """Convert each column to the type that the sweep gave it."""
    # Shares and exponents have no thousands, so a comma in one is the decimal mark.
    has_commas = any(
        "," in x for x in {*cells.revealed.dropna(), *cells.exponent.dropna()}
    )

    def number(text: str) -> int | float:
        if has_commas and "." in text:
            raise ValueError("has a point, in a file with decimal commas")
        text = text.replace(",", ".") if has_commas else text
        try:
            return int(text) if text.lstrip("-").isdecimal() else float(text)
        except ValueError:
            raise ValueError("is neither a plain number nor True or False") from None

    def whole(text: str) -> int:
        if not float(found := number(text)).is_integer():
            raise ValueError("is not a whole number")
        return int(found)

    def outcome(text: str) -> int | float:
        return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else number(text)

    def on_axis(values: Sequence[Value], is_open: bool) -> Callable[[str], Value]:
        def parse(text: str) -> Value:
            names = {x.strip(): x for x in values if isinstance(x, str)}
            found = names.get(text, text) if names else number(text)
            if isinstance(values[0], float):
                # A rounded rate would make a stored trial count as another one.
                nearest = values[int(np.abs(np.subtract(values, found)).argmin())]
                if np.isclose(found, nearest, _ROUNDING, 0):
                    return nearest
            if found not in values and not is_open:
                raise ValueError(f"is none of the sweep's values, {list(values)}")
            return type(values[0])(found)

        return parse

    parsers: dict[str, Callable[[str], Value]] = {
        name: on_axis(values, name == "rate" and settings["adaptive"])
        for name, values in _axes(settings).items()
    }
    parsers |= {"trial": whole, "revealed": lambda text: float(number(text))}
    if "certificate" in _axes(settings)["method"]:
        parsers["proved_at"] = on_axis(settings["rates"], is_open=True)
    return pd.DataFrame(
        {
            name: _column(cells[name], parsers.get(name, outcome))
            for name in cells.columns
        }
    )


def _axes(settings: Description) -> Mapping[str, Sequence[Value]]:
    """The values that each coordinate of a trial may have."""
    n_rows, n_cols = zip(*settings["shapes"], strict=True)
    return {
        "n_rows": n_rows,
        "n_cols": n_cols,
        "rank": settings["ranks"],
        "exponent": settings["exponents"],
        "rate": settings["rates"],
        "weights": [*settings["weights"], NO_WEIGHTS],
        "method": listed(settings["method"]),
        "sampler": listed(settings["sampler"]),
        **settings["parameters"],
    }


def _column(texts: pd.Series, parse: Callable[[str], Value]) -> pd.Series:
    """Parse each distinct text once. An empty cell becomes NaN."""
    codes, distinct = pd.factorize(texts)
    values = []
    for text in distinct:
        try:
            values.append(parse(text.strip()))
        except ValueError as error:
            line = texts.index[codes == len(values)][0]
            raise ValueError(
                f"{text!r} as {texts.name} on line {line} {error}"
            ) from None
    holes = [np.nan] if (codes < 0).any() else []
    return pd.Series([*values, *holes]).take(codes).set_axis(texts.index)


def _check_complete(table: pd.DataFrame, place: list[str]) -> None:
    """Require every coordinate, and a method's verdicts in all of its rows or none."""
    has_verdict = table.filter(["recovered", "failed"]).notna()
    is_expected = has_verdict.groupby(table.method, dropna=False).transform("any")
    holes = table[place].isna().join(is_expected & ~has_verdict)
    if holes.any(axis=None):
        row, column = np.argwhere(holes.to_numpy())[0]
        raise ValueError(f"line {holes.index[row]} has no {holes.columns[column]}")
