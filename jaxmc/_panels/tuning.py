"""TROP's kernel, by gradient descent on the error of placebos."""

# Here, NumPy's arrays stand wherever the core has JAX's.
# mypy: disable-error-code="arg-type, assignment, return-value"

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from jaxmc._derivative.adjoint import first_order_changes, slopes_along
from jaxmc._derivative.optimum import Accuracy
from jaxmc._panels.assignments import Assignment, controls
from jaxmc._panels.sdid import balance
from jaxmc._panels.trop import ROUGH, BlockFit, Frame, Kernel, entries
from jaxmc._problems.problem import Problem
from jaxmc._problems.solution import Solution
from jaxmc._tuning.search import Evaluation, advance, initial_search
from jaxmc._tuning.space import Coordinates

# The search takes placebos until it has this many fits or units. More would steady it.
_MAX_FITS, _MAX_UNITS = 40, 100
_MAX_EVALUATIONS = 20
# The decrease of the log error that is worth a step is a twentieth of this. The noise
# of the placebos is far larger.
_RESOLUTION = 0.06
# The search starts at a short window with little low rank, which suits series that
# drift. Strong factors have a minimum of their own, at a long window and a small λ. It
# starts there instead if the squared error is below this share of the first.
_LONG_WINDOW, _FAR_SHARE = (-3.0, -2.5, 0.0), 0.8


def tuned_kernel(
    frame: Frame,
    placebos: Iterable[Assignment],
    fixed: Mapping[str, float],
    is_blended: bool,
    on_fit: Callable[[], object],
) -> Kernel:
    """Return the kernel at which TROP, or its mean with SDID, errs least."""
    fits, units = _some_fits(frame, placebos)
    box, kernel_at = _space(frame, fits, units, fixed)
    if not fits or not box.free.any():
        return kernel_at(box.start)

    def solved(point: np.ndarray, inits: list[Solution] | None) -> list[Solution]:
        found = []
        for k, fit in enumerate(fits):
            found.append(fit.solve(kernel_at(point), ROUGH, inits and inits[k]))
            on_fit()
        return found

    def square(solutions: list[Solution]) -> float:
        return sum(_errors(*x)[0] for x in zip(fits, solutions, targets, strict=True))

    solutions, far = solved(box.start, None), np.where(box.free, _LONG_WINDOW, 0)
    targets = [_target(*x, is_blended) for x in zip(fits, solutions, strict=True)]
    others = solved(far, None) if far.any() else solutions
    if square(others) < _FAR_SHARE * square(solutions):
        box, solutions = box._replace(start=far), others
    search = initial_search(box, None)
    for _ in range(_MAX_EVALUATIONS):
        if (loss := np.sqrt(square(solutions))) == 0:
            return kernel_at(search.point)
        parts = zip(fits, solutions, targets, strict=True)
        gradient = np.sum(
            [_gradient(*x, search.point, box, kernel_at) for x in parts], 0
        )
        found = Evaluation(
            loss=loss,
            gradient=gradient / (2 * loss),
            rank=np.int32(1),  # the decays matter without a low-rank part too
            converged=np.all([x.converged for x in solutions]),
            strength=np.eye(len(box.start))[0],
        )
        if (search := advance(search, found, box, None, _RESOLUTION)).done:
            break
        solutions = solved(search.point, solutions)
    return kernel_at(search.best)


def _some_fits(
    frame: Frame, placebos: Iterable[Assignment]
) -> tuple[list[BlockFit], int]:
    """Return the fits to tune on, and the number of units that they estimate."""
    fits, units = list[BlockFit](), set[int]()
    enough = min(_MAX_UNITS, 0.9 * len(controls(frame.panel)))
    for count, placebo in enumerate(placebos):
        blocks = placebo.blocks
        if frame.is_by_cell:  # a few cells of many units say more than all of a few
            blocks = blocks[count % len(blocks) :: max(round(frame.length), 1) + 1]
        blocks = blocks[:: math.ceil(len(blocks) / _MAX_FITS)]
        fits += [BlockFit(frame, placebo, x) for x in blocks]
        units.update(*(x.rows.tolist() for x in blocks))
        if len(fits) >= _MAX_FITS or len(units) > enough:
            break
    return fits, len(units)


def _space(
    frame: Frame, fits: list[BlockFit], units: int, fixed: Mapping[str, float]
) -> tuple[Coordinates, Callable[[np.ndarray], Kernel]]:
    """Return the box to search, and the kernel at a point of it.

    The coordinates are free of the data's units. The first is log λ over the weight of
    the last period before a block, so that it need not move with the time decay. Each
    is expected within about a step of its start, which steadies a search on few units.
    """
    reach = frame.reach
    lam = 1.5 * frame.scale * math.sqrt(max(frame.levels.shape))
    rate = 5 / (reach + 2.5)
    # The mean of many units needs many controls, so their weights must fall slowly.
    distances = [np.median(x.distances) * len(x.block.rows) for x in fits]
    distance = np.median(distances or 1) or frame.scale

    def kernel_at(point: np.ndarray) -> Kernel:
        time_decay = fixed.get("time_decay", rate * math.exp(point[1]))
        found = lam * math.exp(point[0] - time_decay * reach)
        return Kernel(found, time_decay, point[2] / distance)._replace(**fixed)

    is_free = np.array([name not in fixed for name in Kernel._fields])
    return Coordinates(
        start=np.zeros(3),
        lower=is_free * np.array([-10.0, -6.0, 0.0]),
        upper=is_free * np.array([3.0, 1.0, 3.0]),
        step=np.array([1.2, 0.7, 0.7]),
        fallback=np.array([3.0, -6.0, 0.0]),
        has_plateaus=np.zeros(3, bool),
        shrinkage=np.full(3, 1 / max(units, 1)),
    ), kernel_at


def _target(fit: BlockFit, sol: Solution, is_blended: bool) -> np.ndarray:
    """Return the estimates of the wanted cells at which there would be no error."""
    values, rows = fit.values.copy(), fit.block.rows
    if is_blended and (sdid := balance(fit, fit.estimate(sol))):
        values[rows] += (
            fit.frame.panel.outcome[rows] - sdid.estimate
        ) / fit.frame.scale
    return values[fit.wanted]


def _errors(
    fit: BlockFit, sol: Solution, target: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the squared errors of the cells and the units' totals, and their slope.

    The totals make up the average effect, and the cells the effects by time.
    """
    errors, rows = sol.to_dense()[fit.wanted] - target, np.nonzero(fit.wanted)[0]
    totals = np.bincount(rows, errors)
    return errors @ errors + totals @ totals, 2 * (errors + totals[rows])


def _gradient(
    fit: BlockFit,
    sol: Solution,
    target: np.ndarray,
    point: np.ndarray,
    box: Coordinates,
    kernel_at: Callable[[np.ndarray], Kernel],
) -> np.ndarray:
    """Return the gradient of a fit's squared errors in the search's point."""

    def problem(x: np.ndarray) -> Problem:
        return fit.problem(kernel_at(x), ROUGH)

    wanted, slope = entries(fit.values, fit.wanted), _errors(fit, sol, target)[1]
    change = first_order_changes(
        problem(point), sol, Accuracy(ROUGH.tol), wanted, slope
    )
    return slopes_along(lambda x: change(problem(x)), point, box.step, box.free)
