"""A first factor model of a wide table, from the components above its noise."""

import numpy as np
import pandas as pd

from jaxmc._components.search import separate
from jaxmc._methods.gaussian.factors import Factors
from jaxmc._tables.entries import Entries

# The least columns, and holes in a typical row. Below either, the other models are fast
# too, and lower limits would add the search to the time of more tables that it fails.
MIN_COLUMNS, _MIN_HOLES = 40, 14
# The rows that are searched, for each column. More would show weaker components, in
# more time.
_ROWS_PER_COLUMN = 10
# The search gives up beyond this share of a typical row's values, or this many. More
# would reach higher ranks, and delay the tables that have no low one.
_MAX_SHARE, _MAX_TRIED = 0.6, 30


def first_factors(table: np.ndarray, rng: np.random.Generator) -> Factors | None:
    """None unless the table is wide, has many holes, and has few components.

    Its columns must be centred, and of like size.
    """
    table, width = table[~np.isnan(table).all(1)], table.shape[1]
    holes = np.isnan(table).sum() / max(len(table), 1)
    if width < MIN_COLUMNS or holes < _MIN_HOLES:
        return None
    table = table[rng.permutation(len(table))[: _ROWS_PER_COLUMN * width]]
    if np.isnan(table).all(0).any():
        return None
    i, j = np.nonzero(~np.isnan(table))
    entries = Entries(
        i, j, table[i, j], pd.RangeIndex(len(table)), pd.RangeIndex(width)
    )
    found = separate(entries, False, min(_MAX_SHARE * (width - holes), _MAX_TRIED))
    if found is None or found.is_cut or not found.left.size:
        return None
    centre = found.left.mean(0)
    root = np.linalg.qr(found.left - centre)[1].T / len(table) ** 0.5
    means = found.means + found.right @ centre
    return Factors(means, found.right @ root, found.levels**2)
