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
from jaxmc._numerics.loops import while_loop
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import DenseObservations, Observations, check_single
from jaxmc._observations.splitting import Split
from jaxmc._solvers.solution import Solution
from jaxmc._solvers.stages import cold_start
from jaxmc._terms.features import checked_features
from jaxmc._tuning.callbacks import as_pytree, with_callers_promotion
from jaxmc._tuning.hyperparameters import HYPERPARAMETERS, checked_own, own_declaration
from jaxmc._tuning.search import Evaluation, Search, advance, initial_search
from jaxmc._tuning.space import Space, checked_start, make_space
from jaxmc._tuning.terms import Terms, Values, solver_arguments
from jaxmc._tuning.validation import (
    Loss,
    Params,
    as_values,
    check_held_out,
    loss_at_optimum,
    solve_with,
)

Start = Params | Mapping[str, Any] | None

# The default optimiser seldom needs half of these. More would prolong a failing search.
MAX_EVALUATIONS = 50
# The gradient's tolerance over the solver's. A search needs only a rough gradient, and
# this halves the linear solve.
_GRADIENT_TOL_RATIO = 4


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
    internal: tuple[Space, Search]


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
        tol, max_steps, max_rank: For each solve. A λ at which the solver does not
            converge counts as too small.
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
    return static, SolveLimits(tol, on_device(tuner.max_steps, jnp.int32))


@core_settings
def _first_state(tuner: Tuner, train: Observations, start: Start) -> TunerState:
    space, search = begin(tuner, train, start)
    arguments, _ = solver_arguments(params_at(space, search.point), train, space.terms)
    features = checked_features(arguments.get("features"), train)
    cold = jax.tree.map(jnp.asarray, cold_start(train, tuner.max_rank, features))
    return _state(space, search, jnp.int32(0), cold)


def as_dict(start: Start) -> dict[str, Any]:
    return dict(start._asdict() if isinstance(start, Params) else start or {})


def begin(tuner: Tuner, train: Observations, start: Start) -> tuple[Space, Search]:
    """Check the start, and make the space and a search that has evaluated nothing."""
    as_values({"lam": None} | as_dict(start), tuner.terms)  # for its checks
    checked, own = _checked_start(tuner, train, start)
    static = tuner.scaled, tuner.fixed, tuner.optimizer
    terms = as_pytree(tuner.terms)
    return _begin(train, checked, own, terms, None, tuner.shrinkage, *static)


def begin_at(
    tuner: Tuner, start: Values, lambda_max: Callable[[Values], float], dtype: Any
) -> tuple[Space, Search]:
    """`begin` for the penalized problem, in a program that serves data of any shape.

    The start must give the mix, and the offsets' penalties, if there are any.
    """
    # The declarations are left with nothing to read of the data but their dtype.
    train = DenseObservations(
        *jax.device_put((np.ones((1, 1), dtype), np.ones((1, 1), bool)))
    )
    checked, own = _checked_start(tuner, train, start)
    values = {"offsets": None} | {name: x.start for name, x in own.items()}
    values |= {name: x for name, x in checked.items() if x is not None}
    largest = 1.0 if "lam" in tuner.fixed else lambda_max(values)
    static = False, tuner.fixed, tuner.optimizer
    return _begin(train, checked, own, None, largest, tuner.shrinkage, *static)


def _checked_start(
    tuner: Tuner, train: Observations, start: Start
) -> tuple[Values, Values]:
    """Check the start, and split it into built-in hyperparameters and the user's."""
    given = as_dict(start)
    if missing := [name for name in tuner.fixed if given.get(name) is None]:
        raise ValueError(f"{missing[0]} is fixed, so the start must give its value.")
    checked = checked_start(HYPERPARAMETERS, given, train)
    own = {k: checked_own(k, x) for k, x in given.items() if k not in Params._fields}
    return checked, own


@program("scaled", "fixed", "optimiser")
def _begin(
    train: Observations,
    start: Values,
    own: Values,
    terms: Terms | None,
    lambda_max: Array | None,
    shrinkage: Array,
    scaled: bool,
    fixed: tuple,
    optimiser: Any,
) -> tuple[Space, Search]:
    added = (own_declaration(name, x, shrinkage) for name, x in own.items())
    declared, start = [*HYPERPARAMETERS, *added], start | dict.fromkeys(own)
    if lambda_max is not None:
        declared = [
            x._replace(unit=lambda _: lambda_max) if x.name == "lam" else x
            for x in declared
        ]
    space = make_space(declared, start, fixed, train, scaled, terms)
    return space, initial_search(space.coordinates, optimiser)


def step(
    tuner: Tuner,
    space: Space,
    search: Search,
    splits: Sequence[Split],
    inits: Sequence[Solution | None],
    solve: Callable[[Values, Observations, Any], Solution],
    score: Callable[[Tuner, Space, Array, Split, Solution], Evaluation],
) -> tuple[Search, Values, Evaluation, list[Solution]]:
    """Solve and evaluate each split at the search's point, average, and advance.

    Its parts are compiled one by one, so ``solve(params, train, init)`` may run on the
    host. It returns the new search, and the parameters, mean and fits of this step.
    """
    params, fits, evaluations = params_at(space, search.point), [], []
    for split, init in zip(splits, inits, strict=True):
        fits.append(solve(params, split[0], init))
        evaluations.append(score(tuner, space, search.point, split, fits[-1]))
    mean = _averaged(evaluations)
    search = _advance(search, mean, space.coordinates, tuner.optimizer, tuner.tol)
    return search, params, mean, fits


@program(is_small=True)
def params_at(space: Space, point: Array) -> Values:
    return space.values(point)


def is_free(space: Space) -> bool:
    """Whether there may be anything to tune."""
    lower, upper = map(concrete, (space.coordinates.lower, space.coordinates.upper))
    return lower is None or upper is None or bool((lower < upper).any())


def evaluation(
    tuner: Tuner, space: Space, point: Array, split: Split, sol: Solution
) -> Evaluation:
    """The loss and its gradient at a point, given the solution there."""
    static = tuner.scaled, tuner.loss, is_free(space)
    return evaluate(*static, space, point, split, sol, tuner.tol)


@program("scaled", "loss", "needs_gradient")
def evaluate(
    scaled: bool,
    loss: Loss | None,
    needs_gradient: bool,
    space: Space,
    point: Array,
    split: Split,
    sol: Solution,
    tol: float,
) -> Evaluation:
    tolerance = jnp.asarray(_GRADIENT_TOL_RATIO * tol, point.dtype)

    def loss_at(x: Array) -> Array:
        params = params_at(space, x)
        return loss_at_optimum(
            params, *split, sol, tolerance, scaled, loss, space.terms
        )

    if needs_gradient:
        value, gradient = jax.value_and_grad(loss_at)(point)
    else:
        value, gradient = loss_at(point), jnp.zeros_like(point)
    return Evaluation(value.astype(point.dtype), gradient, sol.rank, sol.converged)


def _averaged(evaluations: list[Evaluation]) -> Evaluation:
    # NumPy where it can, since JAX would compile each of these operations.
    stack: Any = jnp.stack if concrete(evaluations[0].loss) is None else np.stack
    loss, gradient, rank, converged = map(stack, zip(*evaluations, strict=True))
    return Evaluation(loss.mean(0), gradient.mean(0), rank.max(), converged.all())


_advance = program("optimiser", is_small=True)(advance)


def _state(space: Space, search: Search, count: Array, sol: Solution) -> TunerState:
    values = params_at(space, search.best)
    best = Params(**values) if len(values) == len(Params._fields) else values
    return TunerState(
        best, search.best_held_out, search.done, count, sol, (space, search)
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

    def solve(params: Values, obs: Observations, init: Solution) -> Solution:
        return solve_with(
            params,
            obs,
            tuner.scaled,
            space.terms,
            tol=tuner.tol,
            # Under vmap, a finished search must not hold up the others.
            max_steps=jnp.where(state.done, 0, tuner.max_steps),
            max_rank=tuner.max_rank,
            init=init,
        )

    space, search = state.internal
    splits, inits = [(train, held_out)], [state.solution]
    search, _, _, (sol,) = step(tuner, space, search, splits, inits, solve, evaluation)
    new = _state(space, search, state.evaluations + 1, sol._or_else(state.solution))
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
    return while_loop(
        lambda state: ~state.done & (state.evaluations < max_evaluations),
        lambda state: updated(tuner, limits, state, train, held_out),
        state,
    )
