"""Picks against a dense EASE, likes against planted curves, lists against a sort."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, random_array
from scipy.special import expit

import jaxmc
from jaxmc._methods.axes import make_axis
from jaxmc._methods.base import Rows
from jaxmc._methods.convex.model import Convex
from jaxmc._ranking import picks as choice
from jaxmc._ranking import top as ranking
from jaxmc._ranking.liking import Liking, fit_liking, liking_from_estimates
from jaxmc._ranking.picks import fit_choice
from jaxmc._tables.domains import Domain
from jaxmc._tables.scaling import ColumnScaling


def planted(shape, seed=0):
    """A mask with tastes and uneven popularity, and the chances it was drawn with."""
    rng = np.random.default_rng(seed)
    left, right = (rng.standard_normal((n, 4)) for n in shape)
    chances = expit(left @ right.T + rng.standard_normal(shape[1]) - 3)
    return rng.random(shape) < chances, chances


def ease(mask, ridge):
    """The weights, as Steck (2019) gives them."""
    inverse = np.linalg.inv(mask.T @ (1.0 * mask) + ridge * np.eye(mask.shape[1]))
    return np.eye(len(inverse)) - inverse / np.diag(inverse)


def precision(scores, mask, chances):
    """The mean true chance of each row's ten best unseen columns."""
    top = np.argsort(np.where(mask, np.inf, -scores))[:, :10]
    return np.take_along_axis(chances, top, 1).mean()


@pytest.mark.parametrize("shape", [(40, 70), (70, 40), (50, 50)])
def test_without_scaling_it_is_ease_for_old_and_new_rows(shape):
    mask, rows = planted(shape)[0], planted(shape, seed=1)[0]
    rows = np.r_[mask, rows][np.r_[mask, rows].any(axis=1)]
    scores = choice.choice_model(csr_array(mask), (0, 0), 7.0).scores(csr_array(rows))
    regressed, popularity = rows @ ease(mask, 7.0), mask.mean(axis=0)
    # Columns that the regression rules out are ordered by a trace of their popularity.
    i, j = np.unravel_index(regressed.argmin(), regressed.shape)
    trace = scores[i, j] / popularity[j]
    assert 0 < trace < 0.01
    expected = np.maximum(regressed, trace * popularity)
    np.testing.assert_allclose(scores, expected, atol=2e-5)


@pytest.mark.parametrize("shape", [(30, 40), (40, 30)])
def test_scaling_weights_the_rows_and_the_ridge_of_each_regression(shape):
    mask = 1.0 * planted(shape)[0]
    mask[0], mask[:, 0] = 1, 1
    scores = choice.choice_model(csr_array(mask), (0.5, 0.25), 3.0).scores(
        csr_array(mask)
    )
    rows, cols = mask.sum(axis=1), mask.sum(axis=0)
    weights = rows.mean() / rows
    ridges = 3.0 * cols**0.5 * np.sum(cols**0.5) / cols.sum()
    for j in range(shape[1]):
        others = np.delete(mask, j, axis=1)
        gram = others.T * weights @ others + np.diag(np.delete(ridges, j))
        fitted = others @ np.linalg.solve(gram, others.T * weights @ mask[:, j])
        np.testing.assert_allclose(scores[:, j], np.maximum(fitted, 0), atol=1e-3)


@pytest.mark.parametrize("shape", [(200, 300), (300, 200)])
def test_a_few_eigenpairs_come_near_to_ease(shape, monkeypatch):
    for name, value in {"_MAX_EXACT": 100, "_RANK": 30, "_CHUNK": 2000}.items():
        monkeypatch.setattr(choice, name, value)
    mask = planted(shape)[0]
    model = choice.choice_model(csr_array(mask), (0, 0), 300.0)
    expected = np.maximum(mask @ ease(mask, 300.0), 0)
    error = (model.scores(csr_array(mask)) - expected)[mask.any(axis=1)]
    assert not model.spectrum.is_complete
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)


def test_tuning_matches_ease_at_its_best_and_repeats():
    mask, chances = planted((400, 150))
    scores = fit_choice(csr_array(mask)).scores(csr_array(mask))
    rivals = (mask @ ease(mask, ridge) for ridge in 3.0 ** np.arange(9))
    best = max(precision(x, mask, chances) for x in rivals)
    assert precision(scores, mask, chances) > 0.98 * best
    assert best > 1.5 * precision(mask.mean(axis=0), mask, chances)
    assert np.array_equal(scores, fit_choice(csr_array(mask)).scores(csr_array(mask)))


def test_the_search_for_lambda_goes_either_way():
    """It starts at a column's mean count. Noise wants far more, and twins want less."""
    rng = np.random.default_rng(0)
    noise = rng.random((400, 100)) < rng.uniform(0.02, 0.4, 100)
    twins = np.tile(rng.random((400, 50)) < rng.uniform(0.1, 0.5, 50), 2)
    assert fit_choice(csr_array(noise)).ridge > 4 * noise.sum(axis=0).mean()
    assert fit_choice(csr_array(twins)).ridge < 0.6 * twins.sum(axis=0).mean()


@pytest.mark.parametrize(
    "mask",
    [
        np.eye(2),
        np.ones((1, 1)),
        np.ones((1, 9)),
        np.ones((9, 1)),
        np.ones((30, 20)),
        np.zeros((3, 4)),
        np.tri(8, k=-2),
    ],
)
def test_tiny_patterns_and_empty_rows(mask):
    rows = np.r_[mask, np.zeros((1, mask.shape[1]))]
    model = fit_choice(csr_array(mask))
    scores = model.scores(csr_array(rows))
    assert scores.shape == rows.shape and (scores >= 0).all() and (scores < 2).all()
    np.testing.assert_allclose(scores[-1], mask.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(scores[:, ~mask.any(axis=0)], 0, atol=1e-6)
    assert model.scores(csr_array(rows[:0])).shape == (0, mask.shape[1])


def test_stored_zeros_are_picks_and_the_width_is_checked():
    ones = csr_array(1.0 * planted((20, 30))[0])
    model = fit_choice(zeros := 0 * ones)
    assert np.array_equal(model.scores(zeros), fit_choice(ones).scores(ones))
    with pytest.raises(ValueError, match="have 29 columns, but the pattern had 30"):
        model.scores(ones[:, 1:])


@pytest.mark.parametrize("shape", [(20_000, 10_000), (10_000, 20_000)])
def test_nothing_large_is_formed(shape, monkeypatch):
    monkeypatch.setattr(choice, "_RANK", 4)
    monkeypatch.setattr(choice, "_MAX_TUNING_CELLS", 2**17)
    pattern = random_array(shape, density=2e-4, format="csr", rng=0)
    tracemalloc.start()
    fit_choice(pattern).scores(pattern[:5])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < min(shape) ** 2 / 5


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_liking_finds_a_planted_curve_in_binary_values(unit):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal(20_000) - 2
    values = 1.0 * (rng.random(len(logits)) < expit(logits))
    liking = fit_liking(unit * logits, values)
    assert (unit * liking.slope, liking.intercept) == pytest.approx((1, 0), abs=0.06)
    assert {type(x) for x in liking} == {float}


@pytest.mark.parametrize(("mean", "least_liked"), [(3.6, 4), (2.4, 3), (4.6, 5)])
def test_liked_ratings_are_about_the_upper_half(mean, least_liked):
    estimates, noise = np.random.default_rng(0).normal(0, 0.7, (2, 5000))
    stars = np.clip(np.round(mean + estimates + noise), 1, 5)
    chances = fit_liking(estimates, stars).chance(estimates)
    for part in (estimates < 0, estimates > 0):
        share = np.mean(stars[part] >= least_liked)
        assert chances[part].mean() == pytest.approx(share, abs=0.02)


def test_liking_is_constant_where_the_estimates_say_nothing():
    line = np.linspace(-1, 1, 50)
    for liking in (
        fit_liking(line, np.ones(50)),
        fit_liking(np.full(50, 0.1), line),
        fit_liking(line, -line),
        fit_liking(line[:0], line[:0]),
        liking_from_estimates(np.full(50, 0.1)),
    ):
        np.testing.assert_allclose(liking.chance(line), 0.5, atol=1e-3)
    with pytest.raises(ValueError, match="50 estimates, but 49 values"):
        fit_liking(line, line[1:])


def test_liking_without_values_is_near_to_that_with_them():
    estimates, noise = np.random.default_rng(0).normal(3, 10, (2, 5000))
    fitted = fit_liking(estimates, estimates + noise).chance(estimates)
    guessed = liking_from_estimates(estimates).chance(estimates)
    np.testing.assert_allclose(guessed, fitted, atol=0.03)


def model_of(mask):
    """A model and its rows: random factors, and bounds that clip many estimates."""
    rng, width = np.random.default_rng(0), mask.shape[1] + 1

    def axis(prefix, counts):
        ids = pd.Index([f"{prefix}{k}" for k in range(len(counts))])
        factors, offsets = rng.normal(size=(len(ids), 2)), rng.normal(size=len(ids))
        lines = np.vstack([np.column_stack([factors, offsets]), np.zeros(3)])
        return make_axis(ids, lines, counts, np.zeros_like(counts))

    fitted = Convex(
        scaling=ColumnScaling(*rng.random((2, width)) + 0.5),
        cols=axis("c", mask.sum(axis=0)),
        domain=Domain(np.zeros(width), np.full(width, 2), np.zeros((width, 2), bool)),
        calibration=None,
        penalty=None,
    )
    return fitted, Rows(axis("r", mask.sum(axis=1)))


class Coarse:
    """Scores with many ties."""

    def scores(self, rows):
        return (rows.sum(axis=1)[:, None] + np.arange(rows.shape[1])) % 3


@pytest.mark.parametrize("by", ["estimate", "choice", "tied choice"])
@pytest.mark.parametrize(("k", "min_count"), [(4, 0), (4, 3), (99, 1), (4, 99)])
def test_top_k_is_a_sort_of_the_unseen_columns(by, k, min_count, monkeypatch):
    monkeypatch.setattr(ranking, "_CHUNK", 50)
    mask = planted((20, 25))[0]
    mask[3], mask[:, 5] = True, False
    (fitted, rows), positions = model_of(mask), [7, 3, -1, 19, 0, 7]
    ids, observed = pd.Index([f"r{i}" for i in positions]), np.flatnonzero(mask)
    models = {
        "estimate": None,
        "choice": (fit_choice(csr_array(mask)), Liking(1.5, -0.5)),
        "tied choice": (Coarse(), Liking(0.0, 0.0)),
    }[by]
    with pytest.warns(RuntimeWarning, match="'r-1'"):
        found = ranking.top_k(fitted, rows, observed, ids, k, min_count, models)

    expected, rows, cols, scaling = [], rows.axis, fitted.cols, fitted.scaling
    for name, i in zip(ids, positions, strict=True):
        seen = mask[i] & (i >= 0)
        z = (cols.factors @ rows.factors[i] + rows.offsets[i] + cols.offsets)[:-1]
        scores = estimates = scaling.centre[:-1] + scaling.scale[:-1] * z
        if models:
            scores = models[0].scores(csr_array(seen[None]))[0] * models[1].chance(z)
        offered = np.flatnonzero(~seen & (mask.sum(axis=0) >= min_count))
        best = sorted(((scores[j], estimates[j], j) for j in offered), reverse=True)
        for place, (score, estimate, j) in enumerate(best[:k], 1):
            expected.append((name, place, f"c{j}", np.clip(estimate, 0, 2), score))
    names = ["row", "place", "column", "prediction", "score"]
    expected = pd.DataFrame(expected, columns=names)[names if models else names[:-1]]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4)


def test_the_lazy_model_is_that_of_the_mask():
    mask = planted((20, 25))[0]
    mask[[0, -1]] = False
    lazy, rows = ranking.LazyChoice(np.flatnonzero(mask), mask.shape), csr_array(mask)
    assert np.array_equal(lazy.get().scores(rows), fit_choice(rows).scores(rows))


def stars(shape):
    """A table of ratings from 1 to 5, with the holes of a planted mask."""
    rng, mask = np.random.default_rng(0), planted(shape)[0] | planted(shape, 1)[0]
    mask[:, 0] = True
    values = 3 + rng.normal(size=(shape[0], 1)) + rng.normal(size=shape)
    return np.where(mask, values.round().clip(1, 5), np.nan)


def fitted_as(form, table):
    i, j = np.nonzero(~np.isnan(table))
    measurements = table + np.random.default_rng(0).random(table.shape)
    return {
        "entries": lambda: jaxmc.fit_entries(i, j, table[i, j]),
        "clicks": lambda: jaxmc.fit_entries(i, j, None),
        "sparse": lambda: jaxmc.fit(csr_array((table[i, j], (i, j)))),
        "ratings": lambda: jaxmc.fit(table),
        "measurements": lambda: jaxmc.fit(measurements),
    }[form]()


@pytest.mark.parametrize(
    "form", ["entries", "clicks", "sparse", "ratings", "measurements"]
)
def test_ratings_rank_by_choice_by_default_but_only_a_ranking_learns_it(
    form, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.delattr(ranking, "fit_choice")
        model = fitted_as(form, stars((80, 14)))
    lists = {by: model.top_k([2, 3, 5], by=by) for by in ("estimate", "choice")}
    assert not lists["estimate"].column.equals(lists["choice"].column)
    expected = lists["estimate" if form == "measurements" else "choice"]
    assert model.top_k([2, 3, 5]).equals(expected)


@pytest.mark.parametrize("max_exact", [2048, 10])
@pytest.mark.parametrize(
    ("form", "shape"), [("entries", (30, 40)), ("ratings", (80, 14))]
)
@pytest.mark.parametrize("rows", [True, False])
def test_a_saved_model_ranks_alike_with_no_refit(
    form, shape, rows, max_exact, tmp_path, monkeypatch
):
    monkeypatch.setattr(choice, "_MAX_EXACT", max_exact)
    monkeypatch.setattr(choice, "_RANK", 5)
    model, new = fitted_as(form, stars(shape)), (["a", "a", "b"], [0, 3, 1], [5, 1, 4])
    model.with_rows(new).save(tmp_path / "m", rows=rows)
    ids = ["a", "b", *[2, 3] * rows]
    expected = model.with_rows(new).top_k(ids)
    monkeypatch.delattr(choice, "_spectrum")
    found = jaxmc.load(tmp_path / "m").with_rows(new).top_k(ids)
    assert "score" in found and found.equals(expected)


def test_a_table_saved_without_rows_cannot_learn_the_choice_later(tmp_path):
    table = stars((80, 14))
    fitted_as("measurements", table).save(tmp_path / "m")
    grown = jaxmc.load(tmp_path / "m").with_rows(table[:5])
    assert len(grown.top_k(2, 3)) == 3
    with pytest.raises(ValueError, match="saved without them"):
        grown.top_k(2, by="choice")


@pytest.mark.parametrize("shape", [(30, 40), (40, 30)])
def test_a_choice_model_does_not_tell_which_row_had_which_picks(shape):
    mask = planted(shape)[0]
    first, second = (
        choice.choice_model(csr_array(x), (0, 0), 7.0).spectrum
        for x in (mask, mask[::-1])
    )
    assert np.array_equal(first.picks, second.picks)
    assert len(first.picks) == (mask.sum() if shape == (30, 40) else 0)
