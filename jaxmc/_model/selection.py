"""Choose the hyperparameters on held-out cells, and score the choice there."""

import dataclasses

import jax
from jax import Array
from threadpoolctl import threadpool_limits

from jaxmc._model.design import Design, tuning_terms
from jaxmc._model.encoding import Encoded
from jaxmc._model.held_out_lines import empty_axes, splits_by_line
from jaxmc._model.options import FitOptions
from jaxmc._numerics.checks import check_number
from jaxmc._observations import Observations
from jaxmc._observations.splitting import Split, partition, shuffled_positions
from jaxmc._solvers.solution import Solution
from jaxmc._tuning.host import solve_on_host
from jaxmc._tuning.splits import make_splits
from jaxmc._tuning.terms import Terms
from jaxmc._tuning.tune import Tuned, lambda_ratio, tune_on_splits
from jaxmc._tuning.tuner import Tuner

# Up to this many entries a single split is too noisy to tune on, and folds, which cost
# a solve each, are affordable.
_MAX_CROSS_VALIDATED_ENTRIES, _FOLDS = 5000, 5
# Up to this many entries, the held-out fifth is scored in parts, at a solve each. A fit
# to 95% of the data errs nearly as the final one does. On smooth tables a fit to 80%
# errs so much more that its 90% intervals would cover 93%.
_MAX_RESCORED_ENTRIES, _RESCORED_PARTS = 50_000, 4
# The gap of the search's solves with features, whose last digits come slowly. A looser
# one is faster, but moves the held-out error by more than the search can gain.
_SEARCH_TOL = 2e-3


def select_fit(
    data: Encoded, validation: Encoded | None, design: Design, options: FitOptions
) -> tuple[Tuned, list[tuple[Split, Solution]]]:
    """The tuned fit, on the host and in the unit of ``data``, and the fits to score.

    Each of those comes with its split, and was not trained on the held-out part.
    """
    key, obs = jax.random.key(options.seed), data.obs
    count, folds = len(data.entries.values), options.folds
    if folds is None and validation is None and count <= _MAX_CROSS_VALIDATED_ENTRIES:
        folds = min(_FOLDS, count)
    splits = make_splits(key, obs, validation.obs if validation else None, folds)
    by_line = validation is None and bool(empty_axes(design, data))
    if by_line:
        splits = splits_by_line(design, data, folds or _FOLDS, options.seed)[
            : len(splits)
        ]
    lam = None if options.lam is None else options.lam / data.unit
    terms, start = tuning_terms(design, data, is_split=validation is None)
    check_number("tol", options.tol)
    search_tol = max(options.tol, _SEARCH_TOL * design.has_features)
    tuned, fits = tune_on_splits(
        obs,
        splits,
        {"lam": lam, "mix": options.mix, "offsets": options.offsets},
        Tuner(tol=search_tol, max_rank=options.max_rank, terms=terms),
        start=start,
        tol=options.tol,
        progress=options.progress,
    )
    is_one_split = folds is None and validation is None and not by_line
    if is_one_split and count <= _MAX_RESCORED_ENTRIES:
        splits = _subdivided(key, obs, held_out=splits[0][1])
        fits = [
            _refit(tuned, obs, train, fits[0], terms, options) for train, _ in splits
        ]
    tuned = dataclasses.replace(tuned, solution=jax.device_get(tuned.solution))
    return tuned, list(zip(splits, fits, strict=True))


def _subdivided(key: Array, obs: Observations, held_out: Observations) -> list[Split]:
    """Hold out one part of those cells at a time."""
    parts = shuffled_positions(key, obs) % _RESCORED_PARTS
    masks = (held_out.observed & (parts == k) for k in range(_RESCORED_PARTS))
    return [partition(obs, mask) for mask in masks]


def _refit(
    tuned: Tuned,
    obs: Observations,
    train: Observations,
    init: Solution,
    terms: Terms | None,
    options: FitOptions,
) -> Solution:
    """The fit to a part of ``obs``. ``init`` must not depend on the held-out cells."""
    lam = tuned.lam * lambda_ratio(train, obs, scaled=False)
    params = tuned.params | {"lam": lam}
    with threadpool_limits(1, "blas"):
        return solve_on_host(
            params,
            train,
            init,
            scaled=False,
            terms=terms,
            tol=options.tol,
            max_rank=options.max_rank,
        )
