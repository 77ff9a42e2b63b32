"""Tuning from the host: splits, rank growth, progress, warnings and the refit."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxmc._host.warnings import warn
from jaxmc._numerics.checks import check_number, static_count
from jaxmc._observations import Observations, checked_observations, split
from jaxmc._observations.splitting import Split, check_folds, fold, shuffled_positions
from jaxmc._solvers.api import MAX_STEPS, Ridge
from jaxmc._solvers.solution import Solution, Status, default_tol
from jaxmc._solvers.start import zero_solution
from jaxmc._tuning import tuner as pure
from jaxmc._tuning.growth import caps_for, solve_growing
from jaxmc._tuning.search import Evaluation
from jaxmc._tuning.validation import Loss, Params, check_held_out, problem_with

HELD_OUT = 0.2


class History(NamedTuple):
    """Each point that the tuner evaluated, in order, as NumPy arrays.

    Attributes:
        lam, mix: The parameters, for the training part.
        offsets: The penalties for rows and columns; None without offsets.
        loss: The held-out loss, averaged over folds.
        rank, status: The largest over folds.
        steps: The solver's steps, summed over folds.
    """

    lam: np.ndarray
    mix: np.ndarray
    offsets: np.ndarray | None
    loss: np.ndarray
    rank: np.ndarray
    status: np.ndarray
    steps: np.ndarray


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        lam, mix, offsets: The parameters of ``solution``.
        solution: The fit to all of ``obs``.
        loss: The least held-out loss.
        history: The `History` of the search.
    """

    lam: float
    mix: float
    offsets: tuple[float, float] | None
    solution: Solution = dataclasses.field(repr=False)
    loss: float
    history: History = dataclasses.field(repr=False)
    _fits: list[Solution] = dataclasses.field(repr=False)  # to each training part


def tune(
    key: Array,
    obs: Observations,
    *,
    validation: Observations | None = None,
    folds: int | None = None,
    fraction: float = HELD_OUT,
    scaled: bool = False,
    lam: float | None = None,
    mix: float | None = None,
    offsets: Ridge = None,
    start: pure.Start = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    tol: float | None = None,
    max_rank: int | None = None,
    max_evaluations: int = 50,
    progress: bool = False,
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
        optimizer, loss: As in `Tuner`.
        tol: The gap of every solve. By default 1e-4 in the search, and the solver's
            default in the refit.
        max_rank: The most that the rank cap may grow to. By default there is no
            limit on the dense layout, and it is 508 on the sparse one.
        max_evaluations: The most points to try.
        progress: Whether to show a progress bar.

    Example:
        >>> noise = jax.random.normal(jax.random.key(1), (24, 16))
        >>> tuned = jaxmc.tune(jax.random.key(0), jaxmc.observe(1 + noise / 10))
        >>> bool(tuned.solution.converged), tuned.loss < 0.15
        (True, True)
    """
    # Imported here, so that the core needs neither.
    from threadpoolctl import threadpool_limits
    from tqdm import tqdm

    splits = make_splits(key, checked_observations(obs), validation, folds, fraction)
    growth = (int(obs.count) / int(splits[0][0].count)) ** (-0.5 if scaled else 0.5)
    first, fixed = _start(start, lam, mix, offsets, growth)
    tuner = pure.Tuner(scaled, fixed, optimizer, loss)
    if tol is not None:
        check_number("tol", tol)
        tuner = dataclasses.replace(tuner, tol=tol)
    caps = caps_for(
        obs, max_rank if max_rank is None else static_count("max_rank", max_rank)
    )
    limit = static_count("max_evaluations", max_evaluations)

    # BLAS threads that wait for work would take the cores from XLA's.
    with (
        threadpool_limits(1, "blas"),
        tqdm(desc="Tuning", unit=" fits", disable=not progress, leave=False) as bar,
    ):
        best, least, fits, history = _search(tuner, splits, first, caps, limit, bar)
        bar.set_description_str("Refitting")
        best = best._replace(
            lam=np.asarray(best.lam).item() * growth if lam is None else lam
        )
        final_tol = default_tol(obs.values.dtype) if tol is None else tol
        problem = problem_with(best, obs, scaled)
        sol = solve_growing(problem, fits[0], caps, final_tol, MAX_STEPS)
    if not sol.converged:
        warn(f"The refit stopped at a gap of {sol.gap:.1e}. {sol.message}")
    ridge: Any = (
        None if best.offsets is None else tuple(np.asarray(best.offsets).tolist())
    )
    chosen = float(np.asarray(best.mix if mix is None else mix))
    return Tuned(float(np.asarray(best.lam)), chosen, ridge, sol, least, history, fits)


def make_splits(
    key: Array,
    obs: Observations,
    validation: Observations | None,
    folds: int | None,
    fraction: float,
) -> list[Split]:
    if validation is not None:
        if folds is not None:
            raise ValueError("Give validation or folds, but not both.")
        check_held_out(obs, validation)
        return [(obs, validation)]
    if folds is not None:
        folds, positions = check_folds(folds, obs), shuffled_positions(key, obs)
        return [fold(obs, positions, index, folds) for index in range(folds)]
    train, held_out = split(key, obs, fraction)
    if not (train.count and held_out.count):
        raise ValueError(
            f"Holding out {fraction:g} of {obs.count} observations leaves one part "
            "empty. Tuning needs more observations, or another fraction."
        )
    return [(train, held_out)]


def _start(
    start: pure.Start, lam: float | None, mix: float | None, offsets: Any, growth: float
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The first parameters, and the names of those that stay."""
    first = pure.as_dict(start)
    if offsets is True and first.get("offsets") is None:
        first["offsets"] = True
    if lam is not None:
        check_number("lam", lam, positive=True)
    given = {
        "lam": None if lam is None else lam / growth,
        "mix": mix,
        "offsets": None if isinstance(offsets, bool) else offsets,
    }
    fixed = {name: value for name, value in given.items() if value is not None}
    return first | fixed, tuple(fixed)


def _search(
    tuner: pure.Tuner,
    splits: list[Split],
    start: pure.Start,
    caps: list[int],
    limit: int,
    bar: Any,
) -> tuple[Params, float, list[Solution], History]:
    """The best parameters, their loss, each fold's fit there, and the history."""
    space, course = pure.begin(tuner, splits[0][0], start)
    sols = [zero_solution(train, caps[0]) for train, _ in splits]
    rows: list[tuple] = []
    best, thrifty = sols, "lam" not in tuner.fixed
    while not course.done and len(rows) < limit:
        params, seen = _params(space, course.point), []
        for i, pair in enumerate(splits):
            problem = problem_with(params, pair[0], tuner.scaled)
            sols[i] = solve_growing(
                problem, sols[i], caps, tuner.tol, tuner.max_steps, thrifty
            )
            arguments = (space, course.point, pair, sols[i], tuner.tol)
            seen.append(pure.evaluate(tuner.scaled, tuner.loss, *arguments))
        mean, least = _combined(seen), course.loss
        course = pure.advance(tuner.scaled, tuner.optimizer, space, course, mean)
        best = list(sols) if float(course.loss) < float(least) else best
        status, steps = np.array([(sol.status, sol.steps) for sol in sols]).T
        rows.append((*params, mean.loss, mean.rank, status.max(), steps.sum()))
        # One step too far is answered by a larger λ; only then does the cap grow.
        if status.max() == Status.RANK_CAPPED and np.isfinite(least):
            thrifty = False
        bar.set_postfix(rank=int(mean.rank), refresh=False)
        bar.update()
    columns: Any = (
        None if c[0] is None else np.array(c) for c in zip(*rows, strict=True)
    )
    history = History(*columns)
    _check_outcome(history, float(course.loss), bool(course.done))
    return _params(space, course.best), float(course.loss), best, history


_params: Callable[..., Params] = jax.jit(lambda space, point: space.params(point))


def _combined(folds: list[Evaluation]) -> Evaluation:
    loss, slope, rank, converged = map(np.array, zip(*folds, strict=True))
    parts = loss.mean(0), slope.mean(0), rank.max(), converged.all()
    return Evaluation(*map(jnp.asarray, parts))


def _check_outcome(history: History, least: float, done: bool) -> None:
    failures = [Status(code) for code in history.status if code != Status.CONVERGED]
    if not math.isfinite(least):
        cause = failures[-1].message if failures else "The loss was never finite."
        warn(f"No fit could be scored, so the parameters are not tuned. {cause}")
    elif not done:
        warn("Tuning stopped before it had settled. Raise max_evaluations.")
    elif np.count_nonzero(history.status[-4:]) > 1:
        warn(f"Fits that did not converge held the tuning back. {failures[-1].message}")
