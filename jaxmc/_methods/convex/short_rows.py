"""The prior of a new row that has fewer entries than the rows of the fit.

Long rows outweigh their prior, so the held-out error hardly depends on it, and the
tuner leaves the offsets' penalty wherever it happens to stop. A short row is little but
its prior, which is therefore taken from the fitted rows themselves.
"""

from typing import NamedTuple

import numpy as np

# A count is short if no row of the fit has it, and at most this share of them have a
# lower one. With a share of zero, one stray row would make all counts ordinary.
_QUANTILE = 0.1


class ShortRows(NamedTuple):
    """How far the prior of a row with c entries departs from that of the fit.

    Its mean gains ``shares[c] * shift``, and its offset's penalty grows by a factor
    1 + ``shares[c] * excess``. The last share, zero, holds for all higher counts.
    """

    shares: np.ndarray
    shift: np.ndarray  # for each factor, and lastly zero for the offset
    excess: float

    def share(self, counts: np.ndarray) -> np.ndarray:
        return self.shares[np.minimum(counts, len(self.shares) - 1)]


def fit_short_rows(
    own: np.ndarray, counts: np.ndarray, noise: float, offset_variance: float
) -> ShortRows:
    """Estimate the prior from the fitted rows' factors and offsets.

    Args:
        own: Those less their prior means, with the offset last.
        counts: The rows' numbers of entries.
        noise: The standard deviation of what the fit leaves unexplained.
        offset_variance: One over the fit's penalty on the offsets.
    """
    own, counts = own[counts > 0], counts[counts > 0]
    usual = int(np.quantile(counts, _QUANTILE))
    shares = np.linspace(1, 0, usual + 1)
    # So an empty row stays an unknown one, and a training row gets its own fit back.
    shares[0] = shares[counts[counts < usual]] = 0
    # The columns' offsets were fitted beside the factors of the average entry's row.
    shift = np.append(counts @ own[:, :-1] / counts.sum(), 0)
    variance = float(np.mean((own[:, -1] / noise) ** 2)) if noise else 0.0
    excess = max(offset_variance / variance - 1, 0) if variance else 0.0
    return ShortRows(shares, shift, excess)
