"""The noise level of some entries, and the components that stand above it.

A fit that predicts well shrinks the true components and spends many others on noise, so
its residual says more about its penalty than about the data. So the entries are fitted
anew, with components that are added for as long as all of them stand above the noise.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._components.variational import (
    COUNTED,
    MIN_NOISE,
    FactorFit,
    Observed,
    deviance,
    swept,
    without_factors,
)
from jaxmc._numerics.cells import Cells
from jaxmc._numerics.subspace import leading_eigenpairs
from jaxmc._tables.entries import Entries

# Weaker components are dropped. A lower limit would keep more of them out of the noise
# level, in more sweeps.
_KEPT = 1.5
# The most components that are sought. More would describe richer data, in a time that
# grows with their cube.
_MAX_COMPONENTS = 50
# A quick search tries this many, or as many as keep that cube times the lines within
# the second limit. More would finish the search on more data, and delay every summary.
_QUICK_COMPONENTS, _QUICK_WORK = 8, 3e6
# The fewest components that a round adds, and the power steps that find them. More of
# either save sweeps, at a higher price for each.
_MIN_ADDED, _POWER_STEPS = 4, 4
# The sweeps end once σ and the strengths move by less than these shares. Smaller ones
# add sweeps, and digits that the sampling error hides.
_TOL, _STRENGTH_TOL, _MAX_SWEEPS = 2e-3, 0.05, 60
# Likewise before more components are added. A larger share would save sweeps, and add
# components that only make up for the others' errors.
_ROUGH_TOL = 0.1
# The fall in deviance that a doubtful component must bring. Noise brings about 1 for
# each loading, and the second share covers the sweeps' tolerance. More would lose weak
# components.
_GAIN_PER_LOADING, _GAIN_PER_ENTRY = 2.0, 1e-3
# It is doubtful if its variance in a line is below this many σ², or the second in lines
# up to this long. Higher limits would spend that test on more true components.
_DOUBTFUL, _DOUBTFUL_IF_SHORT, _MAX_SHORT_LINE = 0.3, 100, 20
# With fewer degrees of freedom left, σ would be off by over a third.
_MIN_FREEDOM = 4


class Separated(NamedTuple):
    """The entries are near ``means + left @ right.T``, plus noise."""

    levels: np.ndarray  # of the noise in each column
    left: np.ndarray  # with a column for each component that is counted
    right: np.ndarray
    means: np.ndarray
    noise: float  # the root mean square of the levels
    spread: float  # the root of the columns' summed variances, noise included
    is_cut: bool  # whether the search ended early, so that the noise is only a bound


def quick_limit(shape: tuple[int, int]) -> float:
    """Return the most components that a quick search tries at this shape."""
    return max(_QUICK_COMPONENTS, (_QUICK_WORK / sum(shape)) ** (1 / 3))


def separate(entries: Entries, shares_noise: bool, limit: float) -> Separated | None:
    """Separate the entries into components and noise; None if they are too few.

    Every row and column must have an entry. With ``shares_noise`` the columns have one
    noise level. No more than ``limit`` components are tried.
    """
    cells = Cells(entries.rows, entries.cols, entries.shape)
    weights = np.ones(len(cells.rows)) if entries.weights is None else entries.weights
    weights = weights / weights.mean()
    # In two steps, so that the sums cannot overflow.
    size = np.abs(entries.values).max() or 1.0
    centres = cells.sums(weights * entries.values / size)[1] / cells.sums(weights)[1]
    values = entries.values / size - centres[cells.cols]
    largest = max(np.abs(values).max(), MIN_NOISE)
    data = Observed(
        cells, values / largest, weights, "shared" if shares_noise else "guarded"
    )
    unit = size * largest

    fit, is_cut = _grown(data, limit)
    if fit.freedom < _MIN_FREEDOM:
        return None
    (a, b), counted = fit.means, np.flatnonzero(fit.strengths > COUNTED)
    variances = fit.levels**2
    return Separated(
        unit * fit.levels,
        a[:, counted],
        unit * b[:, counted],
        size * centres + unit * b[:, -1],
        float(unit * np.sqrt(np.average(variances, weights=cells.counts[1]))),
        float(unit * np.sqrt(len(b) * fit.spreads @ fit.spreads + variances.sum())),
        is_cut,
    )


def _grown(data: Observed, limit: float) -> tuple[FactorFit, bool]:
    """Add components while all stand above the noise. Also say if a limit ended it."""
    # Centring takes one rank from the rows, and the noise needs one for itself.
    room = min(data.cells.shape[0] - 2, data.cells.shape[1] - 1)
    if data.noise != "shared":
        # Ledermann's bound: more have more parameters than the covariance matrix has.
        columns = data.cells.shape[1]
        room = min(room, max(int(columns + 0.5 - np.sqrt(2 * columns + 0.25)), 1))
    most, fit = min(room, _MAX_COMPONENTS), without_factors(data)
    last, count, tried = -1, 0, 0
    while last < count and len(fit.spreads) < most and not fit.is_exact:
        width = min(len(fit.spreads) + max(count // 2, _MIN_ADDED), most)
        wider = _widened(data, fit, width - len(fit.spreads))
        # A weak component is lost if it is tried before the strong ones have settled.
        if count < tried and not _stands_out(data, wider):
            break
        if (tried := width) > limit:
            return fit, True
        fit = _settled(data, wider, tried < most)
        last, count = count, fit.counted
    if count == most < room:
        return fit, True
    return _trimmed(data, fit), False


def _stands_out(data: Observed, wider: FactorFit) -> bool:
    """Return whether a new component may exceed the largest that noise would give."""
    if min(data.cells.shape) <= _MAX_SHORT_LINE:
        return True  # too little of such a line is left in the residual to tell
    edge = wider.variance * np.sqrt(data.cells.shape).sum() ** 2
    return bool(
        len(data.values) * wider.spreads[wider.strengths == 0].max() ** 2 > edge
    )


def _trimmed(data: Observed, fit: FactorFit) -> FactorFit:
    """Drop the weakest components, while the likelihood does as well without them.

    In short lines, a spare one and the noise can stand in for each other.
    """
    length = min(data.cells.shape)
    least = _GAIN_PER_LOADING * length + _GAIN_PER_ENTRY * len(data.values)
    while len(fit.strengths) and not fit.is_exact:
        weakest = fit.strengths.argmin()
        ratio = fit.strengths[weakest] * np.sqrt(length / max(data.cells.shape))
        if ratio > (_DOUBTFUL_IF_SHORT if length <= _MAX_SHORT_LINE else _DOUBTFUL):
            break
        less = _settled(data, fit.only(np.arange(len(fit.strengths)) != weakest), False)
        if deviance(data, less) > deviance(data, fit) + least:
            break
        fit = less
    return fit


def _widened(data: Observed, fit: FactorFit, extra: int) -> FactorFit:
    """Return the fit with the residual's ``extra`` leading components put first."""
    cells, short = data.cells, 1 - data.long
    # Without their mean, the lines with the fewest cells would lead.
    roots = [np.sqrt((x + x.mean()) / 2) for x in cells.counts]
    errors = np.sqrt(fit.weights(data)) * (data.values - cells.sample(*fit.means))
    matrix = data.by_long_line(errors / (roots[0][cells.rows] * roots[1][cells.cols]))
    size = cells.shape[short]
    squares, vectors = leading_eigenpairs(
        lambda x: matrix.T @ (matrix @ x), size, min(2 * extra, size), _POWER_STEPS
    )
    spreads = np.sqrt(np.maximum(squares[-extra:], 0))
    new = vectors[:, -extra:] * np.sqrt(len(errors)) / roots[short][:, None]
    if short:
        new = new * np.outer(np.sqrt(fit.ratios), spreads)
    means = list(fit.means)
    means[short] = both = np.column_stack([new, means[short]])
    seconds = both[:, None] * both[:, :, None]
    seconds[:, extra:, extra:] = fit.seconds
    return fit._replace(
        means=means,
        seconds=seconds,
        spreads=np.append(spreads, fit.spreads),
        strengths=np.append(np.zeros(extra), fit.strengths),
    )


def _settled(data: Observed, fit: FactorFit, may_widen: bool) -> FactorFit:
    """Sweep until the fit settles, and drop the components that fade.

    With ``may_widen``, stop early once it is plain that more components will be added.
    """
    # In a long table, weaker ones fade slowly, and would not bring the gain anyway.
    least = np.sqrt(2 * _GAIN_PER_ENTRY * len(data.values) / min(data.cells.shape))
    fit, least = swept(data, fit), max(least, _KEPT)
    for _ in range(_MAX_SWEEPS):
        last, fit = fit, swept(data, fit)
        fall = 1 - np.sqrt(fit.variance / last.variance)
        if may_widen and fall < _ROUGH_TOL and (fit.strengths > 2 * COUNTED).all():
            break
        # While σ falls, a weak component may yet emerge.
        is_kept = fit.strengths > (least if fall < 5 * _TOL else _TOL)
        is_kept |= fit.strengths > (1 + _STRENGTH_TOL) * last.strengths
        has_moved = (
            np.abs(fit.strengths - last.strengths) > _STRENGTH_TOL * fit.strengths
        )
        if not is_kept.all():
            fit, may_widen = fit.only(is_kept), False
        elif abs(fall) < _TOL and not has_moved[fit.strengths < 2 * COUNTED].any():
            break
    return fit
