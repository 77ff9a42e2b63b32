"""The stages that follow the screening of a trial, in order of cost.

They are written once for two callers. `certify_recovery` traces them for one trial. A
sweep steps through them within `in_numpy`, with an entry in each array for each trial.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.arrays import Code, squared
from jaxmc._numerics.backend import xp
from jaxmc._numerics.loops import while_loop
from jaxmc._recovery import search, uniqueness
from jaxmc._recovery.screening import Screened

T = TypeVar("T")

# More steps decide more trials near the boundary, and each takes an eigendecomposition.
MAX_STEPS = 200


class Evidence(Code):
    """What a `Verdict` rests on. Compare with ``verdict.evidence``.

    Example:
        >>> jaxmc.Evidence(1).name
        'CERTIFICATE'
    """

    NONE = 0
    CERTIFICATE = 1  # a dual point Y shows that M is the only optimum
    LINE = 2  # one row or column can be changed to lower the norm
    DESCENT = 3  # the unobserved cells can be changed to lower the norm
    INVALID_INPUT = 4


class Run(Protocol):
    def __call__(
        self, stage: Callable[..., T], is_needed: Array, otherwise: T, *args: object
    ) -> T:
        """Return the stage's result, which may be anything where it is not needed."""


class Proof(NamedTuple):
    """The fields of a `Verdict`, but for the witness."""

    evidence: Array
    margin: Array
    steps: Array


class _Round(NamedTuple):
    proof: Proof
    state: search.Search
    is_open: Array
    taken: Array  # the steps of the open trials; −1 before the first evaluation


def decide(
    run: Run,
    trial: Screened,
    valid: Array,
    max_steps: Array | int,
    tries_degenerate: bool = True,
) -> tuple[Proof, Array]:
    """Return the proof, and the search's last iterate.

    The proof for a degenerate trial holds the optimum near M only to within rounding,
    so a first try in a lower precision must leave it out.
    """
    space, length = trial.space, trial.length
    zero, no = xp.zeros_like(length), xp.zeros_like(valid)
    rank = trial.svd.values.shape[-1]

    def one_round(last: _Round) -> _Round:
        proof, state, is_open, taken = last
        begin = xp.maximum(taken, 0)
        end = xp.minimum(taken + search.interval(taken), max_steps)
        end = xp.where(taken < 0, 0, end).astype(taken.dtype)
        state = run(
            search.advance, is_open & (end > 0), state, space, state, begin, end
        )
        unknown = state.iterate, search.Bracket(zero, zero, zero)
        iterate, bounds = run(search.evaluate, is_open, unknown, space, state)
        is_candidate = is_open & (bounds.upper < 1)
        is_unique = is_candidate & run(uniqueness.is_injective, is_candidate, no, space)
        if tries_degenerate and rank <= uniqueness.MAX_DEGENERATE_RANK:
            is_left, found = is_candidate & ~is_unique, (trial, iterate, bounds.norm)
            is_unique = is_unique | is_left & run(_is_only_optimum, is_left, no, *found)
        descends = is_open & ~is_unique & (bounds.lower > 1)
        proof = _with(proof, is_unique, Evidence.CERTIFICATE, 1 - bounds.upper)
        proof = _with(proof, descends, Evidence.DESCENT, 1 - 1 / bounds.lower)
        return _Round(
            proof._replace(steps=xp.where(is_open, end, proof.steps)),
            state._replace(iterate=iterate),
            is_open & bounds.is_open & (end < max_steps),
            end,
        )

    nothing = xp.zeros(length.shape, xp.int32)
    proof = _with(
        Proof(nothing, zero, nothing), length > 1, Evidence.LINE, 1 - 1 / length
    )
    proof = _with(proof, ~valid, Evidence.INVALID_INPUT, zero)
    is_open = valid & (length <= 1)
    # A sweep runs nothing if its screening has left no trial open.
    state = run(search.start, is_open, search.Search(zero, zero, zero), space)
    first = _Round(proof, state, is_open, xp.int32(-1))
    end = while_loop(lambda last: last.is_open.any(), one_round, first)
    return end.proof, end.state.iterate


def _with(proof: Proof, holds: Array, evidence: Evidence, margin: Array) -> Proof:
    return proof._replace(
        evidence=xp.where(holds, evidence.value, proof.evidence),
        margin=xp.where(holds, margin, proof.margin),
    )


def _is_only_optimum(trial: Screened, iterate: Array, norm: Array) -> Array:
    """The last resort for a certificate whose cells do not determine T."""
    space, rounding = trial.space, 4 * jnp.finfo(iterate.dtype).eps
    exact = space.obs.restrict(space.corrected(iterate, rounding))
    norm = norm + jnp.sqrt(squared(exact - space.obs.restrict(iterate)))
    distance = uniqueness.distance_to_optimum(space, trial.svd, exact, norm)
    return distance <= trial.distance_tol
