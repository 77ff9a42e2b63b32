"""Solving and searching on concrete data, in NumPy or with only the caps in use."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._numerics.arrays import on_device
from jaxmc._numerics.backend import is_numpy
from jaxmc._observations import Observations
from jaxmc._problems.solution import Solution, Status, default_tol
from jaxmc._solvers import uncompiled
from jaxmc._solvers.choice import choose_solver
from jaxmc._solvers.stages import (
    FIRST_TRIAL_CAP,
    Effort,
    cap_beyond,
    last_search_cap,
    search_caps,
    solve_unpadded,
)
from jaxmc._tuning.evaluation import Fold, params_at
from jaxmc._tuning.history import History, stacked
from jaxmc._tuning.search import Search
from jaxmc._tuning.terms import Terms, Values
from jaxmc._tuning.trust_region import continued
from jaxmc._tuning.tuner import Score, Start, Tuner, begin, step
from jaxmc._tuning.validation import problem_with


class Outcome(NamedTuple):
    params: Values  # the best ones, for the training parts
    loss: float
    fits: list[Solution]  # to each training part, at those parameters
    history: History
    path: Values  # every hyperparameter, at each evaluation
    statuses: np.ndarray  # as in the history, but an abandoned trial is no failure
    search: Search
    trial_cap: int | None  # the last one


# A search's loose gap must also be small against the loss and the penalty on their own.
# It may be its tolerance times their shares of the objective times these. Lower figures
# would solve more points twice, and higher ones leave the rank short.
_LOSS_MARGIN, _PENALTY_MARGIN, _LEAST_PART = 2, 4, 0.1


def solve_on_host(
    tuner: Tuner,
    params: Values,
    obs: Observations,
    terms: Terms | None,
    init: Solution | None,
    trial_cap: int | None = None,
    is_final: bool = False,
) -> Solution:
    """Return the fit under the tuner's limits, with factors no wider than it needs.

    A trial is abandoned once its cap binds, and only a final fit proves its gap.
    """
    dtype, problem = obs.values.dtype, problem_with(params, obs, tuner.scaled, terms)[0]
    tol = np.asarray(default_tol(dtype) if tuner.tol is None else tuner.tol, dtype)
    effort = Effort(tol, np.int32(tuner.max_steps), trial_cap, np.bool_(not is_final))
    solver = choose_solver(problem, tuner.solver)
    caps = search_caps(obs, tuner.max_rank)
    if init is not None and init.dual.shape != obs.values.shape:
        init = init._replace(dual=np.zeros(obs.values.shape, dtype))
    sol = solve_unpadded(solver, caps, problem, init, effort)
    if not is_final and tol > Tuner.tol and sol.converged:
        # It is λ‖RXC‖* in both problems. A concave one has no gap to compare with.
        penalty = float(params["lam"]) * np.sum(np.asarray(sol.singular_values))
        share = penalty / (float(sol.objective) or math.inf)
        part = min(
            _LOSS_MARGIN * (1 - share), max(_PENALTY_MARGIN * share, _LEAST_PART)
        )
        if sol.gap > (needed := max(part * tol, Tuner.tol)):
            effort = effort._replace(tol=np.asarray(needed, dtype))
            closer = solve_unpadded(solver, caps, problem, sol, effort)
            sol = closer._replace(steps=sol.steps + closer.steps)
    sol = sol._replace(dual=on_device(sol.dual, dtype))
    # Ctrl-C ends this wait, but not that of a conversion to NumPy.
    return sol if is_numpy() else jax.block_until_ready(sol)


def search_on_host(
    tuner: Tuner,
    folds: list[Fold],
    score: Score,
    start: Start,
    max_evaluations: int,
    on_evaluation: Callable[[int], None],
    earlier: Outcome | None,
) -> Outcome:
    """Repeat the tuner's step. ``on_evaluation`` is told the rank after each.

    ``earlier`` is a search on like data, from whose result this one starts.
    """

    def solve(params: Values, fold: Fold, init: Solution | None) -> Solution:
        return solve_on_host(tuner, params, fold.train, fold.terms, init, trial_cap)

    space, search = begin(tuner, folds[0].train, folds[0].terms, start)
    fits: list[Any] = [None] * len(folds)
    records: list[dict[str, Any]] = []
    best_fits, best_loss = fits, math.inf
    # A binding cap is answered by a larger λ, which needs no wider solver, until a
    # capped fit beats the best one, and so shows that a higher rank is of use.
    trial_cap = None if "lam" in tuner.fixed else FIRST_TRIAL_CAP
    if earlier is not None:
        trial_cap = earlier.trial_cap
        model = continued(search.optimiser_state, earlier.search.optimiser_state)
        search = search._replace(optimiser_state=model)
    last_cap, statuses = last_search_cap(folds[0].train, tuner.max_rank), []
    spent, lines = 0, sum(folds[0].train.shape)
    is_small = is_numpy() and lines <= uncompiled.MAX_RESTARTED_LINES
    while not search.done and len(records) < max_evaluations:
        search, params, mean, fits = step(
            tuner, space, search, folds, fits, solve, score
        )
        status = max(np.asarray(fit.status) for fit in fits)
        steps = sum(int(fit.steps) for fit in fits)
        spent = spent + sum(map(uncompiled.counted_steps, fits))
        if is_small and spent > uncompiled.MAX_SEARCH_STEPS and not search.done:
            raise uncompiled.Outgrown
        scores = {
            "loss": mean.loss,
            "rank": mean.rank,
            "status": status,
            "steps": steps,
        }
        records.append({"params": params, "scores": scores})
        is_abandoned = status == Status.RANK_CAPPED and int(mean.rank) < last_cap
        statuses.append(Status.CONVERGED if is_abandoned and trial_cap else status)
        if is_abandoned and float(mean.loss) < best_loss < math.inf:
            trial_cap = cap_beyond(int(mean.rank))
        # Until a fit has been scored, the latest is the best there is.
        if float(search.best_loss) < best_loss or not math.isfinite(best_loss):
            best_fits, best_loss = fits, float(search.best_loss)
        on_evaluation(int(mean.rank))
    columns = stacked(records)
    path = columns["params"]
    history = History(path["lam"], path["mix"], path["offsets"], **columns["scores"])
    outcomes = np.array(statuses) if math.isfinite(best_loss) else history.status
    best, loss = params_at(space, search.best), float(search.best_held_out)
    return Outcome(best, loss, best_fits, history, path, outcomes, search, trial_cap)
