"""Sweeps that try float32 first. tests/test_recovery.py checks them against cvxpy."""

import types

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxmc import sampling, sweeps
from jaxmc._cli import main
from jaxmc._sweeps import precision

GRID = {"size": 20, "ranks": 1, "rates": [0.5, 2, 8], "trials": 16}
VERDICTS = ["rate", "trial", "revealed", "recovered", "failed"]


def test_float32_gives_the_same_instances_and_verdicts_with_less_margin():
    double, single = (sweeps.run(**GRID, dtype=x) for x in ("float64", np.float32))
    assert single[VERDICTS].equals(double[VERDICTS])
    assert double.recovered.any() and double.failed.any()
    assert 1e-6 < (double.margin - single.margin).median() < 1e-3


@pytest.mark.slow
def test_a_trial_within_float32s_rounding_of_the_boundary_is_decided_in_float64():
    """[[1, b], [b, ?]] is completed by min(b², 1)."""

    def square(key, shape, rank, offset):
        side = jnp.array([1, 1 + offset])
        return jnp.outer(side, side)

    def but_the_corner(key, matrix, rank, rate, exponent):
        return sampling.Sample(jnp.array([[True, True], [True, False]]), None, None)

    offsets = np.outer([-1, 1], [0, 1e-15, 1e-9, 1e-8, 1e-7, 1e-6, 1e-4, 1e-2]).ravel()
    parts = {"matrix": square, "sampler": but_the_corner, "weights": "uniform"}
    parts |= {"parameters": {"offset": offsets}, "trials": 1}
    trials = sweeps.run(2, 1, 1, dtype="float32", **parts)
    assert trials.recovered.equals(trials.offset < -1e-10)
    assert trials.failed.equals(trials.offset > 1e-10)


@pytest.mark.slow
def test_float32_takes_any_scale_and_still_finds_invalid_input():
    def scaled(key, shape, rank, unit, fuzz):
        return unit * sampling.planted(key, shape, rank, noise=fuzz)

    axes = {"unit": [1e-200, 1.0, 1e200], "fuzz": [0.0, 1e-9]}
    with pytest.warns(RuntimeWarning, match="144 trials had invalid input"):
        trials = sweeps.run(**GRID, matrix=scaled, parameters=axes, dtype="float32")
    # Float32 would round that noise away.
    assert trials.invalid.equals(trials.fuzz > 0)
    expected = sweeps.run(**GRID)[VERDICTS]
    for _, found in trials[~trials.invalid].groupby("unit"):
        assert found[VERDICTS].reset_index(drop=True).equals(expected)


def test_a_folder_is_resumed_in_the_other_precision(tmp_path):
    words = "sweep --size 20 --ranks 1 --rates 0.5,2,8 --trials 8 --quiet --no-cache"
    assert main([*words.split(), "--dtype", "float32", "-o", str(tmp_path)]) == 0
    resumed = sweeps.run(**GRID, folder=tmp_path, dtype="float64")
    single, double = (sweeps.run(**GRID, dtype=x) for x in ("float32", "float64"))
    pd.testing.assert_frame_equal(resumed, single.where(single.trial < 8, double))


def test_a_dtype_that_cannot_be_obeyed_is_named():
    def corner(key, matrix, sample, weights, rank):
        return {"bytes": matrix.dtype.itemsize}

    for dtype in ("float16", int, "single precision"):
        with pytest.raises(ValueError, match="float32, float64 or None"):
            sweeps.run(**GRID, dtype=dtype)
    with pytest.warns(RuntimeWarning, match="corner will be given float64"):
        assert set(sweeps.run(**GRID, method=corner, dtype="float32").bytes) == {8}


@pytest.mark.parametrize(
    "platform, capability, expected",
    [
        ("cpu", None, False),
        ("gpu", "7.5", True),
        ("gpu", "8.0", False),
        ("tpu", None, True),
    ],
    ids=["CPU", "T4", "A100", "TPU"],
)
def test_float32_is_the_default_where_float64_is_slow(
    platform, capability, expected, monkeypatch
):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(precision.xla, "default_devices", lambda: [device])
    assert precision.starts_in_float32(None) == expected
