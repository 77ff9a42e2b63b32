"""Fits with the pattern, tables of features and an order, on planted matrices."""

import numpy as np
import pandas as pd
import pytest
from cases import slow
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxmc
from jaxmc._cli import main
from jaxmc._methods.convex import training
from jaxmc._methods.pattern_evidence import pattern_helps
from jaxmc._tables.entries import number_entries
from jaxmc._tables.timelines import in_order


def rmse(estimates, truth):
    return np.sqrt(np.mean((np.asarray(estimates) - truth) ** 2))


def reloaded(model, folder):
    model.save(folder / "model.jaxmc", rows=True)
    loaded = jaxmc.load(folder / "model.jaxmc")
    assert loaded.report == model.report
    return loaded


def from_factors(model):
    rows, cols, row_offsets, col_offsets, scales = map(np.asarray, model.factors)
    return rows @ cols.T + col_offsets + np.outer(row_offsets, scales)


def ratings(seed, selection):
    """Rows pick the columns that they like, the more so the larger ``selection`` is."""
    rng, shape = np.random.default_rng(seed), (1500, 36)
    tastes, traits = (rng.choice([-1.0, 1.0], (n, 2)) for n in shape)
    truth = tastes @ traits.T / 2
    seen = rng.random(shape) < 0.3 * expit(selection * truth)
    seen[np.arange(1500), (truth * (selection > 0) + rng.random(shape)).argmax(1)] = (
        True
    )
    i, j = np.nonzero(seen)
    return truth, seen, (i, j, truth[i, j] + rng.normal(size=len(i)))


@pytest.mark.parametrize("seed", range(8))
def test_the_pattern_is_used_only_where_it_tells(seed):
    assert pattern_helps(number_entries(*ratings(seed, 2.0)[2]), seed)
    assert not pattern_helps(number_entries(*ratings(seed, 0.0)[2]), seed)


def test_ratings_gain_from_the_pattern(tmp_path):
    truth, seen, entries = ratings(0, 2.0)
    model, cells = jaxmc.fit_entries(*entries), np.nonzero(~seen)
    weighted = jaxmc.fit_entries(*entries, method="weighted")
    assert (model.report.method, weighted.report.method) == ("pattern", "weighted")
    assert model.report.converged
    estimates = model.predict(*cells)
    assert rmse(estimates, truth[cells]) < 0.95 * rmse(
        weighted.predict(*cells), truth[cells]
    )
    columns = model.factors.columns.index.get_indexer(cells[1])
    assert_allclose(from_factors(model)[cells[0], columns], estimates, atol=1e-9)

    # Under other ids, the rows are solved anew from their entries alone.
    loaded = reloaded(model, tmp_path)
    twins = loaded.with_rows((entries[0] + 5000, *entries[1:]))
    assert rmse(twins.predict(cells[0] + 5000, cells[1]), estimates) < 0.01
    lists = twins.top_k([7, 5007], 5, by="choice")
    assert lists.column[:5].tolist() == lists.column[5:].tolist()
    assert not seen[7, lists.column[:5]].any()
    best = model.top_k(np.arange(1500), 3, by="choice")
    assert truth[best.row, best.column].mean() > 0.6


@pytest.mark.parametrize("name", ["lam", "mix", "max_rank"])
def test_a_given_option_leaves_the_pattern_and_its_gain(name):
    truth, seen, entries = ratings(0, 2.0)
    free, cells = jaxmc.fit_entries(*entries), np.nonzero(~seen)
    value = 36 if name == "max_rank" else getattr(free.report, name)
    given = jaxmc.fit_entries(*entries, **{name: value})
    assert (given.report.method, given.report.scaled) == ("pattern", False)
    assert given.report.hyperparameters.keys() == {"row_pattern", "col_pattern"}
    assert name == "max_rank" or getattr(given.report, name) == value
    # Without the pattern, the error is over 5% higher.
    errors = [rmse(x.predict(*cells), truth[cells]) for x in (given, free)]
    assert errors[0] < 1.02 * errors[1]


@pytest.mark.parametrize("loss", ["squared", slow("huber")])
def test_the_replicates_of_impute_keep_the_tuned_scales(loss, monkeypatch):
    _, seen, (i, j, values) = ratings(0, 2.0)
    table, searches, select = np.full(seen.shape, np.nan), [], training.select_fit
    table[i, j] = 100 * values

    def recorded(*arguments):
        searches.append((found := select(*arguments))[0])
        return found

    monkeypatch.setattr(training, "select_fit", recorded)
    jaxmc.impute(table[:300], 1, method="pattern", scale=False, loss=loss, folds=2)
    first, replicate = searches
    assert len(first.history.loss) > 1 == len(replicate.history.loss)
    for name, value in first.params.items():
        assert_allclose(replicate.params[name], value, rtol=1e-6, err_msg=name)


def test_clicks_are_ranked_without_values():
    truth, _, (i, j, _) = ratings(0, 2.0)
    best = jaxmc.fit_entries(i, j, None).top_k(np.arange(1500), 3)
    assert truth[best.row, best.column].mean() > 0.5


@pytest.fixture(scope="module")
def described():
    """Every other row has features and no observation."""
    rng = np.random.default_rng(0)
    age, job = rng.normal(size=120), rng.integers(0, 3, 120)
    truth = np.c_[age, np.eye(3)[job]] @ rng.normal(size=(4, 12))
    users = pd.DataFrame(
        {"age": 40 + 10 * age, "job": np.array(["cook", "nurse", "pilot"])[job]},
        pd.Index([f"u{k}" for k in range(120)], name="user"),
    )
    users.loc["u0", "age"] = users.loc["u2", "job"] = np.nan
    i, j = np.nonzero(
        (rng.random(truth.shape) < 0.7) & (np.arange(120) % 2 == 0)[:, None]
    )
    values = truth[i, j] + 0.3 * rng.normal(size=len(i))
    entries = users.index[i], np.array(list("abcdefghijkl"))[j], values
    model = jaxmc.fit_entries(*entries, row_features=users[::-1], method="weighted")
    pairs = np.repeat(users.index[1::2], 12), np.tile(list("abcdefghijkl"), 60)
    return model, users, entries, pairs, truth[1::2].ravel()


def test_rows_without_observations_are_estimated_from_their_features(described):
    model, _, entries, pairs, truth = described
    means = pd.Series(entries[2]).groupby(entries[1]).mean()[pairs[1]]
    assert rmse(model.predict(*pairs, min_count=0), truth) < 0.25 * rmse(means, truth)
    assert set(model.predict_status(*pairs)) == {"filled"}
    noisy = truth + 0.3 * np.random.default_rng(1).normal(size=len(truth))
    low, high = model.predict_interval(*pairs)
    assert 0.85 < np.mean((low < noisy) & (noisy < high)) < 0.97


def test_new_rows_are_estimated_from_their_features(described, tmp_path):
    model, users, entries, pairs, _ = described
    loaded, renamed = reloaded(model, tmp_path), users.rename(lambda x: f"new {x}")
    grown = loaded.with_rows(("new " + entries[0], *entries[1:]), row_features=renamed)
    # The estimates are of order one, and some cancel to nearly zero.
    errors = grown.predict("new " + pairs[0], pairs[1]) - model.predict(*pairs)
    assert abs(errors).max() < 1e-9
    twins = grown.predict("new " + entries[0], entries[1])
    assert rmse(twins, model.predict(*entries[:2])) < 0.01
    with pytest.warns(RuntimeWarning, match="have no features"):
        loaded.with_rows((["stranger"], ["a"], [1.0]))


def test_the_command_line_gives_the_same_estimates(described, tmp_path, monkeypatch):
    model, users, entries, pairs, _ = described
    monkeypatch.chdir(tmp_path)
    names = "user", "film", "stars"
    pd.DataFrame(dict(zip(names, entries, strict=True))).to_csv("in.csv", index=False)
    pd.DataFrame({"user": pairs[0], "film": pairs[1]}).to_csv("pairs.csv", index=False)
    users[::-1].to_csv("users.csv", sep=";")
    for flags in (
        "in.csv --entries user,film,stars --row-features users.csv --method weighted "
        "--save model.jaxmc",
        "--model model.jaxmc --entries user,film",
    ):
        assert main(f"complete {flags} --predict pairs.csv -o out.csv".split()) == 0
        found = pd.read_csv("out.csv").prediction
        assert_allclose(found, model.predict(*pairs), atol=1e-3)


@pytest.mark.slow
def test_an_order_fills_whole_stretches(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(120)
    truth = np.c_[np.sin(time / 9), np.cos(time / 14)] @ rng.normal(size=(2, 12))
    table = truth + 0.2 * rng.normal(size=truth.shape)
    table[rng.random(table.shape) < 0.3] = np.nan
    gaps = (time % 40 >= 20) & (time % 40 < 26)
    table[gaps] = np.nan
    model = jaxmc.fit(table, ordered="rows")
    filled = reloaded(model, tmp_path).transform(table)
    lines = pd.DataFrame(table).interpolate(limit_direction="both").to_numpy()
    assert rmse(filled[gaps], truth[gaps]) < 0.7 * rmse(lines[gaps], truth[gaps])
    assert rmse(filled[gaps], from_factors(model)[gaps]) < 0.01
    assert set(model.transform_status(table)[gaps].ravel()) == {"filled"}


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([2004, 2000, 2001], [2000, 2001, 2002, 2003, 2004]),
        (["10", "9", "2"], ["2", "9", "10"]),
        (["2024-10-01", "2024-01-31", "2023-12-01"], None),
        (
            pd.to_datetime(["2024-01-04", "2024-01-01", "2024-01-02"]),
            pd.date_range("2024-01-01", "2024-01-04"),
        ),
    ],
)
def test_entries_are_put_in_order(ids, expected):
    entries = in_order(number_entries(ids, [0, 0, 0], [1.0, 2.0, 3.0]), 0)
    assert list(entries.row_ids) == list(sorted(ids) if expected is None else expected)
    found = dict(zip(entries.row_ids[entries.rows], entries.values, strict=True))
    assert found == dict(zip(ids, [1, 2, 3], strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row_features": pd.DataFrame({"x": [1, 2, 3]}, [0, 1, 1])}, "repeated"),
        ({"row_features": np.ones((2, 1))}, "length 2"),
        ({"col_features": pd.DataFrame({"x": [1, 2]}, ["y", "z"])}, "none of"),
        ({"ordered": "columns"}, "numbers or dates"),
        ({"ordered": "time"}, "ordered must be one of"),
        ({"method": "best"}, "method must be one of"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=f"(?i){message}"):
        jaxmc.fit_entries([0, 1, 2], ["a", "b", "a"], [1.0, 2.0, 3.0], **options)
