"""The leading components of the sampling pattern, on the host."""

import numpy as np
from scipy.sparse import csr_array

from jaxmc._numerics.subspace import leading_eigenpairs
from jaxmc._tables.entries import Entries

# The components that describe a line of the short side. Dense features this narrow are
# preconditioned exactly. More would suit a richer pattern, but slow every step.
_COMPONENTS = 32
# Extra columns and power steps find the last components more exactly, in more time.
_OVERSAMPLING, _POWER_STEPS = 8, 5


def pattern_features(entries: Entries, axis: int) -> csr_array:
    """Return one side's features as `features.pattern` has them, at a scale of 1."""
    lines, others = entries[axis], entries[1 - axis]
    shape = entries.shape[axis], entries.shape[1 - axis]
    return csr_array((entries.counts()[axis][lines] ** -0.5, (lines, others)), shape)


def pattern_basis(entries: Entries, axis: int) -> np.ndarray | None:
    """Return the leading right singular vectors of `pattern_features`; None for all.

    The long side has fewer features than lines, and gains from all of them. The short
    side has more, and gains only from the leading ones.
    """
    is_long = axis == (entries.shape[1] > entries.shape[0])
    if is_long and entries.shape[1 - axis] > _COMPONENTS:
        return None
    matrix = pattern_features(entries, axis).astype(np.float32)
    size = matrix.shape[1]
    width = min(size, _COMPONENTS + _OVERSAMPLING)
    _, vectors = leading_eigenpairs(
        lambda thin: matrix.T @ (matrix @ thin), size, width, _POWER_STEPS
    )
    return vectors[:, -_COMPONENTS:].astype(float)
