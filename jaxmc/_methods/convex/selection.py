"""Choose the hyperparameters on held-out cells, and make the fits to score there."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxmc._methods.convex import thin
from jaxmc._methods.convex.design import Design, tuning_terms
from jaxmc._methods.convex.encoding import Encoded
from jaxmc._methods.convex.held_out_errors import (
    Scored,
    Split,
    entry_losses,
    plain_split,
    with_own_scaling,
)
from jaxmc._methods.convex.holdout import held_out_masks
from jaxmc._methods.convex.sampling import sample_of
from jaxmc._methods.options import FitOptions
from jaxmc._numerics import xla
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.checks import check_number
from jaxmc._observations import Observations
from jaxmc._problems.solution import Solution
from jaxmc._solvers.calls import MAX_STEPS
from jaxmc._solvers.scales import lambda_max
from jaxmc._solvers.stages import FIRST_TRIAL_CAP
from jaxmc._tables.entries import Entries
from jaxmc._tuning.evaluation import Fold
from jaxmc._tuning.host import Outcome, solve_on_host
from jaxmc._tuning.space import Hyperparameter
from jaxmc._tuning.terms import Terms, Values, solver_arguments
from jaxmc._tuning.tune import (
    Tuned,
    lambda_ratio,
    refit,
    search_folds,
    tune_on_folds,
    tuning_bar,
)
from jaxmc._tuning.tuner import Tuner

# The gap of the search's solves with features, on thin data or from so many entries,
# where the last digits come slowly. A looser one is faster, but spoils the gradient.
_SEARCH_TOL, _MIN_ROUGH_ENTRIES = 1e-2, 5000
# Above λ_max for any data in the solvers' unit, and far from overflow.
_NO_LOW_RANK = 1e12
# A fit of rank zero is reported at this multiple of λ_max, which covers the error of
# that figure. A larger one would say less about where the rank starts to grow.
_ABOVE_LAMBDA_MAX = 1.01


class _Setting(NamedTuple):
    """What the folds of a search are made from."""

    data: Encoded
    validation: Encoded | None
    design: Design
    options: FitOptions

    def whole(self, entries: Entries) -> tuple[Observations, Terms | None]:
        part = self.data.part(entries)
        return part.obs, tuning_terms(self.design, self.data, part)

    def split_at(self, mask: np.ndarray) -> Split:
        split = plain_split(self.data.entries, mask)
        if not self.options.scale:
            return split
        return with_own_scaling(split, self.design.loss, has_offsets(self.options))

    def fold(self, split: Split) -> Fold:
        data, validation, design, _ = self
        known, wanted = map(split.scaling.standardised, (split.known, split.wanted))
        if isinstance(split.held_out, Entries):
            train, held_out = data.part(known), (validation or data).part(wanted)
        else:
            train = data.part(known, ~split.held_out)
            held_out = data.part(wanted, split.held_out)
        return Fold(
            train.obs, held_out.obs, tuning_terms(design, data, train, held_out)
        )


class _Task(NamedTuple):
    """A search, and the observations and terms of the fit that follows it."""

    tuner: Tuner
    whole: tuple[Observations, Terms | None]
    folds: list[Fold]
    start: Values
    options: FitOptions
    earlier: Outcome | None = None

    def given(self, lam: float | None, mix: float | None) -> Values:
        return {"lam": lam, "mix": mix, "offsets": self.options.offsets}

    def tune(
        self, lam: float | None, mix: float | None
    ) -> tuple[Tuned, list[Solution]]:
        return tune_on_folds(
            *self.whole,
            self.folds,
            self.given(lam, mix),
            self.tuner,
            start=self.start,
            tol=self.options.final_tol,
            progress=self.options.progress,
            earlier=self.earlier,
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
    is_thin = thin.is_thin(data.entries)
    setting = _Setting(data, validation, design, options)

    def losses(fits: list[Solution]) -> np.ndarray:
        scored = zip(splits, jax.device_get(fits), strict=True)
        return entry_losses(scored, data.unit, design.loss)

    if validation is None:
        masks, rescored = held_out_masks(data, design, options)
        splits = [setting.split_at(mask) for mask in masks]
    else:
        splits, rescored = [plain_split(data.entries, validation.entries)], []
    is_large = len(data.entries.values) > _MIN_ROUGH_ENTRIES
    is_rough = design.has_features or is_thin or is_large
    tuner = Tuner(
        tol=max(options.final_tol, _SEARCH_TOL * is_rough),
        max_rank=options.max_rank,
        # ADMM has the cheaper steps, but needs many more of them on large data.
        solver="factored" if is_large or is_thin else None,
    )
    folds = list(map(setting.fold, splits))
    task = _Task(tuner, setting.whole(data.entries), folds, start, options)
    if options.lam is None:
        task = _begun_on_sample(task, setting)
    # Features let thin lines share their factors, at scales that only a search finds.
    is_doubtful = is_thin and options.lam is None and not design.has_features
    lam = None if options.lam is None else options.lam / data.unit
    tuned, fits = (
        _tuned_if_thin(task, losses) if is_doubtful else task.tune(lam, options.mix)
    )
    if rescored:
        splits = [setting.split_at(mask) for mask in rescored]
        fits = [_refit(task, tuned, setting.fold(split), fits[0]) for split in splits]
    sol = tuned.solution
    if full_weights is not None:
        heavy = setting.whole(data.entries._replace(weights=full_weights))
        sol = refit(tuner, tuned.params, *heavy, None, options.final_tol)
    tuned = dataclasses.replace(tuned, solution=jax.device_get(sol))
    return tuned, list(zip(splits, jax.device_get(fits), strict=True))


def _begun_on_sample(task: _Task, setting: _Setting) -> _Task:
    """Return the task with the start and the curvature that a sample's search finds."""
    data, _, design, options = setting
    # Otherwise the sample would be compiled for, or leave an accelerator waiting.
    suits_numpy = design.loss.own is None and xla.is_cpu()
    if not (suits_numpy and (sample := sample_of(data.entries, design, options.seed))):
        return task
    data = dataclasses.replace(data, entries=sample.entries)
    options = dataclasses.replace(options, folds=None)
    small = _Setting(data, None, sample.design, options)
    with in_numpy(), tuning_bar(options.progress) as bar:
        masks, _ = held_out_masks(data, sample.design, options)
        folds = [small.fold(small.split_at(mask)) for mask in masks]
        given = task.given(None, options.mix)
        found = search_folds(folds, given, task.tuner, task.start, 1, bar)
    if not np.isfinite(found.loss):
        return task
    start = dict(found.params)
    for name, own in task.start.items():
        if isinstance(own, Hyperparameter):  # which rounding may have put out of bounds
            first = np.clip(start[name], own.low, own.high)
            start[name] = dataclasses.replace(own, start=first)
    start["lam"] = start["lam"] * sample.growth
    return task._replace(start=start, earlier=found)


def has_offsets(options: FitOptions) -> bool:
    return options.offsets not in (False, None)


def _tuned_if_thin(
    task: _Task, losses: Callable[[list[Solution]], np.ndarray]
) -> tuple[Tuned, list[Solution]]:
    """Tune the offsets alone, and go on from there if a low-rank part does better."""
    tuner, mix = task.tuner, task.options.mix
    tuned, null = task.tune(_NO_LOW_RANK, thin.MIX if mix is None else mix)
    largest = _lambda_max(tuned.params, task.folds[0].train, task.folds[0].terms)

    def trials() -> Iterator[np.ndarray]:
        loose, fits = dataclasses.replace(tuner, tol=thin.TEST_TOL), null
        for share in thin.SHARES if largest > 0 else ():
            params = tuned.params | {"lam": share * largest}
            fits = [
                solve_on_host(loose, params, train, terms, init, FIRST_TRIAL_CAP)
                for (train, _, terms), init in zip(task.folds, fits, strict=True)
            ]
            yield losses(fits)

    if (share := thin.first_gain(losses(null), trials())) is not None:
        start = task.start | tuned.params | {"lam": share * largest}
        return task._replace(start=start).tune(None, mix)
    lam = _ABOVE_LAMBDA_MAX * _lambda_max(tuned.params, *task.whole) or 1.0
    params = tuned.params | {"lam": lam}
    sol = refit(tuner, params, *task.whole, tuned.solution, task.options.final_tol)
    return dataclasses.replace(tuned, lam=lam, params=params, solution=sol), null


def _lambda_max(params: Values, obs: Observations, terms: Terms | None) -> float:
    return float(lambda_max(obs, **solver_arguments(params, obs, terms)[0]))


def _refit(task: _Task, tuned: Tuned, fold: Fold, init: Solution) -> Solution:
    """Fit a part of the data. ``init`` must not depend on the held-out cells."""
    lam = tuned.lam * lambda_ratio(fold.train, task.whole[0], scaled=False)
    tuner = dataclasses.replace(task.tuner, max_steps=MAX_STEPS)
    params = tuned.params | {"lam": lam}
    return solve_on_host(tuner, params, fold.train, fold.terms, init)
