"""`debias` and `standard_error`, as users call them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._host.warnings import warn
from jaxmc._inference import variances
from jaxmc._inference.refit import refit
from jaxmc._numerics.arrays import as_float, on_device
from jaxmc._numerics.checks import check_indices, concrete, static_count
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations
from jaxmc._problems.making import checked_problem
from jaxmc._problems.objectives import FixedRank
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution, Status
from jaxmc._solvers.calls import checked_estimate, no_gap
from jaxmc._solvers.uncompiled import in_quicker_library

# The work grows with the square of the factors' width. So a concrete solution is tried
# at widths that double from the first, and a traced one is cut to the second.
_FIRST_WIDTH, _TRACED_WIDTH = 8, 16

_ADVICE = {
    Status.MAX_STEPS: "The refit did not settle, as happens with components that are "
    "mere noise, or with lines of very few cells. Pass a lower rank.",
    Status.RANK_CAPPED: "The solution has fewer components than rank asks for. Solve "
    "with a smaller lam or a higher max_rank, or use solve_rank.",
}


@core_settings
def debias(obs: Observations, sol: Solution, rank: int | None = None) -> Solution:
    """Refit a solution by least squares, without the components that are noise.

    A penalty shrinks the estimate, and this undoes that. Offsets are refitted too, if
    the solution has any. The result's ``sigma`` allows for the parameters, so it
    estimates the noise level. Its ``gap`` is NaN. It works under jit and vmap, but has
    no derivative: for that, see `solve_rank`.

    Args:
        obs: The observed cells, on either layout.
        sol: A solution for them, under the squared loss and without features.
        rank: The number of its leading components to keep; it is static. By default,
            those that stand above the noise. Under jit and vmap that finds at most 15,
            and gives the status ``RANK_CAPPED`` if there are more.

    Example:
        >>> obs = jaxmc.observe([[1.0, 2.0, 3.0], [2.0, 4.0, float("nan")]])
        >>> sol = jaxmc.debias(obs, jaxmc.solve_penalized(obs, 0.5), rank=1)
        >>> round(float(sol.predict(1, 2)), 2)
        6.0
    """
    problem, sol = _checked(obs, sol)
    known, full = concrete(sol.singular_values), sol.left.shape[1]
    if rank is not None:
        rank = static_count("rank", rank, least=0)
    most = full if known is None else max(int(np.count_nonzero(known)), 1)
    width = min(most, _TRACED_WIDTH if known is None else _FIRST_WIDTH)
    width = width if rank is None else min(max(rank, 1), full)
    while True:
        wanted = np.int32(-1 if rank is None else rank)
        found = in_quicker_library(refit, problem, sol._resized(width), wanted)
        values = concrete(found.singular_values)
        if rank is not None or values is None or width == most or values[-1] == 0:
            break
        width = min(2 * width, most)
    if rank is None and width < most and values is None:
        is_capped = (found.singular_values[-1] > 0) & found.converged
        status = jnp.where(is_capped, Status.RANK_CAPPED, found.status)
        found = found._replace(status=status.astype(jnp.int32))
    if (code := concrete(found.status)) is not None and code != Status.CONVERGED:
        warn(_ADVICE.get(Status(int(code)), found.message))
    dual = on_device(np.zeros(obs.values.shape), obs.values.dtype)
    return found._replace(dual=dual, gap=on_device(no_gap(), obs.values.dtype))


@core_settings
def standard_error(
    obs: Observations,
    sol: Solution,
    rows: ArrayLike | None = None,
    cols: ArrayLike | None = None,
    *,
    form: ArrayLike | None = None,
) -> Array:
    """The standard error of the estimate at cells, or of ⟨form, X⟩.

    It is about the noiseless matrix, and holds for any mask and unequal noise, if the
    noise is independent between cells. It is inf for what the observed cells do not
    determine. It works under jit and vmap.

    Args:
        obs: The observed cells, on either layout.
        sol: A least-squares fit to them, from `debias` or `solve_rank`. Any other is
            biased, and gives an error, or NaN under jit and vmap.
        rows, cols: Indices of cells, which are broadcast as in ``sol.predict``.
        form: In place of those, a matrix of the whole shape. For the mean of a block,
            it is one over the block's size there, and zero elsewhere.

    Example:
        >>> noise = jax.random.normal(jax.random.key(0), (100, 100))
        >>> obs = jaxmc.observe(5 + noise)
        >>> sol = jaxmc.debias(obs, jaxmc.solve_penalized(obs, 30.0))
        >>> mean = jnp.full((100, 100), 1e-4)
        >>> round(float(jaxmc.standard_error(obs, sol, form=mean)), 3)
        0.01
    """
    problem, sol = _checked(obs, sol)
    if (known := concrete(sol.singular_values)) is not None:
        sol = sol._resized(max(int(np.count_nonzero(known)), 1))
    if form is not None and rows is None and cols is None:
        if np.shape(form) != obs.shape:
            raise ValueError(
                f"form must have the matrix's shape {obs.shape}, not {np.shape(form)}."
            )
        form = as_float(form).astype(obs.values.dtype)
        if (given := concrete(form)) is not None and not np.isfinite(given).all():
            raise ValueError("form must be finite, but holds inf or NaN.")
        errors, is_fitted = in_quicker_library(variances.of_form, problem, sol, form)
    elif form is None and rows is not None and cols is not None:
        check_indices("rows", rows, obs.shape[0])
        check_indices("cols", cols, obs.shape[1])
        cells = jnp.broadcast_arrays(jnp.asarray(rows, int), jnp.asarray(cols, int))
        errors, is_fitted = in_quicker_library(variances.of_cells, problem, sol, *cells)
    else:
        raise TypeError("Give either rows and cols, or form.")
    if (holds := concrete(is_fitted)) is not None and not holds:
        raise ValueError(
            "The solution is no least-squares fit to these observations, so it has a "
            "bias that a standard error leaves out. Pass jaxmc.debias(obs, sol)."
        )
    return errors


def _checked(obs: Observations, sol: Solution) -> tuple[Problem, Solution]:
    problem = checked_problem(obs, FixedRank, 0)
    if not isinstance(sol, Solution):
        raise TypeError(f"sol must be a Solution, but is a {type(sol).__name__}.")
    if not obs.holds_cells:
        raise ValueError("This needs observed cells. For measurements, see solve_rank.")
    if jax.tree.leaves(sol.coefficients):
        raise ValueError("Least squares would lose the features. Solve without them.")
    if sol.outliers is not None:
        raise ValueError(
            "Least squares would fit the outliers again. Leave those cells unobserved, "
            "and pass a solution of solve_penalized."
        )
    checked = checked_estimate("sol", sol, obs)
    assert isinstance(checked, Solution)
    # The dual point is not needed, and has the shape of one layout.
    return problem, checked._replace(dual=checked.objective)
