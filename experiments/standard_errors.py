"""How often the intervals of `standard_error` hold the noiseless value."""

import jax
import numpy as np
from output import publish

import jaxmc

SHAPE, RANK, SHARE, NOISE, SEEDS, ROWS = (200, 150), 4, 0.35, 0.5, 20, 200
# The sampling's exponent, the spread of the lines' log noise, and a missing corner.
DESIGNS = {
    "even": (0.0, 0.0, False),
    "uneven sampling": (0.5, 0.0, False),
    "uneven sampling and noise": (0.5, 0.4, False),
    "the same, with a corner missing": (0.5, 0.4, True),
}


@jax.jit
def of_forms(obs, sol, forms):
    return jax.vmap(lambda form: jaxmc.standard_error(obs, sol, form=form))(forms)


def trial(seed, exponent, spread, has_corner):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(SHAPE[0], RANK)) @ rng.normal(size=(RANK, SHAPE[1]))
    chances = np.outer(*(np.arange(1, n + 1) ** -exponent for n in SHAPE))
    levels = np.outer(*(np.exp(spread * rng.normal(size=n)) for n in SHAPE))
    mask = rng.random(SHAPE) < SHARE * chances / chances.mean()
    mask[100:, 75:] &= not has_corner
    obs = jaxmc.observe(truth + NOISE * levels * rng.normal(size=SHAPE), mask)
    sol = jaxmc.debias(obs, jaxmc.solve_penalized(obs, 6.0, tol=1e-3))
    errors = np.asarray(sol.to_dense()) - truth
    of_cells = jaxmc.standard_error(obs, sol, *np.indices(SHAPE))
    rows = rng.permutation(SHAPE[0])[:ROWS]
    forms = np.eye(SHAPE[0])[rows, :, None] * np.full(SHAPE[1], 1 / SHAPE[1])
    of_means = of_forms(obs, sol, forms)
    theory = NOISE**2 * RANK * (sum(SHAPE) - RANK) / SHARE
    return {
        "right rank": sol.rank == RANK,
        "cells": np.mean(np.abs(errors) < 1.96 * of_cells),
        "row means": np.mean(np.abs(errors[rows].mean(1)) < 1.96 * of_means),
        "squared error / even theory": np.sum(errors**2) / theory,
    }


def summary(name):
    trials = [trial(seed, *DESIGNS[name]) for seed in range(SEEDS)]
    return {"design": name} | {k: np.mean([x[k] for x in trials]) for k in trials[0]}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    publish("standard_errors", map(summary, DESIGNS))
