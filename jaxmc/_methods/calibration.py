"""Split conformal calibration: held-out errors, normalised by their difficulty."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy.special

from jaxmc._host.warnings import warn
from jaxmc._methods.gaps import Widening, fit_widening, misfit, neighbour_correlation

# More scores give steadier extreme quantiles, but a slower fit and a larger file.
_MAX_SCORES = 50_000
# The candidates for a and b. A finer grid would cost time, and gain little likelihood.
_COEFFICIENT_GRID = 4.0 ** np.arange(-0.5, 5, 0.5)


class Calibration(NamedTuple):
    coefficients: np.ndarray  # a and b of `_difficulty`
    scores: np.ndarray  # |error| / difficulty, ascending
    null_errors: np.ndarray  # |error| of the overall mean, ascending
    covers_empty: bool = False  # whether whole rows or columns were held out
    widening: Widening | None = None  # a further factor, within runs of holes

    def half_width(
        self,
        level: float,
        counts: tuple[np.ndarray, np.ndarray],
        is_undetermined: np.ndarray,
        spread: np.ndarray,
    ) -> np.ndarray:
        """Return half the width of an interval at this level, for each cell.

        Undetermined cells get at least the width that the overall mean needs.
        So do those of empty lines, unless such lines were held out. ``spread`` is the
        factor that the loss and the widening give to each cell's standard deviation.
        """
        check_level(level)
        order = math.ceil((len(self.scores) + 1) * level) - 1
        if order >= len(self.scores):
            warn(
                f"{len(self.scores):,} held-out cells are too few for intervals at "
                f"level {level:g}, so they are unbounded. Lower the level."
            )
            return np.full(is_undetermined.shape, np.inf)
        if not self.covers_empty:
            is_undetermined = is_undetermined | (counts[0] == 0) | (counts[1] == 0)
        width = spread * self.scores[order] * _difficulty(self.coefficients, *counts)
        return np.where(
            is_undetermined, np.maximum(width, self.null_errors[order]), width
        )

    def draw(
        self,
        counts: tuple[np.ndarray, np.ndarray],
        is_undetermined: np.ndarray,
        noise: np.ndarray,
        widening: np.ndarray | float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a held-out error for each cell, and its `spread`.

        Each has the sign and the quantile of the cell's standard normal ``noise``.
        """
        shares = scipy.special.erf(np.abs(noise) / math.sqrt(2))
        order = np.minimum(shares * len(self.scores), len(self.scores) - 1).astype(int)
        sizes = widening * self.scores[order] * _difficulty(self.coefficients, *counts)
        sizes = np.maximum(sizes, is_undetermined * self.null_errors[order])
        spreads = np.maximum(
            widening * self.spread(counts),
            is_undetermined * _root_mean_square(self.null_errors),
        )
        return np.copysign(sizes, noise), spreads

    def spread(self, counts: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Return the standard deviation of the errors in lines with these counts."""
        return _root_mean_square(self.scores) * _difficulty(self.coefficients, *counts)


def _root_mean_square(sizes: np.ndarray) -> float:
    largest = sizes.max(initial=0) or 1.0
    return float(largest * np.sqrt(np.mean((sizes / largest) ** 2)))


def coarsened(null_errors: np.ndarray) -> np.ndarray:
    """Round sizes up to four bits. Exact ones would give away the values of cells."""
    fractions, exponents = np.frexp(null_errors)
    return np.ldexp(np.ceil(16 * fractions) / 16, exponents)


def check_level(level: float) -> None:
    if np.iscomplexobj(level) or not 0 < level < 1:
        raise ValueError(f"The level must be between 0 and 1, like 0.9, not {level}.")


class Located(NamedTuple):
    """Where held-out cells lie along an axis. No two splits have a line in common."""

    axis: int
    lines: np.ndarray
    places: np.ndarray
    distances: np.ndarray


def calibrate(
    errors: np.ndarray,
    null_errors: np.ndarray,
    row_counts: np.ndarray,
    col_counts: np.ndarray,
    cells: Located | None,
) -> Calibration:
    """Calibrate on held-out errors, given their rows' and columns' training counts.

    If their ``cells`` are given, their distances from the training cells count too.
    """
    sample = np.random.default_rng(0).permutation(len(errors))[:_MAX_SCORES]
    sizes, counts = np.abs(errors[sample]), (row_counts[sample], col_counts[sample])
    null_sizes, widening = np.abs(null_errors[sample]), None

    def coefficients(sizes: np.ndarray) -> tuple[float, ...]:
        candidates = itertools.product(_COEFFICIENT_GRID, _COEFFICIENT_GRID)
        return min(candidates, key=lambda x: misfit(sizes, _difficulty(x, *counts)))

    if cells is not None:
        scales, far = _difficulty(coefficients(sizes), *counts), cells.distances
        widening = fit_widening(
            cells.axis, far[sample], sizes / scales, null_sizes / scales
        )
        sizes = sizes / widening.of(far[sample])
        alike = neighbour_correlation(*cells[1:3], errors / widening.of(far))
        widening = widening._replace(correlation=alike)
    best = coefficients(sizes)
    scores = np.sort(sizes / _difficulty(best, *counts))
    null_errors = coarsened(np.sort(null_sizes))
    return Calibration(np.array(best), scores, null_errors, widening=widening)


def _difficulty(
    coefficients: np.ndarray | tuple[float, ...], rows: np.ndarray, cols: np.ndarray
) -> np.ndarray:
    """Return each cell's difficulty, √(1 + a / (n_row + 1) + b / (n_column + 1))."""
    return np.sqrt(1 + coefficients[0] / (rows + 1) + coefficients[1] / (cols + 1))
