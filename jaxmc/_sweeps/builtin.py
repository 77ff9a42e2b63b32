"""The built-in matrix, weightings and methods, and the names of all built-in parts."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc import sampling
from jaxmc._numerics.arrays import norm
from jaxmc._numerics.linalg import thin_svd
from jaxmc._observations import Observations, observe
from jaxmc._observations.weights import Weights, smoothed_weights, uniform_weights
from jaxmc._problems.solution import Solution, Status
from jaxmc._recovery.certify import certify_recovery
from jaxmc._recovery.stages import Evidence
from jaxmc._solvers.api import solve_bounded, solve_exact, solve_rank
from jaxmc._solvers.stages import cold_start
from jaxmc._sweeps.samplers import SAMPLERS
from jaxmc._sweeps.solvers import RECOVERY_TOL, Data, solver
from jaxmc.sampling import Sample
from jaxmc.theory import paper_smoothed_weights

# More steps leave fewer trials near the transition undecided, and make those slower.
_SOLVER_STEPS = 10_000
# A loose first gap decides clear failures early, at the price of more restarts. Below
# the last, a solve would spend its steps on rounding error.
_FIRST_GAP, _LAST_GAP = 1e-2, 1e-10
# The gap of the bounded method. A looser one is quicker, but may leave an error above
# the threshold of recovery.
_BOUNDED_GAP = 1e-8


def gaussian(key: Array, shape: tuple[int, int], rank: int, decay: float = 0) -> Array:
    return sampling.planted(key, shape, rank, decay=decay)


def certificate(
    key: Array, matrix: Array, sample: Sample, weights: Weights, rank: int
) -> dict[str, Array]:
    """Certify one trial. `verdicts` does the same for many, with less work."""
    if isinstance(sample, sampling.Measurements):  # the stages need cells
        return solve(key, matrix, sample, weights, rank)
    verdict = certify_recovery(matrix, sample.observed, weights=weights, rank=rank)
    return {
        "recovered": verdict.recovered,
        "failed": verdict.failed,
        "invalid": verdict.evidence == Evidence.INVALID_INPUT,
        "evidence": verdict.evidence,
        "margin": verdict.margin,
        "steps": verdict.steps,
    }


def solve(
    key: Array, matrix: Array, sample: Sample, weights: Weights, rank: int
) -> dict[str, Array]:
    """Tighten the gap until X is M, or a feasible X has a lower norm than M."""
    obs = sample.observe(matrix)
    # X is zero on an unobserved line. With a weight of zero, the norm hides that loss.
    rows, cols = obs.line_counts()
    lost = jnp.where((rows[:, None] == 0) | (cols == 0), matrix, 0)
    is_lost = norm(lost) > RECOVERY_TOL * norm(matrix)

    def nuclear(x: Array) -> Array:
        return thin_svd(weights.row[:, None] * x * weights.col)[1].sum()

    # A wider allowance is safer against false failures, and misses more narrow ones.
    rounding = 64 * max(matrix.shape) * jnp.finfo(matrix.dtype).eps
    failure_threshold = (1 - rounding) * nuclear(matrix)

    def tighten(carry: tuple) -> tuple:
        sol, tol, found = carry
        # Under vmap, a decided trial must not hold up the others with a tighter solve.
        steps_left = jnp.where(is_undecided(carry), _SOLVER_STEPS - found["steps"], 0)
        sol = solve_exact(obs, weights=weights, tol=tol, max_steps=steps_left, init=sol)
        estimate = sol.to_dense()
        error = norm(estimate - matrix) / norm(matrix)
        # It is feasible, since cells and Gaussian measurements are both orthonormal.
        feasible = estimate + obs.scatter(obs.residual(obs.gather(estimate)))
        failed = nuclear(feasible) < failure_threshold
        invalid = sol.status == Status.INVALID_INPUT
        failed = (failed | is_lost) & ~invalid
        found = {
            "recovered": (error <= RECOVERY_TOL) & ~failed,
            "failed": failed,
            "invalid": invalid,
            "error": error,
            "steps": found["steps"] + sol.steps,
        }
        return sol, tol / 10, found

    def is_undecided(carry: tuple) -> Array:
        sol, tol, found = carry
        can_tighten = (
            sol.converged & (tol >= _LAST_GAP) & (found["steps"] < _SOLVER_STEPS)
        )
        return can_tighten & ~found["recovered"] & ~found["failed"]

    no, tol = jnp.array(False), jnp.asarray(_FIRST_GAP, matrix.dtype)
    undecided = {"recovered": no, "failed": no, "invalid": no}
    undecided |= {"error": tol, "steps": jnp.int32(0)}
    first = (cold_start(obs, None), tol, undecided)
    return jax.lax.while_loop(is_undecided, tighten, first)[2]


def bounded(data: Data, rank: int, weights: Weights, sigma: Array) -> Solution:
    """The convex fit within the expected norm of the noise."""
    obs = _observations(data)
    delta = sigma * jnp.sqrt(obs.count.astype(obs.values.dtype))
    return solve_bounded(
        obs, delta, weights=weights, tol=_BOUNDED_GAP, max_steps=_SOLVER_STEPS
    )


def fixed_rank(data: Data, rank: int) -> Solution:
    return solve_rank(_observations(data), rank)


def _observations(data: Data) -> Observations:
    return data if isinstance(data, Observations) else observe(data)


BUILT_IN: dict[str, Mapping[str, Callable[..., object]]] = {
    "matrix": {"gaussian": gaussian},
    "sampler": SAMPLERS,
    "weights": {
        "uniform": lambda sample: uniform_weights(sample.observed.shape),
        "true": lambda sample: smoothed_weights(sample.true),
        "empirical": lambda sample: smoothed_weights(sample.empirical),
        "paper-smoothed": lambda sample: paper_smoothed_weights(sample.empirical),
    },
    "method": {
        "certificate": certificate,
        "solve": solve,
        "bounded": solver(bounded),
        "rank": solver(fixed_rank),
    },
}
