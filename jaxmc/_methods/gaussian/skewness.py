"""Which columns to warp: the skewed ones, unless that predicts held-out cells worse."""

import numpy as np

from jaxmc._methods.gaussian import em
from jaxmc._methods.gaussian.folds import Folds, make_folds
from jaxmc._methods.gaussian.mixtures import single
from jaxmc._methods.gaussian.relations import find_relations
from jaxmc._methods.gaussian.units import Warps
from jaxmc._tables.domains import Domain

# A warp must raise a column's log-likelihood by this much for each value. Less would
# warp milder tails, which bends more straight relations than it straightens.
_MIN_GAIN = 0.1
# With fewer values, or fewer distinct ones, a column shows no shape.
_MIN_COUNT, _MIN_LEVELS = 15, 12
# The shifts that are tried, over the median distance from the bound.
_SHIFTS = 2.0 ** np.arange(-6, 4)
# The rows, folds and EM steps of the trial. More would decide more surely, but slowly.
_MAX_ROWS, _FOLDS, _STEPS = 600, 3, 5
# The warps stay unless the error rises by this share. They also give the intervals and
# draws their shape, which is worth a little.
_MAX_LOSS = 0.02


def choose_warps(table: np.ndarray, domain: Domain, rng: np.random.Generator) -> Warps:
    """Return the warps for standardised columns with these bounds."""
    warps = Warps.none(table.shape[1])
    rows = rng.permutation(np.flatnonzero(~np.isnan(table).all(1)))
    sample, tops = table[np.sort(rows[:_MAX_ROWS])], np.nanmax(table, axis=0)
    for k in np.flatnonzero(np.isfinite(domain.low)):
        if floor := _best_shift(sample[:, k] - domain.low[k]):
            shift = floor - domain.low[k]
            # The knee is rounded, so that a model's file does not hold that value.
            knee = 2 ** (np.ceil(2 * np.log2(max(tops[k] + shift, floor))) / 2)
            warps.shifts[k], warps.floors[k], warps.knees[k] = shift, floor, knee
    if not warps.is_used.any() or (np.sum(~np.isnan(sample), 0) < 2).any():
        return Warps.none(table.shape[1])
    folds = make_folds(sample, sample.shape[1], _FOLDS, rng)
    plain, covariance = _trial(folds, Warps.none(table.shape[1]))
    # A sum is no longer exact in logarithms.
    warps.shifts[find_relations(table, covariance).is_related] = np.nan
    if warps.is_used.any() and _trial(folds, warps)[0] <= (1 + _MAX_LOSS) * plain:
        return warps
    return Warps.none(table.shape[1])


def _best_shift(distances: np.ndarray) -> float | None:
    """Return the shift that makes the logarithm most normal, if that gains enough."""
    x = distances[~np.isnan(distances)]
    if len(x) < _MIN_COUNT or x.min() < 0 or len(np.unique(x)) < _MIN_LEVELS:
        return None
    is_on_bound = x < 1e-9
    # A power of two gives away no value.
    shifts = 2.0 ** np.round(np.log2(np.median(x[~is_on_bound]))) * _SHIFTS
    if is_on_bound.any():  # their likelihood would grow without end
        shifts = shifts[shifts >= np.quantile(x[~is_on_bound], 0.25)]
    logs = np.log(x[:, None] + shifts)
    gains = np.log(x.std() / logs.std(0)) - logs.mean(0)
    return float(shifts[gains.argmax()]) if gains.max() > _MIN_GAIN else None


def _trial(folds: Folds, warps: Warps) -> tuple[float, np.ndarray]:
    """Return one Gaussian's held-out error under these warps, and its covariance."""
    cells, cols = folds.held_out, np.arange(folds.table.shape[1])
    warped = warps.forward(folds.table, cols)
    centre, unit = np.nanmean(warped, 0), np.nanstd(warped, 0)
    unit[unit == 0] = 1
    data = em.weighted((warped - centre) / unit, folds.is_trained.astype(float))
    prior, shrinkage = em.unrelated(len(cols)), len(cols) / len(warped) / 8
    fits = em.fit(data, prior, shrinkage, em.start_of(prior, _FOLDS + 1), _STEPS, 0)[0]
    copies = (warps.forward(cells.copies, cols) - centre) / unit
    models = [single(fits, k) for k in range(_FOLDS)]
    means, variances = cells._replace(copies=copies).estimates(models)
    j = cells.columns
    estimates = warps.expected(
        centre[j] + unit[j] * means, unit[j] * np.sqrt(variances), j
    )
    # A few cells of a long tail make up the squared error, so the absolute counts too.
    sizes = np.mean(cells.importance * np.abs(estimates - cells.values))
    return float(np.sqrt(sizes * cells.error(estimates) ** 0.5)), fits.covariances[-1]
