"""Split conformal calibration: errors on held-out cells, relative to their thinness."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxmc._host.warnings import warn

_MOST_SCORES = 50_000
_THINNESS = 4.0 ** np.arange(-0.5, 5, 0.5)


class Calibration(NamedTuple):
    thinness: np.ndarray  # a and b of `_difficulty`
    scores: np.ndarray  # |error| / difficulty, ascending
    blind: np.ndarray  # |error| of the overall mean, ascending

    def half_width(
        self, level: float, counts: tuple[np.ndarray, np.ndarray], is_blind: np.ndarray
    ) -> np.ndarray:
        """Cells that nothing determines get at least the width of a blind guess."""
        check_level(level)
        place = math.ceil((len(self.scores) + 1) * level) - 1
        if place >= len(self.scores):
            warn(
                f"{len(self.scores):,} held-out cells are too few for intervals at "
                f"level {level:g}, so they are unbounded. Lower the level."
            )
            return np.full(is_blind.shape, np.inf)
        width = self.scores[place] * _difficulty(self.thinness, *counts)
        return np.where(is_blind, np.maximum(width, self.blind[place]), width)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"The level must be between 0 and 1, like 0.9, not {level}.")


def calibrate(
    errors: np.ndarray,
    blind: np.ndarray,
    row_counts: np.ndarray,
    col_counts: np.ndarray,
) -> Calibration:
    """The counts are those of each held-out cell's row and column, while training."""
    some = np.random.default_rng(0).permutation(len(errors))[:_MOST_SCORES]
    sizes, counts = np.abs(errors[some]), (row_counts[some], col_counts[some])

    def misfit(thinness: tuple[float, ...]) -> float:
        """Falls as the likelihood of Laplace errors of these scales rises."""
        scales = _difficulty(thinness, *counts)
        return float(np.mean(sizes / scales) * np.exp(np.log(scales).mean()))

    best = min(itertools.product(_THINNESS, _THINNESS), key=misfit)
    scores = np.sort(sizes / _difficulty(best, *counts))
    return Calibration(np.array(best), scores, np.sort(np.abs(blind[some])))


def _difficulty(
    thinness: np.ndarray | tuple[float, ...], rows: np.ndarray, cols: np.ndarray
) -> np.ndarray:
    """√(1 + a / (n_row + 1) + b / (n_column + 1))."""
    return np.sqrt(1 + thinness[0] / (rows + 1) + thinness[1] / (cols + 1))
