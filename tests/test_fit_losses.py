"""Fits under other losses and with cell weights, on planted matrices."""

import numpy as np
import pytest
from cases import slow
from numpy.testing import assert_allclose
from scipy.special import expit, xlogy

import jaxmc

SHAPE = 80, 60


def planted(seed=0):
    rng = np.random.default_rng(seed)
    left, right = (rng.normal(size=(n, 2)) for n in SHAPE)
    return rng, left @ right.T / 2**0.5, rng.random(SHAPE) < 0.7


def fitted(data, seen, **options):
    """The model, and its estimates of all cells."""
    table = np.where(seen, data, np.nan)
    model = jaxmc.fit(table, scale=False, method="weighted", folds=4, **options)
    assert model.report.converged
    return model, model.predict(*np.indices(SHAPE).reshape(2, -1)).reshape(SHAPE)


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def assert_rows_come_back(model, data, seen, estimates, folder):
    model.save(folder / "model.jaxmc", rows=True)
    filled = jaxmc.load(folder / "model.jaxmc").transform(np.where(seen, data, np.nan))
    assert rmse((filled - estimates)[~seen]) < 0.01 * estimates.std()


@pytest.mark.slow
def test_huber_withstands_gross_outliers(tmp_path):
    rng, truth, seen = planted()
    clean = truth + 0.3 * rng.normal(size=SHAPE)
    dirty = clean + (rng.random(SHAPE) < 0.05) * rng.choice([-20, 20], SHAPE)
    model, estimates = fitted(dirty, seen, loss="huber")
    best = rmse((fitted(clean, seen)[1] - truth)[~seen])
    assert rmse((estimates - truth)[~seen]) < 1.3 * best
    assert_rows_come_back(model, dirty, seen, estimates, tmp_path)


def binomial_deviance(data, p):
    p = np.clip(p, 1e-3, 1 - 1e-3)
    return -2 * np.mean(xlogy(data, p) + xlogy(1 - data, 1 - p))


def poisson_deviance(data, rate):
    rate = np.maximum(rate, 1e-2)
    return 2 * np.mean(xlogy(data, data / rate) - data + rate)


@pytest.mark.parametrize("loss", [slow("logistic"), "poisson"])
def test_the_matching_loss_has_the_lower_deviance(loss, tmp_path):
    rng, truth, seen = planted()
    data, deviance, high = {
        "logistic": (
            1.0 * (rng.random(SHAPE) < expit(3 * truth)),
            binomial_deviance,
            1,
        ),
        "poisson": (rng.poisson(np.exp(truth + 0.5)), poisson_deviance, np.inf),
    }[loss]
    model, estimates = fitted(data, seen, loss=loss)
    assert estimates.min() > 0 and estimates.max() < high
    squares = fitted(data, seen)[1]
    assert deviance(data[~seen], estimates[~seen]) < deviance(
        data[~seen], squares[~seen]
    )
    assert_rows_come_back(model, data, seen, estimates, tmp_path)
    low, high = model.predict_interval(*np.nonzero(~seen))
    assert 0.85 < np.mean((low <= data[~seen]) & (data[~seen] <= high)) < 0.96


def test_true_propensities_lower_the_error_over_all_cells(tmp_path):
    rng, truth, _ = planted()
    data = truth + rng.normal(size=SHAPE)
    chance = 0.15 + 0.8 * expit(2 * data)
    seen = rng.random(SHAPE) < chance
    model, weighted = fitted(data, seen, cell_weights=1 / chance)
    plain = fitted(data, seen)[1]
    assert rmse(weighted - truth) < 0.9 * rmse(plain - truth)
    assert abs(np.mean(weighted - truth)) < abs(np.mean(plain - truth)) / 2
    assert_rows_come_back(model, data, seen, weighted, tmp_path)
    assert_allclose(
        fitted(data, seen, cell_weights=50 / chance)[1], weighted, atol=1e-3
    )
    estimated = fitted(data, seen, cell_weights="propensity")[1]
    assert rmse(estimated - truth) < 0.96 * rmse(plain - truth)


def test_estimated_propensities_undo_sampling_by_the_signal_as_the_true_ones_do():
    """The noise plays no part in this sampling, so the pattern shows all of it."""
    rng, truth, _ = planted()
    data = truth + rng.normal(size=SHAPE)
    chance = 0.05 + 0.9 * expit(3 * truth)
    seen = rng.random(SHAPE) < chance
    plain, estimated, true = (
        fitted(data, seen, cell_weights=weights)[1] - truth
        for weights in (None, "propensity", 1 / chance)
    )
    assert rmse(estimated) < min(0.9 * rmse(plain), 1.02 * rmse(true))
    assert abs(estimated.mean()) < abs(plain.mean()) / 2


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 2, 3], {"cell_weights": [1, -1, 1]}, "negative"),
        ([1, 2, 3], {"cell_weights": [1, 1]}, "3 values, but 2 cell weights"),
        ([1, 2, 3], {"cell_weights": "inverse"}, "propensity"),
        ([0, 1, 2], {"loss": "logistic"}, "between 0 and 1"),
        ([0, -1, 2], {"loss": "poisson"}, "not negative"),
        ([0, 1, 1], {"loss": "logistic", "scale": True}, "Leave scale out"),
        ([0, 1, 1], {"loss": "hinge"}, "loss must be one of"),
    ],
)
def test_bad_input_is_named(values, options, message):
    with pytest.raises(ValueError, match=message):
        jaxmc.fit_entries([0, 1, 2], ["a", "b", "a"], values, **options)
