"""Faults in concrete input raise errors that name them."""

import jax
import numpy as np
import pytest
from cases import TALL, WIDE, case

import jaxmc
from jaxmc import Weights, observe, observe_entries, solve_penalized

OBS = case().obs()
ROW, COL = np.ones(TALL[0]), np.ones(TALL[1])

FAULTS = {
    r"cell \(0, 1\) is inf": lambda: observe([[1.0, np.inf]]),
    r"cell \(0, 0\) is nan": lambda: observe([[np.nan, 1.0]], [[True, True]]),
    r"entry 1, cell \(1, 0\)": lambda: observe_entries(
        [0, 1], [0, 0], [1, np.nan], (2, 1)
    ),
    "is -inf": lambda: OBS.with_values(np.full(TALL, -np.inf)),
    "no observations": lambda: observe([[np.nan]]),
    "at least one": lambda: observe_entries([], [], [], (2, 2)),
    "two axes": lambda: observe([1.0, 2.0]),
    "mask has shape": lambda: observe(np.ones((2, 2)), np.ones((2, 3), bool)),
    "counts > 0": lambda: observe(np.ones((1, 2)), [[2, 0]]),
    "need shape": lambda: OBS.with_values(np.ones(WIDE)),
    "one length": lambda: observe_entries([0], [0, 1], [1.0], (2, 2)),
    "index 2, which is out": lambda: observe_entries([2], [0], [1.0], (2, 2)),
    "index -1, which is out": lambda: observe_entries([0], [-1], [1.0], (2, 2)),
    "integer indices": lambda: observe_entries([0.5], [0], [1.0], (2, 2)),
    r"\(1, 0\) is repeated": lambda: observe_entries([1, 1], [0, 0], [1, 2], (2, 2)),
    "real numbers": lambda: observe([[1j]]),
    "with_values inside": lambda: jax.jit(
        lambda i: observe_entries(i, i, [1.0], (1, 1))
    )(np.zeros(1, int)),
    "Make them with": lambda: solve_penalized(np.ones((2, 2)), 1.0),
    "lam must be finite": lambda: solve_penalized(OBS, -1.0),
    "but is nan": lambda: jaxmc.solve_scaled(OBS, np.nan),
    "delta must be finite": lambda: jaxmc.solve_bounded(OBS, -1.0),
    "Use jax.vmap": lambda: solve_penalized(OBS, np.ones(3)),
    "entry 0 is -1": lambda: solve_penalized(OBS, 1.0, weights=Weights(-ROW, COL)),
    "length 24": lambda: solve_penalized(OBS, 1.0, weights=Weights(COL, ROW)),
    "mix below 1": lambda: jaxmc.solve_exact(OBS, weights=Weights(ROW, 0 * COL)),
    "ridge penalty": lambda: solve_penalized(OBS, 1.0, offsets=True),
    "finite and positive": lambda: solve_penalized(OBS, 1.0, offsets=(1.0, 0.0)),
    "at least 1": lambda: solve_penalized(OBS, 1.0, max_rank=0),
    "integer, but is the float 2.5": lambda: solve_penalized(OBS, 1.0, max_rank=2.5),
    "static argument": lambda: jax.jit(lambda k: jaxmc.solve_rank(OBS, k))(2),
    "init must be a Solution": lambda: solve_penalized(OBS, 1.0, init=np.ones(TALL)),
    "mix must be at most 1": lambda: jaxmc.smoothed_weights(jaxmc.marginals(OBS), 2),
    "z must be finite": lambda: jaxmc.svt([[np.inf]], 1.0),
    "fraction must be at most": lambda: jaxmc.split(jax.random.key(0), OBS, 20),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_error_names_the_fault(message):
    with pytest.raises((ValueError, TypeError), match=message):
        FAULTS[message]()


def test_unobserved_cells_are_never_read():
    obs = observe([[np.inf, 0.0], [np.nan, 2.0]], [[False, True], [False, True]])
    assert obs.count == 2 and obs.values.tolist() == [[0, 0], [0, 2]]


def test_a_masked_array_brings_its_mask():
    obs = observe(np.ma.masked_equal([[1, -9], [0, 2]], -9))
    assert obs.observed.tolist() == [[True, False], [True, True]]
