"""A sweep on disk: settings.json, trials.csv and summary.csv."""

import io
import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmc._host.atomic import replacing
from jaxmc._sweeps.columns import NAMES, POINT
from jaxmc._sweeps.parts import is_name
from jaxmc._sweeps.results import summarize, tidy

FORMAT, VERSION = "jaxmc-sweep", 2
SETTINGS, TRIALS, SUMMARY = "settings.json", "trials.csv", "summary.csv"
POINTS = "points.csv"


def load(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The trials stored in a folder, finished or not, as `run` returns them.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = jaxmc.sweeps.run(20, 1, [0.5, 8], trials=8, folder=folder)
        ...     jaxmc.sweeps.load(folder).attrs["rates"]
        [0.5, 8.0]
    """
    settings = _read_settings(Path(folder))
    return tidy(_read_trials(Path(folder), settings), settings)


def claim(folder: Path, settings: dict[str, Any]) -> pd.DataFrame:
    """The trials that the folder holds for these settings. A new folder is made."""
    if (folder / SETTINGS).exists():
        stored = _read_settings(folder)
        changes = [
            f"{name} is {stored.get(name)} there and {value} here"
            for name, value in settings.items()
            if stored.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"{folder} holds a sweep with other settings: {'; '.join(changes)}. "
                "Only the number of trials may change. Choose another folder."
            )
        return _read_trials(folder, settings)
    for name in (TRIALS, SUMMARY, POINTS):
        if (folder / name).exists():
            raise ValueError(
                f"{folder} holds a {name} but no {SETTINGS}, so it is not a sweep. "
                "Choose another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    _write_settings(folder, settings)
    return _read_trials(folder, settings)


def store(folder: Path, trials: pd.DataFrame, settings: dict[str, Any]) -> None:
    """Add trials. The file is read again, in case another run has added some too."""
    stored = _read_trials(folder, settings)
    if set(trials.method) <= set(stored.method) and not set(trials) <= set(stored):
        raise ValueError(
            f"The trials in {folder} have the columns {list(stored)}, but the new ones "
            f"have {list(trials)}. Give the changed function a new name and folder."
        )
    both = tidy(pd.concat([stored, trials]) if len(stored) else trials, {})
    # First, so that no folder says version 1 and holds trials of a later one.
    _write_settings(folder, settings)
    write(folder / TRIALS, both)
    write(folder / SUMMARY, summarize(both))


def write(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as draft:
        table.to_csv(draft, index=False)


def _write_settings(folder: Path, settings: dict[str, Any]) -> None:
    with replacing(folder / SETTINGS) as draft:
        header = {"format": FORMAT, "version": VERSION}
        draft.write_text(json.dumps(header | settings) + "\n", encoding="utf-8")


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    try:
        settings = json.loads(path.read_text(encoding="utf-8"))
        name, version = settings.pop("format"), int(settings.pop("version"))
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        name = None
    if name != FORMAT:
        raise ValueError(f"{folder} is not a sweep: {SETTINGS} is missing or foreign.")
    if version > VERSION:
        raise ValueError(
            f"{folder} has format version {version}, but this jaxmc reads up to "
            f"{VERSION}. Upgrade jaxmc."
        )
    return {"parameters": {}, "adaptive": False} | settings


def _read_trials(folder: Path, settings: dict[str, Any]) -> pd.DataFrame:
    path, parameters = folder / TRIALS, settings["parameters"]
    place = [*POINT, *NAMES, *parameters, "trial", "revealed"]
    if not path.exists():
        return pd.DataFrame(columns=place)
    texts = ["weights", *NAMES, *(k for k, x in parameters.items() if is_name(x[0]))]
    data = path.read_bytes()

    def read(**options: Any) -> pd.DataFrame:
        source = io.BytesIO(data)
        return pd.read_csv(source, keep_default_na=False, na_values=[""], **options)

    try:
        # A row that is cut inside a number would still read as a whole one.
        if not data.endswith((b"\n", b"\r")):
            raise ValueError("no line break ends the last row, so it may be cut short")
        table = read(dtype=dict.fromkeys(texts, str) | {"trial": int})
        # Python reads back each float exactly; not every version of pandas does.
        floats = list(table.select_dtypes(float).columns)
        table[floats] = read(usecols=floats, dtype=object)[floats].astype(float)
        if "sampler" not in table:
            table = _from_version_1(table, settings)
        _check_rows(table, place, texts)
        return tidy(table, {})
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Remove the bad rows, or the file, and run "
            "the sweep again to make up for them."
        ) from None


def _from_version_1(table: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    """It had one method and one sampler, and each trial had a proof of its own."""
    for k, name in enumerate(NAMES, len(POINT)):
        table.insert(k, name, settings[name])
    is_certified = settings["method"] == "certificate"
    return table.assign(proved_at=table.rate) if is_certified else table


def _check_rows(table: pd.DataFrame, place: list[str], texts: list[str]) -> None:
    verdicts = table.filter(["recovered", "failed"]).isna().groupby(table.method)
    if table[place].isna().any(axis=None) or (verdicts.nunique() > 1).any(axis=None):
        raise ValueError("a row is incomplete")
    for name in table:
        if name in texts:
            is_sound = all(map(is_name, table[name].unique()))
        else:
            is_sound = "string" not in pd.api.types.infer_dtype(table[name])
        if not is_sound:
            raise ValueError(f"the column {name} holds text that no sweep writes")
