"""`fit` by the Gaussian method: its accuracy, its intervals, and when it is chosen."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import jaxmc
from jaxmc._methods.choosing import choose
from jaxmc._methods.gaussian import folds
from jaxmc._methods.options import FitOptions
from jaxmc._tables.table import Hints, read_table

read = functools.partial(read_table, hints=Hints(of_all="number"))

pytestmark = pytest.mark.filterwarnings("ignore:.*(Early stopping|undetermined)")


def planted(seed, shape, rank, noise, missing):
    rng = np.random.default_rng(seed)
    full = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    full += noise * rng.normal(size=shape)
    return full, np.where(rng.random(shape) < missing, np.nan, full)


def error(filled, full, table):
    return np.sqrt(np.mean(((filled - full) / full.std(0))[np.isnan(table)] ** 2))


def coverage(model, full, table, level=0.9):
    low, high = model.transform_interval(table, level)
    return np.mean(((low <= full) & (full <= high))[np.isnan(table)])


def by_peer(imputer, table):
    centre, scale = np.nanmean(table, 0), np.nanstd(table, axis=0)
    return centre + scale * imputer().fit_transform((table - centre) / scale)


@pytest.mark.parametrize("name", ["wine", "diabetes"])
def test_real_tables_are_filled_better_than_by_the_peers_and_are_covered(name):
    full, found = getattr(datasets, f"load_{name}")().data, []
    for seed in range(5):
        hidden = np.random.default_rng(seed).random(full.shape) < 0.2
        model = jaxmc.fit(table := np.where(hidden, np.nan, full))
        peers = (by_peer(x, table) for x in (KNNImputer, IterativeImputer))
        errors = [error(x, full, table) for x in (model.transform(table), *peers)]
        found.append(
            [coverage(model, full, table), model.report.held_out_rmse, *errors]
        )
    covered, forecast, ours, *peers = np.mean(found, axis=0)
    assert ours < min(peers) and 0.88 <= covered <= 0.92
    unit = 1 if model.report.scaled else full.std()
    assert forecast / unit == pytest.approx(ours, rel=0.1)


@pytest.mark.parametrize("mask", ["by other columns", "blocks"])
def test_holes_that_are_not_by_chance_are_filled_and_covered(mask):
    found = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        full = rng.permutation(datasets.load_wine().data, axis=1)
        table = full.copy()
        if mask == "blocks":
            table[30:70, :5], table[100:140, 5:9] = np.nan, np.nan
        else:
            chances = np.where(full > np.median(full, 0), 0.6, 0.05)[:, [0, 1] * 4]
            table[:, 5:][rng.random(chances.shape) < chances] = np.nan
        model = jaxmc.fit(table)
        fills = model.transform(table), by_peer(IterativeImputer, table)
        found.append(
            [coverage(model, full, table), *(error(x, full, table) for x in fills)]
        )
    covered, ours, peer = np.mean(found, axis=0)
    assert ours <= peer and 0.86 <= covered <= 0.95


def test_the_baselines_face_the_same_long_gaps_as_the_fit():
    rng, years = np.random.default_rng(0), np.arange(2000, 2030)
    waves = np.array([np.sin(years / 3), np.cos(years / 3)])
    full = rng.normal(size=(100, 2)) @ waves + 0.02 * rng.normal(size=(100, 30))
    table = pd.DataFrame(full, columns=years, copy=True)
    table.iloc[::3, 5:25] = np.nan
    by_pandas = (table.interpolate(axis=1) - full).to_numpy()[table.isna()]
    found = jaxmc.fit(table, scale=False).report.baselines["interpolation along rows"]
    assert found == pytest.approx(by_pandas.std(), rel=0.3)


def test_a_curve_is_followed_and_the_report_says_how():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 400)
    full = np.c_[x, x**2, np.sin(2 * x)] + 0.05 * rng.normal(size=(400, 3))
    table = full.copy()
    table[::4, 1], table[1::4, 2] = np.nan, np.nan
    report = (model := jaxmc.fit(table)).report
    assert error(model.transform(table), full, table) < 0.2
    assert report.candidates["mixture"] < report.candidates["gaussian"] / 2
    assert report.shares["mixture"] > 0.9 and sum(
        report.shares.values()
    ) == pytest.approx(1)
    assert report.method == "gaussian" and np.isnan(report.gap) and report.converged
    assert "by weighted alone" in str(report) and "certified" not in str(report)


def test_intervals_follow_each_cells_own_uncertainty():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    noise = np.where(x > 0, 1, 0.1)
    full = np.c_[x, x + noise * rng.normal(size=1500), rng.normal(size=1500)]
    table = full.copy()
    table[::3, 1] = np.nan
    low, high = jaxmc.fit(table).transform_interval(table)
    covered, widths = ((low <= full) & (full <= high))[::3, 1], (high - low)[::3, 1]
    noisy, quiet = x[::3] > 0.5, x[::3] < -0.5
    assert np.median(widths[noisy]) > 3 * np.median(widths[quiet])
    assert covered[noisy].mean() > 0.8 and covered[quiet].mean() > 0.8


@pytest.mark.parametrize(
    "shape, rank, missing",
    [((24, 5), 2, 0.2), ((12, 8), 1, 0.3), ((200, 10), 3, 0.4), ((60, 40), 5, 0.6)],
)
@pytest.mark.parametrize("seed", range(2))
def test_an_exact_rank_comes_back_wherever_it_is_determined(shape, rank, missing, seed):
    full, table = planted(seed, shape, rank, 0, missing)
    units = 10.0 ** np.linspace(-3, 3, shape[1]) if seed else 1
    full, table = (full + seed) * units, (table + seed) * units
    model = jaxmc.fit(table)
    errors = np.abs(model.transform(table) - full) / full.std(0)
    assert errors[np.sum(~np.isnan(table), 1) >= rank].max() < 1e-3
    assert model.report.rank == rank == model.factors.rows.shape[1]


def test_a_total_among_noisy_columns_is_exact_where_it_alone_is_missing():
    full, _ = planted(0, (150, 7), 2, 1, 0)
    full[:, 0] = full[:, 1:4].sum(1)
    table = np.where(np.random.default_rng(1).random(full.shape) < 0.2, np.nan, full)
    errors = np.abs(jaxmc.complete(table) - full)[:, :4]
    assert errors[np.isnan(table[:, :4]).sum(1) == 1].max() < 1e-3


@pytest.mark.parametrize("extra", ["a copy", "indicators"])
def test_a_relation_that_determines_no_hole_changes_little(extra):
    full, rng = datasets.load_wine().data, np.random.default_rng(0)
    table = np.where(rng.random(full.shape) < 0.15, np.nan, full)
    added = table[:, 0] if extra == "a copy" else np.eye(2)[rng.integers(2, size=178)]
    found = jaxmc.complete(np.c_[table, added])[:, :13]
    assert error(found, full, table) < 1.05 * error(jaxmc.complete(table), full, table)


@pytest.mark.parametrize("row", [[0, 0, 0], [7, 7, 7], [1, 2, 3]])
@pytest.mark.parametrize("count", [3, 30])
def test_a_table_in_which_nothing_varies(row, count):
    table = np.tile(np.array(row, float), (count, 1))
    table[1, 1] = np.nan
    assert jaxmc.complete(table)[1, 1] == pytest.approx(row[1], abs=1e-3)


@pytest.mark.parametrize("count", ["the first five", 1, 2, 3, 5])
def test_a_thin_column_of_a_panel_follows_the_others(count):
    found = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        full = np.linspace(25, 65, 30)[:, None] + rng.normal(size=(30, 6))
        table = full.copy()
        table[
            np.s_[5:] if isinstance(count, str) else rng.permutation(30)[count:], 0
        ] = np.nan
        model = jaxmc.fit(table)
        filled = model.transform(table)
        assert not model.report.scaled and abs(filled[-1, 0] - 65) < 2.5
        squares = (filled - full)[np.isnan(table)] ** 2
        found.append([squares.mean() ** 0.5, coverage(model, full, table)])
    rmse, covered = np.mean(found, axis=0)
    assert rmse < 1.3 and covered > 0.85


def test_a_column_in_its_own_unit_is_extrapolated_from_its_early_rows():
    rng = np.random.default_rng(0)
    full = np.linspace(25, 65, 90)[:, None] + 0.3 * rng.normal(size=(90, 4))
    table = (full := full * [1000, 1, 1, 0.01]).copy()
    table[30:, 0] = np.nan
    model = jaxmc.fit(table)
    assert model.report.scaled and abs(model.predict(89, 0)[0] - 65_000) < 1500
    widths = np.diff(model.predict_interval([30, 89], 0), axis=0)[0]
    assert widths[1] > 1.2 * widths[0]


def test_the_model_agrees_with_its_factors_its_new_rows_and_its_file(tmp_path):
    full, table = planted(0, (120, 6), 2, 0.5, 0.2)
    table = pd.DataFrame(np.exp(table / 3) * 10.0 ** np.arange(6))
    model, pairs = jaxmc.fit(table[:80]), np.indices((120, 6)).reshape(2, -1)
    model = model.with_rows(table[70:])
    model.save(tmp_path / "m", rows=True)
    loaded, holes = jaxmc.load(tmp_path / "m"), table.isna().to_numpy().ravel()
    assert loaded.report == model.report
    rows, columns, row_offsets, column_offsets, scales = loaded.factors
    whole = rows @ columns.T + column_offsets + np.outer(row_offsets, scales)
    assert_allclose(whole.to_numpy().ravel(), model.predict(*pairs))
    at_once = [loaded.transform(table), *loaded.transform_interval(table)]
    by_pair = [model.predict(*pairs), *model.predict_interval(*pairs)]
    assert_allclose(np.reshape(at_once, (3, -1))[:, holes], np.array(by_pair)[:, holes])


def test_the_report_has_only_figures_that_apply_and_says_why_it_chose():
    full, table = planted(0, (60, 30), 2, 0.5, 0.2)
    report = jaxmc.fit(table).report
    assert (report.lam, report.mix, report.offsets, report.rank) == (None,) * 4
    assert "rank" not in str(report) and "a table of up to 400" in str(report)
    convex = jaxmc.fit(table, tol=1e-4).report
    assert convex.method == "weighted" and convex.gap <= 1e-4
    assert convex.reason.startswith("tol was given") and not convex.candidates
    assert convex.held_out_rmse == pytest.approx(report.candidates["weighted"], rel=0.1)


def test_a_long_table_is_tuned_on_a_sample_that_has_its_thin_columns(monkeypatch):
    monkeypatch.setattr(folds, "_MAX_ROWS", 300)
    monkeypatch.setattr(folds, "_WORK_OF_ALL_FOLDS", 1000)
    full, table = planted(0, (5000, 6), 2, 0.1, 0.1)
    table[40:, 0] = np.nan
    assert (
        np.isin(
            np.flatnonzero(~np.isnan(table[:, 0])),
            folds.sample_rows(table, np.random.default_rng(0)),
        ).mean()
        > 0.5
    )
    is_told = np.isnan(table).sum(1) <= 2
    assert error(jaxmc.complete(table)[is_told], full[is_told], table[is_told]) < 0.4


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("scale", [True, False])
def test_the_size_of_the_unit_changes_nothing(unit, scale):
    _, table = planted(0, (40, 5), 2, 0.3, 0.2)
    expected = jaxmc.complete(table, scale=scale)
    assert_allclose(
        jaxmc.complete(table * unit, scale=scale) / unit, expected, atol=1e-6
    )


def test_a_column_that_is_constant_up_to_rounding_is_constant():
    _, table = planted(0, (30, 6), 2, 0.3, 0.2)
    table[:, -1] = np.where(np.arange(30) % 3, 0.3, 0.1 + 0.2)
    for scale in (True, False):
        model = jaxmc.fit(table, scale=scale)
        one, other = (model.transform([[1, *[None] * 4, x]]) for x in (0.3, 0.31))
        assert np.array_equal(one[0, :-1], other[0, :-1])


def choice(table, **options):
    found = choose(read(table), FitOptions(**options))
    return found.method == "gaussian", found.scale


def test_the_choice_of_method():
    _, table = planted(0, (60, 30), 2, 0.3, 0.2)
    assert choice(table)[0] and choice(table, folds=3, scale=True, bounds=(0, 1))[0]
    for options in (
        *({name: 1} for name in ("lam", "mix", "max_rank", "tol", "offsets")),
        *(
            {"tol": 1e-4},
            {"method": "weighted"},
            {"loss": "huber"},
            {"ordered": "rows"},
        ),
    ):
        assert not choice(table, **options)[0]
    assert not choice(planted(0, (20, 500), 2, 0.3, 0.2)[1])[0]
    assert not choice(planted(0, (200, 100), 2, 0.3, 0.9)[1])[0]
    with pytest.raises(ValueError, match="does not take lam"):
        jaxmc.fit(table, method="gaussian", lam=1)
    with pytest.raises(ValueError, match="up to 1,000 columns"):
        jaxmc.fit(np.ones((2, 1001)), method="gaussian")


@pytest.mark.parametrize("shape", [(20, 2000), (200, 60)])
def test_columns_are_scaled_only_if_their_units_differ(shape):
    _, table = planted(0, shape, 3, 0.3, 0.3)
    units = 10 ** np.random.default_rng(0).uniform(-1.2, 1.2, shape[1])
    assert not choice(table)[1] and choice(table * units)[1]
    assert not choice(table, lam=1)[1] and choice(table * units, lam=1)[1]


def test_entries_can_take_the_method_by_name():
    _, table = planted(0, (40, 5), 2, 0.3, 0.2)
    i, j = np.nonzero(~np.isnan(table))
    model = jaxmc.fit_entries(i, j, table[i, j], method="gaussian")
    holes = np.nonzero(np.isnan(table))
    assert_allclose(
        model.predict(*holes), jaxmc.complete(table, scale=False)[holes], atol=0.3
    )
