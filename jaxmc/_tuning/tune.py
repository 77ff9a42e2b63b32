"""`tune`: a search on the host, and the refit to all of the data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxmc._host.progress import progress_bar
from jaxmc._host.threads import one_thread
from jaxmc._host.warnings import warn
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations
from jaxmc._problems.making import Parts, Ridge, checked_problem
from jaxmc._problems.objectives import Penalized, Scaled
from jaxmc._problems.solution import Solution
from jaxmc._solvers import uncompiled
from jaxmc._solvers.calls import MAX_STEPS
from jaxmc._solvers.choice import Choice, choose_solver
from jaxmc._solvers.uncompiled import (
    Compression,
    suits_numpy,
)
from jaxmc._terms.datafits import DataFit
from jaxmc._terms.features import FeaturesLike
from jaxmc._terms.penalty import Penalty
from jaxmc._tuning import shapes
from jaxmc._tuning.by_risk import ByRisk
from jaxmc._tuning.callbacks import with_callers_promotion
from jaxmc._tuning.evaluation import Fold
from jaxmc._tuning.history import History, warn_of_outcome
from jaxmc._tuning.host import Outcome, search_on_host, solve_on_host
from jaxmc._tuning.splits import HELD_OUT_FRACTION, make_splits
from jaxmc._tuning.terms import Terms, Values, with_constants
from jaxmc._tuning.tuner import (
    MAX_EVALUATIONS,
    Score,
    Start,
    Tuner,
    as_dict,
    evaluation,
)
from jaxmc._tuning.uncompiled import are_few, compressed_search
from jaxmc._tuning.validation import Loss, Params, as_values

if TYPE_CHECKING:
    from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        lam, mix, offsets: The parameters of ``solution``.
        solution: The fit to all of ``obs``.
        loss: The least held-out loss.
        history: The `History` of the search.
        params: All parameters of ``solution`` by name, your own among them.
        path: The same names, each with its values at the points of ``history``.
        penalty: The one that was given or, for a name, the one at the tuned scale.
    """

    lam: float
    mix: float
    offsets: tuple[float, float] | None
    solution: Solution = dataclasses.field(repr=False)
    loss: float
    history: History = dataclasses.field(repr=False)
    params: Values = dataclasses.field(repr=False)
    path: Values = dataclasses.field(repr=False)
    penalty: Penalty | None = dataclasses.field(default=None, repr=False)


def tune(
    key: Array,
    obs: Observations,
    *,
    validation: Observations | None = None,
    folds: int | None = None,
    fraction: float = HELD_OUT_FRACTION,
    scaled: bool = False,
    lam: float | None = None,
    mix: float | None = None,
    offsets: Ridge = None,
    start: Start = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    tol: float | None = None,
    max_rank: int | None = None,
    max_evaluations: int = MAX_EVALUATIONS,
    progress: bool = False,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
    penalty: Penalty | str | None = None,
    solver: Choice = None,
    terms: Terms | None = None,
    shrinkage: float = 0.0,
    criterion: str = "held-out",
    sigma: float | None = None,
) -> Tuned:
    """Choose λ and the mix by gradient descent on held-out error, and refit.

    For the refit, λ is multiplied by √(q / q_train), or divided by it for the scaled
    problem, since the spectral norm of noise grows with the root of the sample.
    This runs on the host; `Tuner` is the form for jit and vmap.

    Args:
        key: Draws the split or the folds.
        obs: The observations.
        validation: Your own held-out cells. They are scored, and never trained on.
        folds: Use K-fold cross-validation in place of one split.
        fraction: The share that one split holds out.
        scaled: Whether to tune `solve_scaled` in place of `solve_penalized`.
        lam, mix: Fix that parameter. A fixed λ is the λ of the refit.
        offsets: True fits offsets and tunes their penalties; a number or a pair
            fixes them.
        start: Where the search begins: a `Params`, or a dict with any of its keys.
            With ``terms``, any other key adds a `Hyperparameter` of that name.
        optimizer, loss, terms, shrinkage: As in `Tuner`.
        tol: The gap of every solve. By default 1e-4 in the search, and the solver's
            default in the refit.
        max_rank: The most that the rank cap may grow to. By default there is no
            limit on the dense layout, and it is 508 on the sparse one.
        max_evaluations: The most points to try.
        progress: Whether to show a progress bar.
        features, cell_weights, datafit: As in `solve_penalized`, and not tuned. A
            function for ``features`` sees only the cells that are being trained on.
        penalty: One of `jaxmc.penalties`, which stays as it is. Or ``"log"`` or
            ``"mcp"``, whose scale is then tuned too, as the hyperparameter ``scale``.
        solver: As in `solve_penalized`.
        criterion: ``"sure"`` or ``"gcv"`` holds nothing out, and descends that estimate
            of `estimate_risk`. The loss is then the RMSE to expect against new values.
        sigma: The standard deviation of the noise, which ``"sure"`` needs.

    Example:
        >>> noise = jax.random.normal(jax.random.key(1), (24, 16))
        >>> tuned = jaxmc.tune(jax.random.key(0), jaxmc.observe(1 + noise / 10))
        >>> bool(tuned.solution.converged), tuned.loss < 0.15
        (True, True)
    """
    kind, family = Scaled if scaled else Penalized, shapes.family_of(penalty)
    constants = Parts(features=features, cell_weights=cell_weights, datafit=datafit)
    if family is None:
        constants["penalty"] = shapes.fixed_penalty(penalty)
    # The search traces these, and could not name a fault in them.
    problem = checked_problem(obs, kind, 0, **constants)
    own = {k: x for k, x in as_dict(start).items() if not family or k != shapes.SCALE}
    as_values({"lam": None} | own, terms)
    if family is not None:
        start = as_dict(start) | shapes.scale_start(problem, as_dict(start), offsets)
    if tol is not None:
        check_number("tol", tol)
    risk = None
    if criterion == "held-out" and sigma is None:
        splits = make_splits(key, obs, validation, folds, fraction)
    else:
        risk, splits = ByRisk(key, criterion, sigma), [(obs, obs)]
        if not (validation is folds is loss is None and fraction == HELD_OUT_FRACTION):
            raise ValueError(
                f"criterion={criterion!r} holds nothing out, so it takes no "
                "validation, folds, fraction or loss."
            )
    tuner = Tuner(
        scaled,
        optimizer=optimizer,
        loss=with_callers_promotion(loss),
        tol=Tuner.tol if tol is None else tol,
        max_rank=max_rank,
        shrinkage=shrinkage,
        solver=solver,
    )
    search = functools.partial(
        tune_on_folds,
        given={"lam": lam, "mix": mix, "offsets": offsets},
        tuner=tuner,
        start=start,
        tol=tol,
        max_evaluations=max_evaluations,
        progress=progress,
    )
    # NumPy's gradient is of the default loss, and SURE needs second derivatives.
    needs_jax = loss or optimizer or risk or not are_few(as_dict(start))
    needs_jax = needs_jax or not choose_solver(problem, solver).suits_numpy
    tuned, terms = None, with_constants(terms)
    if not needs_jax and suits_numpy((problem, splits)):
        with contextlib.suppress(uncompiled.Outgrown):
            tuned = _in_numpy(
                search, compressed_search(obs, splits, constants, terms), family
            )
    if tuned is None:
        terms = shapes.with_family(with_constants(terms, **constants), family)
        score = risk.evaluate if risk else evaluation
        tuned, _ = search(obs, terms, [Fold(*x, terms) for x in splits], score=score)
    if risk:
        risk.warn_of_interpolation()
    if family is None:
        return dataclasses.replace(tuned, penalty=constants["penalty"])
    return dataclasses.replace(tuned, penalty=family(float(tuned.params[shapes.SCALE])))


def _in_numpy(
    search: Callable[..., tuple[Tuned, list[Solution]]],
    compressed: tuple[Compression, Terms | None, list[Fold]],
    family: shapes.Family | None,
) -> Tuned:
    whole, terms, folds = compressed
    folds = [x._replace(terms=shapes.with_family(x.terms, family)) for x in folds]
    with in_numpy():
        tuned, _ = search(whole.obs, shapes.with_family(terms, family), folds)
    return dataclasses.replace(tuned, solution=whole.solution(tuned.solution))


@core_settings
def tune_on_folds(
    obs: Observations,
    terms: Terms | None,
    folds: list[Fold],
    given: Values,
    tuner: Tuner,
    *,
    start: Start = None,
    tol: float | None = None,
    max_evaluations: int = MAX_EVALUATIONS,
    progress: bool = False,
    score: Score = evaluation,
    earlier: Outcome | None = None,
) -> tuple[Tuned, list[Solution]]:
    """The result of `tune`, and the fit to each training part at the best point.

    ``given`` holds the arguments of `tune` that name a hyperparameter. ``terms`` and
    ``tol`` are those of the refit.
    """
    growth = lambda_ratio(obs, folds[0].train, tuner.scaled)
    fixed = _fixed(given)
    with one_thread(), tuning_bar(progress) as bar:
        best, loss, fits, history, path, statuses, search, _ = search_folds(
            folds, given, tuner, start, growth, bar, max_evaluations, score, earlier
        )
        warn_of_outcome(statuses, float(search.best_loss), bool(search.done))
        bar.set_description_str("Refitting")
        best["lam"] = fixed.get("lam", np.asarray(best["lam"]).item() * growth)
        sol = refit(_checked(tuner), best, obs, terms, fits[0], tol)
    # A fixed mix is reported as it was given, not as the data's dtype rounded it.
    best["mix"] = fixed.get("mix", best["mix"])
    chosen: Any = {name: _as_floats(best[name]) for name in Params._fields}
    params = jax.device_get(best) | chosen
    return Tuned(
        **chosen, solution=sol, loss=loss, history=history, params=params, path=path
    ), fits


def tuning_bar(is_shown: bool) -> "tqdm":
    return progress_bar(is_shown, desc="Tuning", unit=" fits", leave=False)


def search_folds(
    folds: list[Fold],
    given: Values,
    tuner: Tuner,
    start: Start,
    growth: float,
    bar: "tqdm",
    max_evaluations: int = MAX_EVALUATIONS,
    score: Score = evaluation,
    earlier: Outcome | None = None,
) -> Outcome:
    """Return the best hyperparameters for the folds, without a refit.

    A λ in ``given`` is for all the data, and is divided by ``growth`` for the folds.
    """
    fixed = _fixed(given)
    start = _first_values(start, given, fixed, growth)
    tuner = dataclasses.replace(_checked(tuner), fixed=tuple(fixed))
    limit = static_count("max_evaluations", max_evaluations)

    def show(rank: int) -> None:
        bar.set_postfix(rank=rank, refresh=False)
        bar.update()

    return search_on_host(tuner, folds, score, start, limit, show, earlier)


def refit(
    tuner: Tuner,
    params: Values,
    obs: Observations,
    terms: Terms | None,
    init: Solution | None,
    tol: Any,
) -> Solution:
    """Return the certified fit, under a solver's limits and not a search's."""
    final = dataclasses.replace(tuner, tol=tol, max_steps=MAX_STEPS)
    sol = solve_on_host(final, params, obs, terms, init, is_final=True)
    if not sol.converged:
        where = "" if np.isnan(sol.gap) else f" at a gap of {sol.gap:.1e}"
        warn(f"The refit stopped{where}. {sol.message}")
    return sol


def lambda_ratio(obs: Observations, other: Observations, scaled: bool) -> float:
    """Return a good λ for ``obs`` over one for another sample of the same matrix."""
    return (int(obs.count) / int(other.count)) ** (-0.5 if scaled else 0.5)


def _fixed(given: Values) -> Values:
    """Return the values that are fixed. A bool only turns the offsets on or off."""
    return {
        name: x
        for name, x in given.items()
        if x is not None and not (name == "offsets" and isinstance(x, bool))
    }


def _first_values(
    start: Start, given: dict[str, Any], fixed: dict[str, Any], growth: float
) -> dict[str, Any]:
    first = as_dict(start) | fixed
    if given.get("offsets") is True and first.get("offsets") is None:
        first["offsets"] = True
    if "lam" in fixed:
        check_number("lam", fixed["lam"], positive=True)
        first["lam"] = fixed["lam"] / growth
    return first


def _checked(tuner: Tuner) -> Tuner:
    if tuner.max_rank is None:
        return tuner
    return dataclasses.replace(tuner, max_rank=static_count("max_rank", tuner.max_rank))


def _as_floats(value: Any) -> Any:
    """Convert a value to a Python float, or to a tuple of them."""
    numbers = None if value is None else np.asarray(value, float).tolist()
    return tuple(numbers) if isinstance(numbers, list) else numbers
