"""Wide tables of low rank: the factor model, and the default call's noise level."""

import numpy as np
import pytest
import scipy.stats
from sklearn.decomposition import FactorAnalysis

import jaxmc
from jaxmc._components import variational
from jaxmc._components.variational import FactorModel, refit
from jaxmc._methods.gaussian import factors
from jaxmc._methods.gaussian import training as table_training
from jaxmc._methods.gaussian.shared_unit import shares_unit
from jaxmc._tables.table import Hints, read_table


def planted(seed=0, shape=(200, 100), rank=4, share=0.4, sd=0.1):
    """The signal, the signal with noise, and that with holes."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    full = signal + sd * rng.normal(size=shape)
    return signal, full, np.where(rng.random(shape) < share, full, np.nan)


@pytest.fixture
def refuses_other_models(monkeypatch):
    def select(*_):
        raise LookupError("the other models were tried")

    monkeypatch.setattr(table_training, "select", select)


@pytest.mark.parametrize("seed", range(4))
def test_the_default_call_finds_a_planted_table(seed, refuses_other_models):
    signal, full, table = planted(seed)
    model, holes = jaxmc.fit(table), np.isnan(table)
    report = model.report
    assert not report.scaled and report.hyperparameters == {"factors": 4}
    assert report.noise == pytest.approx(0.1, rel=0.05) and report.components == 4
    # Least squares with known loadings, and with known scores, add these variances.
    best = 0.1 * np.sqrt(4 / (40 - 5) + 5 / (80 - 6))
    assert np.std((model.transform(table) - signal)[holes]) < 1.1 * best
    assert report.held_out_rmse == pytest.approx(np.hypot(0.1, best), rel=0.06)
    low, high = model.transform_interval(table)
    assert np.mean(((low < full) & (full < high))[holes]) == pytest.approx(
        0.9, abs=0.025
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_noise_is_in_the_unit_of_the_data_under_every_call(seed):
    table = 7 * planted(seed)[2]
    i, j = np.nonzero(~np.isnan(table))
    fixed = {"lam": 3.0, "mix": 0.0, "offsets": False, "folds": 2}
    for model in (
        jaxmc.fit(table, scale=True),
        jaxmc.fit(table, method="weighted", scale=True, **fixed),
        jaxmc.fit(table, method="weighted", scale=False, **fixed),
        jaxmc.fit_entries(i, j, table[i, j], **fixed),
    ):
        assert model.report.noise == pytest.approx(0.7, rel=0.05)


@pytest.mark.parametrize("units", [np.geomspace(0.2, 5, 100), np.r_[8, np.ones(99)]])
def test_columns_in_other_units_are_still_scaled(units):
    report = jaxmc.fit(planted()[2] * units).report
    assert report.scaled and report.noise == pytest.approx(0.1, rel=0.05)
    assert f"{report.noise:.4g} in the median column's unit" in str(report)


def test_a_scarce_column_in_another_unit_is_scaled():
    entries = read_table(planted()[2], Hints()).entries
    assert shares_unit(entries, 0)
    table = np.column_stack([entries.to_matrix(), np.r_[5e3, np.full(199, np.nan)]])
    assert not shares_unit(read_table(table, Hints()).entries, 0)


def test_a_column_that_is_constant_still_gets_some_noise():
    table = planted()[2]
    table[:, 0] *= 0
    assert factors.first_factors(table, np.random.default_rng(0)).noise.min() > 0


@pytest.mark.parametrize("seed", range(12))
def test_a_table_without_noise_is_recovered(seed, refuses_other_models):
    signal, _, table = planted(seed, shape=(120, 50), rank=3, sd=0, share=0.6)
    table[5:7] = signal[5:7]
    table[5, 1:] = table[6, 3:] = np.nan  # too few cells to determine these rows
    model = jaxmc.fit(table)
    assert model.report.rank == model.report.components == 3
    assert model.report.noise < 1e-5
    np.testing.assert_allclose(model.transform(table)[7:], signal[7:], atol=1e-6)


@pytest.mark.parametrize("kind", ["copy", "neighbours", "clusters"])
def test_further_structure_goes_to_the_other_models(kind, refuses_other_models):
    signal, full, table = planted(shape=(400, 50), share=0.5, sd=0.3)
    assert jaxmc.fit(table).report.shares == {"factors": 1}
    noise = full - signal
    if kind == "copy":
        full[:, 1] = full[:, 0]
    elif kind == "neighbours":
        full += np.roll(noise, 1, axis=1)
    else:
        full = signal[np.arange(400) % 5] + noise
    with pytest.raises(LookupError, match="other models"):
        jaxmc.fit(np.where(np.isnan(table), np.nan, full))


def test_a_column_that_loses_all_its_noise_goes_to_them_too(refuses_other_models):
    table = planted(shape=(120, 50), rank=3, share=0.6)[2]
    with pytest.raises(LookupError, match="other models"):
        jaxmc.fit(np.sign(table))


def test_holes_have_the_gaussian_conditional_distribution():
    rng = np.random.default_rng(0)
    model = FactorModel(rng.normal(size=6), rng.normal(size=(6, 2)), rng.random(6))
    row, covariance = rng.normal(size=6), covariance_of(model)
    row[:2] = np.nan
    slopes = np.linalg.solve(covariance[2:, 2:], covariance[2:, :2]).T
    means, variances = factors.moments(model, row[None])[:, 0, :2]
    np.testing.assert_allclose(
        means, model.means[:2] + slopes @ (row - model.means)[2:]
    )
    expected = covariance[:2, :2] - slopes @ covariance[2:, :2]
    np.testing.assert_allclose(variances, expected.diagonal())


def covariance_of(model):
    return model.loadings @ model.loadings.T + np.diag(model.noise)


def far_start(width, rank):
    loadings = np.random.default_rng(1).normal(size=(width, rank))
    return FactorModel(np.zeros(width), loadings, np.ones(width))


def test_a_refit_to_many_whole_rows_is_the_maximum_of_the_likelihood(monkeypatch):
    monkeypatch.setattr(variational, "_REFIT_TOL", 1e-6)
    levels = np.geomspace(0.1, 1, 20)
    table = planted(shape=(3000, 20), rank=2, sd=levels)[1] + np.arange(20) / 10
    model, is_settled = refit(far_start(20, 2), table)
    expected = FactorAnalysis(2, tol=1e-4, svd_method="lapack").fit(table)
    assert is_settled
    np.testing.assert_allclose(model.means, table.mean(0), atol=1e-6)
    np.testing.assert_allclose(model.noise, expected.noise_variance_, rtol=0.01)
    np.testing.assert_allclose(
        covariance_of(model), expected.get_covariance(), atol=0.01
    )


@pytest.mark.parametrize("shape", [(90, 30), (20, 80)])
def test_a_row_with_repeats_counts_as_that_many_copies(shape):
    table = planted(shape=shape, rank=2, share=0.7)[2]
    start, repeats = far_start(shape[1], 2), np.arange(shape[0]) % 3 + 1
    model, _ = refit(start, table, repeats)
    copied, _ = refit(start, np.repeat(table, repeats, axis=0))
    np.testing.assert_allclose(model.means, copied.means, atol=1e-7)
    np.testing.assert_allclose(covariance_of(model), covariance_of(copied), atol=1e-7)
    assert np.abs(model.means - refit(start, table)[0].means).max() > 0.01


def test_draws_are_as_wide_as_the_errors(refuses_other_models):
    _, full, table = planted(shape=(100, 50), share=0.5)
    draws = np.array(jaxmc.impute(table, draws=19, seed=0))
    ranks = scipy.stats.rankdata([full, *draws], axis=0)[0][np.isnan(table)]
    assert np.isin(ranks, [1, 20]).mean() == pytest.approx(0.1, abs=0.03)


def test_a_factor_model_survives_a_file(tmp_path):
    table = planted(shape=(100, 50), share=0.5)[2]
    (model := jaxmc.fit(table)).save(tmp_path / "m")
    other = jaxmc.load(tmp_path / "m")
    assert other.report == model.report and "factors 4" in str(other)
    np.testing.assert_allclose(other.transform(table[:5]), model.transform(table)[:5])
