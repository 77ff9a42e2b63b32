"""The score of a search that holds nothing out, and descends SURE or GCV."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._derivative.implicit import Method, differentiable
from jaxmc._derivative.optimum import Accuracy
from jaxmc._host.warnings import warn
from jaxmc._numerics.checks import check_number
from jaxmc._numerics.programs import program
from jaxmc._observations import Observations
from jaxmc._problems.solution import Solution
from jaxmc._tuning.evaluation import Fold, params_at, penalty_strength
from jaxmc._tuning.risk import PROBES, risk_along
from jaxmc._tuning.search import Evaluation
from jaxmc._tuning.space import Space
from jaxmc._tuning.tuner import Tuner
from jaxmc._tuning.validation import problem_with

# A lower limit would warn of more bad choices, and of more good ones at low noise.
_MAX_FREEDOM_SHARE = 0.9


class ByRisk:
    def __init__(self, key: Array, criterion: str, sigma: float | None) -> None:
        if criterion not in ("held-out", "sure", "gcv"):
            raise ValueError(
                f'criterion must be "held-out", "sure" or "gcv", but is {criterion!r}.'
            )
        if (criterion == "sure") != (sigma is not None):
            raise ValueError(
                'sigma, the noise\'s standard deviation, goes with criterion="sure". '
                'Give both or, if sigma is unknown, criterion="gcv" alone.'
            )
        if sigma is not None:
            check_number("sigma", sigma, positive=True)
        self.key, self.sigma = key, sigma
        self._scores: list[tuple[float, float]] = []

    def evaluate(
        self, tuner: Tuner, space: Space, point: Array, fold: Fold, sol: Solution
    ) -> Evaluation:
        inputs = self.key, self.sigma, space, point, fold, sol
        found, share = _evaluate(tuner.scaled, *inputs, tuner.tol)
        if found.converged:
            self._scores.append((float(found.loss), float(share)))
        return found

    def warn_of_interpolation(self) -> None:
        """GCV is then a ratio of two small numbers, each of them uncertain."""
        _, share = min(self._scores, default=(0, 0))
        if self.sigma is None and share > _MAX_FREEDOM_SHARE:
            warn(
                f"The fit that GCV chose has {share:.0%} as many degrees of freedom as "
                "there are cells, so its loss is too low, and λ may be too small. Use "
                'folds=5, or criterion="sure" if you know the noise.'
            )


@program("scaled")
def _evaluate(
    scaled: bool,
    key: Array,
    sigma: Any,
    space: Space,
    point: Array,
    fold: Fold,
    sol: Solution,
    tol: float,
) -> tuple[Evaluation, Array]:
    """Evaluate the RMSE to expect on new values, and the degrees of freedom a cell."""
    obs = fold.train
    signs = jax.random.rademacher(key, (PROBES, *obs.values.shape), obs.values.dtype)
    accuracy, widths = Accuracy(jnp.asarray(tol, point.dtype)), (sol.left.shape[1],)

    def loss_at(x: Array) -> tuple[Array, Array]:
        def solve(obs: Observations) -> Solution:
            problem, _ = problem_with(params_at(space, x), obs, scaled, fold.terms)
            if not problem.datafit.is_squared:
                raise ValueError(
                    "SURE and GCV hold for the squared loss only. Leave criterion out."
                )
            return differentiable(Method(widths), problem, accuracy, sol)

        risk = risk_along(signs, solve, obs, sigma)
        square = risk.gcv if risk.sure is None else risk.sure + sigma**2
        return jnp.sqrt(square), risk.degrees_of_freedom / obs.count

    (value, share), gradient = jax.value_and_grad(loss_at, has_aux=True)(point)
    is_usable = sol.converged & jnp.isfinite(value)
    strength = penalty_strength(scaled, space, point, fold, sol)
    return Evaluation(
        value.astype(point.dtype), gradient, sol.rank, is_usable, strength
    ), share
