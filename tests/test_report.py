"""The noise level, the components, and what the report and the warnings own up to."""

import dataclasses
import functools
import pickle
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import jaxmc
from jaxmc._components import principal as components
from jaxmc._components import search as noise
from jaxmc._components import variational
from jaxmc._tables.extremes import trusted, warn_of_extremes
from jaxmc._tables.ranges import as_bounds
from jaxmc._tables.scaling import find_scaling
from jaxmc._tables.table import Hints, read_table

read = functools.partial(read_table, hints=Hints(of_all="number"))


def planted(shape, rank, share, sd, exponent=0.0, seed=0):
    """The signal, and the table. A line's chance falls as a power of its place."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    chances = np.outer(*(np.arange(1.0, n + 1) ** -exponent for n in shape))
    for _ in range(20):
        chances = np.minimum(chances * share / chances.mean(), 1)
    noisy = signal + sd * rng.normal(size=shape)
    return signal, np.where(rng.random(shape) < chances, noisy, np.nan)


def signal_of(table, weights=None, scaled=False):
    entries = read(table).entries._replace(weights=weights)
    entries = trusted(entries, False)
    scaling = find_scaling(entries, scaled, True)[0]
    return components.lazy_signal(entries, scaling, scaled, "squared").get()


def messages(function, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **options)
    assert all(x.filename == __file__ for x in caught)
    return [str(x.message) for x in caught]


TRUTH, TABLE = planted((60, 12), 2, 0.8, 0.3)
FRAME = pd.DataFrame(TABLE, [f"r{k}" for k in range(60)], list("abcdefghijkl"))


@pytest.fixture(scope="module")
def model():
    return jaxmc.fit(FRAME.assign(name=FRAME.index), scale=False)


@pytest.mark.parametrize(
    ("shape", "rank", "share", "sd", "exponent"),
    [
        *(((200, 100), 4, 0.4, sd, 0) for sd in (0.01, 0.1, 1)),
        ((200, 100), 4, 0.15, 0.1, 0),
        ((200, 100), 4, 0.2, 0.3, 1),
        ((200, 100), 0, 0.4, 1, 0),
        ((100, 200), 10, 0.5, 0.3, 0),
        ((300, 500), 3, 0.06, 0.5, 0.5),
        ((500, 300), 3, 0.06, 0.5, 0.5),
        ((60, 40), 2, 0.6, 0.3, 0),
        ((20, 500), 3, 0.7, 0.3, 0),
        ((1000, 6), 2, 0.8, 0.3, 0),
        ((1000, 9), 4, 0.8, 0.3, 0),
        ((1000, 6), 0, 0.8, 0.3, 0),
    ],
)
def test_planted_noise_and_rank_are_found(shape, rank, share, sd, exponent):
    for seed in range(3):
        levels = np.linspace(-5, 50, shape[1])
        table = planted(shape, rank, share, sd, exponent, seed)[1] + levels
        found = signal_of(table)
        assert found.noise == pytest.approx(sd, rel=0.05)
        assert found.scores.shape[1] == rank and not found.is_cut
        units = np.geomspace(0.01, 100, shape[1])
        found = signal_of(table * units, scaled=True)
        assert np.nanmedian(found.column_noise / units) == pytest.approx(sd, rel=0.07)
        assert found.scores.shape[1] == rank


def test_a_weak_component_is_found_beside_strong_ones():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        table = rng.normal(size=(200, 3)) * [1, 0.1, 0.01] @ rng.normal(size=(3, 100))
        table += 0.01 * rng.normal(size=table.shape)
        found = signal_of(np.where(rng.random(table.shape) < 0.4, table, np.nan))
        assert found.scores.shape[1] == 3
        assert found.noise == pytest.approx(0.01, rel=0.05)


def test_scaled_columns_each_have_their_own_noise_level():
    signal, table = planted((1000, 20), 2, 0.9, 1)
    levels = np.geomspace(0.2, 2, 20)
    found = signal_of(signal + (table - signal) * levels, scaled=True)
    np.testing.assert_allclose(found.column_noise, levels, rtol=0.12)
    assert found.scores.shape[1] == 2


def test_neither_the_unit_nor_the_chunks_change_the_result(monkeypatch):
    expected = signal_of(TABLE)
    monkeypatch.setattr(variational, "_CHUNK", 1)
    for unit in (1e-200, 1e200):
        found = signal_of(TABLE * unit)
        assert found.noise / unit == pytest.approx(expected.noise)
        np.testing.assert_allclose(found.scores / unit, expected.scores, atol=1e-6)


def test_weights_are_inverse_variances():
    signal, table = planted((100, 50), 2, 1, 0.1)
    sd = np.random.default_rng(1).choice([1, 10], table.shape)
    found = signal_of(signal + (table - signal) * sd, (weights := sd.ravel() ** -2.0))
    assert found.noise == pytest.approx(0.1 / weights.mean() ** 0.5, rel=0.05)
    assert found.scores.shape[1] == 2


def test_without_holes_the_components_are_the_principal_ones():
    table = planted((300, 10), 3, 1, 0.1)[1] + np.arange(10)
    found = jaxmc.fit(table, scale=False).components()
    u, values, vt = np.linalg.svd(table - table.mean(0), full_matrices=False)
    signs = np.sign(np.sum(found.loadings.to_numpy() * vt[:3].T, axis=0))
    np.testing.assert_allclose(found.loadings * signs, vt[:3].T, atol=2e-3)
    np.testing.assert_allclose(found.scores * signs, (u * values)[:, :3], atol=0.03)
    np.testing.assert_allclose(found.variances, values[:3] ** 2 / 300, rtol=0.01)
    np.testing.assert_allclose(
        found.shares, values[:3] ** 2 / sum(values**2), rtol=0.01
    )
    np.testing.assert_allclose(found.means, table.mean(0), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*undetermined")
def test_components_are_labelled_orthogonal_and_give_the_signal():
    units = 10.0 ** np.arange(12)
    frame = (FRAME * units).assign(constant=7.0, empty=np.nan)
    frame = frame.reindex(["nobody", *frame.index])
    found = jaxmc.fit(frame).components()
    assert found.scores.index.equals(frame.index)
    assert found.loadings.index.equals(frame.columns)
    scores, loadings = found.scores.drop("nobody"), found.loadings.drop("empty")
    np.testing.assert_allclose(loadings.T @ loadings, np.eye(len(scores.T)), atol=1e-9)
    np.testing.assert_allclose(
        scores.T @ scores / 60, np.diag(found.variances), 0, 1e-9
    )
    signal = found.scores @ found.loadings.T * found.scales + found.means
    assert signal.loc["nobody"].isna().all() and signal["empty"].isna().all()
    assert (signal.constant[1:] == 7).all()
    assert np.std(signal.iloc[1:, :12].to_numpy() / units - TRUTH) < 0.22


def test_every_method_gives_the_same_noise(model, library):
    i, j = np.nonzero(~np.isnan(TABLE))
    values, fixed = TABLE[i, j], {"lam": 1.0, "mix": 0.0, "offsets": False, "folds": 2}
    report = jaxmc.fit_entries(i, j, values, **fixed).report
    values[:] = 0  # the caller's array is not the model's
    assert report.noise == pytest.approx(model.report.noise)
    assert report.noise == pytest.approx(0.3, rel=0.05) and report.components == 2


def test_the_noise_costs_nothing_until_it_is_wanted_and_is_then_kept(monkeypatch):
    monkeypatch.setattr(components, "separate", spy := mock.Mock(wraps=noise.separate))
    model = jaxmc.fit(TABLE, scale=True)
    model.transform(TABLE)
    assert not spy.called
    assert f"{model.report.noise:.4g} in the median column's unit, with 2" in str(model)
    assert model.report.noise == pytest.approx(model.components().noise.median())
    assert model.components().scores.shape == (60, 2) and spy.call_count == 1


def test_a_summary_gives_a_bound_where_the_search_is_long(monkeypatch):
    monkeypatch.setattr(noise, "_QUICK_COMPONENTS", 4)
    monkeypatch.setattr(noise, "_QUICK_WORK", 1)
    report = jaxmc.fit(planted((100, 14), 6, 1, 0.1)[1], scale=False).report
    assert "with 4 or more components" in str(report)
    assert report.components == 6 and "with 6 components" in str(report)
    monkeypatch.setattr(noise, "_MAX_COMPONENTS", 3)
    assert signal_of(planted((100, 14), 6, 1, 0.1)[1]).is_cut


def test_noise_and_components_survive_a_file_a_pickle_and_new_rows(model, tmp_path):
    model.with_rows(FRAME[:2].set_axis(["x", "r9"]), replace=True).save(
        tmp_path / "m", rows=True
    )
    for other in (jaxmc.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert other.report == model.report and str(other) == str(model)
        pairs = zip(other.components(), model.components(), strict=True)
        assert all(a.equals(b) for a, b in pairs)


def test_the_summary_marks_a_noise_level_that_is_not_to_be_trusted(model):
    rng = np.random.default_rng(0)
    unequal = rng.normal(size=(200, 3)) * [1, 3, 9]
    assert "(doubtful" in str(jaxmc.fit(unequal, scale=False))
    errs_less = dataclasses.replace(model.report, held_out_rmse=0.2)
    assert "(too high" in str(errs_less)
    assert "(doubtful" not in str(model) and "(too high" not in str(model)


def test_an_undefined_noise_level_says_why(tmp_path):
    old = jaxmc.load(Path(__file__).parent / "stored/model2/model.jaxmc")
    jaxmc.fit([[1, 2], [2, 5], [4, np.nan]]).save(tmp_path / "m")
    for model, reason in ((old, "saved without"), (jaxmc.load(tmp_path / "m"), "few")):
        assert np.isnan(model.report.noise) and model.report.components is None
        assert reason in str(model)
        with pytest.raises(ValueError, match=reason):
            model.components()
    assert "poisson loss" in components.lazy_signal(None, None, False, "poisson").get()


def test_the_summary_names_what_was_assumed(model):
    assert model.report.assumed == ("bounds",) and model.report.bounds is None
    assert "scaling" not in str(model) and "label: name" in str(model)
    stars = jaxmc.fit((3 + FRAME).round().clip(1, 5)).report
    assert stars.assumed == ("scale", "bounds") and stars.bounds == (1, 5)
    assert "number from 1 to 5, in steps of 1: a" in str(
        stars
    ) and "one unit  (assumed" in str(stars)
    bounds = {"a": (0, None), "c": (None, -0.5)}
    bounded = jaxmc.fit(FRAME, bounds=bounds)
    assert "different units  (assumed" in str(bounded)
    assert bounded.report.bounds == bounds and "at most -0.5: c" in str(bounded)
    fills = bounded.transform(FRAME)[FRAME.isna()]
    assert fills.b.min() < 0 <= fills.a.min() < 0.01 and -0.51 < fills.c.max() <= -0.5


def test_counts_are_not_clipped_as_ratings_are():
    parts = np.random.default_rng(0).integers(1, 4, (40, 5))
    model = jaxmc.fit(np.c_[parts.sum(1), parts])
    assert model.transform([[None, 2, 10, 4, 5, 1]])[0, 0] == pytest.approx(22, abs=0.1)
    assert "number at least 0, in steps of 1: 0" in str(model)
    rng = np.random.default_rng(0)
    for table, expected in (
        (rng.poisson(2, (60, 40)), (0, None)),
        (rng.poisson(2, (1000, 6)), (0, None)),
        (rng.choice(5, (200, 20), p=[0.3, 0.3, 0.2, 0.17, 0.03]) + 1, (1, 5)),
        (rng.random((60, 40)) < 0.005, (0, 1)),
    ):
        found = read(table.astype(float))
        assert as_bounds(found.domain, found.entries.col_ids) == expected


@pytest.mark.slow
def test_a_wild_cell_is_named_and_the_robust_loss_withstands_it():
    signal, table = planted((60, 12), 2, 0.8, 0.3)
    table[3, 5] = 1000
    (found,) = messages(jaxmc.complete, table)
    assert "(3, 5, 1000)" in found and 'loss="huber"' in found
    model = jaxmc.fit(table, loss="huber", lam=1.0, mix=0.0, offsets=1.0, folds=2)
    errors = (model.transform(table) - signal)[np.isnan(table)]
    assert errors.std() < 0.5 and model.factors.scales.max() < 3
    assert "undefined: the huber loss" in str(model)


@pytest.mark.parametrize("name", ["wine", "breast_cancer", "digits", "diabetes", None])
def test_skewed_tables_have_no_wild_cell(name):
    table = np.random.default_rng(0).lognormal(0, 2, (200, 50))
    table = getattr(datasets, f"load_{name}")().data if name else table
    for part in (table, table[:40], table[-100:]):
        for scaled in (False, True):
            found = messages(warn_of_extremes, read(part).entries, scaled, "squared")
            assert not [x for x in found if "far from all" in x]


def test_a_marker_is_named_once_and_not_as_a_wild_cell():
    table = TABLE.copy()
    table[:3, 0] = 512
    (found,) = messages(jaxmc.impute, table, draws=2, lam=50.0, mix=0.0, offsets=1.0)
    assert "512 occurs 3 times" in found


def test_ratings_that_are_all_equal_bring_a_warning_but_clicks_do_not():
    i, j = np.nonzero(~np.isnan(TABLE))
    (found,) = messages(jaxmc.fit_entries, i, j, np.ones(len(i)))
    assert "Every value is 1" in found and 'by="choice"' in found
    assert not messages(jaxmc.fit_entries, i, j, None)


def test_a_wide_table_in_one_unit_is_filled_as_if_that_were_said():
    signal, table = planted((20, 2000), 3, 0.7, 0.3)
    model = jaxmc.fit(table, folds=2)
    assert not model.report.scaled
    assert (model.transform(table) - signal)[np.isnan(table)].std() < 0.3


def test_a_changed_byte_is_refused_in_one_line_or_changes_nothing(tmp_path):
    """Each byte of the first and last members and of the directory's two ends."""
    path = tmp_path / "m.jaxmc"
    whole = (Path(__file__).parent / "stored/1.jaxmc").read_bytes()
    directory = whole.index(b"PK\x01\x02")

    def contents(data):
        path.write_bytes(data)
        model = jaxmc.load(path)
        return vars(model.report), pickle.dumps(model)

    expected, refused = contents(whole), 0
    ranges = range(200), range(directory - 20, directory + 110), range(-190, 0)
    for k in (k for part in ranges for k in part):
        for mask in (0x01, 0x0C):
            data = bytearray(whole)
            data[k] ^= mask
            try:
                assert contents(data) == expected
            except ValueError as error:
                assert str(error).startswith(str(path)) and "\n" not in str(error)
                refused += 1
    assert refused > 500


def test_the_theorems_weights_name_the_lines_that_make_them_zero():
    p = jaxmc.Marginals(np.full(4, 0.25), np.array([0.5, 0, 0.5, 0]))
    with pytest.raises(ValueError, match="2 of 4 columns were never sampled.* 1, 3"):
        jaxmc.theory.theorem_weights(p, 2)
    assert np.isnan(jax.jit(jaxmc.theory.theorem_weights)(p, 2).row).all()
    assert (jaxmc.theory.theorem_weights(p, 1).row > 0).all()
