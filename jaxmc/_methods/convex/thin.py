"""Whether a low-rank part can help with very few entries to a line.

There a small λ lets each entry have a value of its own, and so imitates a stronger
penalty on the offsets. A search over all hyperparameters follows that into slow solves
whose optimum is not unique. So the offsets are tuned alone first, and a few values of λ
are then tested against them.
"""

import math
from collections.abc import Iterable

import numpy as np

from jaxmc._tables.entries import Entries

# Data count as thin with up to this many entries for each row and column. A higher
# figure would spend the test on more data that pass it.
_MAX_ENTRIES_PER_LINE = 4
# With a shorter side the ranks are low, and a search takes no longer than the test.
_MIN_SHORT_SIDE = 100
# The λs tried, over λ_max. Smaller ones could show a later gain, in ever slower solves.
SHARES = (0.6, 0.35, 0.2, 0.12)
# Their mix. At a lower one the longest lines lead the spectrum, and hide the others.
MIX = 0.7
# The gap of those solves. A smaller one takes longer, and hardly moves their errors.
TEST_TOL = 1e-2
# In standard errors. A lower threshold would keep smaller gains, and pay more often for
# a search that gains nothing.
_THRESHOLD = 2.0


def is_thin(entries: Entries) -> bool:
    lines = [int(np.count_nonzero(counts)) for counts in entries.counts()]
    is_sparse = len(entries.values) <= _MAX_ENTRIES_PER_LINE * sum(lines)
    return is_sparse and min(lines) >= _MIN_SHORT_SIDE


def first_gain(null: np.ndarray, trials: Iterable[np.ndarray]) -> float | None:
    """Return the share of the first trial that clearly differs, if it is the better."""
    for share, losses in zip(SHARES, trials, strict=False):
        gains = null - losses
        error = _THRESHOLD * gains.std() / math.sqrt(len(gains))
        if abs(gains.mean()) > error:
            return share if gains.mean() > 0 else None
    return None
