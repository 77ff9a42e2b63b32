"""Warm-started paths over λ, and cross-validation along them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.arrays import as_float
from jaxmc._numerics.checks import check_vector, static_count
from jaxmc._numerics.loops import scan
from jaxmc._numerics.programs import program
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import Observations, checked_observations
from jaxmc._observations.splitting import check_folds, fold, shuffled_positions
from jaxmc._observations.weights import Weights
from jaxmc._problems.making import Parts, Ridge, checked_problem
from jaxmc._problems.objectives import Penalized, Scaled
from jaxmc._problems.solution import Solution
from jaxmc._solvers.api import solve_penalized, solve_scaled
from jaxmc._solvers.calls import MAX_STEPS
from jaxmc._solvers.choice import Choice, resolved
from jaxmc._solvers.stages import cold_start
from jaxmc._terms.datafits import DataFit
from jaxmc._terms.features import FeaturesLike, checked_features
from jaxmc._terms.offsets import checked_ridge
from jaxmc._terms.penalty import Penalty
from jaxmc._tuning.callbacks import as_pytree
from jaxmc._tuning.terms import learned_weights
from jaxmc._tuning.validation import held_out_loss


class CrossValidation(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        lam: The λ of least mean error among those that converged in every fold;
            NaN if there is none.
        lams: The λs, as given.
        errors: The held-out RMSE, by fold and λ; under another data fit, the default
            loss of `validation_loss`.
        status: The `Status` of each of those solves.
    """

    lam: Array
    lams: Array
    errors: Array
    status: Array


@core_settings
def lambda_path(
    obs: Observations,
    lams: ArrayLike,
    *,
    scaled: bool = False,
    weights: Weights | None = None,
    offsets: Ridge = None,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
    penalty: Penalty | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    solver: Choice = None,
) -> Solution:
    """The solutions at each of ``lams``, stacked in that order. Traceable.

    They are solved from the largest λ down, each starting from the last. For the
    arguments, see `solve_penalized`; ``scaled`` picks `solve_scaled`.

    Example:
        >>> obs = jaxmc.observe(jnp.diag(jnp.arange(4.0)))
        >>> print(jaxmc.lambda_path(obs, [2.5, 0.5, 1.5]).rank)
        [1 3 2]
    """
    parts = Parts(
        weights=weights,
        offsets=offsets,
        features=features,
        cell_weights=cell_weights,
        datafit=datafit,
        penalty=penalty,
    )
    options = _options(obs, scaled, parts, tol, max_steps, solver)
    method = _Method(scaled, max_rank)
    return _path(obs, _checked_lams(lams), options, None, method)


@core_settings
def cross_validate(
    key: Array,
    obs: Observations,
    lams: ArrayLike,
    *,
    folds: int = 5,
    mix: ArrayLike = 0.0,
    scaled: bool = False,
    offsets: Ridge = None,
    features: FeaturesLike = None,
    cell_weights: ArrayLike | None = None,
    datafit: DataFit | None = None,
    penalty: Penalty | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    max_rank: int | None = None,
    solver: Choice = None,
) -> CrossValidation:
    """K-fold cross-validation along `lambda_path`. Traceable.

    Each fold takes its weights from its own training cells, smoothed by ``mix``.
    So do the features, if they are given as a function such as
    `jaxmc.features.pattern`. The λs apply as given to (K − 1)/K of the data.

    Example:
        >>> obs = jaxmc.observe(jnp.ones((8, 8)))
        >>> float(jaxmc.cross_validate(jax.random.key(0), obs, [4.0, 0.5, 2.0]).lam)
        0.5
    """
    folds = check_folds(folds, checked_observations(obs))
    lams = _checked_lams(lams)
    learned_weights(obs, mix)  # for its checks
    parts = Parts(
        offsets=offsets,
        features=features,
        cell_weights=cell_weights,
        datafit=datafit,
        penalty=penalty,
    )
    options = _options(obs, scaled, parts, tol, max_steps, solver)
    if callable(features):
        options["features"] = as_pytree(features)
    method = _Method(scaled, max_rank)
    errors, status = _folds(key, obs, lams, mix, options, folds, method)
    means = jnp.where((status == 0).all(axis=0), errors.mean(axis=0), jnp.inf)
    best = jnp.where(jnp.isfinite(means).any(), lams[means.argmin()], jnp.nan)
    return CrossValidation(best, lams, errors, status)


class _Method(NamedTuple):
    """The options that a path is compiled for."""

    scaled: bool
    max_rank: int | None


def _options(
    obs: Observations,
    scaled: bool,
    parts: Parts,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
    solver: Choice,
) -> dict[str, Any]:
    """Return the solvers' keywords as a pytree, checked while they are concrete."""
    problem = checked_problem(obs, Scaled if scaled else Penalized, 0, **parts)
    return {
        "features": problem.weighting.features,
        "cell_weights": problem.cell_weights,
        "datafit": problem.datafit,
        "penalty": problem.penalty,
        "offsets": checked_ridge(parts["offsets"], obs),
        "weights": problem.weights,
        "tol": tol,
        "max_steps": max_steps,
        "solver": resolved(solver),
    }


def _checked_lams(lams: ArrayLike) -> Array:
    lams = as_float(lams)
    check_vector("lams", lams)
    static_count("The number of lams", lams.size)
    return lams


@program("method")
def _path(
    obs: Observations,
    lams: Array,
    options: dict[str, Any],
    held_out: Observations | None,
    method: _Method,
) -> Solution | tuple[Array, Array]:
    """Solve along the λs. With ``held_out``, keep only the errors and statuses."""
    solve = solve_scaled if method.scaled else solve_penalized
    features = checked_features(options["features"], obs)
    settings: dict[str, Any] = dict(
        options, max_rank=method.max_rank, features=features
    )
    cold = cold_start(obs, method.max_rank, features)

    def advance(init: Solution, lam: Array) -> tuple[Solution, Solution | tuple]:
        sol = solve(obs, lam, init=init, **settings)
        kept: Solution | tuple = sol
        if held_out is not None:
            kept = held_out_loss(sol, held_out, None, options["datafit"]), sol.status
        return jax.lax.stop_gradient(sol._or_else(init)), kept

    order = jnp.argsort(-lams)
    results = scan(advance, cold, lams[order])[1]
    return jax.tree.map(lambda x: x[jnp.argsort(order)], results)


@program("folds", "method")
def _folds(
    key: Array,
    obs: Observations,
    lams: Array,
    mix: Array,
    options: dict[str, Any],
    folds: int,
    method: _Method,
) -> tuple[Array, Array]:
    positions = shuffled_positions(key, obs)

    def score(index: Array) -> tuple[Array, Array]:
        train, held_out = fold(obs, positions, index, folds)
        own = options | {"weights": learned_weights(train, mix)}
        return _path(train, lams, own, held_out, method)

    return jax.lax.map(score, jnp.arange(folds))
