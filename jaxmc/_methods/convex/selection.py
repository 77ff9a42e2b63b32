"""Choose the hyperparameters on held-out cells, and make the fits to score there."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._methods.convex import thin
from jaxmc._methods.convex.design import Design, tuning_terms
from jaxmc._methods.convex.encoding import MAX_UNCOMPILED_ENTRIES, Encoded
from jaxmc._methods.convex.held_out_errors import (
    Scored,
    Split,
    entry_losses,
    plain_split,
    with_own_scaling,
)
from jaxmc._methods.convex.holdout import held_out_masks
from jaxmc._methods.convex.uncompiled.engine import Uncompiled
from jaxmc._methods.convex.uncompiled.sample import Sample
from jaxmc._methods.options import FitOptions
from jaxmc._numerics.checks import check_number
from jaxmc._solvers.calls import MAX_STEPS
from jaxmc._solvers.solution import Solution
from jaxmc._tables.entries import Entries
from jaxmc._tuning.engine import Engine
from jaxmc._tuning.host import Compiled
from jaxmc._tuning.terms import Values
from jaxmc._tuning.tune import Tuned, lambda_ratio, refit, tune_on_splits
from jaxmc._tuning.tuner import Tuner

# The gap of the search's solves with features or on thin data, whose last digits come
# slowly. A looser one is faster, but moves the held-out error by more than the search
# can gain. The uncompiled solver takes fewer entries, on which that error is noisier.
_SEARCH_TOL, _UNCOMPILED_SEARCH_TOL = 2e-3, 4e-3
# Above λ_max for any data in the solvers' unit, and far from overflow.
_NO_LOW_RANK = 1e12
# A fit of rank zero is reported at this multiple of λ_max, which covers the error of
# that figure. A larger one would say less about where the rank starts to grow.
_ABOVE_LAMBDA_MAX = 1.01


class _Task(NamedTuple):
    """A search, with observations of the engine's kind."""

    engine: Engine
    tuner: Tuner
    obs: Any
    splits: list[tuple[Any, Any]]
    start: Values
    options: FitOptions

    def tune(
        self, lam: float | None, mix: float | None
    ) -> tuple[Tuned, list[Solution]]:
        return tune_on_splits(
            self.engine,
            self.obs,
            self.splits,
            {"lam": lam, "mix": mix, "offsets": self.options.offsets},
            self.tuner,
            start=self.start,
            tol=self.options.final_tol,
            progress=self.options.progress,
        )


def select_fit(
    data: Encoded,
    validation: Encoded | None,
    design: Design,
    start: Values,
    options: FitOptions,
    full_weights: np.ndarray | None,
) -> tuple[Tuned, list[Scored]]:
    """Return the tuned fit and the fits to score, in NumPy and in ``data``'s unit.

    ``full_weights`` replace the weights of ``data`` in the tuned fit.
    """
    check_number("tol", options.final_tol)
    if validation is not None and options.folds is not None:
        raise ValueError("Give validation or folds, but not both.")
    is_compiled, is_thin = _is_compiled(data, design), thin.is_thin(data.entries)
    engine: Engine = Compiled() if is_compiled else Uncompiled()

    def whole(source: Encoded) -> Any:
        if is_compiled:
            return source.obs
        return Sample(source.entries, source.unit, source.dtype, design)

    def split_at(mask: np.ndarray) -> Split:
        split = plain_split(data.entries, mask)
        if not options.scale:
            return split
        return with_own_scaling(split, design.loss, has_offsets(options))

    def part(split: Split, is_known: bool) -> Any:
        """Return a split's known or wanted entries, as the engine takes them."""
        if isinstance(split.held_out, Entries):
            return obs if is_known else whole(validation or data)
        entries = split.scaling.standardised(split.known if is_known else split.wanted)
        if is_compiled:
            return data.part(split.held_out != is_known, entries.values)
        return Sample(entries, data.unit, data.dtype, design)

    def losses(fits: list[Solution]) -> np.ndarray:
        scored = zip(splits, jax.device_get(fits), strict=True)
        return entry_losses(scored, data.unit, design.loss)

    obs = whole(data)
    if validation is None:
        masks, rescored = held_out_masks(data, design, options)
        splits = [split_at(mask) for mask in masks]
    else:
        splits, rescored = [plain_split(data.entries, validation.entries)], []
    parts = [(part(split, True), part(split, False)) for split in splits]
    loose = _SEARCH_TOL if is_compiled else _UNCOMPILED_SEARCH_TOL
    tuner = Tuner(
        tol=max(options.final_tol, loose * (design.has_features or is_thin)),
        max_rank=options.max_rank,
        terms=tuning_terms(design, data, validation is None) if is_compiled else None,
    )
    task = _Task(engine, tuner, obs, parts, start, options)
    # Features let thin lines share their factors, at scales that only a search finds.
    is_doubtful = is_thin and options.lam is None and not design.has_features
    found = _offsets_alone(task, losses) if is_doubtful else None
    lam = None if options.lam is None else options.lam / data.unit
    tuned, fits = found or task.tune(lam, options.mix)
    if rescored:
        splits = [split_at(mask) for mask in rescored]
        fits = [_refit(task, tuned, part(split, True), fits[0]) for split in splits]
    sol = tuned.solution
    if full_weights is not None:
        sol = _fully_weighted(task, tuned, data, design, full_weights)
    tuned = dataclasses.replace(tuned, solution=jax.device_get(sol))
    return tuned, list(zip(splits, jax.device_get(fits), strict=True))


def has_offsets(options: FitOptions) -> bool:
    return options.offsets not in (False, None)


def _is_compiled(data: Encoded, design: Design) -> bool:
    is_supported = design.loss.name == "squared" and design.ordered_axis is None
    return not is_supported or len(data.entries.values) > MAX_UNCOMPILED_ENTRIES


def _fully_weighted(
    task: _Task, tuned: Tuned, data: Encoded, design: Design, weights: np.ndarray
) -> Solution:
    """Refit under the full weights. Only the compiled solver can take heavy cells."""
    data = dataclasses.replace(data, entries=data.entries._replace(weights=weights))
    tuner = dataclasses.replace(task.tuner, terms=tuning_terms(design, data, False))
    return refit(
        Compiled(), tuner, tuned.params, data.obs, None, task.options.final_tol
    )


def _offsets_alone(
    task: _Task, losses: Callable[[list[Solution]], np.ndarray]
) -> tuple[Tuned, list[Solution]] | None:
    """Return the tuned fit of rank zero, or None if a low-rank part does better."""
    engine, tuner, mix = task.engine, task.tuner, task.options.mix
    tuned, null = task.tune(_NO_LOW_RANK, thin.MIX if mix is None else mix)

    def trials() -> Iterator[np.ndarray]:
        largest = engine.lambda_max(tuner, tuned.params, task.splits[0][0])
        loose, fits = dataclasses.replace(tuner, tol=thin.TEST_TOL), null
        for share in thin.SHARES if largest > 0 else ():
            params = tuned.params | {"lam": share * largest}
            fits = [
                engine.solve(loose, params, train, init, "trial")
                for (train, _), init in zip(task.splits, fits, strict=True)
            ]
            yield losses(fits)

    if thin.shows_gain(losses(null), trials()):
        return None
    lam = _ABOVE_LAMBDA_MAX * engine.lambda_max(tuner, tuned.params, task.obs) or 1.0
    params = tuned.params | {"lam": lam}
    sol = refit(engine, tuner, params, task.obs, tuned.solution, task.options.final_tol)
    return dataclasses.replace(tuned, lam=lam, params=params, solution=sol), null


def _refit(task: _Task, tuned: Tuned, train: Any, init: Solution) -> Solution:
    """Fit a part of the data. ``init`` must not depend on the held-out cells."""
    lam = tuned.lam * lambda_ratio(train, task.obs, scaled=False)
    tuner = dataclasses.replace(task.tuner, max_steps=MAX_STEPS)
    return task.engine.solve(tuner, tuned.params | {"lam": lam}, train, init)
