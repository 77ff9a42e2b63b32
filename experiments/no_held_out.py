"""λ by SURE, by GCV and by held-out cells, against the best λ for the true matrix."""

import instances
import jax
import numpy as np
from output import publish

import jaxmc

SHAPE, SEEDS = (200, 100), 3
# The rank, the noise, the sampling's exponent, and the draws for each cell.
SETTINGS = (4, 0.1, 0, 0.51), (4, 0.5, 0, 0.51), (2, 1.0, 0, 0.3), (4, 0.3, 0.8, 1.0)


def trial(seed, rank, noise, exponent, rate):
    truth, noisy = instances.noisy_counts(seed, SHAPE, rank, noise, exponent, rate)
    obs, key = jaxmc.observe(noisy), jax.random.key(seed)
    mix = 1.0 if exponent else 0.0
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), mix)
    options = {"mix": mix, "max_rank": 60}
    tuned = {
        "SURE": jaxmc.tune(key, obs, criterion="sure", sigma=noise, **options),
        "GCV": jaxmc.tune(key, obs, criterion="gcv", **options),
        "held-out": jaxmc.tune(key, obs, **options),
    }
    lams = tuned["SURE"].lam * np.geomspace(1.5, 0.4, 16)
    path = jaxmc.lambda_path(obs, lams, weights=weights, max_rank=60, tol=1e-5)
    best = np.linalg.norm(path.to_dense() - truth, axis=(1, 2))[path.converged].min()

    def solve(obs):
        return jaxmc.solve_penalized(
            obs, tuned["GCV"].lam, weights=weights, max_rank=60
        )

    errors = {
        name: np.linalg.norm(x.solution.to_dense() - truth) / best
        for name, x in tuned.items()
    }
    return errors | {"noise": float(jaxmc.estimate_risk(key, solve, obs).noise) / noise}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    rows = []
    for setting in SETTINGS:
        trials = [trial(seed, *setting) for seed in range(SEEDS)]
        rows.append(
            dict(zip(("rank", "sigma", "exponent", "rate"), setting, strict=True))
        )
        for name in trials[0]:
            ratios = np.array([found[name] for found in trials])
            rows[-1][f"{name}, worst"] = ratios[np.abs(ratios - 1).argmax()]
    publish("no_held_out", rows)
