"""Ordered sides: calendars, new times, and holes that lie in runs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmc
from jaxmc._cli import main
from jaxmc._methods import gaps
from jaxmc._numerics.backend import in_numpy
from jaxmc._tables.entries import number_entries
from jaxmc._tables.ids import as_ids
from jaxmc._tables.seasons import find_seasons
from jaxmc._tables.timelines import find_timeline
from jaxmc._terms import blocks

MONTHS = pd.date_range("2020-01-01", periods=36, freq="MS")
KEPT = np.delete(np.arange(36), [5, 12, 13])
DAYS = pd.date_range("2021-03-10", periods=36)
CALENDARS = {
    "month starts": MONTHS,
    "month ends": MONTHS + pd.offsets.MonthEnd(0),
    "business month ends": MONTHS + pd.offsets.BMonthEnd(0),
    "periods": MONTHS.to_period(),
    "quarters": pd.period_range("2001Q1", periods=36, freq="Q").astype(str),
    "Q1 2001": pd.period_range("2001Q1", periods=36, freq="Q").strftime("Q%q %Y"),
    "20011": pd.period_range("2001Q1", periods=36, freq="Q").strftime("%Y%q"),
    "years": pd.date_range("1990-01-01", periods=36, freq="YS"),
    "half months": pd.date_range("2020-01-01", periods=36, freq="SMS"),
    "business days": pd.bdate_range("2020-01-01", periods=36),
    "days with a change of the clocks": DAYS.tz_localize("Europe/Paris"),
    "dates": DAYS.date,
    "old dates": np.arange("1659-01-01", "1659-02-06", dtype="datetime64[D]"),
    "20210310": DAYS.strftime("%Y%m%d").astype(int),
    "10.03.2021": DAYS.strftime("%d.%m.%Y"),
    "202001": MONTHS.strftime("%Y%m").astype(int),
    "2020-01": MONTHS.strftime("%Y-%m"),
    "Jan 2020": MONTHS.strftime("%b %Y"),
    "weeks": pd.date_range("2019-09-02", periods=36, freq="7D").strftime("%G%V"),
    "durations": pd.timedelta_range(0, periods=36, freq="15min"),
    "tenths": np.arange(36) / 10,
    "numbers as text": (5 * np.arange(36)).astype(str),
}


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


def waves(size=36, width=6, noise=0.02):
    rng, time = np.random.default_rng(0), np.arange(size)
    truth = np.c_[np.sin(time / 5), np.cos(time / 8)] @ rng.normal(size=(2, width))
    return truth, truth + noise * rng.normal(size=truth.shape)


def walks(seed, size, width, noise=0.1):
    """Series with a common part, and each with a slow drift of its own."""
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(size, 2)).cumsum(0) @ rng.normal(1, 0.3, (2, width))
    own = 0.5 * rng.normal(size=(size, width)).cumsum(0)
    return 50 + common + own + noise * rng.normal(size=own.shape)


def entries_of(table):
    rows, cols = np.nonzero(~np.isnan(table))
    return rows, cols, table[rows, cols]


@pytest.mark.parametrize("name", CALENDARS)
def test_skipped_times_keep_their_places(name):
    ids = as_ids("ids", pd.Index(CALENDARS[name])[KEPT])
    assert_array_equal(find_timeline(ids).places(ids), KEPT)


def test_only_times_and_years_can_be_shuffled():
    order = np.random.default_rng(0).permutation(36)
    for ids in (MONTHS[order], pd.Index(1980 + order)):
        assert_array_equal(find_timeline(ids).places(ids), order)
    # As after sort_values, in a long table, and with names.
    for ids in (order, np.repeat(MONTHS[:18], 2), [f"week {k}" for k in order]):
        assert_array_equal(
            find_timeline(pd.Index(ids)).places(pd.Index(ids)), range(36)
        )


def test_the_grid_is_at_most_ten_times_the_lines():
    ids = pd.Index([*range(20), 10**12])
    assert 100 < find_timeline(ids).places(ids)[-1] < 210


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, side", [("month starts", "rows"), ("202001", "columns")]
)
def test_skipped_months_are_estimated_from_their_neighbours(name, side, tmp_path):
    (truth, data), ids = waves(), pd.Index(CALENDARS[name])
    rows, cols, values = entries_of(data[KEPT])
    way = 1 if side == "rows" else -1
    model = jaxmc.fit_entries(*(ids[KEPT][rows], cols)[::way], values, ordered=side)
    model.save(tmp_path / "model")
    pairs = (ids[[5, 12, 13]].repeat(6), np.tile(range(6), 3))[::way]
    found = jaxmc.load(tmp_path / "model").predict(*pairs)
    assert rmse(found, truth[[5, 12, 13]].ravel()) < 0.05
    assert set(model.predict_status(*pairs)) == {"filled"}


@pytest.mark.slow
def test_the_command_reads_times_as_the_library_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, data = waves()
    long = pd.DataFrame(data, MONTHS.strftime("%Y-%m")).stack()
    long = long.rename_axis(["month", "site"]).rename("value").reset_index()
    is_kept = np.isin(np.arange(36), KEPT).repeat(6)
    long[is_kept].to_csv("long.csv", index=False)
    long[~is_kept][["month", "site"]].to_csv("pairs.csv", index=False)
    flags = "--entries month,site,value --ordered rows --predict pairs.csv -o out.csv"
    assert main(f"complete long.csv {flags}".split()) == 0
    assert rmse(pd.read_csv("out.csv").prediction, truth.ravel()[~is_kept]) < 0.05


@pytest.mark.slow
def test_a_shuffled_table_is_filled_as_the_sorted_one():
    truth, data = waves()
    data[[8, 20, 21]] = np.nan
    order = np.random.default_rng(0).permutation(KEPT)
    filled = jaxmc.complete(pd.DataFrame(data, MONTHS).iloc[order], ordered="rows")
    assert filled.index.equals(MONTHS[order])
    assert rmse(filled.loc[MONTHS[[8, 20, 21]]], truth[[8, 20, 21]]) < 0.05


@pytest.mark.slow
def test_times_after_the_last_get_a_forecast_that_grows_less_sure():
    (truth, data), hours = waves(90), pd.date_range("2024-01-01", periods=90, freq="h")
    data[[20, 40, 41]] = np.nan
    model = jaxmc.fit(pd.DataFrame(data, hours)[:80], ordered="rows")
    found = model.predict(hours[80], range(6))
    assert rmse(found, truth[80]) < rmse(truth[79], truth[80])
    assert_allclose(model.predict(hours[[80, 85]], 0)[0], found[0])
    assert_allclose(model.predict(str(hours[9]), 0), model.predict(hours[9], 0))
    low, high = model.predict_interval(hours[[80, 83, 89]], 0)
    assert (np.diff(high - low) > 0).all()
    with pytest.warns(RuntimeWarning, match="not in the data"):
        model.predict("noon", 0)


def test_distances_are_harmonic_means_within_a_line():
    seen = np.array([0, 0, 1]), np.array([1, 5, 3])
    wanted = np.array([0, 0, 0, 0, 1, 2]), np.array([0, 2, 3, 9, 3, 3])
    assert_allclose(gaps.distances(seen, wanted), [2, 1.5, 2, 8, 1, 1])


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5])
@pytest.mark.parametrize("shape", [(12, 5), (40, 30), (500, 4)])
def test_scattered_holes_lie_in_no_runs(shape, share):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        is_hole = rng.random(shape) < share * rng.uniform(0.2, 1.8, shape[1])
        table = np.where(is_hole, np.nan, walks(seed, *shape))
        ids = pd.RangeIndex(shape[0]), pd.RangeIndex(shape[1])
        assert gaps.find_runs(number_entries(*entries_of(table), ids)) is None


@pytest.mark.parametrize("axis", [0, 1])
def test_each_fold_hides_runs_like_the_holes(axis):
    table = walks(0, 30, 20)
    table[-12:, 3] = np.nan
    table = table.T if axis else table
    ids = pd.RangeIndex(len(table)), pd.RangeIndex(table.shape[1])
    entries = number_entries(*entries_of(table), ids)
    runs = gaps.find_runs(entries)
    labels = runs.deal(entries, 5, np.random.default_rng(0))
    folds = entries._replace(values=labels).to_matrix()
    folds = np.delete(folds.T if axis else folds, 3, 1)
    assert runs.axis == axis and set(folds[-1]) == set(range(5))
    assert (folds[-12:] == folds[-1]).all() and (folds[-13] != folds[-1]).all()


@pytest.mark.slow
def test_intervals_hold_in_a_missing_block_and_widen_along_it():
    covered, rows, cols = [], np.arange(20, 30).repeat(15), np.tile(range(15), 10)
    for seed in range(6):
        table = (truth := walks(seed, 30, 60)).copy()
        table[rows, cols] = np.nan
        model = jaxmc.fit_entries(*entries_of(table))
        low, high = model.predict_interval(rows, cols)
        covered.append((low <= truth[rows, cols]) & (truth[rows, cols] <= high))
        assert (high - low)[-1] > 1.4 * (high - low)[14]
    assert 0.85 < np.mean(covered) < 0.95


@pytest.mark.slow
def test_intervals_hold_in_outages_of_sensors():
    rng, table = np.random.default_rng(0), (truth := walks(0, 480, 10, 1.5)).copy()
    for start, col in zip(rng.integers(450, size=25), range(25), strict=True):
        table[start : start + 24, col % 10] = np.nan
    low, high = jaxmc.fit(table, ordered="rows").transform_interval(table)
    assert 0.85 < np.mean(((low <= truth) & (truth <= high))[np.isnan(table)]) < 0.95


@pytest.mark.slow
def test_a_panel_in_one_unit_is_filled_as_its_transpose_is():
    table = pd.DataFrame(truth := walks(1, 30, 40))
    table.iloc[20:, :4] = np.nan
    model = jaxmc.fit(table)
    assert model.report.method == "weighted" and not model.report.scaled
    filled, turned = model.transform(table), jaxmc.complete(table.T, method="weighted")
    assert rmse(filled, turned.T) < 0.2 * rmse(filled, truth)
    # Independent errors would average out over the block's ten years.
    draws = np.array(jaxmc.impute(table, draws=4))[:, 20:, :4]
    assert draws.mean(1).var(0).mean() > 0.4 * draws.var(0).mean()


def test_independent_rows_or_unlike_units_make_no_panel():
    rng, panel = np.random.default_rng(0), walks(1, 30, 40)
    for table in (rng.permutation(panel), panel * np.geomspace(1, 500, 40)):
        table[20:, :4] = np.nan
        assert jaxmc.fit(table).report.method == "gaussian"


def test_a_block_among_unlike_neighbours_is_no_run():
    table = np.random.default_rng(0).normal(size=(30, 40))
    table[20:, :10] = np.nan
    entries = number_entries(*entries_of(table))
    assert gaps.find_runs(entries) is None and gaps.find_runs(entries, 0)


def test_drawn_noise_is_correlated_along_the_places():
    widening, places = gaps.Widening(1, 0, 1, 1, correlation=0.8), np.array([3, 0, 1])
    noise = widening.noise(places, (20_000, 3), np.random.default_rng(0))
    expected = 0.8 ** np.abs(places - places[:, None])
    assert_allclose(np.cov(noise.T), expected, atol=0.03)


def seasonal(size, seasons, noise=0.3, width=4, seed=0):
    """Each season has a rough pattern of its own, on top of a random walk."""
    rng = np.random.default_rng(seed)
    truth = 0.05 * rng.normal(size=(size, width)).cumsum(0)
    for k, season in enumerate(seasons):
        truth += 0.5**k * rng.normal(size=(season, width))[np.arange(size) % season]
    return truth, truth + noise * rng.normal(size=truth.shape)


@pytest.mark.parametrize(
    "size, seasons, frequency",
    [
        (400, (), None),
        (400, (13,), None),
        (1500, (20, 140), None),
        (700, (24, 168), "h"),
        (60, (12,), "MS"),
        (100, (5,), "B"),
        (300, (9,), "D"),
    ],
)
def test_seasons_are_found_from_the_dates_or_the_values(size, seasons, frequency):
    data = seasonal(size, seasons)[1]
    data[np.random.default_rng(0).random(data.shape) < 0.3] = np.nan
    ids = pd.RangeIndex(size)
    entries = number_entries(*entries_of(data), (ids, None))
    ids = (
        pd.date_range("2020-01-01", periods=size, freq=frequency) if frequency else ids
    )
    assert find_seasons(entries, 0, np.arange(size), find_timeline(ids)) == seasons


@pytest.mark.parametrize("size", [7, 8])
def test_the_periodic_waves_are_stationary_and_their_products_adjoint(size):
    with in_numpy():
        block = blocks.waves(size, 2.0, 1.5, 1.0, np.array([[3.5, 1.0, 2.0]]))
        matrix, transposed = block.matmul(np.eye(size)), block.rmatmul(np.eye(size))
    covariance = matrix @ matrix.T
    assert_allclose(matrix.T, transposed, atol=1e-12)
    assert_allclose(covariance, np.roll(covariance, (1, 1), (0, 1)), atol=1e-12)
    assert_allclose(covariance.diagonal(), 1.5**2)


@pytest.mark.slow
def test_a_season_fills_outages_and_forecasts(tmp_path):
    truth, data = seasonal(252, (12,), noise=0.5)
    table = data[:240].copy()
    table[100:120] = table[170:185] = np.nan
    model = jaxmc.fit(table, ordered="rows")
    model.save(tmp_path / "model", rows=True)
    model, is_hole = jaxmc.load(tmp_path / "model"), np.isnan(table)
    assert "row_season_12" in model.report.hyperparameters
    assert rmse(model.transform(table)[is_hole], truth[:240][is_hole]) < 0.35
    assert rmse(model.predict(range(240, 252), 0), truth[240:, 0]) < 0.45
    low, high = model.predict_interval([400, 241], 0)
    assert (high - low)[0] > (high - low)[1]
    plain = jaxmc.complete(table, ordered="rows", season=None)
    assert rmse(plain[is_hole], truth[:240][is_hole]) > 0.7


@pytest.mark.parametrize(
    "options, message",
    [
        ({"season": 12}, "season needs ordered"),
        ({"ordered": "rows", "season": 1}, "numbers of steps"),
        ({"ordered": "rows", "season": "daily"}, "numbers of steps"),
        ({"ordered": "rows", "season": (2, 3, 4, 5)}, "up to 3"),
        ({"ordered": "rows", "season": 365}, "longer than the series"),
    ],
)
def test_a_season_that_cannot_be_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmc.fit(waves()[1], **options)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_column_of_times_orders_the_rows_as_an_index_does(as_text, tmp_path):
    table = pd.DataFrame(waves()[1], MONTHS.rename("month")).add_prefix("x").iloc[KEPT]
    table.iloc[[3, 11, 20]] = np.nan
    table = table.sample(frac=1, random_state=0)
    frame = table.reset_index()
    frame = frame.astype({"month": str}) if as_text else frame
    model = jaxmc.fit(frame, ordered="rows")
    wanted = jaxmc.complete(table, ordered="rows")
    assert_allclose(model.transform(frame).iloc[:, 1:], wanted)
    assert_allclose(
        model.predict(np.arange(33), "x0"),
        waves()[0][KEPT][np.argsort(np.argsort(table.index)), 0],
        atol=0.1,
    )
    model.save(tmp_path / "model", rows=True)
    loaded = jaxmc.load(tmp_path / "model")
    assert_allclose(loaded.transform(frame).iloc[:, 1:], wanted, atol=0.01)
    cells = np.arange(33), "x0"
    assert_allclose(loaded.predict_interval(*cells), model.predict_interval(*cells))


def test_a_season_is_found_to_the_step_in_sparse_noisy_series():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        values = np.sin(np.arange(1500) * np.pi / 50)[:, None] ** 9
        values = values + 0.3 * rng.normal(size=(1500, 30))
        i, j = np.nonzero(rng.random(values.shape) < 0.15)
        entries = number_entries(i, j, values[i, j], (pd.RangeIndex(1500), None))
        timeline = find_timeline(entries.row_ids)
        assert find_seasons(entries, 0, np.arange(1500), timeline) == (100,)
