"""A model's file: a NumPy archive with a JSON header, and no pickle."""

import datetime
import decimal
import json
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmc._gaussian.ensemble import Ensemble
from jaxmc._gaussian.leverage import Leverage
from jaxmc._host.atomic import replacing
from jaxmc._model.categories import Categories
from jaxmc._model.discrete import Grid
from jaxmc._model.entries import as_ids
from jaxmc._model.feature_tables import Encoding
from jaxmc._model.intervals import Calibration
from jaxmc._model.liking import Liking
from jaxmc._model.losses import Loss
from jaxmc._model.priors import OrderPrior, RowPrior, TablePrior
from jaxmc._model.report import Report
from jaxmc._model.scaling import ColumnScaling
from jaxmc._model.sides import FittedAxis
from jaxmc._model.state import RowPenalty, State
from jaxmc._model.table_model import SolvedRows, TableModel, WorkingUnits

FORMAT, VERSION = "jaxmc-model", 3

# Each part of a `State`: its type, and the prefix of its keys in the file.
_PARTS: dict[str, tuple[Any, str]] = {
    "rows": (FittedAxis, "rows"),
    "cols": (FittedAxis, "cols"),
    "scaling": (ColumnScaling, "units"),
    "penalty": (RowPenalty, "penalty"),
    "calibration": (Calibration, "calibration"),
    "loss": (Loss, "loss"),
    "liking": (Liking, "liking"),
    "grid": (Grid, "grid"),
}
_TABLE_PARTS: dict[str, tuple[Any, str]] = {
    "units": (WorkingUnits, "working"),
    "ensemble": (Ensemble, "ensemble"),
    "leverage": (Leverage, "leverage"),
    "categories": (Categories, "categories"),
}
_PRIORS: dict[str, tuple[Any, str]] = {
    "table": (TablePrior, "features"),
    "order": (OrderPrior, "order"),
}
# Fields that the header holds: to plain values, and back.
_IN_HEADER: dict[str, tuple[Any, Any]] = {
    "ids": (
        lambda ids: [_encode(x) for x in ids],
        lambda ids: as_ids("ids", [_decode(x) for x in ids]),
    ),
    "name": (str, str),
    **dict.fromkeys(Categories._fields, (lambda x: _encode(x), lambda x: _decode(x))),
    "encoding": (
        lambda x: _encode(x.to_plain()),
        lambda x: Encoding.from_plain(_decode(x)),
    ),
}
# The format fixes the keys. These fields are stored under other names than their own.
_STORED_AS = {
    "penalty.intercept": "penalty.flat",
    "penalty.offset_variance": "penalty.offset",
    "calibration.coefficients": "calibration.thinness",
    "calibration.null_errors": "calibration.blind",
}
_OBSERVED_KEY, _WEIGHTS_KEY, _PATTERN_KEY = "seen", "cell_weights", "pattern"
_SPREADS_KEY, _RATIOS_KEY = "spreads", "error_ratios"

# What JSON lacks, by tag: the type, its parts, and the way back from them.
_TAGGED: dict[str, tuple[Any, Any, Any]] = {
    "tuple": (tuple, list, lambda *parts: parts),
    "dict": (dict, lambda x: list(x.items()), lambda *pairs: dict(pairs)),
    "missing": (type(pd.NA) | type(pd.NaT), lambda x: [], lambda: None),
    "timestamp": (datetime.datetime, lambda x: [x.isoformat()], pd.Timestamp),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda x: [str(pd.Timedelta(x))], pd.Timedelta),
    "period": (pd.Period, lambda x: [str(x), x.freqstr], pd.Period),
    "interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
    "uuid": (uuid.UUID, lambda x: [str(x)], uuid.UUID),
    "decimal": (decimal.Decimal, lambda x: [str(x)], decimal.Decimal),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
}


def write(path: Path, report: Report, state: State) -> None:
    header = {"format": FORMAT, "version": VERSION, "report": _encode(vars(report))}
    arrays: dict[str, Any] = {
        _OBSERVED_KEY: state.observed,
        _WEIGHTS_KEY: state.cell_weights,
        _PATTERN_KEY: state.prior.pattern,
    }
    arrays = {key: x for key, x in arrays.items() if x is not None}
    owners: list[tuple[Any, dict]] = [(state, _PARTS), (state.prior, _PRIORS)]
    if state.table_model is not None and state.solved is not None:
        owners.append((state.table_model, _TABLE_PARTS))
        arrays[_SPREADS_KEY] = state.solved.spreads
        arrays[_RATIOS_KEY] = state.table_model.error_ratios
    for owner, parts in owners:
        for part, (kind, prefix) in parts.items():
            for name, value in zip(
                kind._fields, getattr(owner, part) or (), strict=False
            ):
                if name in _IN_HEADER:
                    header[_key(prefix, name)] = _IN_HEADER[name][0](value)
                else:
                    arrays[_key(prefix, name)] = value
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read(path: Path) -> tuple[Report, State]:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["format"] != FORMAT:
                    raise ValueError("its format is foreign")
                if header["version"] <= VERSION:
                    return Report(**_decode(header["report"])), _state(header, archive)
        except (
            zipfile.BadZipFile,
            EOFError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{path} is not a jaxmc model, or is truncated or damaged ({error}). "
                "Copy it again, or fit and save the model anew."
            ) from None
    raise ValueError(
        f"{path} has format version {header['version']}, but this jaxmc reads up to "
        f"{VERSION}. Upgrade jaxmc."
    )


def _state(header: dict[str, Any], archive: Any) -> State:
    """What the file lacks, as one of version 1 does, takes its default."""

    def field(name: str, key: str) -> Any:
        return _IN_HEADER[name][1](header[key]) if key in header else archive[key][()]

    def read(parts: dict[str, tuple[Any, str]]) -> dict[str, Any]:
        found = {}
        for part, (kind, prefix) in parts.items():
            keys = {name: _key(prefix, name) for name in kind._fields}
            fields = {
                k: field(k, key)
                for k, key in keys.items()
                if key in header or key in archive
            }
            if fields:
                found[part] = kind(**fields)
        return found

    state = State(
        **read(_PARTS),
        observed=archive[_OBSERVED_KEY],
        prior=RowPrior(**read(_PRIORS), pattern=archive.get(_PATTERN_KEY)),
        cell_weights=archive.get(_WEIGHTS_KEY),
    )
    if parts := read(_TABLE_PARTS):
        model = TableModel(**parts, error_ratios=archive[_RATIOS_KEY])
        return state._replace(
            table_model=model, solved=SolvedRows(archive[_SPREADS_KEY])
        )
    return state


def _key(prefix: str, field: str) -> str:
    key = f"{prefix}.{field}"
    return _STORED_AS.get(key, key)


def _encode(x: Any) -> Any:
    if isinstance(x, np.datetime64):
        x = pd.Timestamp(x)
    x = x.item() if isinstance(x, np.generic) else x
    if x is None or isinstance(x, str | int | float):
        return x
    for tag, (kind, parts, _) in _TAGGED.items():
        if isinstance(x, kind):
            return [tag, *map(_encode, parts(x))]
    raise TypeError(
        f"The id {x!r} cannot be saved: a {type(x).__name__} would need pickle. Fit "
        "with ids that are text, numbers, dates, or tuples of those."
    )


def _decode(x: Any) -> Any:
    return _TAGGED[x[0]][2](*map(_decode, x[1:])) if isinstance(x, list) else x
