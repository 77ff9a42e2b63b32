"""Models of the rows as they might have been fitted to other data like them.

Each is fitted under the weights of a Bayesian bootstrap (Rubin, 1981), so that together
they carry the uncertainty of the parameters.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._gaussian import em
from jaxmc._gaussian.conditioning import Gaussians
from jaxmc._gaussian.mixtures import Mixture, fit_mixture, single
from jaxmc._gaussian.selection import Selection
from jaxmc._gaussian.threads import one_thread

# A mixture is drawn from if it has at most this share of the Gaussian's squared error. A
# higher share would take more noise for structure, which weakens linear relations.
_MAX_MIXTURE_ERROR = 0.96
# A replicate moves the fills by about 1/√rows, and EM follows it to this share of that.
# Less takes more steps, and more understates the uncertainty.
_TOL, _MAX_STEPS = 0.1, 100


class Posterior(NamedTuple):
    table: np.ndarray
    prior: em.Prior
    shrinkage: float
    start: Gaussians
    components: int

    @one_thread()
    def replicate(self, rng: np.random.Generator) -> Mixture:
        weights = rng.exponential(size=len(self.table))
        weights /= weights.mean()
        data, tol = em.weighted(self.table, weights[None]), _TOL / len(weights) ** 0.5
        fit, _ = em.fit(data, self.prior, self.shrinkage, self.start, _MAX_STEPS, tol)
        if self.components == 1:
            return single(fit, 0)
        return fit_mixture(
            self.table, weights, fit, self.shrinkage, self.components, rng
        )


def posterior_of(table: np.ndarray, prior: em.Prior, selection: Selection) -> Posterior:
    """Of the Gaussian under which the held-out cells are likeliest.

    The least squared error can come with more shrinkage, which would bias an analysis.
    """
    found, values = selection.candidates, selection.held_out.values

    def deviance(k: int) -> float:
        squares = (found[k].means - values) ** 2 / found[k].variances
        return np.log(found[k].variances).mean() + np.log(squares.mean() + 1e-12)

    rivals = found[:1] if selection.rank else found
    best = min(
        (k for k, x in enumerate(rivals) if x.family == "gaussian"), key=deviance
    )
    mixture = min(found, key=lambda x: x.error if x.family == "mixture" else np.inf)
    is_better = mixture.error < _MAX_MIXTURE_ERROR * found[0].error
    components = int(mixture.parameter) if is_better and not selection.rank else 1
    chosen = found[best]
    kept = table[~np.isnan(table).all(1)]
    return Posterior(
        kept, prior, chosen.parameter, chosen.members[0].gaussians, components
    )
