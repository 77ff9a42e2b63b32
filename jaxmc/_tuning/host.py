"""Solving and searching on concrete data, where only the caps in use are compiled."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._numerics.arrays import on_device
from jaxmc._observations import Observations
from jaxmc._solvers.calls import MAX_STEPS
from jaxmc._solvers.choice import choose_solver
from jaxmc._solvers.scales import lambda_max
from jaxmc._solvers.solution import Solution, Status, default_tol
from jaxmc._solvers.stages import host_caps, solve_unpadded
from jaxmc._tuning.engine import Engine, Role
from jaxmc._tuning.history import History, stacked, warn_of_outcome
from jaxmc._tuning.terms import Terms, Values, solver_arguments
from jaxmc._tuning.tuner import Start, Tuner, begin, evaluation, params_at, step
from jaxmc._tuning.validation import problem_with


class Outcome(NamedTuple):
    params: Values  # the best ones, for the training parts
    loss: float
    fits: list[Solution]  # to each training part, at those parameters
    history: History
    path: Values  # every hyperparameter, at each evaluation


def solve_on_host(
    params: Values,
    obs: Observations,
    init: Solution | None,
    *,
    scaled: bool,
    terms: Terms | None,
    tol: float | None,
    max_rank: int | None,
    max_steps: int = MAX_STEPS,
    is_trial: bool = False,
) -> Solution:
    """The fit at these parameters, with factors no wider than the cap that it needs."""
    dtype = obs.values.dtype
    tolerance = np.asarray(default_tol(dtype) if tol is None else tol, dtype)
    caps, problem = (
        host_caps(obs, max_rank),
        problem_with(params, obs, scaled, terms)[0],
    )
    solver, budget = choose_solver(problem), np.int32(max_steps)
    sol = solve_unpadded(solver, caps, problem, init, tolerance, budget, is_trial)
    sol = sol._replace(dual=on_device(sol.dual, dtype))
    # Ctrl-C ends this wait, but not that of a conversion to NumPy.
    return jax.block_until_ready(sol)


class Compiled:
    """The `Engine` of the core."""

    begin = staticmethod(begin)
    evaluate = staticmethod(evaluation)

    def solve(
        self,
        tuner: Tuner,
        params: Values,
        train: Observations,
        init: Solution | None,
        role: Role = "search",
    ) -> Solution:
        return solve_on_host(
            params,
            train,
            init,
            scaled=tuner.scaled,
            terms=tuner.terms,
            tol=tuner.tol,
            max_rank=tuner.max_rank,
            max_steps=tuner.max_steps,
            is_trial=role == "trial",
        )

    def lambda_max(self, tuner: Tuner, params: Values, train: Observations) -> float:
        arguments, _ = solver_arguments(params, train, tuner.terms)
        return float(lambda_max(train, scaled=tuner.scaled, **arguments))

    def max_rank(self, tuner: Tuner, train: Observations) -> int:
        return host_caps(train, tuner.max_rank)[-1]


def search_on_host(
    engine: Engine,
    tuner: Tuner,
    splits: list[tuple[Any, Any]],
    start: Start,
    max_evaluations: int,
    on_evaluation: Callable[[int], None],
) -> Outcome:
    """Repeat the tuner's step. ``on_evaluation`` is told the rank after each."""
    space, search = engine.begin(tuner, splits[0][0], start)
    fits: list[Any] = [None] * len(splits)
    records: list[dict[str, Any]] = []
    best_fits, best_loss = fits, math.inf
    # A binding cap is answered by a larger λ, which needs no wider solver, until a
    # capped fit beats the best one, and so shows that the higher rank is of use.
    is_trial = "lam" not in tuner.fixed
    last_cap, statuses = engine.max_rank(tuner, splits[0][0]), []
    while not search.done and len(records) < max_evaluations:
        solve = functools.partial(
            engine.solve, tuner, role="trial" if is_trial else "search"
        )
        search, params, mean, fits = step(
            tuner, space, search, splits, fits, solve, engine.evaluate
        )
        status = max(np.asarray(fit.status) for fit in fits)
        steps = sum(int(fit.steps) for fit in fits)
        scores = {
            "loss": mean.loss,
            "rank": mean.rank,
            "status": status,
            "steps": steps,
        }
        records.append({"params": params, "scores": scores})
        is_abandoned = status == Status.RANK_CAPPED and int(mean.rank) < last_cap
        statuses.append(Status.CONVERGED if is_abandoned and is_trial else status)
        if is_abandoned and float(mean.loss) < best_loss < math.inf:
            is_trial = False
        # Until a fit has been scored, the latest is the best there is.
        if float(search.best_loss) < best_loss or not math.isfinite(best_loss):
            best_fits, best_loss = fits, float(search.best_loss)
        on_evaluation(int(mean.rank))
    columns = stacked(records)
    path = columns["params"]
    history = History(path["lam"], path["mix"], path["offsets"], **columns["scores"])
    # An abandoned trial is no failure, unless there was nothing else.
    outcomes = np.array(statuses) if math.isfinite(best_loss) else history.status
    warn_of_outcome(outcomes, best_loss, bool(search.done))
    best = params_at(space, search.best)
    return Outcome(best, float(search.best_held_out), best_fits, history, path)
