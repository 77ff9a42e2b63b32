"""The tuner's step, and `Tuner`, which drives it in the style of optax."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import on_device, select
from jaxmc._numerics.checks import check_number, concrete, concrete_real
from jaxmc._numerics.loops import in_turn, while_loop
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, check_single
from jaxmc._problems.solution import Solution
from jaxmc._solvers.choice import Choice, Chosen, resolved
from jaxmc._solvers.stages import cold_start
from jaxmc._terms.features import checked_features
from jaxmc._tuning.callbacks import as_pytree, with_callers_promotion
from jaxmc._tuning.evaluation import Fold, evaluate, is_free, params_at
from jaxmc._tuning.hyperparameters import checked_start, make_space
from jaxmc._tuning.search import Evaluation, Search, advance, initial_search
from jaxmc._tuning.space import Space
from jaxmc._tuning.terms import Terms, Values, solver_arguments
from jaxmc._tuning.validation import (
    Loss,
    Params,
    as_values,
    check_held_out,
    solve_with,
)

Start = Params | Mapping[str, Any] | None

# The default optimiser seldom needs half of these. More would prolong a failing search.
MAX_EVALUATIONS = 50


class TunerState(NamedTuple):
    """The state of a `Tuner`.

    Attributes:
        params: The best `Params` so far; a dict if you added hyperparameters.
        loss: Their held-out loss; inf until a solve has converged.
        done: Whether the search has ended. Further updates then change nothing.
        evaluations: The number of solves so far.
        solution: The last solution, from which the next solve starts.
    """

    params: Any
    loss: Array
    done: Array
    evaluations: Array
    solution: Solution
    internal: tuple[Space, Search, Terms | None]


@dataclasses.dataclass(frozen=True)
class Tuner:
    """Gradient descent on `validation_loss`. Its methods work under jit and vmap.

    Args:
        scaled: Whether to tune `solve_scaled` in place of `solve_penalized`.
        fixed: The names, such as "lam", "mix" or "offsets", that keep their start.
        optimizer: An optax optimiser. It moves one vector down the logarithm of the
            loss: log λ and the mix; log γ_row and log γ_col if there are offsets; and
            then your own hyperparameters in alphabetical order. The default needs no
            learning rate.
        loss, terms: As in `validation_loss`.
        tol, max_steps, max_rank, solver: For each solve. A λ at which the solver does
            not converge counts as too small.
        shrinkage: Keeps your own hyperparameters near their start. The search sees the
            loss times 1 + ½ · shrinkage · d², for their distance d from it in steps.

    Example:
        >>> obs = jaxmc.observe(1 + jax.random.normal(jax.random.key(1), (24, 16)))
        >>> train, held_out = jaxmc.split(jax.random.key(0), obs, 0.2)
        >>> tuner = jaxmc.Tuner()
        >>> state = tuner.init(train)
        >>> while not state.done:
        ...     state = tuner.update(state, train, held_out)
        >>> bool(state.loss < 1.3)
        True
    """

    scaled: bool = False
    fixed: tuple[str, ...] = ()
    optimizer: optax.GradientTransformation | None = None
    loss: Loss | None = None
    # Looser than a final fit needs: a search compares losses to a few digits only.
    tol: float = 1e-4
    # A solve that needs more is at too small a λ, and is not worth waiting for.
    max_steps: int = 2000
    max_rank: int | None = None
    terms: Terms | None = None
    shrinkage: float = 0.0
    solver: Choice = None

    def __post_init__(self) -> None:
        fixed = (self.fixed,) if isinstance(self.fixed, str) else tuple(self.fixed)
        check_number("shrinkage", self.shrinkage)
        if self.terms is None and not set(fixed) <= set(Params._fields):
            raise ValueError(f"fixed may name {Params._fields}, but is {self.fixed!r}.")
        object.__setattr__(self, "fixed", fixed)

    def init(self, train: Observations, start: Start = None) -> TunerState:
        """Start from ``start``: a `Params`, or a dict with any of its keys.

        Offsets are fitted only if it gives their penalty, or True to have it guessed.
        With ``terms``, any other key adds a `Hyperparameter` of that name.
        """
        check_single(train)
        terms = with_callers_promotion(as_pytree(self.terms))
        return _first_state(dataclasses.replace(self, terms=terms), train, start)

    def update(
        self, state: TunerState, train: Observations, held_out: Observations
    ) -> TunerState:
        """One warm-started solve, its gradient, and one step of the optimiser."""
        check_held_out(train, held_out)
        return updated(*parted(self, train), state, train, held_out)

    def run(
        self,
        train: Observations,
        held_out: Observations,
        start: Start = None,
        max_evaluations: ArrayLike = MAX_EVALUATIONS,
    ) -> TunerState:
        """`init`, and then `update` until done."""
        check_held_out(train, held_out)
        concrete_real("max_evaluations", max_evaluations)
        state = self.init(train, start)
        return resume(*parted(self, train), state, train, held_out, max_evaluations)


class SolveLimits(NamedTuple):
    """The options of a `Tuner` that are traced."""

    tol: Array
    max_steps: Array
    solver: Chosen | None


def parted(tuner: Tuner, train: Observations) -> tuple[Tuner, SolveLimits]:
    """Split a tuner into the options that are compiled in, and those that are traced.

    The state holds the rest. So a new value compiles nothing unless it has to.
    """
    check_number("tol", tuner.tol)
    check_number("max_steps", tuner.max_steps, at_most=2**31 - 1)
    static = Tuner(
        tuner.scaled,
        optimizer=tuner.optimizer,
        loss=with_callers_promotion(tuner.loss),
        max_rank=tuner.max_rank,
    )
    tol = on_device(tuner.tol, train.values.dtype)
    steps = on_device(tuner.max_steps, jnp.int32)
    return static, SolveLimits(tol, steps, resolved(tuner.solver))


@core_settings
def _first_state(tuner: Tuner, train: Observations, start: Start) -> TunerState:
    space, search = begin(tuner, train, tuner.terms, start)
    arguments, _ = solver_arguments(params_at(space, search.point), train, tuner.terms)
    features = checked_features(arguments.get("features"), train)
    cold = jax.tree.map(jnp.asarray, cold_start(train, tuner.max_rank, features))
    return _state(space, search, tuner.terms, jnp.int32(0), cold)


Score = Callable[[Tuner, Space, Array, Fold, Solution], Evaluation]


def as_dict(start: Start) -> dict[str, Any]:
    return dict(start._asdict() if isinstance(start, Params) else start or {})


def begin(
    tuner: Tuner, train: Observations, terms: Terms | None, start: Start
) -> tuple[Space, Search]:
    """Check the start, and make the space and a search that has evaluated nothing."""
    given = as_dict(start)
    as_values({"lam": None} | given, terms)  # for its checks
    if missing := [name for name in tuner.fixed if given.get(name) is None]:
        raise ValueError(f"{missing[0]} is fixed, so the start must give its value.")
    checked = checked_start(given, train)
    space = make_space(
        checked, tuner.fixed, train, tuner.scaled, terms, tuner.shrinkage
    )
    return space, _initial_search(space.coordinates, tuner.optimizer)


_initial_search = program("optimiser", is_small=True)(initial_search)


def step(
    tuner: Tuner,
    space: Space,
    search: Search,
    folds: Sequence[Fold],
    inits: Sequence[Solution | None],
    solve: Callable[[Values, Fold, Solution | None], Solution],
    score: Score,
) -> tuple[Search, Values, Evaluation, list[Solution]]:
    """Solve and evaluate each fold at the search's point, average, and advance.

    Its parts are compiled one by one, so ``solve(params, fold, init)`` may run on the
    host. It returns the new search, and the parameters, mean and fits of this step.
    """
    params, fits, evaluations = params_at(space, search.point), [], []
    for fold, init in zip(folds, inits, strict=True):
        fits.append(solve(params, fold, init))
        evaluations.append(score(tuner, space, search.point, fold, fits[-1]))
    mean = _averaged(evaluations)
    search = _advance(search, mean, space.coordinates, tuner.optimizer, tuner.tol)
    return search, params, mean, fits


def evaluation(
    tuner: Tuner, space: Space, point: Array, fold: Fold, sol: Solution
) -> Evaluation:
    """The held-out loss and its gradient at a point, given the solution there."""
    static = tuner.scaled, tuner.loss, is_free(space)
    return evaluate(*static, space, point, fold, sol, tuner.tol)


def _averaged(evaluations: list[Evaluation]) -> Evaluation:
    # NumPy where it can, since JAX would compile each of these operations.
    stack: Any = jnp.stack if concrete(evaluations[0].loss) is None else np.stack
    loss, gradient, rank, converged, strength = map(
        stack, zip(*evaluations, strict=True)
    )
    return Evaluation(
        loss.mean(0), gradient.mean(0), rank.max(), converged.all(), strength.mean(0)
    )


_advance = program("optimiser", is_small=True)(advance)


def _state(
    space: Space, search: Search, terms: Terms | None, count: Array, sol: Solution
) -> TunerState:
    values = params_at(space, search.best)
    best = Params(**values) if len(values) == len(Params._fields) else values
    return TunerState(
        best, search.best_held_out, search.done, count, sol, (space, search, terms)
    )


@program("tuner")
def updated(
    tuner: Tuner,
    limits: SolveLimits,
    state: TunerState,
    train: Observations,
    held_out: Observations,
) -> TunerState:
    tuner = dataclasses.replace(tuner, **limits._asdict())

    def solve(params: Values, fold: Fold, init: Solution | None) -> Solution:
        return solve_with(
            params,
            fold.train,
            tuner.scaled,
            fold.terms,
            tol=tuner.tol,
            # Under vmap, a finished search must not hold up the others.
            max_steps=jnp.where(state.done, 0, tuner.max_steps),
            max_rank=tuner.max_rank,
            init=init,
            solver=tuner.solver,
        )

    space, search, terms = state.internal
    folds, inits = [Fold(train, held_out, terms)], [state.solution]
    search, _, _, (sol,) = step(tuner, space, search, folds, inits, solve, evaluation)
    new = _state(
        space, search, terms, state.evaluations + 1, sol._or_else(state.solution)
    )
    return select(state.done, state, new)


@program("tuner")
def resume(
    tuner: Tuner,
    limits: SolveLimits,
    state: TunerState,
    train: Observations,
    held_out: Observations,
    max_evaluations: Array,
) -> TunerState:
    # In lockstep the waits for the slowest member multiply, from the search's loop to
    # the solver's. A CPU is too narrow to make up for them.
    return in_turn(
        lambda: while_loop(
            lambda state: ~state.done & (state.evaluations < max_evaluations),
            lambda state: updated(tuner, limits, state, train, held_out),
            state,
        )
    )
