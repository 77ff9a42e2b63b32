"""A model's file: a NumPy archive with a JSON header, and no pickle."""

import datetime
import decimal
import functools
import json
import textwrap
import uuid
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from jaxmc._host.atomic import replacing
from jaxmc._methods.axes import FittedAxis
from jaxmc._methods.calibration import Calibration
from jaxmc._methods.losses import Loss
from jaxmc._methods.convex.priors import OrderPrior, RowPrior, TablePrior
from jaxmc._methods.gaussian.categories import Categories
from jaxmc._methods.gaussian.ensemble import Ensemble
from jaxmc._methods.gaussian.leverage import Leverage
from jaxmc._methods.gaussian.model import SolvedRows, TableModel, WorkingUnits
from jaxmc._model.report import LazySignal, Report, Signal
from jaxmc._model.state import RowPenalty, State
from jaxmc._ranking.liking import Liking
from jaxmc._tables.domains import Grid
from jaxmc._tables.entries import as_ids
from jaxmc._tables.features import Encoding
from jaxmc._tables.scaling import ColumnScaling, as_bounds

FORMAT, VERSION = "jaxmc-model", 3
# The characters of a library's message that an error quotes, to keep it to a line.
_MAX_CAUSE = 100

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
_SIGNAL_PARTS: dict[str, tuple[Any, str]] = {"signal": (Signal, "signal")}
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
_NO_SIGNAL_KEY = "signal.undefined"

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
    figures = {k: x for k, x in vars(report).items() if not k.startswith("_")}
    header = {"format": FORMAT, "version": VERSION, "report": _encode(figures)}
    arrays: dict[str, Any] = {
        _OBSERVED_KEY: state.observed,
        _WEIGHTS_KEY: state.cell_weights,
        _PATTERN_KEY: state.prior.pattern,
    }
    found = _parts_of(state, _PARTS) + _parts_of(state.prior, _PRIORS)
    if state.table_model is not None and state.solved is not None:
        found += _parts_of(state.table_model, _TABLE_PARTS)
        arrays[_SPREADS_KEY] = state.solved.spreads
        arrays[_RATIOS_KEY] = state.table_model.error_ratios
    if isinstance(signal := report._signal.get(), str):
        header[_NO_SIGNAL_KEY] = signal
    else:
        found.append((signal, _SIGNAL_PARTS["signal"][1]))
    for part, prefix in found:
        for name, value in part._asdict().items():
            if name in _IN_HEADER:
                header[_key(prefix, name)] = _IN_HEADER[name][0](value)
            else:
                arrays[_key(prefix, name)] = value
    arrays = {key: x for key, x in arrays.items() if x is not None}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def _parts_of(owner: Any, parts: dict[str, tuple[Any, str]]) -> list[tuple[Any, str]]:
    """Those that it has, each with its prefix."""
    found = ((getattr(owner, name), prefix) for name, (_, prefix) in parts.items())
    return [x for x in found if x[0] is not None]


def read(path: Path) -> tuple[Report, State]:
    with path.open("rb") as file:
        try:
            members = _members(file)
            header = json.loads(members["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError("its format is foreign")
            if header["version"] <= VERSION:
                state = _state(header, members)
                return _report(header, members, state), state
        except MemoryError:
            raise
        # Damaged bytes raise errors of many types, in zipfile and its decompressors.
        except Exception as error:
            cause = textwrap.shorten(str(error), _MAX_CAUSE) or type(error).__name__
            raise ValueError(
                f"{path} is not a jaxmc model, or is truncated or damaged ({cause}). "
                "Copy it again, or fit and save the model anew."
            ) from None
    raise ValueError(
        f"{path} has format version {header['version']}, but this jaxmc reads up to "
        f"{VERSION}. Upgrade jaxmc."
    )


def _members(file: BinaryIO) -> dict[str, np.ndarray]:
    """All of them, checked first: a damaged one must not pass for an absent one."""
    with np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip is not None
        if name := archive.zip.testzip():
            raise ValueError(f"its member {name!r} is altered")
        # A wrong length in the directory turns the later members into a comment.
        if any(info.comment for info in archive.zip.infolist()):
            raise ValueError("its directory is altered")
        return dict(archive)


def _read_parts(
    header: dict[str, Any], members: dict, parts: dict[str, tuple[Any, str]]
) -> dict[str, Any]:
    """What the file lacks, as one of version 1 does, takes its default."""
    found = {}
    for part, (kind, prefix) in parts.items():
        keys = {name: _key(prefix, name) for name in kind._fields}
        fields = {
            k: _IN_HEADER[k][1](header[key]) if key in header else members[key][()]
            for k, key in keys.items()
            if key in header or key in members
        }
        if fields:
            found[part] = kind(**fields)
    return found


def _state(header: dict[str, Any], members: dict) -> State:
    read = functools.partial(_read_parts, header, members)
    state = State(
        **read(_PARTS),
        observed=members[_OBSERVED_KEY],
        prior=RowPrior(**read(_PRIORS), pattern=members.get(_PATTERN_KEY)),
        cell_weights=members.get(_WEIGHTS_KEY),
    )
    if parts := read(_TABLE_PARTS):
        model = TableModel(**parts, error_ratios=members[_RATIOS_KEY])
        return state._replace(
            table_model=model, solved=SolvedRows(members[_SPREADS_KEY])
        )
    return state


def _report(header: dict[str, Any], members: dict, state: State) -> Report:
    fields = {"bounds": as_bounds(state.scaling, state.cols.ids)}
    signal = _read_parts(header, members, _SIGNAL_PARTS).get("signal")
    known = signal or header.get(_NO_SIGNAL_KEY)
    lazy: Any = {"_signal": LazySignal(known)} if known else {}
    return Report(**fields | _decode(header["report"]) | lazy)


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
