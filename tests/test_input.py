"""Faults in concrete input raise errors that name them."""

import jax
import numpy as np
import pandas as pd
import pytest
from cases import TALL, WIDE, case

import jaxmc
from jaxmc import Weights, observe, observe_entries, solve_penalized

OBS = case().obs()
ROW, COL = np.ones(TALL[0]), np.ones(TALL[1])
TABLE = np.where(case().mask, case().data, np.nan)[:, :4]
J = np.complex128(0.5 + 0.5j)
P = jaxmc.Marginals(ROW, COL)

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
    "init must be a Solution": lambda: solve_penalized(OBS, 1.0, init=np.ones(3)),
    "mix must be at most 1": lambda: jaxmc.smoothed_weights(jaxmc.marginals(OBS), 2),
    "z must be finite": lambda: jaxmc.svt([[np.inf]], 1.0),
    "integer type, not None": lambda: solve_penalized(OBS, None),
    "empty: it has 0 rows and 0": lambda: jaxmc.complete(pd.DataFrame()),
    "empty: it has 0 rows and 2": lambda: jaxmc.fit(pd.DataFrame(columns=["a", "b"])),
    "is the float 1.0": lambda: jaxmc.complete(TABLE, min_count=1.0),
    "seed must be a whole": lambda: jaxmc.impute(TABLE, seed=1.0),
    "bounds must be": lambda: jaxmc.fit(TABLE, bounds=(J, None)),
    "max_steps must be finite": lambda: jaxmc.Tuner(max_steps=-1).update(
        None, OBS, OBS
    ),
    "fraction must be at most": lambda: jaxmc.split(jax.random.key(0), OBS, 20),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_error_names_the_fault(message):
    with pytest.raises((ValueError, TypeError), match=message):
        FAULTS[message]()


COMPLEX = {
    "lam": lambda: solve_penalized(OBS, J),
    "traced lam": lambda: jax.jit(solve_penalized)(OBS, J),
    "tol": lambda: solve_penalized(OBS, 1.0, tol=J),
    "offsets": lambda: solve_penalized(OBS, 1.0, offsets=J),
    "delta": lambda: solve_penalized(OBS, 1.0, datafit=jaxmc.datafits.Huber(J)),
    "tau": lambda: jaxmc.svt(OBS.values, J),
    "mix": lambda: jaxmc.smoothed_weights(P, J),
    "alpha": lambda: jaxmc.hoeffding_samples(P, J, 0.05),
    "weights": lambda: jaxmc.theory.weighted_condition(
        np.ones(TALL), Weights(J * ROW, COL), 1
    ),
    "the tuner's tol": lambda: jaxmc.Tuner(tol=J).update(None, OBS, OBS),
    "max_evaluations": lambda: jaxmc.Tuner().run(OBS, OBS, max_evaluations=J),
    "a bound": lambda: jaxmc.Tuner(terms=dict).init(
        OBS, {"a": jaxmc.Hyperparameter(1.0, low=J)}
    ),
    "a surface": lambda: jaxmc.plots.validation_surface(OBS, OBS, [1, 1 + J]),
    "a table": lambda: jaxmc.complete(J * TABLE),
    "a table of objects": lambda: jaxmc.complete((J * TABLE).astype(object)),
    "entries": lambda: jaxmc.fit_entries([0, 1], [0, 1], np.array([1, J], object)),
    "cell weights": lambda: jaxmc.fit(TABLE, cell_weights=np.full(TABLE.shape, J)),
    "labelled cell weights": lambda: jaxmc.fit(
        pd.DataFrame(TABLE), cell_weights=pd.DataFrame(np.full(TABLE.shape, J))
    ),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_an_imaginary_part_is_never_dropped(name):
    with pytest.raises((ValueError, TypeError), match="real numbers"):
        COMPLEX[name]()


def test_a_model_names_the_fault_in_its_arguments():
    model = jaxmc.fit(TABLE)
    for message, call in {
        "min_count must be an integer": lambda: model.predict(0, 0, min_count=1.0),
        "min_count cannot be complex": lambda: model.top_k(0, min_count=J),
        "level must be between": lambda: model.predict_interval(0, 0, J),
        "holds complex numbers": lambda: model.transform(J * TABLE),
        "empty: it has 0 rows and 4": lambda: model.transform(TABLE[:0]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_unobserved_cells_are_never_read():
    obs = observe([[np.inf, 0.0], [np.nan, 2.0]], [[False, True], [False, True]])
    assert obs.count == 2 and obs.values.tolist() == [[0, 0], [0, 2]]


def test_a_masked_array_brings_its_mask():
    obs = observe(np.ma.masked_equal([[1, -9], [0, 2]], -9))
    assert obs.observed.tolist() == [[True, False], [True, True]]
