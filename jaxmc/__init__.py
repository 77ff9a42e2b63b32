"""Fast, certified, weighted low-rank matrix completion in JAX."""

import importlib
import typing

from jaxmc import datafits, features, sampling, theory
from jaxmc._observations import Observations, observe, observe_entries, split
from jaxmc._observations.weights import (
    Marginals,
    Weights,
    marginals,
    marginals_from_draws,
    smoothed_weights,
    uniform_weights,
)
from jaxmc._recovery.certify import Evidence, Verdict, certify_recovery
from jaxmc._solvers.api import solve_bounded, solve_exact, solve_penalized, solve_scaled
from jaxmc._solvers.scales import (
    lambda_max,
    noise_free_lambda,
    plain_lambda,
    scaled_lambda,
    sigma_update,
)
from jaxmc._solvers.solution import Solution, Status
from jaxmc._terms.features import Features
from jaxmc._terms.prox import svt, weighted_prox
from jaxmc._tuning.history import History
from jaxmc._tuning.hyperparameters import Hyperparameter
from jaxmc._tuning.path import CrossValidation, cross_validate, lambda_path
from jaxmc._tuning.tune import Tuned, tune
from jaxmc._tuning.tuner import Tuner, TunerState
from jaxmc._tuning.validation import Params, validation_loss
from jaxmc.theory import hoeffding_samples

if typing.TYPE_CHECKING:
    from jaxmc._model.fitting import complete, fit, fit_entries, impute
    from jaxmc._model.model import Factors, Model, load
    from jaxmc._model.report import Report

__all__ = [
    "CrossValidation",
    "Evidence",
    "Factors",
    "Features",
    "History",
    "Hyperparameter",
    "Marginals",
    "Model",
    "Observations",
    "Params",
    "Report",
    "Solution",
    "Status",
    "Tuned",
    "Tuner",
    "TunerState",
    "Verdict",
    "Weights",
    "certify_recovery",
    "complete",
    "cross_validate",
    "datafits",
    "features",
    "fit",
    "fit_entries",
    "hoeffding_samples",
    "impute",
    "lambda_max",
    "lambda_path",
    "load",
    "marginals",
    "marginals_from_draws",
    "noise_free_lambda",
    "observe",
    "observe_entries",
    "plain_lambda",
    "sampling",
    "scaled_lambda",
    "sigma_update",
    "smoothed_weights",
    "solve_bounded",
    "solve_exact",
    "solve_penalized",
    "solve_scaled",
    "split",
    "svt",
    "theory",
    "tune",
    "uniform_weights",
    "validation_loss",
    "weighted_prox",
]

# These need pandas or matplotlib, which are loaded on first use.
_LAZY = {
    "Factors": "_model.model",
    "Model": "_model.model",
    "load": "_model.model",
    "Report": "_model.report",
    "complete": "_model.fitting",
    "fit": "_model.fitting",
    "fit_entries": "_model.fitting",
    "impute": "_model.fitting",
}


def __getattr__(name: str) -> typing.Any:
    if name in ("plots", "sweeps"):
        return importlib.import_module(f"jaxmc.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"jaxmc.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'jaxmc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
