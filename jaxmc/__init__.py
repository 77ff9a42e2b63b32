"""Fast, certified, weighted low-rank matrix completion in JAX."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from jaxmc import datafits, features, penalties, problems, sampling, solvers, theory
    from jaxmc._components.principal import Components
    from jaxmc._derivative.status import DerivativeStatus
    from jaxmc._host.cache import enable_compilation_cache
    from jaxmc._inference.api import debias, standard_error
    from jaxmc._model.fitting import complete, fit, fit_entries, impute
    from jaxmc._model.model import Factors, Model, load
    from jaxmc._model.report import Report
    from jaxmc._observations import (
        Observations,
        observe,
        observe_entries,
        observe_linear,
        split,
    )
    from jaxmc._observations.weights import (
        Marginals,
        Weights,
        marginals,
        marginals_from_draws,
        smoothed_weights,
        uniform_weights,
    )
    from jaxmc._panels.api import effects
    from jaxmc._panels.result import Effects
    from jaxmc._problems.solution import Solution, Status
    from jaxmc._recovery.certify import Verdict, certify_recovery
    from jaxmc._recovery.margin import recovery_margin
    from jaxmc._recovery.stages import Evidence
    from jaxmc._solvers.api import (
        solve,
        solve_bounded,
        solve_exact,
        solve_penalized,
        solve_rank,
        solve_robust,
        solve_scaled,
    )
    from jaxmc._solvers.proof import Proof, certify
    from jaxmc._solvers.scales import (
        lambda_max,
        noise_free_lambda,
        plain_lambda,
        scaled_lambda,
        sigma_update,
    )
    from jaxmc._tables.columns import Column
    from jaxmc._terms.features import Features
    from jaxmc._terms.prox import proximal_step, svt, weighted_prox
    from jaxmc._terms.spectral_map import spectral_map
    from jaxmc._tuning.history import History
    from jaxmc._tuning.path import CrossValidation, cross_validate, lambda_path
    from jaxmc._tuning.risk import Risk, estimate_risk
    from jaxmc._tuning.space import Hyperparameter
    from jaxmc._tuning.studies import tune_many
    from jaxmc._tuning.tune import Tuned, tune
    from jaxmc._tuning.tuner import Tuner, TunerState
    from jaxmc._tuning.validation import Params, validation_loss
    from jaxmc.theory import hoeffding_samples

__all__ = [
    "Column",
    "Components",
    "CrossValidation",
    "DerivativeStatus",
    "Effects",
    "Evidence",
    "Factors",
    "Features",
    "History",
    "Hyperparameter",
    "Marginals",
    "Model",
    "Observations",
    "Params",
    "Proof",
    "Report",
    "Risk",
    "Solution",
    "Status",
    "Tuned",
    "Tuner",
    "TunerState",
    "Verdict",
    "Weights",
    "certify",
    "certify_recovery",
    "complete",
    "cross_validate",
    "datafits",
    "debias",
    "effects",
    "enable_compilation_cache",
    "estimate_risk",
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
    "observe_linear",
    "penalties",
    "plain_lambda",
    "problems",
    "proximal_step",
    "recovery_margin",
    "sampling",
    "scaled_lambda",
    "sigma_update",
    "smoothed_weights",
    "solve",
    "solve_bounded",
    "solve_exact",
    "solve_penalized",
    "solve_rank",
    "solve_robust",
    "solve_scaled",
    "solvers",
    "spectral_map",
    "split",
    "standard_error",
    "svt",
    "theory",
    "tune",
    "tune_many",
    "uniform_weights",
    "validation_loss",
    "weighted_prox",
]

# Everything loads on first use: filling a table needs no JAX, and a solve no pandas.
_MODULES = (
    "datafits",
    "features",
    "penalties",
    "plots",
    "problems",
    "sampling",
    "solvers",
    "sweeps",
    "theory",
)
_NAMES = {
    "_host.cache": ("enable_compilation_cache",),
    "_components.principal": ("Components",),
    "_inference.api": ("debias", "standard_error"),
    "_model.fitting": ("complete", "fit", "fit_entries", "impute"),
    "_model.model": ("Factors", "Model", "load"),
    "_model.report": ("Report",),
    "_observations": (
        "Observations",
        "observe",
        "observe_entries",
        "observe_linear",
        "split",
    ),
    "_observations.weights": (
        "Marginals",
        "Weights",
        "marginals",
        "marginals_from_draws",
        "smoothed_weights",
        "uniform_weights",
    ),
    "_panels.api": ("effects",),
    "_panels.result": ("Effects",),
    "_recovery.certify": ("Verdict", "certify_recovery"),
    "_recovery.margin": ("recovery_margin",),
    "_recovery.stages": ("Evidence",),
    "_solvers.api": (
        "solve",
        "solve_bounded",
        "solve_exact",
        "solve_penalized",
        "solve_rank",
        "solve_robust",
        "solve_scaled",
    ),
    "_derivative.status": ("DerivativeStatus",),
    "_solvers.scales": (
        "lambda_max",
        "noise_free_lambda",
        "plain_lambda",
        "scaled_lambda",
        "sigma_update",
    ),
    "_problems.solution": ("Solution", "Status"),
    "_tables.columns": ("Column",),
    "_terms.features": ("Features",),
    "_terms.prox": ("proximal_step", "svt", "weighted_prox"),
    "_terms.spectral_map": ("spectral_map",),
    "_solvers.proof": ("Proof", "certify"),
    "_tuning.history": ("History",),
    "_tuning.space": ("Hyperparameter",),
    "_tuning.path": ("CrossValidation", "cross_validate", "lambda_path"),
    "_tuning.risk": ("Risk", "estimate_risk"),
    "_tuning.studies": ("tune_many",),
    "_tuning.tune": ("Tuned", "tune"),
    "_tuning.tuner": ("Tuner", "TunerState"),
    "_tuning.validation": ("Params", "validation_loss"),
    "theory": ("hoeffding_samples",),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}


def __getattr__(name: str) -> typing.Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxmc.{name}")
    if name in _HOMES:
        value = getattr(importlib.import_module(f"jaxmc.{_HOMES[name]}"), name)
        return globals().setdefault(name, value)
    raise AttributeError(f"module 'jaxmc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
