"""A fitted model that answers by id."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._model.entries import as_ids
from jaxmc._model.report import Report

_CHUNK = 2**15


class Side(NamedTuple):
    """What is known of the rows, or of the columns."""

    ids: pd.Index
    factors: np.ndarray
    offsets: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of `fit_entries`.

    Attributes:
        report: The `Report` of the fit.
        bounds: The range to which predictions are clipped.
    """

    report: Report
    bounds: tuple[float, float]
    _mean: float
    _rows: Side
    _cols: Side

    def __repr__(self) -> str:
        return f"jaxmc.Model\n{self.report}"

    def predict(self, row_ids: Any, col_ids: Any) -> np.ndarray:
        """The estimate for each pair of ids. A single id goes with all the others.

        An id that was not in the data counts as an average one, with a warning: the
        estimate is then the mean, plus the offset of the other id.
        """
        i = _positions("row", self._rows.ids, as_ids("row_ids", row_ids))
        j = _positions("column", self._cols.ids, as_ids("col_ids", col_ids))
        if len(i) != len(j) and 1 not in (len(i), len(j)):
            raise ValueError(f"There are {len(i)} row ids, but {len(j)} column ids.")
        i, j = np.broadcast_arrays(i, j)
        rows, cols = self._rows, self._cols
        estimate = self._mean + rows.offsets[i] * (i >= 0) + cols.offsets[j] * (j >= 0)
        known = np.flatnonzero((i >= 0) & (j >= 0))
        for k in np.array_split(known, len(known) // _CHUNK + 1):
            estimate[k] += np.einsum("ij,ij->i", rows.factors[i[k]], cols.factors[j[k]])
        return np.clip(estimate, *self.bounds)


def _positions(name: str, known: pd.Index, ids: pd.Index) -> np.ndarray:
    """The position of each id among the known ones; −1 if it is not there."""
    positions = known.get_indexer(ids)
    unknown = ids[positions < 0]
    if len(unknown):
        example = unknown[:1].tolist()[0]
        message = (
            f"{len(unknown):,} of {len(ids):,} {name} ids, such as {example!r}, were "
            "not in the data. Their estimates come from the mean and offsets alone."
        )
        if str(example) in known.astype(str):
            message += " Ids match by type too: '7' is not 7."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return positions
