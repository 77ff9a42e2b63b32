"""Splits of the entries, and the errors on their held-out cells."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxmc._methods.calibration import Calibration, Located, calibrate
from jaxmc._methods.gaps import distances
from jaxmc._methods.losses import Loss
from jaxmc._methods.scoring import HeldOutErrors
from jaxmc._numerics.cells import Cells
from jaxmc._problems.solution import Solution
from jaxmc._tables.entries import Entries
from jaxmc._tables.extremes import trusted
from jaxmc._tables.scaling import ColumnScaling, find_scaling

# The least scale of a column's known cells, over that of all. A lower limit would be
# truer for columns of three or four values, but let one wild cell decide the tuning.
_MIN_SCALE = 1 / 3
# Fewer held-out cells well above a detection limit are too few to calibrate on.
_MIN_CLEAR_CELLS = 20
# The same for cells beside holes, whose errors are alike within a run.
_MIN_LIKE_CELLS = 200


class Split(NamedTuple):
    """The standardised entries that a fit may know, and those that it must estimate."""

    entries: Entries
    held_out: np.ndarray | Entries  # a mask of the entries, or a validation set
    scaling: ColumnScaling  # the fit sees both parts standardised once more, by this

    @property
    def known(self) -> Entries:
        if isinstance(self.held_out, Entries):
            return self.entries
        return self.entries.subset(~self.held_out)

    @property
    def wanted(self) -> Entries:
        if isinstance(self.held_out, Entries):
            return self.held_out
        return self.entries.subset(self.held_out)

    def estimates(self, sol: Solution, unit: float) -> np.ndarray:
        """Return the fit's estimates of the wanted cells, before the loss's link."""
        (rows, cols), rank = self.wanted[:2], int(sol.rank)
        left, right = (np.asarray(x[:, :rank], float) for x in (sol.left, sol.right))
        offsets = sol.row_offsets[rows].astype(float) + sol.col_offsets[cols] + sol.mean
        found = Cells(rows, cols, self.entries.shape).sample(left, right) + offsets
        return self.scaling.centre[cols] + self.scaling.scale[cols] * unit * found


Scored = tuple[Split, Solution]


def plain_split(entries: Entries, held_out: np.ndarray | Entries) -> Split:
    """Return a split whose parts are fitted and scored as they are."""
    ones = np.ones(len(entries.col_ids) + 1)
    return Split(entries, held_out, ColumnScaling(0 * ones, ones))


def with_own_scaling(split: Split, loss: Loss, is_centred: bool) -> Split:
    """Scale the columns by their known cells alone, as the final fit does.

    Otherwise a short column gives its held-out cells away: its values sum to zero.
    """
    sound = trusted(split.known, loss.name == "huber")
    centre, scale = find_scaling(sound, True, is_centred)[0]
    scale = np.where(scale > 0, np.maximum(scale, _MIN_SCALE), 1)
    return split._replace(scaling=ColumnScaling(np.nan_to_num(centre), scale))


def held_out_errors(
    fits: list[Scored], unit: float, loss: Loss, along: tuple[int, np.ndarray] | None
) -> tuple[HeldOutErrors, Calibration]:
    """Score each fit on its split's wanted cells, in the scales that it knew.

    Errors may grow with the distance from known cells ``along`` an axis, whose lines
    have these places.
    """
    parts, columns = [], []
    for split, sol in fits:
        known, wanted, scaling = split.known, split.wanted, split.scaling
        parts.append((known, wanted))
        rows, cols = known.counts()
        mean = scaling.standardised(known).values.mean()
        columns.append(
            [
                split.estimates(sol, unit),
                scaling.scale[wanted.cols],
                mean - scaling.standardised(wanted).values,
                rows[wanted.rows],
                cols[wanted.cols],
            ]
        )
    fit, scales, *others = np.concatenate(columns, axis=1)
    held_out, means = HeldOutErrors(parts, fit, scales**-2), loss.mean(fit)
    scores = (means - held_out.values) / (scales * np.sqrt(loss.variance(means)))
    # Near a detection limit the data hide the errors.
    is_clear = fit > (-np.inf if loss.limit is None else loss.limit + (loss.sigma or 0))
    kept = is_clear | (is_clear.sum() < _MIN_CLEAR_CELLS)
    if along is not None:
        # Errors differ between times and series, so take them from where the holes are.
        is_like = kept & np.concatenate([_beside_holes(x) for x, _ in fits])
        kept = is_like if is_like.sum() >= _MIN_LIKE_CELLS else kept
    scores, null_errors, rows, cols = (x[kept] for x in (scores, *others))
    cells = along and Located(along[0], *_located(parts, *along)[:, kept])
    return held_out, calibrate(scores, null_errors, rows, cols, cells)


def _beside_holes(split: Split) -> np.ndarray:
    """Return whether each wanted cell's row or column has a hole."""
    (rows, cols), wanted = split.entries.counts(), split.wanted
    in_row, in_col = rows < np.count_nonzero(cols), cols < np.count_nonzero(rows)
    return in_row[wanted.rows] | in_col[wanted.cols]


def _located(
    parts: list[tuple[Entries, Entries]], axis: int, places: np.ndarray
) -> np.ndarray:
    """Return the arrays of `Located`, given each split's known and wanted entries."""
    found = []
    for k, part in enumerate(parts):
        seen, cells = ((x[:2][1 - axis], places[x[axis]]) for x in part)
        found.append([cells[0] * len(parts) + k, cells[1], distances(seen, cells)])
    return np.concatenate(found, axis=1)


def entry_losses(fits: Iterable[Scored], unit: float, loss: Loss) -> np.ndarray:
    """Return each held-out entry's squared error; under Huber's loss, the absolute."""
    parts = []
    for split, sol in fits:
        wanted = split.wanted
        errors = loss.recorded(loss.mean(split.estimates(sol, unit))) - wanted.values
        errors /= unit * split.scaling.scale[wanted.cols]
        weights = 1 if wanted.weights is None else wanted.weights
        parts.append(weights * (np.abs(errors) if loss.name == "huber" else errors**2))
    return np.concatenate(parts)
