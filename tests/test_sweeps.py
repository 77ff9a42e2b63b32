"""Sweeps as users run them: interrupted, extended, plugged into and spread out."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmc
from jaxmc import plots, sampling, sweeps
from jaxmc._cli import main
from jaxmc._sweeps.builtin import BUILT_IN

# The size and rank of the manual's examples and the stored sweeps, which compile once.
GRID = {"size": 20, "ranks": 1, "rates": [0.5, 2, 8], "trials": 16}
GRID |= {"weights": ["uniform", "empirical"]}
FLAGS = "--size 20 --ranks 1 --rates 0.5,2,8 --weights uniform,empirical"
VERDICTS = ["rate", "weights", "trial", "revealed", "recovered", "failed"]


@pytest.fixture(scope="module")
def trials():
    return sweeps.run(**GRID)


def test_a_trial_depends_on_its_own_coordinates_alone(trials):
    alone = sweeps.run(20, 1, 2, trials=5, chunk=1)
    among = trials.query("rate == 2 and weights == 'empirical' and trial < 5")
    assert alone[VERDICTS].equals(among[VERDICTS].reset_index(drop=True))
    assert trials.groupby(["rate", "trial"]).revealed.nunique().eq(1).all()
    assert not sweeps.run(**GRID, seed=1).revealed.equals(trials.revealed)


def test_a_folder_is_extended_and_refuses_other_settings(trials, tmp_path):
    sweeps.run(**GRID | {"trials": 3}, folder=tmp_path)
    pd.testing.assert_frame_equal(sweeps.run(**GRID, folder=tmp_path), trials)
    with pytest.raises(ValueError, match="seed is 0 there and 1 here"):
        sweeps.run(**GRID, seed=1, folder=tmp_path)
    pd.testing.assert_frame_equal(sweeps.load(tmp_path), trials)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert (summary.recovered + summary.failed + summary.undecided == 16).all()
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        sweeps.load(tmp_path)


@pytest.mark.slow
def test_two_workers_survive_a_kill_and_match_one(tmp_path):
    command = [sys.executable, "-m", "jaxmc", "sweep", *FLAGS.split(), "--quiet"]
    command += ["--trials", "240", "--workers", "2", "-o", tmp_path]
    with subprocess.Popen(command) as first:
        while not (tmp_path / "trials.csv").exists() and first.poll() is None:
            time.sleep(0.01)
        first.kill()
    assert 0 < len(sweeps.load(tmp_path)) < 1440
    subprocess.run(command, check=True)
    whole = sweeps.run(**GRID | {"trials": 240})
    pd.testing.assert_frame_equal(sweeps.load(tmp_path), whole)


@pytest.mark.slow
def test_two_processes_match_one(trials, tmp_path, on_two_hosts):
    on_two_hosts(f"""
trials = jaxmc.sweeps.run(**{GRID}, folder={str(tmp_path)!r})
assert len(trials) == {len(trials)}
""")
    pd.testing.assert_frame_equal(sweeps.load(tmp_path), trials)


def test_a_noisy_study_uses_the_same_engine(tmp_path):
    def noisy(key, shape, rank):
        return sampling.planted(key, shape, rank, noise=0.1)

    def even(key, matrix, rank, rate, exponent):
        return sampling.bernoulli(key, jnp.ones(matrix.shape), rate * matrix.size)

    def zero_fill(key, matrix, sample, weights, rank):
        return {"lost": jnp.sum(matrix**2, where=~sample.observed), "w": weights.row[0]}

    twos = {"twos": lambda s: jaxmc.Weights(jnp.full(36, 2.0), jnp.ones(25))}
    plugins = {"matrix": noisy, "sampler": even, "method": zero_fill}
    sweeps.run((36, 25), 2, [0.25, 0.75], weights=twos, folder=tmp_path, **plugins)
    stored = sweeps.load(tmp_path)
    assert (stored.attrs["method"], stored.attrs["weights"]) == ("zero_fill", ["twos"])
    assert (stored.n_rows == 36).all() and (stored.n_cols == 25).all()
    summary = sweeps.summarize(stored)
    np.testing.assert_allclose(summary.lost, [0.7575, 0.2525], atol=0.02)
    assert (summary.w == 2).all()


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in BUILT_IN for name in BUILT_IN[kind]]
)
def test_a_plugin_cannot_take_the_name_of_a_built_in(kind, name):
    with pytest.raises(ValueError, match=f"{name} is built in for {kind}"):
        sweeps.run(20, 1, 1, **{kind: {name: lambda *_: None}})


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--rates 0", "rate"),
        ("--size 16x12 --ranks 13", "above the size"),
        ("--size 200000", "memory"),
        ("--size 200000x300000", "200000 x 300000"),
        ("--trials 99999999", "memory"),
        ("--weights emprical", "Choose from"),
    ],
)
def test_a_hopeless_grid_is_refused_at_once(flags, cause, tmp_path, capsys):
    assert main(["sweep", *f"{FLAGS} {flags}".split(), "-o", str(tmp_path / "r")]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "r").exists()


def test_intervals_and_the_half_point_are_what_is_drawn():
    place = {"n_rows": 9, "n_cols": 9, "rank": 1, "exponent": 1.0, "weights": "true"}
    trials = pd.DataFrame(
        place | {"rate": rate, "trial": t, "revealed": rate / 10, "recovered": t < k}
        for rate, k in [(1, 2), (4, 8)]
        for t in range(10)
    )
    interval = stats.binomtest(2, 10).proportion_ci()
    assert tuple(sweeps.summarize(trials).loc[0, ["low", "high"]]) == pytest.approx(
        tuple(interval)
    )
    assert sweeps.transitions(trials).rate[0] == pytest.approx(2)
    curve = plots.recovery_curves(trials).axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata(), [[1, 0.2], [4, 0.8]])
    contour = plots.phase_diagram(trials).axes[0].lines[0]
    np.testing.assert_allclose(contour.get_xydata(), [[2, 1]])


def test_a_sweep_stored_in_format_1_opens_and_its_trials_are_still_ours(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/sweep1", tmp_path / "s")
    stored = sweeps.load(folder)
    fresh = sweeps.run(20, 1, [0.5, 8], trials=8)
    assert stored[VERDICTS].equals(fresh[VERDICTS]) and stored.attrs == fresh.attrs
    assert len(sweeps.run(20, 1, [0.5, 8], trials=9, folder=folder)) == 18
