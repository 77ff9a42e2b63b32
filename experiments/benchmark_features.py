"""The cost of features: six hyperparameters against Optuna, and ten million entries."""

import functools
import resource
import tempfile
import time
from pathlib import Path

import benchmark_scale
import jax
import numpy as np
import optuna
from output import publish
from processes import in_new_process
from scipy.special import expit
from threadpoolctl import threadpool_limits
from timing import cold_seconds, warm_seconds

import jaxmc

KEY, TOL, MAX_RANK = jax.random.key(0), 1e-4, 20
# Optuna is stopped once it has taken this many times our time.
PATIENCE = 20
# The pattern adds a few singular values to the twenty planted ones.
SCALE, COMPONENTS, LARGE_MAX_RANK = 0.3, 32, 28
# What Optuna searches, on a log scale, besides the mix. λ is a share of λ_max.
RANGES = {
    "lam": (0.05, 1),
    "row_offsets": (0.1, 100),
    "col_offsets": (0.1, 100),
    "row": (0.05, 5),
    "col": (0.05, 5),
}


def described_ratings(seed, shape=(300, 200), rank=3):
    """Each side's features hold its factors under noise. Sampling is uneven."""
    rng = np.random.default_rng(seed)
    left, right = (rng.normal(size=(n, rank)) for n in shape)
    tables = [
        (x @ rng.normal(size=(rank, 8)) + noise * rng.normal(size=(len(x), 8))) / 6
        for x, noise in ((left, 1), (right, 3))
    ]
    offsets = np.add.outer(*(rng.normal(size=n) / 2 for n in shape))
    data = left @ right.T / rank**0.5 + offsets + 0.7 * rng.normal(size=shape)
    chance = expit(np.add.outer(*(rng.normal(size=n) for n in shape)) - 2.5)
    return jaxmc.split(
        KEY, jaxmc.observe(data, rng.random(shape) < chance), 0.2
    ), tables


def scaled_tables(tables, params, train):
    row, col = tables[0] * params["row"], tables[1] * params["col"]
    return {"features": jaxmc.Features(row, col)}


@jax.jit
def trial_loss(values, split, terms, last):
    """Compiled, as the solves of our search are."""
    options = {"tol": TOL, "max_rank": MAX_RANK, "max_steps": 150, "init": last}
    return jaxmc.validation_loss(values, *split, terms=terms, **options)


def optuna_seconds(split, terms, target, budget, seed):
    """Each solve starts from the last, and may stop at the rank cap."""
    middle = terms({"row": 1.0, "col": 1.0}, split[0])
    unit, last = float(jaxmc.lambda_max(split[0], offsets=5.0, **middle)), None
    # The cold start and the warm one are compiled before the clock starts.
    first = {"lam": unit, "mix": 0.5, "offsets": (1.0, 1.0), "row": 1.0, "col": 1.0}
    trial_loss(first, split, terms, trial_loss(first, split, terms, None)[1])
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    start = time.perf_counter()
    while (took := time.perf_counter() - start) < budget:
        trial = study.ask()
        x = {k: trial.suggest_float(k, *ends, log=True) for k, ends in RANGES.items()}
        x["offsets"] = x.pop("row_offsets"), x.pop("col_offsets")
        x |= {"lam": unit * x["lam"], "mix": trial.suggest_float("mix", 0, 1)}
        loss, last = trial_loss(x, split, terms, last)
        # A failed solve has a NaN loss, which Optuna would not learn to avoid.
        study.tell(trial, float(np.nan_to_num(loss, nan=np.inf)))
        if study.best_value <= target:
            return time.perf_counter() - start, len(study.trials), study.best_value
    return took, len(study.trials), study.best_value


def race(seed):
    split, tables = described_ratings(seed)
    terms = jax.tree_util.Partial(scaled_tables, jax.device_put(tables))
    start = dict.fromkeys(("row", "col"), jaxmc.Hyperparameter(1.0, log=True))
    options = {"offsets": True, "terms": terms, "start": start, "tol": TOL}
    tune = functools.partial(jaxmc.tune, KEY, split[0], validation=split[1], **options)
    took, compiling, tuned = warm_seconds(tune, 1)
    # Within the solver's own tolerance, two losses are the same.
    rival = optuna_seconds(split, terms, tuned.loss * (1 + TOL), PATIENCE * took, seed)
    row = {"seed": seed, "fits": len(tuned.history.loss), "seconds": took}
    row |= {"compile": compiling, "Optuna / ours": rival[0] / took}
    return row | {"its trials": rival[1], "% above": 100 * (rival[2] / tuned.loss - 1)}


def leading_components(block):
    basis = jax.random.normal(KEY, (block.shape[1], COMPONENTS))
    for _ in range(3):
        basis = jax.numpy.linalg.qr(block.rmatmul(block.matmul(basis)))[0]
    return block.matmul(basis)


PATTERNS = {
    "none": lambda obs: None,
    "both sides": lambda obs: jaxmc.features.pattern(obs, SCALE, SCALE),
    "rows only": lambda obs: jaxmc.features.pattern(obs, SCALE, None),
    "leading components": lambda obs: jaxmc.Features(
        *map(leading_components, jaxmc.features.pattern(obs, SCALE, SCALE))
    ),
}


def large_solve(path, pattern, dtype):
    """The weighted problem of benchmark_scale. Making the features is timed too."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    obs = jaxmc.observe_entries(*benchmark_scale.read_ratings(path))
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), 1.0)
    options = {"weights": weights, "tol": TOL, "max_rank": LARGE_MAX_RANK}

    def solve():
        lam, features = benchmark_scale.LAMBDAS[1.0], PATTERNS[pattern](obs)
        return jaxmc.solve_penalized(obs, lam, features=features, **options)

    took, compiling, sol = cold_seconds(solve)
    row = {"pattern": pattern, "dtype": dtype, "seconds": took, "compile": compiling}
    row["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row |= {"steps": int(sol.steps), "rank": int(sol.rank)}
    return row | {"converged": bool(sol.converged)}


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with threadpool_limits(1, "blas"):
        publish("benchmark_six_hyperparameters", [race(seed) for seed in range(3)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.npz")
        in_new_process(benchmark_scale.write_ratings, path, 10)
        rows = [in_new_process(large_solve, path, x, "float32") for x in PATTERNS]
        for pattern in ("none", "both sides"):
            rows.append(in_new_process(large_solve, path, pattern, "float64"))
    publish("benchmark_pattern_scale", rows)
