"""Sweeps that compare methods, samplers and parameters, and those that adapt."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import jaxmc
from jaxmc import plots, sampling, sweeps
from jaxmc._cli import main
from jaxmc._sweeps import builtin, stacks

STORED = Path(__file__).parent / "stored/sweep1"
RATES = [0.5, 1, 2, 4, 8, 16]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@sweeps.solver
def zeros(data, rank):
    assert type(data) is np.ndarray
    return np.nan_to_num(data)


@sweeps.solver
def shrunk(data, rank, factor):
    return factor * jnp.nan_to_num(data)


def counts(key, matrix, sample, weights, rank):
    return {"cells": np.count_nonzero(sample.observed)}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    options = {"weights": ["uniform", "empirical"], "folder": folder}
    options["method"] = ["certificate", "rank", zeros, counts]
    sweeps.run(20, 1, [0.5, 8], trials=3, **options)
    return sweeps.run(20, 1, [0.5, 8], trials=8, **options), folder


def test_methods_in_jax_or_not_share_their_instances(compared):
    trials, folder = compared
    assert trials.groupby("method").size().to_dict() == {
        "certificate": 32,
        "counts": 32,
        "rank": 16,
        "zeros": 16,
    }
    matrix, sample = sweeps.instance(20, 1, 8, trial=5)
    found = trials.query("rate == 8 and trial == 5").groupby("method").first()
    assert found.cells["counts"] == sample.observed.sum()
    assert found.error["zeros"] == pytest.approx(
        np.linalg.norm(matrix[~sample.observed])
    )
    assert found.error["rank"] < 1e-8 and found.recovered["rank"]
    pd.testing.assert_frame_equal(sweeps.load(folder), trials)
    summary = sweeps.summarize(trials).query("rate == 8").groupby("method").recovered
    np.testing.assert_array_equal(summary.max(), [8, np.nan, 8, 0])


def test_plots_draw_each_method_that_has_the_column_on_given_axes(compared):
    trials, _ = compared
    figure, (left, right) = pyplot.subplots(1, 2)
    assert plots.recovery_curves(trials, ax=left) is figure
    labels = ["certificate, empirical", "certificate, uniform", "rank", "zeros"]
    assert [line.get_label() for line in left.lines] == labels
    plots.error_curves(trials, ax=right)
    medians = trials.query("method == 'zeros'").groupby("rate").error.median()
    assert [line.get_label() for line in right.lines] == ["rank", "zeros"]
    np.testing.assert_allclose(right.lines[1].get_xydata(), medians.reset_index())
    with pytest.raises(ValueError, match="4 panels"):
        plots.phase_diagram(trials, ax=left)
    with pytest.raises(ValueError, match="error_curves"):
        plots.recovery_curves(trials.query("method == 'counts'"))


def test_the_line_of_degrees_of_freedom():
    trials = sweeps.load(STORED).assign(revealed=lambda x: x.rate / 20)
    line = plots.phase_diagram(trials).axes[0].lines[1]
    np.testing.assert_allclose(line.get_xydata(), [[20 * 39 / 400, 1]])


def test_noise_and_a_users_parameter_are_axes():
    parameters = {"noise": [0, 0.5], "factor": [1.0, 0.25]}
    options = {"sampler": "uniform", "parameters": parameters}
    trials = sweeps.run(20, 1, 1, method=shrunk, **options)
    # With every cell seen, the error is that of factor · (M + noise).
    expected = [0.75, np.hypot(0.75, 0.125), 0, 0.5]
    np.testing.assert_allclose(sweeps.summarize(trials).error, expected, atol=0.01)
    figure = plots.error_curves(trials, x="noise")
    assert [ax.get_title().splitlines()[-1].split(", ")[-1] for ax in figure.axes] == [
        "factor 0.25",
        "factor 1",
    ]
    with pytest.raises(ValueError, match="takes the parameter factor"):
        sweeps.run(20, 1, 1, method=zeros, **options)
    with pytest.raises(ValueError, match="cannot be named 'steps'"):
        sweeps.run(20, 1, 1, parameters={"steps": 3})
    with pytest.warns(RuntimeWarning, match="counts takes no noise"):
        sweeps.run(20, 1, 1, method=[shrunk, counts], trials=1, **options)


def test_a_fault_in_a_users_function_is_raised_as_it_is():
    def broken(key, matrix, sample, weights, rank):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        sweeps.run(20, 1, 1, method=broken)


@pytest.mark.slow
def test_shared_proofs_give_the_verdicts_of_single_trials():
    def alone(*trial):
        return builtin.certificate(*trial)

    options = {"weights": ["uniform", "empirical"], "trials": 32}
    both = sweeps.run(20, 1, RATES, method=["certificate", alone], **options)
    single, shared = (x.reset_index(drop=True) for _, x in both.groupby("method"))
    assert shared.evidence.equals(single.evidence) and shared.steps.max() > 0
    is_own = shared.proved_at == shared.rate
    assert is_own[shared.weights == "empirical"].all() and is_own.mean() < 0.8
    np.testing.assert_allclose(shared.margin[is_own], single.margin[is_own], atol=1e-4)


def test_no_proof_is_shared_between_samples_that_are_not_nested():
    def fewer(key, matrix, rank, rate, exponent):
        seen = jnp.broadcast_to(rate < 3, matrix.shape) | jnp.eye(20, dtype=bool)
        return sampling.Sample(seen, *2 * [jaxmc.marginals(seen)])

    trials = sweeps.run(20, 1, [1, 2, 4], sampler=fewer, weights="uniform", trials=1)
    assert trials.recovered.tolist() == [True, True, False]


@pytest.mark.slow
def test_a_large_certificates_margin_is_true_and_nearly_whole():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(90, 2)) @ rng.normal(size=(2, 70))
    verdict = jaxmc.certify_recovery(matrix, rng.random((90, 70)) < 0.5, rank=2)
    u, _, vt = np.linalg.svd(matrix)
    room = 1 - np.linalg.norm(verdict.witness - u[:, :2] @ vt[:2], 2)
    assert verdict.recovered and 0.95 * room < verdict.margin <= room


def test_groups_of_vmapped_trials_cover_those_needed():
    needed, x = np.array([0, 1, 1, 0, 1, 1, 1], bool), np.arange(7.0)
    found = stacks.compiled(jnp.multiply, needed, (stacks.Stack(x), 2.0), width=3)
    np.testing.assert_array_equal(found, 2 * x * needed)


def test_solve_keeps_a_weight_of_zero_and_fails_its_line(monkeypatch):
    given = []

    def spy(obs, weights, **options):
        given.append(weights)
        return jaxmc.solve_exact(obs, weights=weights, **options)

    monkeypatch.setattr(builtin, "solve_exact", spy)
    seen = jnp.ones((6, 5), bool).at[0].set(False)
    weights = jaxmc.smoothed_weights(jaxmc.marginals(seen))
    sample = sampling.Sample(seen, None, None)
    with jax.numpy_rank_promotion("allow"):  # as on a sweep's worker
        found = builtin.solve(None, jnp.ones((6, 5)), sample, weights, 1)
    assert given[0].row[0] == 0 and found["failed"] and not found["recovered"]


def coin(key, matrix, sample, weights, rank):
    """Recovers from a rate that is 2 at the median, and skewed like real ones."""
    threshold = 2 * jnp.exp(0.1 * (jax.random.gumbel(key) + np.log(np.log(2))))
    return {"recovered": sample.true > threshold}


def rate_only(key, matrix, rank, rate, exponent):
    return sampling.Sample(jnp.ones(matrix.shape, bool), rate, None)


COIN = {"method": coin, "sampler": rate_only, "weights": "uniform"}


@pytest.mark.slow
def test_the_adaptive_interval_covers_a_known_point_in_few_trials():
    points = sweeps.locate(20, 1, [0.3, 16], **COIN).points
    for seed in range(1, 8):
        more = sweeps.locate(20, 1, [0.3, 16], seed=seed, **COIN).points
        points = pd.concat([points, more])
    assert (points.high / points.low <= 1.03**2).all() and points.trials.mean() < 240
    assert ((points.low < 2) & (points.high > 2)).sum() >= 6
    assert points.rate.mean() == pytest.approx(2, rel=0.02)


def test_an_adaptive_sweep_resumes_and_says_what_it_could_not_find(tmp_path):
    with pytest.warns(RuntimeWarning, match="allow more trials"):
        sweeps.locate(20, 1, [1, 4], trials=21, folder=tmp_path, **COIN)
    resumed = sweeps.locate(20, 1, [1, 4], precision=0.1, folder=tmp_path, **COIN)
    whole = sweeps.locate(20, 1, [1, 4], precision=0.1, **COIN)
    pd.testing.assert_frame_equal(resumed.trials, whole.trials)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "points.csv"), whole.points)
    with pytest.warns(RuntimeWarning, match="outside"):
        assert sweeps.locate(20, 1, [8, 16], **COIN).points.rate.isna().all()


def test_a_folder_of_version_1_is_brought_up_to_date_as_it_resumes(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "s")
    old = pd.read_csv(folder / "trials.csv")
    sweeps.run(20, 1, [0.5, 8], trials=9, folder=folder)
    assert json.loads((folder / "settings.json").read_text())["version"] == 2
    kept = sweeps.load(folder).query("trial < 8").reset_index(drop=True)
    pd.testing.assert_frame_equal(kept[old.columns], old)


def test_a_file_cut_anywhere_in_its_last_row_is_damaged(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "s")
    whole = (folder / "trials.csv").read_bytes()
    cuts = [whole[:-k] for k in range(1, len(whole.splitlines()[-1]) + 1)]
    for text in [*cuts, whole[:-5] + b"\n", whole.replace(b"empirical", b"=1+1")]:
        (folder / "trials.csv").write_bytes(text)
        with pytest.raises(ValueError, match="damaged"):
            sweeps.load(folder)
    with pytest.raises(ValueError, match="damaged"):
        sweeps.run(20, 1, [0.5, 8], folder=folder)


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@a"])
def test_no_name_can_become_a_formula(name):
    for options in (
        {"method": {name: counts}},
        {"parameters": {name: [1]}},
        {"method": shrunk, "parameters": {"factor": [name]}},
        {"method": {"mine": lambda *trial: {name: 1}}},
    ):
        with pytest.raises(ValueError, match="name"):
            sweeps.run(20, 1, 1, trials=1, **options)


def test_the_command_compares_a_users_solver_and_adapts(tmp_path, capsys):
    (tmp_path / "Mine.py").write_text(
        "import numpy as np, jaxmc\n"
        "@jaxmc.sweeps.solver\n"
        "def Fill(data, rank, value):\n"
        "    return np.nan_to_num(data, nan=value)\n"
    )
    start = ["sweep", "--size", "20", "--ranks", "1", "-o"]
    flags = "--rates 1 --parameter noise=0.1,1 --parameter value=0 --trials 4"
    flags += " --sampler uniform,with-replacement --plot error --method"
    assert (
        main([*start, f"{tmp_path}/a", *flags.split(), f"{tmp_path}/Mine.py:Fill"]) == 0
    )
    errors = sweeps.summarize(sweeps.load(tmp_path / "a")).query("sampler == 'uniform'")
    np.testing.assert_allclose(errors.error, [0.1, 1], rtol=0.1)
    assert (tmp_path / "a/error.png").exists() and "error" in capsys.readouterr().out
    assert (
        main([*start, f"{tmp_path}/b", "--rates", "0.5,8", "--precision", "0.3"]) == 0
    )
    point = pd.read_csv(tmp_path / "b/points.csv").iloc[0]
    assert point.low < point.rate < point.high and "high" in capsys.readouterr().out


# Leveraged sampling

KEY = jax.random.key(0)


def test_leveraged_sampling_spends_its_budget_where_the_matrix_is():
    matrix = jnp.outer(jnp.ones(20).at[0].set(30), jnp.ones(20))
    draw = jax.jit(jax.vmap(lambda key: sampling.leveraged(key, matrix, 1, 120)))
    seen = draw(jax.random.split(KEY, 16)).observed
    assert (seen.sum(axis=(1, 2)) == 120).all()
    assert seen[:, 0].mean() > 2 * seen[:, 1:].mean()


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_next_cells_are_new_distinct_and_follow_the_scores(layout):
    seen = np.add.outer(np.arange(40), np.arange(30)) % 2 == 0
    seen[:, 0] = seen[0] = True
    matrix = np.outer(np.where(np.arange(40) == 3, 1e3, 1), np.ones(30))
    obs = jaxmc.observe(matrix, seen)
    if layout == "sparse":
        obs = jaxmc.observe_entries(*np.nonzero(seen), matrix[seen], seen.shape)
    free = int((~seen).sum())
    rows, cols = sampling.next_cells(KEY, obs, 1, free)
    assert sorted(zip(rows.tolist(), cols.tolist(), strict=True)) == list(
        map(tuple, np.argwhere(~seen).tolist())
    )
    # Row 3 holds all the leverage, and a fortieth of the free cells.
    assert (rows[:100] == 3).sum() >= 12
    with pytest.raises(ValueError, match="unobserved"):
        sampling.next_cells(KEY, obs, 1, free + 1)


@pytest.mark.parametrize(
    "name", ["bernoulli", "two-stage", "leveraged", "true-leverage"]
)
def test_each_named_sampler_reveals_its_rate(name):
    _, sample = sweeps.instance(20, 1, 0.4, sampler=name, exponent=0)
    assert sample.observed.mean() == pytest.approx(0.4, abs=0.06)


def test_a_solver_without_its_decorator_is_told_so():
    def zeros(data, rank):
        return np.nan_to_num(data)

    with pytest.raises(ValueError, match="@jaxmc.sweeps.solver"):
        sweeps.run(20, 1, 2, method=zeros)


def test_a_method_may_name_the_rate_and_a_sampler_may_return_a_mask():
    def rows(key, matrix, rank, rate, exponent):
        return np.indices(matrix.shape)[0] < rate * len(matrix)

    def trial(key, matrix, sample, weights, rank, rate):
        return {"given": rate, "first": sample.empirical.row[0]}

    @sweeps.solver
    def shrunk(data, rank, rate):
        return rate * np.ones(data.shape)

    trials = sweeps.run(8, 1, [0.25, 0.5], sampler=rows, method=trial, trials=2)
    assert trials.given.tolist() == trials.rate.tolist() == trials.revealed.tolist()
    assert trials["first"].tolist() == [0.5, 0.5, 0.25, 0.25]
    (panel,) = plots.error_curves(trials, y="first").axes
    assert panel.get_title() == "8 x 8, rank 1"
    assert panel.get_legend_handles_labels()[1] == ["trial"]
    errors = sweeps.run(8, 1, [10, 100], sampler=rows, method=shrunk, trials=1).error
    np.testing.assert_allclose(errors, [80, 800], rtol=0.02)


def test_missing_blocks_are_whole_and_nested():
    few, many = (
        sweeps.instance(20, 1, x, sampler="blocks", parameters={"block": 4})[1].observed
        for x in (0.3, 0.7)
    )
    assert (few.sum(), many.sum()) == (120, 280) and (many >= few).all()
    # Only between blocks, and in the one that is cut short, does a line change.
    assert np.diff(few, axis=0).any(axis=1).sum() <= 7


@pytest.mark.slow
def test_gaussian_measurements_recover_where_the_theory_says():
    options = {"sampler": "gaussian", "trials": 6}
    methods = ["certificate", "bounded", "rank"]
    trials = sweeps.run(12, 2, [0.35, 0.7], method=methods, **options)
    shares = trials.groupby(["method", "rate"]).recovered.mean().unstack()
    assert shares[0.7].tolist() == [1, 1, 1] and shares[0.35].tolist()[:2] == [0, 0]
    assert (trials.recovered | trials.failed).all()
    panel = plots.phase_diagram(trials.query("method == 'certificate'")).axes[0]
    (theory,) = (line for line in panel.lines if line.get_label() == "theory")
    assert np.interp(2, *theory.get_data()[::-1]) == pytest.approx(0.506, abs=0.005)
