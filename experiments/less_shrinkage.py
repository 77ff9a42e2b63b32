"""The log penalty against the nuclear norm: under noise, in recovery, on ratings."""

import benchmark_ratings
import jax
import jax.numpy as jnp
import numpy as np
from output import publish

import jaxmc
from jaxmc import sweeps

SHAPE, RANK, SHARE, NOISE, SEEDS = (100, 80), 4, 0.3, 0.5, 10


def planted(seed, decay):
    """Component i has the size i^−decay."""
    rng = np.random.default_rng(seed)
    left, right = (rng.normal(size=(n, RANK)) for n in SHAPE)
    truth = left * np.arange(1, RANK + 1) ** -decay @ right.T
    noisy = truth + NOISE * rng.normal(size=SHAPE)
    return truth, jaxmc.observe(noisy, rng.random(SHAPE) < SHARE)


def under_noise():
    for name, decay in (("equal", 0.0), ("falling", 1.5)):
        errors = {"nuclear": [], "log": [], "mcp": []}
        for seed in range(SEEDS):
            truth, obs = planted(seed, decay)
            for penalty, found in errors.items():
                tuned = jaxmc.tune(jax.random.key(seed), obs, penalty=penalty)
                found.append(np.sqrt(np.mean((tuned.solution.to_dense() - truth) ** 2)))
        ratios = np.divide(errors["log"], errors["nuclear"])
        row = {"components": name} | {k: np.mean(x) for k, x in errors.items()}
        yield row | {"log / nuclear": row["log"] / row["nuclear"], "worst": max(ratios)}


@sweeps.solver
def log(data, rank, weights):
    """Exact completion, at a scale of a tenth of the data's largest singular value."""
    obs = jaxmc.observe(data)
    weighted = weights.row[:, None] * obs.values * weights.col
    penalty = jaxmc.penalties.Log(0.1 * jnp.linalg.norm(weighted, 2))
    options = {"tol": 1e-8, "max_steps": 3000, "max_rank": 20}
    return jaxmc.solve_exact(obs, weights=weights, penalty=penalty, **options)


def in_recovery():
    """On the instances of phase_diagram."""
    options = {"exponents": 0.8, "weights": ["uniform", "empirical"], "trials": 16}
    rates = np.geomspace(0.3, 1.7, 8).round(3)
    trials = sweeps.run(60, 4, rates, method=["certificate", log], **options)
    points = sweeps.transitions(trials)
    points["cells a degree of freedom"] = points.revealed * 60**2 / (4 * 116)
    return points[["method", "weights", "rate", "cells a degree of freedom"]]


def on_ratings():
    for name, (train, values, test), truth in benchmark_ratings.data_sets():
        shape = tuple(np.hstack([train, test]).max(axis=1) + 1)
        obs = jaxmc.observe_entries(*train, values.astype(np.float32), shape)
        row = {"data": name}
        for penalty in ("nuclear", "log"):
            options = {"offsets": True, "solver": "factored", "tol": 1e-3}
            tuned = jaxmc.tune(jax.random.key(0), obs, penalty=penalty, **options)
            errors = tuned.solution.predict(*test) - truth
            row |= {f"{penalty}, held out": tuned.loss}
            row |= {f"{penalty}, test": float(np.sqrt(np.mean(errors**2)))}
        yield row


if __name__ == "__main__":
    publish("less_shrinkage_ratings", on_ratings())
    jax.config.update("jax_enable_x64", True)
    publish("less_shrinkage", under_noise())
    publish("less_shrinkage_recovery", in_recovery())
