"""A model's file: a NumPy archive with a JSON header, and no pickle."""

import dataclasses
import datetime
import decimal
import json
import textwrap
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from jaxmc._components.principal import LazySignal, Signal
from jaxmc._host.atomic import replacing
from jaxmc._methods.axes import FittedAxis
from jaxmc._methods.base import Rows
from jaxmc._methods.calibration import Calibration
from jaxmc._methods.convex.model import Convex, RowPenalty
from jaxmc._methods.convex.priors import OrderPrior, RowPrior, TablePrior
from jaxmc._methods.convex.short_rows import ShortRows
from jaxmc._methods.gaps import Widening
from jaxmc._methods.gaussian.ensemble import Ensemble
from jaxmc._methods.gaussian.leverage import Leverage
from jaxmc._methods.gaussian.model import Gaussian
from jaxmc._methods.gaussian.predictors import Predictors
from jaxmc._methods.gaussian.relations import Relations
from jaxmc._methods.gaussian.units import Warps, WorkingUnits
from jaxmc._methods.losses import Loss
from jaxmc._model.report import Report
from jaxmc._model.state import State
from jaxmc._ranking.liking import Liking, liking_from_estimates
from jaxmc._ranking.picks import ChoiceModel, PatternSpectrum
from jaxmc._ranking.top import LazyChoice
from jaxmc._tables.categories import Categories
from jaxmc._tables.columns import Column
from jaxmc._tables.domains import Domain, Grid
from jaxmc._tables.features import Encoding
from jaxmc._tables.ids import as_ids
from jaxmc._tables.ranges import as_bounds
from jaxmc._tables.scaling import ColumnScaling

FORMAT, VERSION = "jaxmc-model", 4
# The characters of a library's message that an error quotes, to keep it to a line.
_MAX_CAUSE = 100

# A model is a tree of parts. This gives each part's field, its type, and the prefix of
# its own fields' keys. The format fixes the keys.
_PARTS: dict[str, tuple[Any, str]] = {
    "rows": (Rows, ""),
    "axis": (FittedAxis, "rows."),
    "cols": (FittedAxis, "cols."),
    "scaling": (ColumnScaling, "units."),
    "domain": (Domain, "units."),
    "grid": (Grid, "grid."),
    "calibration": (Calibration, "calibration."),
    "loss": (Loss, "loss."),
    "categories": (Categories, "categories."),
    "liking": (Liking, "liking."),
    "spectrum": (PatternSpectrum, "choice."),
    "penalty": (RowPenalty, "penalty."),
    "short_rows": (ShortRows, "short."),
    "prior": (RowPrior, ""),
    "table": (TablePrior, "features."),
    "order": (OrderPrior, "order."),
    "col_order": (OrderPrior, "col_order."),
    "widening": (Widening, "widening."),
    "units": (WorkingUnits, "working."),
    "warps": (Warps, "warps."),
    "ensemble": (Ensemble, "ensemble."),
    "leverage": (Leverage, "leverage."),
    "relations": (Relations, "relations."),
    "predictors": (Predictors, "predictors."),
}
_METHODS = {"weighted": Convex, "pattern": Convex, "gaussian": Gaussian}
# These fields are stored under other names than their own, or not at all.
_STORED_AS = {
    "observed": "seen",
    "places": "rows.places",
    "penalty.intercept": "penalty.flat",
    "penalty.offset_variance": "penalty.offset",
    "calibration.coefficients": "calibration.thinness",
    "calibration.null_errors": "calibration.blind",
    "digest": "",
    "choice": "",
}
_NO_SIGNAL_KEY = "signal.undefined"
# Fields that JSON cannot hold as they are: to plain values, and back.
_CONVERTED: dict[str, tuple[Any, Any]] = {
    "ids": (
        lambda ids: [_encode(x) for x in ids],
        lambda ids: as_ids("ids", [_decode(x) for x in ids]),
    ),
    "encoding": (
        lambda x: _encode(x.to_plain()),
        lambda x: Encoding.from_plain(_decode(x)),
    ),
}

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
    if state.fitted.loss.own is not None:
        raise ValueError(
            f"This model's loss, {state.fitted.loss.name}, is your own code, which a "
            "model's file cannot hold. Keep model.factors or the predictions instead."
        )
    figures = {k: x for k, x in vars(report).items() if not k.startswith("_")}
    header = {"format": FORMAT, "version": VERSION, "report": _encode(figures)}
    arrays: dict[str, Any] = {}
    leaves = [*_leaves(state, "")]
    if state.choice.model is not None:
        leaves += _leaves(state.choice.model, "choice.")
    if isinstance(signal := report._signal.get(), str):
        header[_NO_SIGNAL_KEY] = signal
    else:
        leaves += _leaves(signal, "signal.")
    for key, name, value in leaves:
        if name in _CONVERTED:
            header[key] = _CONVERTED[name][0](value)
        elif isinstance(value, str | tuple | dict):
            header[key] = _encode(value)
        else:
            arrays[key] = value
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def _fields(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields)


def _leaves(part: object, prefix: str) -> Iterator[tuple[str, str, Any]]:
    """Yield the key, the name and the value of each field that is no part itself."""
    for name in _fields(type(part)):
        if (value := getattr(part, name)) is None:
            continue
        if name == "fitted" or name in _PARTS:
            yield from _leaves(value, _PARTS[name][1] if name in _PARTS else "")
        elif key := _STORED_AS.get(prefix + name, prefix + name):
            yield key, name, value


def read(path: Path) -> tuple[Report, State]:
    with path.open("rb") as file:
        try:
            members = _members(file)
            header = json.loads(members["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError("its format is foreign")
            if header["version"] <= VERSION:
                return _model(header, members)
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
    """Check and read all members. A damaged one must not pass for an absent one."""
    with np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip is not None
        if name := archive.zip.testzip():
            raise ValueError(f"its member {name!r} is altered")
        # A wrong length in the directory turns the later members into a comment.
        if any(info.comment for info in archive.zip.infolist()):
            raise ValueError("its directory is altered")
        return dict(archive)


def _model(header: dict[str, Any], members: dict[str, Any]) -> tuple[Report, State]:
    figures = _decode(header["report"])
    method = _METHODS[figures.get("method", "weighted")]
    if header["version"] < 4:
        members = _additions_of_version_4(header, members) | members
        header = header | {"default_order": "estimate"}

    def part(kind: Any, prefix: str, **fields: Any) -> Any:
        """Read a part, or None if the file lacks it. Absent fields take defaults."""
        for name in set(_fields(kind)) - set(fields):
            key = _STORED_AS.get(prefix + name, prefix + name)
            if name in _PARTS:
                fields[name] = part(*_PARTS[name])
            elif key in header:
                fields[name] = _CONVERTED.get(name, (None, _decode))[1](header[key])
            elif key in members:
                fields[name] = members[key][()]
        fields = {name: x for name, x in fields.items() if x is not None}
        return kind(**fields) if fields else None

    fitted, rows, observed = part(method, ""), part(Rows, ""), members["seen"]
    shape = len(rows.axis.ids), len(fitted.cols.ids)
    # Version 1 has no curve of liking.
    liking = part(*_PARTS["liking"]) or liking_from_estimates(
        fitted.standardised(rows, *np.divmod(observed, shape[1]))
    )
    choice = LazyChoice(observed, shape, part(ChoiceModel, "choice."))
    state = part(State, "", fitted=fitted, rows=rows, liking=liking, choice=choice)
    figures = {"bounds": as_bounds(fitted.domain, fitted.cols.ids)} | figures
    figures["columns"] = {k: Column(*x) for k, x in figures.get("columns", {}).items()}
    if signal := part(Signal, "signal.") or header.get(_NO_SIGNAL_KEY):
        figures["_signal"] = LazySignal(signal)
    return Report(**figures), state


def _additions_of_version_4(
    header: dict[str, Any], members: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the members that make an older model answer as it did."""
    added = {"units.is_soft": np.zeros((len(members["units.low"]), 2), bool)}
    if "working.columns" not in members:
        return added
    count = len(members["working.columns"])
    parts = {"warps.": Warps.none(count), "relations.": Relations.none(count)}
    added |= {k: x for p, part in parts.items() for k, _, x in _leaves(part, p)}
    categories = len(_decode(header["categories.labels"]))
    flags = {"is_discriminated": np.zeros(categories, bool), "is_table": np.array(True)}
    return added | flags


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
