"""Models of the rows as they might have been fitted to other data like them.

Each is fitted under the weights of a Bayesian bootstrap (Rubin, 1981), so that together
they carry the uncertainty of the parameters.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._components.variational import FactorModel, refit
from jaxmc._host.threads import one_thread
from jaxmc._methods.gaussian import em, factors
from jaxmc._methods.gaussian.candidates import Candidate
from jaxmc._methods.gaussian.conditioning import Gaussians
from jaxmc._methods.gaussian.mixtures import NEAREST, Mixture, fit_mixture, single
from jaxmc._methods.gaussian.selection import Selection

# A mixture is drawn from if it lowers each cell's deviance by this much. Less would
# take more noise for structure, which weakens linear relations.
_MIXTURE_CHARGE = 0.08
# A replicate moves the fills by about 1/√rows, and EM follows it to this share of that.
# Less takes more steps, and more understates the uncertainty.
_TOL, _MAX_STEPS = 0.1, 100
# Leaving out far components lowers the share of rare values. So draws use them all, up
# to this many cells times components. More would do so for larger tables, in more time.
_MAX_CELLS = 2**20


class Posterior(NamedTuple):
    """What it takes to refit a Gaussian, or a mixture of that many components."""

    table: np.ndarray
    prior: em.Prior
    shrinkage: float
    start: Gaussians
    components: int

    @one_thread()
    def replicate(self, rng: np.random.Generator) -> Mixture:
        weights = _bootstrap(len(self.table), rng)
        data, tol = em.weighted(self.table, weights[None]), _TOL / len(weights) ** 0.5
        fit, _ = em.fit(data, self.prior, self.shrinkage, self.start, _MAX_STEPS, tol)
        if self.components == 1:
            return single(fit, 0)
        nearest = max(_MAX_CELLS // self.table.size, NEAREST)
        return fit_mixture(
            self.table, weights, fit, self.shrinkage, self.components, rng, nearest
        )


class FactorPosterior(NamedTuple):
    """What it takes to refit a factor model."""

    table: np.ndarray
    start: FactorModel

    @one_thread()
    def replicate(self, rng: np.random.Generator) -> Mixture:
        weights = _bootstrap(len(self.table), rng)
        return factors.as_mixture(refit(self.start, self.table, weights)[0])


def _bootstrap(count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the rows' weights, with a mean of 1."""
    weights = rng.exponential(size=count)
    return weights / weights.mean()


def posterior_of(
    table: np.ndarray, prior: em.Prior, selection: Selection
) -> Posterior | FactorPosterior:
    """Return the posterior of the model under which held-out cells are likeliest.

    The least squared error can come with more shrinkage, which would bias an analysis.
    For the same reason the prior is worth no more rows than there are columns.
    """

    def deviance(x: Candidate) -> float:
        charge = _MIXTURE_CHARGE * (x.family == "mixture")
        return selection.held_out.deviance(x.means, x.variances) + charge

    table = table[~np.isnan(table).all(1)]
    if selection.factors is not None:
        return FactorPosterior(table, selection.factors)
    found = selection.candidates[: 1 if selection.rank else None]
    gaussian = min((x for x in found if x.family == "gaussian"), key=deviance)
    best = min((x for x in found if x.family != "weighted"), key=deviance)
    return Posterior(
        table,
        prior._replace(mean_weight=min(prior.mean_weight, 1)),
        min(gaussian.parameter, table.shape[1] / len(table)),
        gaussian.members[0].gaussians,
        int(best.parameter) if best.family == "mixture" else 1,
    )
