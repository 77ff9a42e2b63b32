"""What large data get: products on every core, and a search that begins on a sample."""

import numpy as np
import pandas as pd
import pytest
from cases import slow

import jaxmc
from jaxmc._host import threads
from jaxmc._methods.convex import sampling, selection
from jaxmc._methods.pattern import pattern_features
from jaxmc._numerics.backend import in_numpy
from jaxmc._numerics.cells import Cells
from jaxmc._tuning import host, tune
from jaxmc._tuning.trust_region import continued, trust_region

pytestmark = pytest.mark.usefixtures("without_x64")


@pytest.mark.parametrize("shape", [(700, 90), (90, 700)])
def test_products_are_right_and_alike_on_any_number_of_cores(shape, monkeypatch):
    def products(cores):
        monkeypatch.setattr(threads, "_cores", lambda: cores)
        by_lines = (
            cells.product(values, right, False),
            cells.product(values, left, True),
        )
        return cells.sample(left, right), *by_lines

    monkeypatch.setattr(threads, "_MIN_WORK", 1)
    monkeypatch.setattr("jaxmc._numerics.cells._THREADS_CHUNK", 2**12)
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=shape) * (mask := rng.random(shape) < 0.05)
    cells, values = Cells.of(mask), matrix[mask]
    left, right = (rng.normal(size=(n, 41)) for n in shape)
    right[:, [3, 39, 40]] = 0
    expected = (left @ right.T)[mask], matrix @ right, matrix.T @ left
    for one, three, dense in zip(products(1), products(3), expected, strict=True):
        np.testing.assert_allclose(one, dense, atol=1e-12)
        assert np.array_equal(one, three)


def test_a_thread_handles_overflow_as_its_caller_and_passes_on_errors():
    def overflow(k):
        np.float32(1e30) * np.float32(1e30 * k)

    with np.errstate(over="ignore"):
        threads.in_parallel(overflow, 2)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        threads.in_parallel(overflow, 2)


def test_a_continued_search_takes_a_newton_step_or_none():
    hessian, best = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([0.3, -0.2])
    limits = {"value": np.float64(1), "lower": np.full(2, -9), "upper": np.full(2, 9)}

    def first_step(point):
        optimiser = trust_region(np.ones(2), np.array([True, False]), np.ones(2))
        model = optimiser.init(point)
        model = continued(model, model._replace(hessian=hessian))
        return optimiser.update(hessian @ (point - best), model, point, **limits)[0]

    with in_numpy():
        np.testing.assert_allclose(first_step(np.zeros(2)), best)
        assert not first_step(best + 0.003).any()


def planted(noise, rank=3, shape=(1500, 100)):
    """The entries of a fifth of the cells, and other cells with their true values."""
    rng = np.random.default_rng(0)
    left, right = (rng.normal(size=(n, rank)) for n in shape)
    truth = left @ right.T / rank**0.5 + rng.normal(size=shape[1])
    seen = rng.random(shape) < 0.2
    values = truth + noise * rng.normal(size=shape)
    return (*np.nonzero(seen), values[seen]), np.nonzero(~seen), truth[~seen], left


@pytest.fixture
def searches(monkeypatch):
    """The entries and the evaluations of each search, with samples of 6,000."""

    def search(tuner, folds, *args):
        found = host.search_on_host(tuner, folds, *args)
        made.append((int(folds[0].train.count), len(found.statuses)))
        return found

    made = []
    monkeypatch.setattr(tune, "search_on_host", search)
    monkeypatch.setattr(sampling, "_ENTRIES", 6000)
    monkeypatch.setattr(sampling, "_MIN_LINE", 20)
    return made


OPTIONS = {
    "weighted": lambda _: {"method": "weighted"},
    "fixed": lambda _: {"method": "weighted", "mix": 1.0, "offsets": False},
    "pattern": lambda x: {"method": "pattern", "row_features": pd.DataFrame(x[:, :1])},
    "huber": lambda _: {"loss": "huber", "method": "weighted", "folds": 2},
}


@pytest.mark.parametrize(
    "name", ["weighted", slow("fixed"), slow("pattern"), slow("huber")]
)
def test_a_sample_costs_no_accuracy(name, searches, monkeypatch):
    def error():
        model = jaxmc.fit_entries(*entries, **OPTIONS[name](left))
        assert model.report.converged
        return np.sqrt(np.mean((model.predict(*hidden) - truth) ** 2) + 0.5**2)

    entries, hidden, truth, left = planted(0.5)
    found = error()
    monkeypatch.setattr(sampling, "_ENTRIES", 10**6)
    assert found < error() + 0.002
    (few, _), (many, after_sample), (same, alone) = searches
    assert few < many / 2 and many == same
    # The scales of a pattern that tells nothing are noise, which no sample foresees.
    assert after_sample < alone or name == "pattern"


@pytest.mark.slow
def test_the_search_goes_on_where_the_sample_misleads(searches, monkeypatch):
    """The sample has too few cells to find this matrix, and takes it for noise."""

    def error():
        model = jaxmc.fit_entries(*entries, method="weighted")
        return np.median(abs(model.predict(*hidden) - truth))

    entries, hidden, truth, _ = planted(0.01, rank=6, shape=(600, 300))
    monkeypatch.setattr(sampling, "_ENTRIES", 3000)
    monkeypatch.setattr(sampling, "_MIN_LINE", 1)
    found = error()
    monkeypatch.setattr(sampling, "_ENTRIES", 10**6)
    assert len(searches) == 2 and found < 1.1 * error() < 0.02


def test_a_start_at_too_small_a_lambda_is_abandoned_at_the_cap(searches, monkeypatch):
    def solve(tuner, params, obs, terms, init, trial_cap):
        sol = solve_on_host(tuner, params, obs, terms, init, trial_cap)
        ranks.extend([int(sol.rank)] * len(searches))
        return sol

    def misleading(*args):
        return sampling.sample_of(*args)._replace(growth=0.05)

    solve_on_host, ranks = host.solve_on_host, []
    monkeypatch.setattr(host, "solve_on_host", solve)
    monkeypatch.setattr(host, "FIRST_TRIAL_CAP", 20)
    monkeypatch.setattr(host, "cap_beyond", lambda _: 20)
    monkeypatch.setattr(selection, "sample_of", misleading)
    entries, hidden, truth, _ = planted(0.5)
    model = jaxmc.fit_entries(*entries, method="weighted")
    assert ranks[0] == max(ranks) == 20
    assert np.std(model.predict(*hidden) - truth) < 0.5


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sample_keeps_whole_lines_and_their_features(axis, searches, monkeypatch):
    def intercept(entries, design, seed):
        found.extend([entries, design, sampling.sample_of(entries, design, seed)])
        raise KeyboardInterrupt

    (rows, cols, values), _, _, left = planted(0.5)
    ids, found = (cols, rows) if axis else (rows, cols), []
    features = {("row_features", "col_features")[axis]: pd.DataFrame(left)[::-1]}
    monkeypatch.setattr(selection, "sample_of", intercept)
    with pytest.raises(KeyboardInterrupt):
        jaxmc.fit_entries(*ids, values, method="pattern", **features)
    whole, design, (part, small, growth) = found
    drawn = whole[3 + axis].get_indexer(part[3 + axis])
    assert np.array_equal(part.to_matrix(), whole.to_matrix().take(drawn, axis), True)
    side = small.descriptions[axis]
    assert side.table.index[side.positions].equals(part[3 + axis])

    def leading_feature(entries, design):
        basis = design.pattern_bases[1 - axis]
        return np.mean(pattern_features(entries, 1 - axis) @ basis[:, -1])

    ratio = leading_feature(part, small) / leading_feature(whole, design)
    assert ratio == pytest.approx(1, abs=0.05)
    noise = [np.nan_to_num(0 * x.to_matrix() + 1) for x in (whole, part)]
    rng = np.random.default_rng(0)
    norms = [np.linalg.norm(x * rng.normal(size=x.shape), 2) for x in noise]
    assert growth == pytest.approx(norms[0] / norms[1], rel=0.1)
