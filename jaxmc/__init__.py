"""Fast, certified, weighted low-rank matrix completion in JAX."""

from jaxmc import theory
from jaxmc._observations import Observations, observe, observe_entries, split
from jaxmc._penalties import (
    lambda_max,
    noise_free_lambda,
    plain_lambda,
    scaled_lambda,
    sigma_update,
)
from jaxmc._prox import svt, weighted_prox
from jaxmc._solvers.api import solve_bounded, solve_exact, solve_penalized, solve_scaled
from jaxmc._solvers.solution import Solution, Status
from jaxmc._tuning.path import CrossValidation, cross_validate, lambda_path
from jaxmc._tuning.tune import History, Tuned, tune
from jaxmc._tuning.tuner import Tuner, TunerState
from jaxmc._tuning.validation import Params, validation_loss
from jaxmc._weights import (
    Marginals,
    Weights,
    marginals,
    marginals_from_draws,
    smoothed_weights,
    uniform_weights,
)
from jaxmc.theory import hoeffding_samples
