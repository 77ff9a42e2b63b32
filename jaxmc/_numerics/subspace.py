"""The leading eigenpairs of a matrix that is known by its products, on the host."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from jaxmc._host.starts import start_generator


def leading_eigenpairs(
    product: Callable[[np.ndarray], np.ndarray], size: int, rank: int, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``rank`` largest eigenvalues, ascending, and their vectors.

    ``product`` multiplies by a positive semidefinite matrix of this ``size``. Subspace
    iteration calls it ``steps + 1`` times.
    """
    image = start_generator().standard_normal((size, rank), np.float32)
    for _ in range(steps + 1):
        basis = scipy.linalg.qr(image, mode="economic")[0]
        image = product(basis)
    values, rotation = scipy.linalg.eigh(basis.T @ image)
    return values, basis @ rotation
