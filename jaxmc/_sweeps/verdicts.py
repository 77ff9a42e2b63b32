"""`certify_recovery` for a chunk of trials at every rate, with the least work.

Each stage runs only on the trials that the cheaper ones have left undecided, and is
compiled only when one needs it. And a proof serves other rates of its trial, if their
weights are the same and their cells nested: a certificate still lies on the observed
cells if there are more, and a change to a line still avoids them if there are fewer.

In float32 the same stages run first on RMC rounded once. Their verdict stands only if
it clears that rounding and their own, and the other trials are decided in float64.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.arrays import float64
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.settings import core_settings
from jaxmc._observations.dense import DenseObservations, checked_matrix
from jaxmc._observations.weights import Weights, checked_weights
from jaxmc._recovery import screening
from jaxmc._recovery.stages import MAX_STEPS, Evidence, Proof, decide
from jaxmc._sweeps.stacks import Stack, Static, compiled, to_host

T = TypeVar("T")
Columns = dict[str, np.ndarray]

# The stages' bounds allow for rounding as it comes in practice. In float32 a margin
# must also clear this, for each term of the longest sum, which covers the worst case.
_FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def certify_rates(
    matrices: Array,
    masks: np.ndarray,
    weights: Weights,
    rates: np.ndarray,
    rank: int,
    needed: np.ndarray,
    width: int,
    float32_device: jax.Device | None,
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Certify in rounds. Yield a mask of the newly decided, and the columns so far.

    The masks, weights, and all that is yielded are indexed by rate and then by trial.
    If there is a ``float32_device``, each proof is first sought there in float32.
    """
    has_rank = compiled(_has_rank, needed, (Stack(matrices), Static(rank)), width=width)
    runs, trials = _nested_runs(masks, weights), np.arange(needed.size)
    places = np.arange(len(rates))[:, None]
    pending = np.tile(needed, (len(rates), 1))
    evidence, steps = np.zeros((2, *pending.shape), int)
    margin, proved_at = np.zeros((2, *pending.shape))
    while pending.any():
        # Bisection: the middle of what is left of each trial's first unfinished run.
        left = pending & (runs == runs[pending.argmax(axis=0), trials])
        middle = (left.cumsum(axis=0) > left.sum(axis=0) // 2).argmax(axis=0)
        seen, sides = jax.tree.map(lambda x, k=middle: x[k, trials], (masks, weights))
        inputs = matrices, seen, sides, rank, left.any(axis=0), has_rank, width
        if float32_device is None:
            proof = _certify(*inputs)
        else:
            proof = _certify_rounded(*inputs, float32_device)
        settled = left & (
            (places == middle)
            | ((places > middle) & (proof.evidence == Evidence.CERTIFICATE))
            | ((places < middle) & (proof.evidence == Evidence.LINE))
        )
        pending &= ~settled
        own_steps = proof.steps * (places == middle)
        news = proof.evidence, proof.margin, own_steps, rates[middle]
        for column, new in zip((evidence, margin, steps, proved_at), news, strict=True):
            np.copyto(column, new, where=settled)
        yield settled, {
            "recovered": evidence == Evidence.CERTIFICATE,
            "failed": (evidence == Evidence.LINE) | (evidence == Evidence.DESCENT),
            "invalid": evidence == Evidence.INVALID_INPUT,
            "evidence": evidence,
            "margin": margin,
            "steps": steps,
            "proved_at": proved_at,
        }  # fmt: skip


def _nested_runs(masks: np.ndarray, weights: Weights) -> np.ndarray:
    """Number each trial's runs of rates that only add cells, and keep the weights."""
    breaks = np.zeros(masks.shape[:2], bool)
    breaks[1:] = (masks[:-1] > masks[1:]).any(axis=(2, 3))
    for side in jax.tree.leaves(weights):
        side = side.reshape(*breaks.shape, -1)
        # A weight of zero is valid only while its line is unobserved.
        breaks[1:] |= ((side[:-1] != side[1:]) | (side[1:] == 0)).any(axis=2)
    return breaks.cumsum(axis=0)


@core_settings
def _has_rank(matrix: Array, rank: int) -> Array:
    return screening.has_rank(checked_matrix(matrix), rank)


@core_settings
def _screen(
    matrix: Array, observed: Array, weights: Weights, rank: int
) -> screening.Screened:
    obs = DenseObservations(checked_matrix(matrix), observed)
    weights = checked_weights(weights, obs)
    if obs.shape[0] < obs.shape[1]:
        obs, weights = obs.transpose(), Weights(*weights[::-1])
    trial = screening.screen(obs, weights, rank)[0]
    # The later stages read only the mask, so they need not carry the values.
    space = trial.space._replace(obs=obs.replace(values=obs.observed))
    return trial._replace(space=space)


@core_settings
def _rounded(matrix: Array, observed: Array, weights: Weights) -> tuple[Array, Array]:
    """Return RMC in float32, and whether the input is valid.

    Rounding it once moves it by less than `TruncatedSVD.basis_error` allows for
    forming it, and no scale of M or of the weights can overflow.
    """
    obs = DenseObservations(checked_matrix(matrix), observed)
    weighted = screening.weigh(obs, checked_weights(weights, obs))
    return weighted.matrix.astype(jnp.float32), weighted.valid


def _certify_rounded(
    matrices: Array,
    masks: np.ndarray,
    weights: Weights | None,
    rank: int,
    needed: np.ndarray,
    has_rank: Array,
    width: int,
    device: jax.Device,
) -> Proof:
    """Certify in float32, and again in float64 where that proves nothing."""
    inputs = Stack(matrices), Stack(masks), Stack(weights)
    rounded, valid = compiled(_rounded, needed, inputs, width=width)
    valid = np.asarray(valid) & np.asarray(has_rank)
    with float64(False), jax.default_device(device):
        rounded = jax.device_put(rounded, device)
        first = _certify(rounded, masks, None, rank, needed, valid, width, False)
    margin = first.margin.astype(float) - _FLOAT32_ROUNDING * max(masks.shape[1:])
    is_open = needed & valid & ~(margin > 0)
    first = first._replace(margin=np.maximum(margin, 0))
    if not is_open.any():
        return first
    second = _certify(matrices, masks, weights, rank, is_open, has_rank, width)
    second = second._replace(steps=first.steps + second.steps)
    return jax.tree.map(functools.partial(np.where, is_open), second, first)


def _certify(
    matrices: Array,
    masks: np.ndarray,
    weights: Weights | None,
    rank: int,
    needed: np.ndarray,
    has_rank: Array | np.ndarray,
    width: int,
    is_final: bool = True,
) -> Proof:
    """Run the stages in the matrices' precision."""

    def run(
        stage: Callable[..., T], is_needed: Array, otherwise: T, *args: object
    ) -> T:
        """Keep what has one number for each trial on the host, and the rest in JAX."""
        if not is_needed.any():
            return otherwise
        stacks = tuple(
            x if np.shape(jax.tree.leaves(x)[0]) == () else Stack(x) for x in args
        )
        with in_numpy(False):
            found = compiled(
                _in_core_settings(stage), np.asarray(is_needed), stacks, width=width
            )
        return jax.tree.map(lambda x: np.asarray(x) if x.ndim == 1 else x, found)

    inputs: tuple = Stack(matrices), Stack(masks), Stack(weights), Static(rank)
    trial = compiled(_screen, needed, inputs, width=width)
    valid = needed & np.asarray(trial.valid) & np.asarray(has_rank)
    trial = trial._replace(length=to_host(trial.length))
    with in_numpy():
        return decide(run, trial, valid, MAX_STEPS, is_final)[0]


# One function for each stage, since its programs are kept by that.
_in_core_settings = functools.cache(core_settings)
