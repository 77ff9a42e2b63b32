"""The solver in NumPy, against the core's."""

import numpy as np
import pandas as pd
import pytest
from cases import case, relative_error, slow, with_empty_lines

import jaxmc
from jaxmc._methods.convex import selection
from jaxmc._methods.convex.design import make_design, search_start, tuning_terms
from jaxmc._methods.convex.encoding import encode
from jaxmc._methods.convex.uncompiled import gap
from jaxmc._methods.convex.uncompiled.engine import Uncompiled
from jaxmc._methods.convex.uncompiled.sample import Sample
from jaxmc._methods.options import FitOptions
from jaxmc._numerics import cells
from jaxmc._tables.entries import Entries
from jaxmc._tuning.host import Compiled
from jaxmc._tuning.tuner import params_at

ENGINE = Uncompiled()


def entries_of(c, weighted=False):
    i, j = np.nonzero(c.mask)
    weights = (
        np.random.default_rng(0).integers(0, 4, len(i)) / 1.5 if weighted else None
    )
    return Entries(i, j, c.data[i, j] + 1, *map(pd.RangeIndex, c.mask.shape), weights)


def sample_of(c, dtype=np.float64):
    entries = entries_of(c)
    design = make_design(entries, FitOptions(method="weighted"))
    return Sample(entries, 1.0, dtype, design)


def solve(sample, lam, role="final", **limits):
    tuner = jaxmc.Tuner(**{"max_steps": 20_000} | limits)
    params = {"lam": lam, "mix": 0.5, "offsets": (1.0, 3.0)}
    return ENGINE.solve(tuner, params, sample, None, role)


def core_solution(c, lam):
    obs = c._replace(data=c.data + 1).obs()
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), 0.5)
    return jaxmc.solve_penalized(
        obs, lam, weights=weights, offsets=(1.0, 3.0), tol=1e-10
    )


def table_of(size):
    rng = np.random.default_rng(size)
    return pd.DataFrame({"x": rng.normal(size=size), "y": rng.choice([*"abc"], size)})


@pytest.mark.parametrize(
    ("shape", "weighted", "offsets", "options"),
    [
        ((24, 16), False, True, {}),
        ((16, 24), True, None, {}),
        slow((34, 40), True, True, {"method": "pattern", "row_features": table_of(34)}),
    ],
)
@pytest.mark.parametrize("is_dense", [True, False])
def test_a_step_of_the_search_is_that_of_the_core(
    shape, weighted, offsets, options, is_dense, monkeypatch
):
    monkeypatch.setattr(cells, "_MAX_DENSE_CELLS", 10**6 * is_dense)
    monkeypatch.setattr(cells, "_CHUNK", 500)
    entries = entries_of(with_empty_lines(case(shape, noise=0.3)), weighted)
    design = make_design(entries, FitOptions(**{"method": "weighted"} | options))
    data, mask = encode(entries, entries, False), np.arange(len(entries.rows)) % 5 == 0
    tuner = jaxmc.Tuner(
        tol=1e-9, max_steps=20_000, terms=tuning_terms(design, data, True)
    )
    start = search_start(design, data, {}) | {"offsets": offsets}

    def first_step(engine, split):
        space, search = engine.begin(tuner, split[0], start)
        params = params_at(space, search.point)
        sol = engine.solve(tuner, params, split[0], None, "final")
        assert sol.converged
        evaluation = engine.evaluate(tuner, space, search.point, split, sol)
        return (
            params,
            sol,
            evaluation.loss,
            np.where(space.coordinates.free, evaluation.gradient, 0),
        )

    parts = ~mask, mask
    samples = [Sample(entries.subset(x), data.unit, data.dtype, design) for x in parts]
    params, sol, loss, gradient = first_step(ENGINE, samples)
    expected = first_step(
        Compiled(), tuple(data.part(x, entries.values[x]) for x in parts)
    )
    assert params["lam"] == pytest.approx(float(expected[0]["lam"]), rel=1e-5)
    assert sol.objective == pytest.approx(float(expected[1].objective), rel=1e-5)
    assert sol.sigma == pytest.approx(float(expected[1].sigma), rel=1e-4)
    assert relative_error(sol.to_dense(), expected[1].to_dense()) < 1e-4
    assert loss == pytest.approx(float(expected[2]), rel=1e-4)
    # The damping of the Hessian moves the gradient by about its own share, 1%.
    np.testing.assert_allclose(gradient, expected[3], 0.02, 0.005 * abs(gradient).max())


@pytest.mark.slow
def test_a_whole_fit_is_that_of_the_core(monkeypatch):
    c = case((60, 30), noise=0.3)
    entries, hidden = entries_of(c)[:3], np.nonzero(~c.mask)
    model = jaxmc.fit_entries(*entries, method="weighted")
    monkeypatch.setattr(selection, "MAX_UNCOMPILED_ENTRIES", 0)
    core = jaxmc.fit_entries(*entries, method="weighted")
    assert relative_error(model.predict(*hidden), core.predict(*hidden)) < 0.01
    assert model.report.held_out_rmse == pytest.approx(core.report.held_out_rmse, 1e-3)


@pytest.mark.parametrize("rigorous_size", [0, 100])
@pytest.mark.parametrize("max_steps", [3, 12, 20_000])
@pytest.mark.parametrize("lam", [1e-5, 0.3, 3.0])
def test_the_gap_bounds_the_distance_from_the_optimum(
    lam, max_steps, rigorous_size, monkeypatch
):
    monkeypatch.setattr(gap, "RIGOROUS_SIZE", rigorous_size)
    sol = solve(sample_of(case()), lam, tol=1e-6, max_steps=max_steps)
    excess = 1 - core_solution(case(), lam).objective / sol.objective
    assert -1e-9 < excess <= sol.gap and sol.steps <= max_steps
    assert sol.converged == (sol.gap <= 1e-6) == (max_steps == 20_000)


def test_the_lanczos_test_passes_only_levels_above_the_norm(monkeypatch):
    monkeypatch.setattr(gap, "RIGOROUS_SIZE", 0)
    c = case((200, 150), noise=30)
    problem = sample_of(c).problem({"lam": 1.0, "mix": 0.0, "offsets": None})
    norm = np.linalg.norm((c.data + 1) * c.mask, 2)
    assert gap.dual_norm(problem, problem.values) == pytest.approx(norm, rel=1e-6)
    assert gap.dual_norm_bound(problem, problem.values, norm, -1e-6) == np.inf
    assert norm < gap.dual_norm_bound(problem, problem.values, norm, 1e-6) < 1.01 * norm


def test_each_reason_to_stop_has_its_status():
    capped = solve(sample_of(case()), 0.3, max_rank=2)
    assert (capped.status, capped.rank) == (jaxmc.Status.RANK_CAPPED, 2)
    assert solve(sample_of(case()), 0.3, max_steps=5).status == jaxmc.Status.MAX_STEPS
    rounded = solve(sample_of(case(), np.float32), 0.3, tol=1e-10)
    assert rounded.status == jaxmc.Status.PRECISION_FLOOR and rounded.gap < 1e-4
    assert rounded.left.dtype == np.float32


def test_a_cap_at_the_rank_of_the_optimum_does_not_bind():
    rank = int(core_solution(case(), 0.3).rank)
    assert solve(sample_of(case()), 0.3, max_rank=rank).converged


def test_only_a_trial_is_abandoned_at_a_high_rank():
    sample = sample_of(case((150, 130), noise=3))
    trial, whole = (solve(sample, 10.0, role) for role in ("trial", "search"))
    assert trial.status == jaxmc.Status.RANK_CAPPED and trial.steps < whole.steps
    assert whole.converged and whole.rank > trial.rank
