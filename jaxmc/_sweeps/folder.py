"""A sweep on disk: settings.json, trials.csv and summary.csv."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmc._host.atomic import replacing
from jaxmc._sweeps.grid import TRIAL
from jaxmc._sweeps.results import summarize, tidy

FORMAT, VERSION = "jaxmc-sweep", 1
SETTINGS, TRIALS, SUMMARY = "settings.json", "trials.csv", "summary.csv"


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
    return tidy(_read_trials(Path(folder)), settings)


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
        return _read_trials(folder)
    for name in (TRIALS, SUMMARY):
        if (folder / name).exists():
            raise ValueError(
                f"{folder} holds a {name} but no {SETTINGS}, so it is not a sweep. "
                "Choose another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / SETTINGS) as draft:
        header = {"format": FORMAT, "version": VERSION}
        draft.write_text(json.dumps(header | settings) + "\n", encoding="utf-8")
    return _read_trials(folder)


def store(folder: Path, trials: pd.DataFrame) -> None:
    """Add trials. The file is read again, in case another run has added some too."""
    stored = _read_trials(folder)
    if len(stored) and set(stored) != set(trials):
        raise ValueError(
            f"The trials in {folder} have the columns {list(stored)}, but the new ones "
            f"have {list(trials)}. Give the changed function a new name and folder."
        )
    both = tidy(pd.concat([stored, trials]) if len(stored) else trials, {})
    for name, table in ((TRIALS, both), (SUMMARY, summarize(both))):
        with replacing(folder / name) as draft:
            table.to_csv(draft, index=False)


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
    return settings


def _read_trials(folder: Path) -> pd.DataFrame:
    path = folder / TRIALS
    if not path.exists():
        return pd.DataFrame(columns=[*TRIAL, "revealed"])
    read: Any = functools.partial(pd.read_csv, keep_default_na=False, na_values=[""])
    try:
        table = read(path, dtype={"weights": str, "trial": int})
        # Python reads back each float exactly; not every version of pandas does.
        floats = list(table.select_dtypes(float))
        table[floats] = read(path, usecols=floats, dtype=object)[floats].astype(float)
        verdicts = table.filter(["recovered", "failed"])
        if table[TRIAL].isna().any(axis=None) or verdicts.isna().any(axis=None):
            raise ValueError("a row is incomplete")
    except (ValueError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Remove the bad rows, or the file, and run "
            "the sweep again to make up for them."
        ) from None
    return table
