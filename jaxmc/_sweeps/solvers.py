"""Methods that complete the matrix, and are scored against the planted one."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import norm, standard_normal
from jaxmc._numerics.checks import check_number
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._observations.weights import Weights
from jaxmc._problems.solution import Solution, Status
from jaxmc.sampling import Measurements, Sample

# The paper's threshold on ‖X − M‖ / ‖M‖. A smaller one needs tighter solves.
RECOVERY_TOL = 1e-5

# A matrix with NaN in its holes or, where the sample is not of cells, observations.
Data = Array | Observations


@dataclasses.dataclass(frozen=True)
class Solver:
    function: Callable[..., Solution | ArrayLike]
    tol: float

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "")

    def names(self, argument: str) -> bool:
        return argument in list(inspect.signature(self.function).parameters)[2:]

    def __call__(
        self,
        key: Array,
        matrix: Array | np.ndarray,
        sample: Sample,
        weights: Weights | None,
        rank: int,
        **parameters: object,
    ) -> dict[str, Array]:
        noise = parameters.get("noise")
        data, sigma, own_key = _noisy_data(key, matrix, sample, noise)
        offered = {"weights": weights, "key": own_key, "sigma": sigma} | parameters
        wanted = {name: x for name, x in offered.items() if self.names(name)}
        if isinstance(matrix, np.ndarray):
            data = data if isinstance(data, Observations) else np.array(data)
            wanted |= {"sigma": float(sigma)} if "sigma" in wanted else {}
        estimate, found = self.function(data, rank, **wanted), {}
        if isinstance(estimate, Solution):
            found = {
                "converged": estimate.converged,
                "invalid": estimate.status == Status.INVALID_INPUT,
                "steps": estimate.steps,
            }
            estimate = estimate.to_dense()
        if np.shape(estimate) != matrix.shape:
            raise ValueError(
                f"A solver must return a Solution or a matrix of shape {matrix.shape}, "
                f"but {self.__name__} gave shape {np.shape(estimate)}."
            )
        if not isinstance(estimate, Array):
            estimate = np.asarray(estimate)
        error = _relative_error(estimate, matrix)
        is_near, is_valid = error <= self.tol, jnp.logical_not(found.get("invalid", 0))
        verdict = {"recovered": is_near & is_valid, "failed": ~is_near & is_valid}
        return found | verdict | {"error": error}


# Programs, since for a solver outside JAX each operation would otherwise be compiled
# for each shape, and kept for good.
@program(is_small=True)
def _noisy_data(
    key: Array, matrix: Array, sample: Sample | Measurements, noise: Array | None
) -> tuple[Data, Array, Array]:
    """Return a solver's data, the standard deviation of its noise, and its key."""
    noise_key, own_key = jax.random.split(key)
    sigma = (0 if noise is None else noise) * norm(matrix) / matrix.size**0.5
    if noise is not None:
        matrix += sigma * standard_normal(noise_key, matrix.shape)
    if isinstance(sample, Measurements):
        return sample.observe(matrix), sigma, own_key
    return jnp.where(sample.observed, matrix, jnp.nan), sigma, own_key


@program(is_small=True)
def _relative_error(estimate: Array, matrix: Array) -> Array:
    return norm(estimate - matrix) / norm(matrix)


def solver(
    function: Callable[..., Solution | ArrayLike], tol: float = RECOVERY_TOL
) -> Solver:
    """Make a method for `run` of ``function(data, rank)``, in JAX or not.

    ``data`` is the matrix with NaN in its unobserved cells, and with the sweep's
    ``noise``; under the Gaussian sampler, it is `jaxmc.Observations`. The function
    returns the whole matrix, or a `Solution`. It is also given those of these that it
    names: ``weights``, a ``key`` of its own, the ``rate``, the noise's standard
    deviation ``sigma``, and the sweep's parameters.

    Each trial records the ``error`` ‖X − M‖ / ‖M‖ against the noiseless M, and is
    recovered if that is at most ``tol``.

    Example:
        >>> import numpy as np
        >>> @jaxmc.sweeps.solver
        ... def zeros(data, rank):
        ...     return np.nan_to_num(data)
        >>> trials = jaxmc.sweeps.run(20, 1, [0.5, 8], method=zeros, trials=8)
        >>> bool(trials.error.between(0, 1).all())
        True
    """
    check_number("tol", tol)
    return Solver(function, float(tol))
