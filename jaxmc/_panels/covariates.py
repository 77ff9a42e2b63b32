"""The coefficients of covariates, by least squares beside offsets and factors."""

# Here, NumPy's arrays stand wherever the core has JAX's.
# mypy: disable-error-code="arg-type, return-value"

import numpy as np
import scipy.linalg

from jaxmc._inference.linearised import as_point, linearised
from jaxmc._inference.refit import refit
from jaxmc._panels.assignments import Assignment
from jaxmc._panels.panel import Panel
from jaxmc._panels.trop import NO_LOW_RANK, ROUGH, BlockFit, Kernel, frame
from jaxmc._problems.making import checked_problem
from jaxmc._problems.objectives import FixedRank

# Gauss–Newton steps after the two-way regression, each with the factors found anew.
_STEPS, _MAX_FACTORS = 4, 8
# A covariate with less than this share of its size left by the others adds nothing.
_LEAST_SHARE = 1e-6
# The factors can take up a covariate whole. This share of its square holds it still.
_DAMPING = 1e-3


def coefficients(panel: Panel, actual: Assignment) -> np.ndarray:
    """Return the covariates' coefficients; NaN where untreated cells cannot tell."""
    known = panel.observed & ~panel.treated
    columns = panel.covariates[:, known]
    columns = columns - columns.mean(axis=1, keepdims=True)
    sizes = np.linalg.norm(columns, axis=1)
    columns = columns / np.where(sizes > 0, sizes, np.inf)[:, None]
    left, residual = _unexplained(panel, actual, columns, has_factors=False)
    is_used = _independent(left)
    found = np.zeros(len(columns))
    found[is_used] = scipy.linalg.lstsq(left[is_used].T, residual)[0]
    damping = _DAMPING * left[is_used] @ left[is_used].T
    for _ in range(_STEPS * is_used.any()):
        outcome = panel.outcome.copy()
        outcome[known] = outcome[known] - found @ columns
        rest = panel._replace(outcome=outcome)
        left, residual = _unexplained(rest, actual, columns[is_used], has_factors=True)
        step = np.linalg.solve(left @ left.T + damping, left @ residual)
        found[is_used] = found[is_used] + step
    return np.where(is_used, found / sizes, np.nan)


def _independent(rows: np.ndarray) -> np.ndarray:
    """Return which rows, of size 1 at most, add to the span of those before them."""
    is_used = np.zeros(len(rows), bool)
    for k, row in enumerate(rows):
        basis = np.linalg.qr(rows[is_used].T)[0]
        is_used[k] = np.linalg.norm(row - basis @ (row @ basis)) > _LEAST_SHARE
    return is_used


def _unexplained(
    panel: Panel, actual: Assignment, columns: np.ndarray, has_factors: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return what a fit to the outcome leaves of each covariate, and of the outcome."""
    fit = BlockFit(frame(panel, False), actual, actual.blocks[0])
    scale = fit.frame.scale
    # Below the noise, so that the refit has every component that stands above it.
    lam = np.sqrt(max(fit.obs.shape)) / 2 if has_factors else NO_LOW_RANK
    sol = fit.solve(Kernel(lam * scale, 0, 0), ROUGH)
    sol = sol._resized(min(max(int(sol.rank), 1), _MAX_FACTORS))
    problem = checked_problem(fit.obs, FixedRank, 0)
    sol = refit(problem, sol, np.int32(-1))
    local = linearised(problem, as_point(sol, np.float64(1))[0], np.True_)

    def left_of(cells: np.ndarray) -> np.ndarray:
        return cells - local.change(local.solve(local.pulled_back(cells), 1e-10))

    return np.array([left_of(x) for x in columns]), scale * local.residual
