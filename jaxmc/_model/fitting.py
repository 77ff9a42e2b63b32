"""From labelled entries to a tuned model."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmc._checks import check_number
from jaxmc._model.entries import Entries, number_entries
from jaxmc._model.model import Model, Side
from jaxmc._model.report import Report
from jaxmc._observations import Observations, observe_entries
from jaxmc._offsets import fit_offsets, likely_ridge
from jaxmc._tuning.tune import HELD_OUT, make_splits, tune

Bounds = tuple[float | None, float | None] | Literal["auto"] | None

# Data with no more distinct values than this, each seen often, are on a scale.
_SCALE_STEPS, _OFTEN = 21, 10


def fit_entries(
    row_ids: Any,
    col_ids: Any,
    values: Any,
    *,
    lam: float | None = None,
    mix: float | None = None,
    offsets: bool | float | tuple[float, float] = True,
    validation: tuple[Any, Any, Any] | None = None,
    folds: int | None = None,
    bounds: Bounds = "auto",
    max_rank: int | None = None,
    tol: float = 1e-4,
    seed: int = 0,
    progress: bool = False,
) -> Model:
    """Fit a mean, offsets and a weighted low-rank part to a list of entries.

    λ, the mix and the offsets' penalties are chosen by `tune`, and the rank grows
    until the duality gap certifies it. Entries without a value are left out, and a
    pair that is repeated gets the mean of its values; each brings a warning.

    Args:
        row_ids, col_ids: Sequences of hashable ids, one for each value.
        values: The observed numbers.
        lam, mix: Fix that parameter.
        offsets: A penalty or a pair of them fixes it; False fits no mean or offsets.
        validation: Your own ``(row_ids, col_ids, values)`` to tune on, in place of a
            random fifth of the entries. They are never trained on.
        folds: Tune by K-fold cross-validation.
        bounds: ``(low, high)`` for the predictions; either may be None. By default
            ratings (at most 21 distinct values) are kept within their range.
        max_rank: The most that the rank may grow to; 508 by default.
        tol: The relative duality gap to reach.
        seed: Draws the held-out entries.
        progress: Whether to show a progress bar.

    Example:
        >>> users, films = (x.ravel().tolist() for x in jnp.indices((12, 10)))
        >>> stars = [1 + u % 3 + f % 2 for u, f in zip(users, films)]
        >>> model = jaxmc.fit_entries(users[:-1], films[:-1], stars[:-1])
        >>> print(model.predict([11], [9]).round(1))
        [4.]
    """
    entries = number_entries(row_ids, col_ids, values)
    limits = _limits(bounds, entries.values)
    extra = None if validation is None else number_entries(*validation, known=entries)
    # JAX may be in float32, so the data go to it near zero and near size 1.
    centre = float(np.median(entries.values)) if offsets not in (False, None) else 0.0
    unit = 2.0 ** math.frexp(np.abs(entries.values - centre).max())[1]
    shape = len((extra or entries).row_ids), len((extra or entries).col_ids)

    def observed(part: Entries) -> Observations:
        return observe_entries(
            part.rows, part.cols, (part.values - centre) / unit, shape
        )

    if lam is not None:
        check_number("lam", lam, positive=True)
    key, obs = jax.random.key(seed), observed(entries)
    held_out = None if extra is None else observed(extra)
    tuned = tune(
        key,
        obs,
        validation=held_out,
        folds=folds,
        lam=None if lam is None else lam / unit,
        mix=mix,
        offsets=offsets,
        tol=tol,
        max_rank=max_rank,
        progress=progress,
    )
    sol = jax.device_get(tuned.solution)
    rank = int(np.count_nonzero(sol.singular_values))
    splits = make_splits(key, obs, held_out, folds, HELD_OUT)
    report = Report(
        shape=(len(entries.row_ids), len(entries.col_ids)),
        count=len(entries.values),
        lam=tuned.lam * unit,
        mix=tuned.mix,
        offsets=tuned.offsets,
        rank=rank,
        sigma=float(sol.sigma) * unit,
        gap=float(sol.gap),
        converged=bool(sol.converged),
        held_out_rmse=tuned.loss * unit,
        baseline_rmse=float(np.mean([_baseline(*s) for s in splits])) * unit,
    )

    def side(ids: pd.Index, factors: Any, shifts: Any) -> Side:
        factors = factors[: len(ids), :rank].astype(float) * math.sqrt(unit)
        return Side(ids, factors, shifts[: len(ids)].astype(float) * unit)

    return Model(
        report,
        limits,
        centre + float(sol.mean) * unit,
        side(entries.row_ids, sol.left, sol.row_offsets),
        side(entries.col_ids, sol.right, sol.col_offsets),
    )


def _limits(bounds: Bounds, values: np.ndarray) -> tuple[float, float]:
    if isinstance(bounds, str):
        if bounds != "auto":
            raise ValueError(f'bounds must be "auto", None or a pair, not {bounds!r}.')
        steps = len(pd.unique(values))
        is_scale = steps <= min(_SCALE_STEPS, len(values) / _OFTEN)
        bounds = (values.min(), values.max()) if is_scale else None
    low, high = (None, None) if bounds is None else bounds
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not low <= high:
        raise ValueError(f"bounds must be (low, high), but is {bounds}.")
    return float(low), float(high)


@jax.jit
def _baseline(train: Observations, held_out: Observations) -> jax.Array:
    """The held-out RMSE of a mean and offsets alone."""
    fitted = fit_offsets(train, likely_ridge(train))
    errors = held_out.values - fitted.at_cells(held_out)
    return jnp.sqrt(jnp.mean(errors**2, where=held_out.observed))
