"""Tables of every kind, and what users of other libraries report of theirs."""

import dataclasses
import functools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxmc
from jaxmc._methods.convex import selection
from jaxmc._methods.scoring import baseline_estimates
from jaxmc._tables.scaling import find_scaling, wants_scaling
from jaxmc._tables.table import Hints, read_table

read = functools.partial(read_table, hints=Hints(of_all="number"))

pytestmark = pytest.mark.usefixtures("without_x64")

RNG = np.random.default_rng(0)
TRUTH = 10 + RNG.normal(size=(60, 2)) @ RNG.normal(size=(2, 30))
FULL = TRUTH + 0.1 * RNG.normal(size=TRUTH.shape)
HOLES = RNG.random(FULL.shape) < 0.2
TABLE = np.where(HOLES, np.nan, FULL)
FIXED = {"lam": 0.5, "mix": 0.5, "offsets": 2.0, "folds": 2}
complete = functools.partial(jaxmc.complete, **FIXED)
fit = functools.partial(jaxmc.fit, **FIXED)


def test_defaults_reach_the_noise_and_repeat_themselves():
    filled = jaxmc.complete(TABLE)
    assert np.std((filled - TRUTH)[HOLES]) < np.std(FULL - TRUTH)
    assert np.array_equal(filled[~HOLES], FULL[~HOLES])
    assert np.array_equal(filled, jaxmc.complete(TABLE))
    assert not np.array_equal(filled, jaxmc.complete(TABLE, seed=1))


@pytest.mark.parametrize(
    "convert",
    [
        jnp.asarray,
        lambda x: x.astype(np.float32),
        lambda x: np.ma.array(np.nan_to_num(x, nan=np.inf), mask=np.isnan(x)),
        pd.DataFrame,
    ],
)
def test_the_same_kind_comes_back(convert):
    filled = complete(given := convert(TABLE))
    assert type(filled) is type(given)
    assert np.asarray(filled).dtype == np.asarray(given).dtype
    assert np.array_equal(np.asarray(filled)[~HOLES], np.asarray(given)[~HOLES])
    np.testing.assert_allclose(np.asarray(filled), complete(TABLE), atol=1e-3)


def test_a_frame_keeps_its_labels_order_text_and_fractions():
    frame = pd.DataFrame(TABLE, list("ba" * 30), [f"c{k}" for k in range(30, 0, -1)])
    frame["c1"] = frame.c1.round().astype("Int64")
    frame["c2"] = frame.c2.astype(object).mask(frame.c2.isna(), pd.NA)
    frame["c3"] = FULL[:, 27].round().astype(int)
    frame.insert(4, "name", ["007", None, "x", "y"] * 15)
    before = frame.copy()
    with pytest.warns(RuntimeWarning, match="holes of column 'name' are not filled"):
        filled = complete(frame)
    pd.testing.assert_frame_equal(frame, before)
    assert filled.index.equals(frame.index) and filled.columns.equals(frame.columns)
    assert filled[["name", "c3"]].equals(frame[["name", "c3"]])
    assert filled.drop(columns="name").notna().all(axis=None)
    assert (filled.c1[HOLES[:, 29]] % 1 != 0).mean() > 0.8  # the rest are on a bound
    assert fit(frame).report.text_columns == ("name",)
    with pytest.raises(ValueError, match="repeated"):
        fit(frame).predict("a", "c1")


def test_numbers_stored_as_text_are_named_and_never_coerced():
    frame = pd.DataFrame(TABLE).assign(price=["1.5", None, "2.5"] * 20)
    with pytest.warns(RuntimeWarning, match="'price' looks numeric"):
        assert complete(frame).price.equals(frame.price)


def test_each_column_may_have_its_own_unit():
    units = 10.0 ** np.linspace(-20, 20, 30)
    np.testing.assert_allclose(complete(TABLE * units) / units, complete(TABLE), 1e-4)


def test_ratings_and_sparse_matrices_are_not_scaled_and_zeros_are_observed():
    stars = np.clip(TABLE.round() - 10, 0, 4)
    cells = np.nonzero(~HOLES)
    sparse = scipy.sparse.csr_array((stars[cells], cells), stars.shape)
    # Only a dense table has a description of each column.
    own = {"columns": {}, "bounds": None, "reason": ""}
    first, second = (dataclasses.replace(fit(x).report, **own) for x in (sparse, stars))
    assert first == second and not first.scaled
    assert fit(sparse).report.count == np.sum(~HOLES)
    assert np.array_equal(complete(sparse, bounds=None), complete(stars, bounds=None))


def test_few_values_with_unlike_spreads_are_scaled():
    ratings = RNG.integers(0, 17, (60, 30))
    pixels = ratings // np.where(np.arange(30) < 6, 9, 1)
    assert not wants_scaling(read(ratings).entries)
    assert wants_scaling(read(pixels).entries)


def test_nothing_missing_comes_back_unchanged():
    for table in (np.arange(6).reshape(2, 3), pd.DataFrame({"a": [1], "b": ["x"]})):
        assert pd.DataFrame(jaxmc.complete(table)).equals(pd.DataFrame(table))


def test_empty_and_thin_lines_are_named_and_can_stay_empty():
    table = TABLE.copy()
    table[0], table[1, 2:], table[1, :2] = np.nan, np.nan, 10
    report = (model := fit(table)).report
    assert (report.empty_rows, report.thin_rows) == ((0,), (1,))
    with pytest.warns(RuntimeWarning, match="30 cells.*undetermined") as caught:
        np.testing.assert_allclose(complete(table)[0], np.nanmean(table, 0), atol=0.3)
    assert caught[0].filename == __file__
    status = model.transform_status(table, min_count=3)
    assert status[1, :3].tolist() == ["observed", "observed", "undetermined"]
    assert (status[2:] == np.where(HOLES, "filled", "observed")[2:]).all()
    assert (np.isnan(complete(table, min_count=3)) == (status == "undetermined")).all()


def test_an_empty_column_is_filled_only_from_others_in_its_unit():
    table = np.column_stack([TABLE[:, :-2], np.full(60, np.nan), TABLE[:, -1] * 0 + 7])
    with pytest.warns(RuntimeWarning, match="Column 28: .* stays empty"):
        filled = complete(table)
    assert np.isnan(filled[:, -2]).all() and (filled[:, -1] == 7).all()
    assert fit(table).report.empty_columns == (28,)
    with pytest.warns(RuntimeWarning, match="60 cells"):
        assert abs(complete(table[:, :-1], scale=False)[:, -1] - 10).max() < 1


def test_disconnected_blocks_are_flagged():
    apart = (np.arange(60) < 40)[:, None] != (np.arange(30) < 18)
    model = fit(np.where(apart, np.nan, FULL))
    assert model.report.blocks == ((40, 18), (20, 12)) and "disconnected" in str(model)
    assert model.predict_status(0, [0, 29]).tolist() == ["observed", "undetermined"]
    with pytest.warns(RuntimeWarning, match="disconnected"):
        assert abs(model.predict(0, 29)[0] - 10) < 3


def test_bounds_hold_for_fills_and_spare_observed_cells():
    filled = complete(pd.DataFrame(TABLE), bounds={3: (10, None)}).to_numpy()
    assert 10.001 > filled[HOLES[:, 3], 3].min() >= 10 > filled[HOLES[:, 4], 4].min()
    assert np.array_equal(filled[~HOLES], FULL[~HOLES])


def test_a_large_lambda_gives_rank_zero_and_a_cap_says_how_far_off_it_is():
    model = fit(TABLE, lam=1e6)
    assert model.report.rank == 0 and np.isfinite(model.transform(TABLE)).all()
    with pytest.warns(RuntimeWarning) as caught:
        assert not fit(TABLE, max_rank=1).report.converged
    assert "stopped at a gap of" in str(caught[-1].message)


def test_interpolation_is_a_baseline_where_an_axis_is_ordered():
    years = np.cumsum(np.arange(1, 31)) + 1900
    lines = pd.DataFrame(np.outer(FULL[:, 0], years), columns=years.astype(str))
    errors = fit(lines.mask(HOLES), scale=False).report.baselines
    assert "interpolation along rows" in errors and len(errors) == 4
    cells = read(lines.mask(HOLES)).entries
    wanted = read(lines.where(HOLES)).entries
    scaling = find_scaling(cells, False, False)[0]
    found = baseline_estimates(cells, wanted, scaling, True)["interpolation along rows"]
    by_pandas = lines.mask(HOLES).set_axis(years, axis=1)
    by_pandas = by_pandas.interpolate("index", axis=1, limit_direction="both")
    np.testing.assert_allclose(found, by_pandas.to_numpy()[HOLES])
    assert not any("interpolation" in name for name in fit(TABLE).report.baselines)


@pytest.fixture
def fitted_observations(monkeypatch, library):
    """A function that gives the last fit's data, in the core's layout and precision."""
    spy = mock.Mock(wraps=selection.tune_on_folds)
    monkeypatch.setattr(selection, "tune_on_folds", spy)
    return lambda: spy.call_args.args[0]


def soft_impute(table, lam):
    estimate = np.zeros(table.shape)
    for _ in range(200):
        filled = np.where(np.isnan(table), estimate, table)
        u, s, vt = np.linalg.svd(filled, full_matrices=False)
        estimate = u * np.maximum(s - lam, 0) @ vt
    return estimate


@pytest.mark.slow
def test_a_huge_sparse_matrix_is_fitted_but_never_densified(fitted_observations):
    """As an array it would take 80 GB. Its rows and columns in use hold one table."""
    table, (i, j) = TABLE - 10, np.nonzero(~HOLES)
    huge = scipy.sparse.coo_array((table[i, j], (1500 * i, 3000 * j)), (10**5, 10**5))
    model = fit(huge, lam=5.0, mix=0.0, offsets=False, max_rank=4, tol=1e-7)
    obs = fitted_observations()
    assert obs.values.ndim == 1 and obs.values.dtype == np.float64
    assert model.report.shape == huge.shape and model.report.converged
    i, j = np.nonzero(HOLES)
    expected = soft_impute(table, 5.0)[HOLES]
    np.testing.assert_allclose(model.predict(1500 * i, 3000 * j), expected, atol=1e-3)
    huge.resize(10**6, 10**6)
    with pytest.raises(MemoryError, match="predict"):
        jaxmc.complete(huge)


@pytest.mark.slow
def test_many_sparse_entries_are_tuned_and_solved_in_float32(fitted_observations):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(900, 2)) @ rng.normal(size=(2, 300))
    truth += 1000 + rng.normal(size=(900, 1))
    observed = rng.random(truth.shape) < rng.uniform(0.1, 0.28, (900, 1))
    data = truth + 0.3 * rng.normal(size=truth.shape)
    model = jaxmc.fit(np.where(observed, data, np.nan), scale=False)
    obs, report = fitted_observations(), model.report
    assert obs.values.ndim == 1 and obs.values.dtype == np.float32
    left, right, row_offsets, col_offsets, _ = map(np.asarray, model.factors)
    estimate = left @ right.T + row_offsets[:, None] + col_offsets
    assert np.sqrt(np.mean((estimate - truth)[~observed] ** 2)) < 0.15
    error = np.sqrt(np.mean((estimate - data)[~observed] ** 2))
    assert report.held_out_rmse == pytest.approx(error, rel=0.05)

    # The conditions for an optimum at the reported parameters, in float64.
    residual = observed * (data - estimate)
    squares = (
        1 - report.mix + report.mix * n / n.mean() for n in map(observed.sum, (1, 0))
    )
    weights = np.sqrt(np.outer(*squares))
    penalty = report.lam * np.linalg.norm(weights * (left @ right.T), "nuc")
    assert np.linalg.norm(residual / weights, 2) == pytest.approx(report.lam, rel=1e-2)
    assert np.vdot(residual, left @ right.T) == pytest.approx(penalty, rel=1e-3)
    np.testing.assert_allclose(
        residual.sum(1), report.offsets[0] * row_offsets, atol=0.02
    )


@pytest.mark.parametrize(
    "table, cause",
    [
        (pd.DataFrame({"a": [1, np.inf]}, ["x", "y"]), r"\(y, a, inf\)"),
        (np.full((3, 3), np.nan), "no observations"),
        (np.ones(3), "two axes"),
        (pd.DataFrame({"a": ["x"]}), "no numbers"),
    ],
)
def test_faults_are_named(table, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmc.complete(table)
