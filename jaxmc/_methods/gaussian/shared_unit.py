"""Whether a table's columns share a unit, and what they then have in common."""

from typing import NamedTuple

import numpy as np

from jaxmc._host.threads import one_thread
from jaxmc._methods.gaps import find_runs
from jaxmc._methods.gaussian import soft_impute
from jaxmc._methods.gaussian.em import Prior
from jaxmc._methods.gaussian.factors import first_factors
from jaxmc._methods.offsets import fit_offsets
from jaxmc._methods.splits import hide
from jaxmc._numerics.cells import Cells
from jaxmc._tables.entries import Entries
from jaxmc._tables.scaling import ROUNDING

# Columns look alike if each one's spread is within this factor of what the others have
# in the same rows. A larger one would leave more tables of mixed units unscaled.
_MAX_SPREAD_RATIO = 1.6
# A column with fewer values tells little of its spread, so its level must be within
# this many spreads of the others'. Looser limits would take in columns of another unit.
_MIN_COUNT_FOR_SPREAD, _MAX_DISTANCE = 4, 3.0
# Spreads that differ by more cannot have one unit, which saves the held-out test.
_MAX_TESTED_RATIO = 1000
# The standard errors by which the raw columns must predict better. With fewer, chance
# would decide more often, and a change of unit would change the fills.
_THRESHOLD = 3.0
# The cells of the test. More give it more power, in more time.
_MAX_CELLS = 60_000
# Errors within a run are alike, so it hides each of this many folds of them in turn.
_FOLDS = 5
# Its λ falls while the error does by this share. Less finds a better one, in more time.
_MIN_FALL = 0.02
# The rows and columns in which noise levels are compared. More would give steadier
# levels, in more time.
_MAX_LINES = 400
# More trust in a common level would help scarce columns, and bias those that differ.
_MAX_MEAN_WEIGHT = 10.0
# Keeps the prior's covariance regular, at the cost of a slight misfit to it.
_MAX_CORRELATION = 0.999


class _Additive(NamedTuple):
    rows: np.ndarray  # with a mean of zero
    columns: np.ndarray
    noise: float  # the residuals' variance


def _additive(table: np.ndarray) -> _Additive:
    """Fit each cell as its row's level plus its column's, by least squares."""
    cells = Cells.of(is_observed := ~np.isnan(table))
    values, is_seen = table[is_observed], cells.counts[0] > 0
    fit = fit_offsets(cells, values)
    shift = fit.rows[is_seen].mean()
    freedom = len(values) - is_seen.sum() - table.shape[1] + 1
    squares = np.sum((values - fit.at(cells.rows, cells.cols)) ** 2)
    columns = fit.mean + shift + fit.columns
    return _Additive(fit.rows - shift * is_seen, columns, squares / max(freedom, 1))


@one_thread()
def shares_unit(entries: Entries, seed: int, is_panel: bool = False) -> bool:
    """Return whether the columns are in one unit, and so should not be scaled.

    They are if their spreads or their noise levels are alike, or if scaling them
    predicts held-out cells worse: clearly so, unless they are the series of a panel.
    """
    rng = np.random.default_rng(seed % 2**32)
    table = entries.to_matrix()
    table = table[:, entries.counts()[1] > 0]
    table /= max(np.abs(entries.values).max(), np.finfo(float).tiny)
    counts, spreads = np.sum(~np.isnan(table), 0), np.nanstd(table, axis=0)
    varies = spreads > ROUNDING * np.nanmax(np.abs(table), 0)
    compared = spreads[varies & (counts >= _MIN_COUNT_FOR_SPREAD)]
    if len(compared) < 2 or compared.max() > _MAX_TESTED_RATIO * compared.min():
        return False
    if _look_alike(table[:, varies | (counts < _MIN_COUNT_FOR_SPREAD)]):
        return True
    # A column with few values shows no noise level, so it must lie among the others.
    has_few = counts < _MIN_COUNT_FOR_SPREAD
    few, rest = table[:, has_few], table[:, ~has_few]
    is_apart = np.any((few < np.nanmin(rest)) | (few > np.nanmax(rest)))
    folds = _folds_of_runs(entries, rng)
    table, spreads = table[:, varies], spreads[varies]
    size = max(_MAX_CELLS // min(table.shape), min(table.shape))
    rows, columns = (rng.permutation(n)[:size] for n in table.shape)
    table, spreads = table[np.ix_(rows, columns)], spreads[columns]
    if folds is None:
        masks = [hide(table.shape, rng)]
    else:
        masks = [folds[:, varies][np.ix_(rows, columns)] == k for k in range(_FOLDS)]
    gains = np.concatenate([_gains_unscaled(table, spreads, x) for x in masks])
    threshold = 0 if is_panel else _THRESHOLD
    if len(gains) and gains.mean() * len(gains) ** 0.5 > threshold * gains.std():
        return True
    return not is_apart and _share_noise(table, spreads, rng)


def _folds_of_runs(entries: Entries, rng: np.random.Generator) -> np.ndarray | None:
    """Return a fold for each cell of the columns with values, if holes lie in runs."""
    if (runs := find_runs(entries)) is None:
        return None
    folds = entries._replace(values=runs.deal(entries, _FOLDS, rng)).to_matrix()
    return folds[:, entries.counts()[1] > 0]


def exchangeable_prior(table: np.ndarray, levels: np.ndarray) -> Prior:
    """Return the prior in which all columns have one mean, variance and correlation.

    ``table`` is centred on the columns' ``levels``, and has a variance near 1.
    """
    additive, counts = _additive(table), np.sum(~np.isnan(table), 0)
    row_counts = np.sum(~np.isnan(table), 1)
    is_seen = row_counts > 0
    by_chance = additive.noise * np.mean(1 / row_counts[is_seen])
    shared = additive.rows[is_seen].var() - by_chance
    total = max(max(shared, 0) + additive.noise, 1e-6)
    correlation = float(np.clip(shared / total, 0, _MAX_CORRELATION))
    noise, means = total * (1 - correlation), levels + additive.columns
    common = np.average(means, weights=counts)
    between = np.mean((means - common) ** 2 - noise / counts)
    weight = noise / max(between, noise / _MAX_MEAN_WEIGHT)
    covariance = total * correlation + noise * np.eye(len(levels))
    return Prior(common - levels, covariance, 1.0, weight, is_scale_free=False)


def _look_alike(table: np.ndarray) -> bool:
    """Return whether each column's spread is what its rows' levels would give it.

    A column with too few values for a spread must lie near the others' level.
    """
    additive, is_observed = _additive(table), ~np.isnan(table)
    counts, variances = is_observed.sum(0), np.nanvar(table, axis=0)
    levels = np.where(is_observed, additive.rows[:, None], np.nan)
    expected = np.nanvar(levels, axis=0) + additive.noise * (1 - 1 / counts)
    has_few = counts < _MIN_COUNT_FOR_SPREAD
    ratios = np.log(variances[~has_few] / np.maximum(expected[~has_few], 1e-300)) / 2
    is_similar = _are_similar(ratios, counts[~has_few])
    typical = np.sqrt(np.median(variances[~has_few]))
    distances = np.abs(table[:, has_few] - np.median(additive.columns[~has_few]))
    return is_similar and not (distances > _MAX_DISTANCE * typical).any()


def _share_noise(
    table: np.ndarray, spreads: np.ndarray, rng: np.random.Generator
) -> bool:
    """Return whether the noise levels are alike, and more so than after scaling.

    Under a few strong components, the spreads differ with the loadings alone.
    """
    table, spreads = table[:_MAX_LINES, :_MAX_LINES], spreads[:_MAX_LINES]
    counts = np.sum(~np.isnan(table), 0)
    is_used = counts >= _MIN_COUNT_FOR_SPREAD
    table, spreads, counts = table[:, is_used], spreads[is_used], counts[is_used]
    model = first_factors((table - np.nanmean(table, 0)) / spreads, rng)
    if model is None:
        return False
    scaled = np.log(model.noise) / 2
    raw = scaled + np.log(spreads)
    return _are_similar(raw, counts) and bool(raw.var() < scaled.var())


def _are_similar(logs: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether these logarithms of spreads agree, allowing for their errors.

    From n values, one has a standard error of about 1/√(2n).
    """
    limits = np.log(_MAX_SPREAD_RATIO) + 2 / np.sqrt(2 * counts)
    return bool(np.all(np.abs(logs - np.median(logs)) <= limits))


def _gains_unscaled(
    table: np.ndarray, spreads: np.ndarray, is_hidden: np.ndarray
) -> np.ndarray:
    """Return by how much more each hidden cell is missed if the columns are scaled.

    Errors are measured in the columns' spreads, which favours scaling.
    """
    is_hidden = ~np.isnan(table) & is_hidden
    is_known = ~np.isnan(table) & ~is_hidden
    is_used = is_known.sum(0) >= 2
    table, is_hidden, is_known = (x[:, is_used] for x in (table, is_hidden, is_known))
    if is_hidden.sum() < 2 or is_used.sum() < 2:
        return np.zeros(0)
    train, spreads = np.where(is_known, table, np.nan), spreads[is_used]
    centres, own = np.nanmean(train, 0), np.nanstd(train, axis=0)

    def errors(units: np.ndarray | float) -> np.ndarray:
        working, best = (train - centres) / units, np.array([np.inf])
        for fit in soft_impute.path(working, soft_impute.largest_lambda(working)):
            new = np.abs((centres + units * fit.estimates - table) / spreads)[is_hidden]
            if new.mean() > (1 - _MIN_FALL) * best.mean():
                break
            best = new
        return best

    return errors(np.where(own > 0, own, spreads)) - errors(float(spreads.mean()))
