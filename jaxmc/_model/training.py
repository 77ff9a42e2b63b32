"""From numbered entries to a tuned, calibrated model."""

import contextlib
import math
from typing import Any

import jax
import numpy as np

from jaxmc._host import memory
from jaxmc._model.entries import Entries
from jaxmc._model.model import Model
from jaxmc._model.new_rows import RowPenalty
from jaxmc._model.report import THIN, Report
from jaxmc._model.scoring import in_quarters, refit, score
from jaxmc._model.sides import Side, find_blocks, make_side
from jaxmc._model.state import State
from jaxmc._model.units import Bounds, find_units
from jaxmc._numerics.arrays import float64
from jaxmc._numerics.checks import check_number
from jaxmc._observations import Observations, observe, observe_entries
from jaxmc._tuning.tune import HELD_OUT, make_splits, tune

# Up to this many entries, a single split would be too noisy to tune on.
_FEW, _FOLDS = 5000, 5
# Up to this many, float64, which allows a smaller λ, and a few more solves cost little.
_CHEAP = 50_000
# The dense layout is the faster with this many cells in all, or to an entry.
_SMALL, _DENSE = 50_000, 5
_BYTES_AN_ENTRY = 150


def train(
    entries: Entries,
    validation: Entries | None,
    text_columns: tuple | None,
    *,
    scaled: bool,
    bounds: Bounds,
    lam: float | None,
    folds: int | None,
    seed: int,
    **options: Any,
) -> Model:
    """``text_columns`` is None for a list of entries. ``options`` go to `tune`."""
    job = f"Fitting {len(entries.values):,} entries"
    memory.require(_BYTES_AN_ENTRY * len(entries.values), job, "Fit a sample of rows.")
    if validation is not None:
        entries = entries._replace(
            row_ids=validation.row_ids, col_ids=validation.col_ids
        )
    if lam is not None:
        check_number("lam", lam, positive=True)
    centred = options["offsets"] not in (False, None)
    units = find_units(entries, scaled, centred, bounds)
    if not (varies := units.scale.any()):
        units = units._replace(scale=np.ones_like(units.scale))
    fitted = units.standard(entries)
    extra = None if validation is None else units.standard(validation)
    count = len(fitted.values)
    if count < 2:
        raise ValueError(
            "There is one observation, but tuning needs more observations."
        )
    if folds is None and validation is None and count <= _FEW:
        folds = min(_FOLDS, count)
    # JAX may be in float32, so the data go to it near size 1.
    unit = 2.0 ** math.frexp(np.abs(fitted.values).max())[1]

    with float64() if count <= _CHEAP else contextlib.nullcontext():
        is_dense = math.prod(entries.shape) <= max(_SMALL, _DENSE * count)
        key, obs = jax.random.key(seed), _observed(fitted, unit, is_dense)
        held_out = None if extra is None else _observed(extra, unit, is_dense)
        options["lam"] = None if lam is None else lam / unit
        tuned = tune(key, obs, validation=held_out, folds=folds, **options)
        splits, fits = make_splits(key, obs, held_out, folds, HELD_OUT), tuned._fits
        if folds is None and validation is None and count <= _CHEAP:
            splits = in_quarters(key, obs, splits[0][1])
            fits = [refit(tuned, known, count, options) for known, _ in splits]
        sources = (fitted, obs), (extra or fitted, held_out or obs)
        scores = score(fits, splits, sources, units, unit, text_columns is not None)
        sol = jax.device_get(tuned.solution)

    rank = int(np.count_nonzero(sol.singular_values))
    factors = (
        x[:, :rank].astype(float) * math.sqrt(unit) for x in (sol.left, sol.right)
    )
    offsets = (x.astype(float) * unit for x in (sol.row_offsets, sol.col_offsets))
    ids = entries.row_ids, entries.col_ids
    rows, cols = map(
        make_side, ids, factors, offsets, entries.counts(), find_blocks(entries)
    )
    cols = cols._replace(offsets=cols.offsets + float(sol.mean) * unit)
    lam, mix, ridge = tuned.lam * unit, tuned.mix, tuned.offsets
    penalty = RowPenalty(
        lam * (1 - mix), lam * mix * len(rows.ids) / count, 1 / ridge[0] if ridge else 0
    )
    errors, calibration = scores
    report = Report(
        shape=entries.shape,
        count=len(entries.values),
        scaled=scaled and bool(varies),
        lam=lam,
        mix=mix,
        offsets=ridge,
        rank=rank,
        sigma=float(sol.sigma) * unit,
        gap=float(sol.gap),
        converged=bool(sol.converged),
        held_out_rmse=errors.pop("fit"),
        baselines=errors,
        text_columns=text_columns or (),
        **_gaps_in_the_pattern(rows, cols),
    )
    seen = entries.rows * len(cols.ids) + entries.cols
    return Model(report, State(rows, cols, units, penalty, calibration, seen))


def _observed(entries: Entries, unit: float, is_dense: bool) -> Observations:
    if not is_dense:
        return observe_entries(*entries[:2], entries.values / unit, entries.shape)
    matrix = np.full(entries.shape, np.nan)
    matrix[entries.rows, entries.cols] = entries.values / unit
    return observe(matrix)


def _gaps_in_the_pattern(rows: Side, cols: Side) -> dict[str, Any]:
    found, sizes = {}, []
    for name, side, other in (("rows", rows, cols), ("columns", cols, rows)):
        counts = side.counts[:-1]
        is_thin = (counts > 0) & (counts < min(THIN, len(other.ids)))
        found[f"empty_{name}"] = tuple(side.ids[counts == 0])
        found[f"thin_{name}"] = tuple(side.ids[is_thin])
        sizes.append(np.bincount(side.blocks[side.counts > 0]).tolist())
    return found | {"blocks": tuple(zip(*sizes, strict=True))}
