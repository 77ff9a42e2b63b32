"""The Gaussian method's model of a table, and what it makes of rows."""

import hashlib
from typing import NamedTuple

import numpy as np

from jaxmc._host.threads import one_thread
from jaxmc._methods.base import NO_BLOCK, FittedAxis
from jaxmc._methods.gaussian.categories import Categories
from jaxmc._methods.gaussian.ensemble import Ensemble, estimate
from jaxmc._methods.gaussian.leverage import Leverage
from jaxmc._tables.entries import Entries

# Squares of larger values could overflow.
_MAX_WORKING_VALUE = 1e100


class WorkingUnits(NamedTuple):
    """The modelled columns are some of the numeric ones, and then the indicators."""

    columns: np.ndarray  # the positions of those numeric ones
    centre: np.ndarray  # of each modelled column, in standardised units
    unit: np.ndarray

    def matrix(self, standard: Entries, indicators: np.ndarray) -> np.ndarray:
        numbers = standard.to_matrix()[:, self.columns]
        matrix = (np.hstack([numbers, indicators]) - self.centre) / self.unit
        if (is_wild := np.abs(matrix) > _MAX_WORKING_VALUE).any():
            row = standard.row_ids[int(is_wild.any(1).argmax())]
            raise ValueError(
                f"Row {row!r} has a value over {_MAX_WORKING_VALUE:g} times as far out "
                "as those of the fit. Correct it, or mark it as missing."
            )
        return matrix

    def split(self, working: np.ndarray) -> list[np.ndarray]:
        """The standardised numbers, and the indicators."""
        return np.split(self.centre + self.unit * working, [len(self.columns)], axis=1)


class SolvedRows(NamedTuple):
    """What the model says of its rows, beyond their factors."""

    # Each cell's standard deviation, standardised. It ends with an unknown row and
    # column.
    spreads: np.ndarray
    codes: np.ndarray | None = None  # the likeliest level of each category; −1 for none
    digest: bytes = b""  # of the rows, so that the same ones are not solved twice


class TableModel(NamedTuple):
    units: WorkingUnits
    ensemble: Ensemble
    leverage: Leverage
    categories: Categories
    # Of each numeric column that is modelled: its held-out errors over their forecasts.
    error_ratios: np.ndarray

    def solve(
        self, working: np.ndarray, cols: FittedAxis, estimates: tuple | None = None
    ) -> tuple[np.ndarray, SolvedRows]:
        """The rows' factors, which end with an unknown row, and the rest.

        ``estimates`` are those of `with_unknown_row`, if they are at hand.
        """
        filled, means, variances = estimates or with_unknown_row(self.ensemble, working)
        columns, count = self.units.columns, len(self.units.columns)
        numbers, indicators = self.units.split(means)
        factors = (numbers - cols.offsets[columns]) @ cols.factors[columns]
        factors[-1] = 0
        variances = (variances * (1 + self.leverage.of(filled)))[:, :count]
        own = np.sqrt(variances) * self.units.unit[:count] * self.error_ratios
        # Other columns are undetermined, and take their width from the calibration.
        spreads = np.zeros((len(factors), len(cols.counts)))
        spreads[:, columns] = own
        likeliest = [x[:-1].argmax(1) for x in self.categories.split(indicators)]
        codes = np.array(likeliest, int).reshape(len(likeliest), len(working)).T
        return factors, SolvedRows(spreads, codes, digest(working))

    def blocks(self, working: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """A category alone determines a row."""
        has_category = ~np.isnan(working[:, len(self.units.columns) :]).all(1)
        return np.where(has_category & (blocks == NO_BLOCK), 0, blocks)


def with_unknown_row(ensemble: Ensemble, working: np.ndarray) -> tuple[np.ndarray, ...]:
    """`estimate` of the rows, and of an empty one after them."""
    with one_thread():
        return estimate(
            ensemble, np.vstack([working, np.full(working.shape[1], np.nan)])
        )


def digest(working: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(working).data).digest()
