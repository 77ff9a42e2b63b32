"""A sweep on disk: settings.json, trials.csv and summary.csv."""

import json
import os
from pathlib import Path

import pandas as pd
from filelock import FileLock

from jaxmc._host.atomic import replacing
from jaxmc._sweeps.grid import Description
from jaxmc._sweeps.results import summarize, tidy
from jaxmc._sweeps.trials_file import read_trials

FORMAT, VERSION = "jaxmc-sweep", 2
SETTINGS, TRIALS, SUMMARY = "settings.json", "trials.csv", "summary.csv"
POINTS = "points.csv"
# Writers hold it from reading a file to replacing it. Readers see whole files anyway.
_LOCK = ".lock"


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
    return tidy(read_trials(Path(folder, TRIALS), settings), settings)


def claim(folder: Path, settings: Description) -> pd.DataFrame:
    """Return the folder's trials if its settings match. Make it if it is new."""
    # Looked for first, since another run writes its settings before any of them.
    results = [name for name in (TRIALS, SUMMARY, POINTS) if (folder / name).exists()]
    if not (folder / SETTINGS).exists():
        if results:
            raise ValueError(
                f"{folder} holds a {results[0]} but no {SETTINGS}, so it is not a "
                "sweep. Choose another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            if not (folder / SETTINGS).exists():
                _write_settings(folder, settings)
    _check_settings(folder, settings)
    return read_trials(folder / TRIALS, settings)


def store(folder: Path, trials: pd.DataFrame, settings: Description) -> None:
    """Add trials. The folder is read again, in case another run has written to it."""
    with FileLock(folder / _LOCK):
        if (folder / SETTINGS).exists():
            _check_settings(folder, settings)
        stored = read_trials(folder / TRIALS, settings)
        if set(trials.method) <= set(stored.method) and not set(trials) <= set(stored):
            raise ValueError(
                f"The trials in {folder} have the columns {list(stored)}, but the new "
                f"ones have {list(trials)}. Give the changed function a new name and "
                "folder."
            )
        both = tidy(pd.concat([stored, trials]) if len(stored) else trials, {})
        # First, so that no folder says version 1 and holds trials of a later one.
        _write_settings(folder, settings)
        write(folder / TRIALS, both)
        write(folder / SUMMARY, summarize(both))


def write(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as draft:
        table.to_csv(draft, index=False)


def _write_settings(folder: Path, settings: Description) -> None:
    with replacing(folder / SETTINGS) as draft:
        header = {"format": FORMAT, "version": VERSION}
        draft.write_text(json.dumps({**header, **settings}) + "\n", encoding="utf-8")


def _read_settings(folder: Path) -> Description:
    path = folder / SETTINGS
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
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


def _check_settings(folder: Path, settings: Description) -> None:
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
