"""`certify_recovery`: the tests in order of cost, and the verdict."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.checks import check_number, concrete, static_rank
from jaxmc._numerics.loops import when
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations
from jaxmc._observations.base import check_finite
from jaxmc._observations.dense import DenseObservations, checked_mask, checked_matrix
from jaxmc._observations.weights import Weights, checked_weights
from jaxmc._recovery import search
from jaxmc._recovery.screening import RANK_TOL, has_rank, screen
from jaxmc._recovery.stages import MAX_STEPS, Evidence, decide

T = TypeVar("T")

# The loop of a single trial runs only while these stages are needed.
_SEARCH: tuple[object, ...] = search.start, search.advance, search.evaluate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """Whether exact completion returns M, with the proof. Let RMC = UΣVᵀ.

    Attributes:
        evidence: An `Evidence`, as an integer array.
        margin: Between 0 and 1: by how much the proof clears its threshold, after
            rounding is allowed for. It is zero if undecided.
        witness: If recovered, a Y on the observed cells with YV = U, YᵀU = V and
            ‖Y − UVᵀ‖₂ ≤ 1 − margin. If failed, an H that is zero on them, with
            ‖RMC + εH‖* < ‖RMC‖* for small ε > 0. Otherwise zero.
        steps: The steps of the search, which most trials do without.

    Example:
        >>> verdict = jaxmc.certify_recovery(jnp.ones((2, 2)), jnp.eye(2) > 2, rank=1)
        >>> bool(verdict.failed), jaxmc.Evidence(verdict.evidence).name
        (True, 'LINE')
    """

    evidence: Array
    margin: Array
    witness: Array
    steps: Array

    @property
    def recovered(self) -> Array:
        return self.evidence == Evidence.CERTIFICATE

    @property
    def failed(self) -> Array:
        return (self.evidence == Evidence.LINE) | (self.evidence == Evidence.DESCENT)

    @property
    def decided(self) -> Array:
        return self.recovered | self.failed


@core_settings
def certify_recovery(
    matrix: ArrayLike,
    observed: ArrayLike,
    *,
    weights: Weights | None = None,
    rank: int | None = None,
    max_steps: ArrayLike = MAX_STEPS,
) -> Verdict:
    """Decide, without solving, whether M is the only optimum of `solve_exact`.

    The verdict is undecided within rounding error of the boundary, when M is one
    optimum of several, and when the search runs out of steps.

    Args:
        matrix: M, whole, and of exactly this rank to rounding error.
        observed: True where a cell is revealed.
        weights: The diagonals of R and C; all ones if left out.
        rank: The rank of M. It is static, and needed if M is traced.
        max_steps: The most steps of the search; each takes an eigendecomposition.

    Example:
        >>> seen = ~jnp.eye(4, dtype=bool)
        >>> verdict = jaxmc.certify_recovery(jnp.ones((4, 4)), seen, rank=1)
        >>> bool(verdict.recovered), round(float(verdict.margin), 2)
        (True, 0.67)
    """
    matrix = checked_matrix(matrix)
    obs = DenseObservations(matrix, checked_mask(observed, matrix.shape))
    check_finite(obs)
    check_number("max_steps", max_steps, at_most=2**31 - 1)
    rank = _checked_rank(matrix, rank)
    steps = jnp.asarray(max_steps).astype(jnp.int32)
    inputs = jax.lax.stop_gradient((obs, checked_weights(weights, obs)))
    return _certify(*inputs, steps, rank)


def _checked_rank(matrix: Array, rank: int | None) -> int:
    known = concrete(matrix)
    if known is None:
        return static_rank(rank, matrix.shape)
    if not known.any():
        raise ValueError("The matrix is zero, so there is nothing to recover.")
    if rank is not None and _has_rank(matrix, static_rank(rank, matrix.shape)):
        return static_rank(rank, matrix.shape)
    values = np.linalg.svd(known.astype(float) / np.abs(known).max(), compute_uv=False)
    tails = np.sqrt(np.cumsum(values[::-1] ** 2))
    found = int(np.sum(tails > RANK_TOL * np.finfo(known.dtype).eps * tails[-1]))
    if rank not in (None, found):
        raise ValueError(
            f"The matrix has rank {found} in {known.dtype}, but rank is {rank}. "
            "Pass the whole noiseless matrix, in the precision that it was made in."
        )
    return found


_has_rank = program("rank", is_small=True)(has_rank)


@program("rank")
def _certify(
    obs: Observations, weights: Weights, max_steps: Array, rank: int
) -> Verdict:
    if obs.shape[0] < obs.shape[1]:
        flipped = obs.transpose(), Weights(*weights[::-1])
        verdict = _certify_tall(*flipped, max_steps, rank)
        return dataclasses.replace(verdict, witness=verdict.witness.T)
    return _certify_tall(obs, weights, max_steps, rank)


def _certify_tall(
    obs: Observations, weights: Weights, max_steps: Array, rank: int
) -> Verdict:
    trial, line = screen(obs, weights, rank)
    valid = trial.valid & _has_rank(obs.values, rank)
    (evidence, margin, steps), iterate = decide(_run, trial, valid, max_steps)
    y = obs.restrict(iterate)
    witness = jnp.where(evidence == Evidence.DESCENT, y - iterate, y)
    witness = jnp.where(evidence == Evidence.LINE, line, witness)
    verdict = Verdict(evidence, margin, witness, steps)
    return dataclasses.replace(verdict, witness=jnp.where(verdict.decided, witness, 0))


def _run(stage: Callable[..., T], is_needed: Array, otherwise: T, *args: object) -> T:
    """Run a stage of a single trial."""
    if stage in _SEARCH:
        return stage(*args)
    return when(is_needed, lambda: stage(*args), otherwise)
