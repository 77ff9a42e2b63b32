"""What the right loss and cell weights gain on planted matrices, 400 x 60 of rank 3."""

import warnings

import numpy as np
from output import publish
from scipy.special import expit, xlogy

import jaxmc

SHAPE, RANK, SEEDS = (400, 60), 3, 3


def estimates(data, seen, **options):
    table = np.where(seen, data, np.nan)
    model = jaxmc.fit(table, scale=False, method="weighted", **options)
    return model.predict(*np.indices(SHAPE).reshape(2, -1)).reshape(SHAPE)


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def deviance(loss, data, mean):
    """Estimates are kept just inside the loss's range, which squares can leave."""
    if loss == "poisson":
        mean = np.maximum(mean, 1e-2)
        return 2 * np.mean(xlogy(data, data / mean) - data + mean)
    mean = np.clip(mean, 1e-3, 1 - 1e-3)
    return -2 * np.mean(xlogy(data, mean) + xlogy(1 - data, 1 - mean))


def comparisons(rng):
    """The data, the fit, and its error over that of the default fit."""
    left, right = (rng.normal(size=(n, RANK)) for n in SHAPE)
    truth, seen = left @ right.T / RANK**0.5, rng.random(SHAPE) < 0.5
    clean = truth + 0.3 * rng.normal(size=SHAPE)
    dirty = clean + (rng.random(SHAPE) < 0.05) * rng.choice([-20, 20], SHAPE)
    best = rmse((estimates(clean, seen) - truth)[~seen])
    for loss in ("squared", "huber"):
        error = rmse((estimates(dirty, seen, loss=loss) - truth)[~seen])
        yield "5% outliers, against clean data", loss, error / best
    few = seen & (np.arange(SHAPE[1]) < SHAPE[1] // 2)
    fits = estimates(dirty, few, loss="huber"), estimates(clean, few)
    robust, best = (rmse((x - truth)[~few & few.any(axis=0)]) for x in fits)
    yield "the same, with half the columns", "huber", robust / best
    for name, loss, data in (
        ("binary", "logistic", 1.0 * (rng.random(SHAPE) < expit(3 * truth))),
        ("counts", "poisson", rng.poisson(np.exp(truth + 0.5))),
    ):
        fits = (estimates(data, seen, loss=x)[~seen] for x in (loss, "squared"))
        matching, squares = (deviance(loss, data[~seen], x) for x in fits)
        yield name, loss, matching / squares
    noisy = truth + rng.normal(size=SHAPE)
    for name, cause in (("selected on value", noisy), ("selected on signal", truth)):
        chance = 0.1 + 0.7 * expit(2 * cause)
        seen = rng.random(SHAPE) < chance
        plain = rmse(estimates(noisy, seen) - truth)
        for kind, weights in (("true", 1 / chance), ("estimated", "propensity")):
            error = rmse(estimates(noisy, seen, cell_weights=weights) - truth)
            yield name, f"{kind} propensities", error / plain


def main():
    warnings.filterwarnings("ignore", ".*undetermined")
    ratios = {}
    for seed in range(SEEDS):
        for *key, ratio in comparisons(np.random.default_rng(seed)):
            ratios.setdefault(tuple(key), []).append(ratio)
    rows = [
        {"data": data, "fit": fit, "ratio": np.mean(x), "worst": max(x)}
        for (data, fit), x in ratios.items()
    ]
    publish("benchmark_losses", rows)
