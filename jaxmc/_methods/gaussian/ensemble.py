"""An average of Gaussians and mixtures, and what it says of rows with holes."""

from typing import NamedTuple

import numpy as np

from jaxmc._methods.gaussian.conditioning import Gaussians, precisions
from jaxmc._methods.gaussian.mixtures import Mixture, moments

# Cells with a smaller conditional variance, in working units, follow exactly from
# their rows. A higher limit would take in relations that only nearly hold.
EXACT_VARIANCE = 1e-4
NO_MEMBER = -1


class Ensemble(NamedTuple):
    """Mixtures and their weights, with all their components in one stack.

    The first member is a single Gaussian.
    """

    means: np.ndarray
    covariances: np.ndarray
    shares: np.ndarray  # of each component in its member
    members: np.ndarray  # of each component
    weights: np.ndarray  # by member; for the means and for the variances; by column
    # A Gaussian without shrinkage, which alone fills the cells that it finds exact.
    exact_member: int

    def member(self, k: int) -> Mixture:
        which = np.flatnonzero(self.members == k)
        gaussians = Gaussians(self.means, self.covariances).take(which)
        return Mixture(gaussians, self.shares[which])


def as_ensemble(members: list[Mixture], weights: np.ndarray, exact: int) -> Ensemble:
    parts = zip(*((*x.gaussians, x.shares) for x in members), strict=True)
    means, covariances, shares = map(np.concatenate, parts)
    labels = np.repeat(np.arange(len(members)), [len(x.shares) for x in members])
    return Ensemble(means, covariances, shares, labels, weights, exact)


def estimate(ensemble: Ensemble, table: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the first member's filled table, and each cell's estimate and variance.

    An observed cell is estimated from the rest of its row, by the first member.
    """
    first = moments(member := ensemble.member(0), table)
    total = first * ensemble.weights[0, :, None]
    for k, weights in enumerate(ensemble.weights[1:], 1):
        part = moments(ensemble.member(k), table)
        total += np.multiply(part, weights[:, None], out=part)
    if ensemble.exact_member != NO_MEMBER:
        exact = moments(ensemble.member(ensemble.exact_member), table)
        np.copyto(total, exact, where=exact[1] < EXACT_VARIANCE)
    filled, is_observed = first[0], ~np.isnan(table)
    precision = precisions(member.gaussians)[0][0]
    others = filled - (filled - ensemble.means[0]) @ (precision / precision.diagonal())
    np.copyto(total[0], others, where=is_observed)
    np.copyto(total[1], 1 / precision.diagonal(), where=is_observed)
    return filled, total[0], total[1]
