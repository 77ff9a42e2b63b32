"""The pure tuner, in the init-and-update style of optax."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import select
from jaxmc._numerics.checks import check_number
from jaxmc._observations import Observations
from jaxmc._solvers.scales import lambda_max, noise_free_lambda
from jaxmc._solvers.solution import Solution
from jaxmc._solvers.stages import cold_start
from jaxmc._terms.offsets import checked_ridge, likely_ridge
from jaxmc._tuning import search
from jaxmc._tuning.search import Evaluation, Search, Space
from jaxmc._tuning.validation import (
    Loss,
    Params,
    check_held_out,
    learned_weights,
    loss_at_optimum,
    solve_with,
)

Start = Params | Mapping[str, Any] | None

_FIRST_MIX = 0.35
# The first λ, as a share of λ_max, or for the scaled problem of the noise-free λ.
_FIRST_LAMBDA, _FIRST_SCALED_LAMBDA = 0.3, 0.85


class TunerState(NamedTuple):
    """The state of a `Tuner`.

    Attributes:
        params: The best `Params` so far.
        loss: Their held-out loss; inf until a solve has converged.
        done: Whether the search has ended. Further updates then change nothing.
        evaluations: The number of solves so far.
        solution: The last solution, from which the next solve starts.
    """

    params: Params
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
        fixed: Which of "lam", "mix" and "offsets" keep their starting values.
        optimizer: An optax optimiser. It moves (log λ, mix, log γ_row, log γ_col)
            down the logarithm of the loss. The default needs no learning rate.
        loss: As in `validation_loss`.
        tol, max_steps, max_rank: For each solve. A λ at which the solver does not
            converge counts as too small.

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
    tol: float = 1e-4
    max_steps: int = 2000
    max_rank: int | None = None

    def __post_init__(self) -> None:
        fixed = (self.fixed,) if isinstance(self.fixed, str) else tuple(self.fixed)
        if not set(fixed) <= set(Params._fields):
            raise ValueError(f"fixed may name {Params._fields}, but is {self.fixed!r}.")
        object.__setattr__(self, "fixed", fixed)

    def init(self, train: Observations, start: Start = None) -> TunerState:
        """Start from ``start``: a `Params`, or a dict with any of its keys.

        Offsets are fitted only if it gives their penalty, or True to have it guessed.
        """
        space, course = begin(self, train, start)
        cold = jax.tree.map(jnp.asarray, cold_start(train, self.max_rank))
        return _state(space, course, jnp.int32(0), cold)

    def update(
        self, state: TunerState, train: Observations, held_out: Observations
    ) -> TunerState:
        """One warm-started solve, its gradient, and one step of the optimiser."""
        check_held_out(train, held_out)
        return _update(self, state, train, held_out)

    def run(
        self,
        train: Observations,
        held_out: Observations,
        start: Start = None,
        max_evaluations: ArrayLike = 50,
    ) -> TunerState:
        """`init`, and then `update` until done."""
        check_held_out(train, held_out)
        return _run(self, self.init(train, start), train, held_out, max_evaluations)


def as_dict(start: Start) -> dict[str, Any]:
    return dict(start._asdict() if isinstance(start, Params) else start or {})


def begin(tuner: Tuner, train: Observations, start: Start) -> tuple[Space, Search]:
    given = as_dict(start)
    if missing := [name for name in tuner.fixed if given.get(name) is None]:
        raise ValueError(f"{missing[0]} is fixed, so the start must give its value.")
    defaults: dict[str, Any] = {"lam": None, "mix": _FIRST_MIX}
    lam, mix, offsets = Params(**defaults | given)
    check_number("mix", mix, at_most=1)
    if lam is not None:
        check_number("lam", lam, positive=True)
    guess = offsets is True
    start = Params(lam, mix, None if guess else checked_ridge(offsets, train))
    return _begin(train, start, guess, tuner.scaled, tuner.fixed, tuner.optimizer)


def _optimiser(given: Any, scaled: bool, dtype: Any) -> optax.GradientTransformation:
    return search.default_optimiser(scaled, dtype) if given is None else given


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _begin(
    train: Observations,
    start: Params,
    guess_ridge: bool,
    scaled: bool,
    fixed: tuple,
    optimiser: Any,
) -> tuple[Space, Search]:
    if guess_ridge:
        start = start._replace(offsets=likely_ridge(train))
    weights = learned_weights(train, start.mix)
    largest = lambda_max(train, weights=weights, offsets=start.offsets, scaled=scaled)
    lam = start.lam
    if lam is None and scaled:
        noise = noise_free_lambda(jax.random.key(0), train, weights=weights, draws=1)
        lam = _FIRST_SCALED_LAMBDA * noise
    elif lam is None:
        lam = _FIRST_LAMBDA * largest
    lam, mix = (jnp.asarray(x).astype(largest.dtype) for x in (lam, start.mix))
    space, point = search.make_space(Params(lam, mix, start.offsets), largest, fixed)
    return space, search.begin(point, _optimiser(optimiser, scaled, point.dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def evaluate(
    scaled: bool,
    loss: Loss | None,
    space: Space,
    point: Array,
    split: tuple[Observations, Observations],
    sol: Solution,
    tol: float,
) -> Evaluation:
    """The loss and its slope at a point, given the solution there."""
    # The search needs only a rough slope, which halves the linear solve.
    tolerance = jnp.asarray(4 * tol, point.dtype)
    value, slope = jax.value_and_grad(
        lambda x: loss_at_optimum(space.params(x), *split, sol, tolerance, scaled, loss)
    )(point)
    return Evaluation(value.astype(point.dtype), slope, sol.rank, sol.converged)


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(
    scaled: bool, optimiser: Any, space: Space, course: Search, seen: Evaluation
) -> Search:
    optimiser = _optimiser(optimiser, scaled, course.point.dtype)
    return search.advance(course, seen, space, optimiser)


def _state(space: Space, course: Search, count: Array, sol: Solution) -> TunerState:
    best = space.params(course.best)
    return TunerState(best, course.loss, course.done, count, sol, (space, course))


@functools.partial(jax.jit, static_argnums=0)
def _update(
    tuner: Tuner, state: TunerState, train: Observations, held_out: Observations
) -> TunerState:
    space, course = state.internal
    sol = solve_with(
        space.params(course.point),
        train,
        tuner.scaled,
        tol=tuner.tol,
        # Under vmap, a finished search must not hold up the others.
        max_steps=jnp.where(state.done, 0, tuner.max_steps),
        max_rank=tuner.max_rank,
        init=state.solution,
    )
    split = (train, held_out)
    seen = evaluate(
        tuner.scaled, tuner.loss, space, course.point, split, sol, tuner.tol
    )
    course = advance(tuner.scaled, tuner.optimizer, space, course, seen)
    new = _state(space, course, state.evaluations + 1, sol._or_else(state.solution))
    return select(state.done, state, new)


@functools.partial(jax.jit, static_argnums=0)
def _run(
    tuner: Tuner,
    state: TunerState,
    train: Observations,
    held_out: Observations,
    max_evaluations: Array,
) -> TunerState:
    return jax.lax.while_loop(
        lambda state: ~state.done & (state.evaluations < max_evaluations),
        lambda state: _update(tuner, state, train, held_out),
        state,
    )
