"""Public functions give the same results under JAX's strict modes and `debug_nans`.

The data are float32, and the parameters NumPy's float64 and integers, so that every
product of the two is a promotion.
"""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from cases import TALL, case
from matplotlib import pyplot

import jaxmc
from jaxmc import datafits, features, sampling, theory
from jaxmc.sklearn import LowRankImputer

KEY, C = jax.random.key(0), case(skew=3)
Z, HALF, TWO = C.data.astype(np.float32), np.float64(0.5), np.int64(2)
TABLE = np.where(C.mask, Z, np.nan)
P = jaxmc.Marginals(np.float32(C.weights.row), np.arange(1, 17))
CHANCES = np.float32(np.outer(*C.weights) / 4)
ENTRIES = *np.nonzero(C.mask), Z[C.mask]


@contextlib.contextmanager
def modes(is_strict):
    with (
        jax.numpy_rank_promotion("raise" if is_strict else "allow"),
        jax.numpy_dtype_promotion("strict" if is_strict else "standard"),
        jax.debug_nans(is_strict),
    ):
        yield


def assert_the_modes_change_nothing(call):
    with modes(True):
        found = jax.tree.leaves(call())
    with modes(False):
        expected = jax.tree.leaves(call())
    assert found
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)


def obs(layout="dense"):
    return C.obs(layout, np.float32)


def halves():
    return jaxmc.split(KEY, obs(), HALF)


def every_method(fit):
    x, counts = jnp.asarray(Z), jnp.arange(16) % 2
    methods = fit.value, fit.conjugate, fit.derivative, fit.curvature
    return [method(x, counts) for method in methods], fit.mean(x), fit.accepts(counts)


def on_identity(block):
    return block.matmul(jnp.eye(block.shape[1], dtype=jnp.float32))


QUICK = {
    "observe": lambda: jaxmc.observe(TABLE),
    "observe on the device": lambda: jaxmc.observe(jax.device_put(TABLE), C.mask * 1),
    "observe a list": lambda: jaxmc.observe([[1, np.nan]]),
    "with_values": lambda: obs("sparse").with_values(ENTRIES[0]).values,
    "with unread NaN": lambda: obs().with_values(TABLE.tolist()),
    "split": halves,
    "marginals": lambda: (jaxmc.marginals(obs("sparse")), jaxmc.marginals(C.mask)),
    "marginals_from_draws": lambda: jaxmc.marginals_from_draws(*ENTRIES[:2], TALL),
    "smoothed_weights": lambda: jaxmc.smoothed_weights(P, HALF),
    "uniform_weights": lambda: jaxmc.uniform_weights(TALL),
    "svt": lambda: jaxmc.svt(Z, TWO),
    "weighted_prox": lambda: jax.grad(
        lambda z: jaxmc.weighted_prox(z, HALF, C.weights).sum()
    )(Z),
    "sigma_update": lambda: jaxmc.sigma_update(obs(), C.truth),
    "plain_lambda": lambda: jaxmc.plain_lambda(obs(), HALF, TWO),
    "scaled_lambda": lambda: jaxmc.scaled_lambda(obs(), HALF, TWO),
    "plan": lambda: theory.plan(P, TWO, coherence=3 * HALF, alpha=HALF, eps=HALF),
    "hoeffding_samples": lambda: jax.grad(jaxmc.hoeffding_samples, 1)(P, HALF, HALF),
    "chernoff_samples": lambda: theory.chernoff_samples(P, TWO, HALF),
    "coherence": lambda: theory.coherence(Z, 2),
    "paper_smoothed_weights": lambda: theory.paper_smoothed_weights(P),
    "theorem_weights": lambda: theory.theorem_weights(P, TWO, 3 * HALF),
    "leverage_condition": lambda: theory.leverage_condition(CHANCES, C.truth, 2),
    "weighted_condition": lambda: theory.weighted_condition(CHANCES, C.weights, TWO),
    "estimated_condition": lambda: theory.estimated_condition(CHANCES, P, C.weights, 2),
    "learned_condition": lambda: theory.learned_condition(CHANCES, TWO, alpha=HALF),
    "unweighted_condition": lambda: theory.unweighted_condition(CHANCES, TWO),
    "power_law": lambda: sampling.power_law(TALL, np.float32(1)),
    "bernoulli": lambda: sampling.bernoulli(KEY, P, 50 * TWO),
    "pattern": lambda: features.pattern(obs(), HALF, TWO),
    "smooth": lambda: features.smooth(24, TWO, np.float32(1), HALF),
    "graph": lambda: features.graph([0, 1], [1, 2], 3, HALF, np.float32([1, 2])),
    "sparse": lambda: features.sparse(scipy.sparse.csr_array(Z), HALF),
    "centred": lambda: on_identity(features.centred(features.pattern, obs()).col[0]),
    "Squared": lambda: every_method(datafits.Squared()),
    "Huber": lambda: every_method(datafits.Huber(HALF)),
    "Logistic": lambda: every_method(datafits.Logistic()),
    "Poisson": lambda: every_method(datafits.Poisson()),
}


def huber(predicted, observed):
    return optax.huber_loss(predicted, observed)


def scaled_rows(params, train):
    return {"features": jaxmc.Features(row=params["scale"] * Z[:, :2])}


def tuned(**options):
    result = jaxmc.tune(KEY, obs(), **options)
    return result.params, result.history, result.solution


def stepped():
    tuner = jaxmc.Tuner(loss=huber, terms=scaled_rows, tol=HALF**12)
    start = {"offsets": True, "scale": jaxmc.Hyperparameter(HALF, log=True, high=TWO)}
    state = jax.jit(lambda train: tuner.init(train, start))(halves()[0])
    return jax.jit(tuner.update)(state, *halves())


def debiased():
    @jax.jit
    def errors(obs, shrunk):
        sol = jaxmc.debias(obs, shrunk)
        mean = jaxmc.standard_error(obs, sol, form=np.ones(TALL))
        return sol.to_dense(), jaxmc.standard_error(obs, sol, 0, 1), mean

    return errors(obs(), jaxmc.solve_penalized(obs(), 2.0, max_rank=3))


def risk():
    def solve(obs):
        return jaxmc.solve_penalized(obs, TWO, offsets=HALF)

    return jaxmc.estimate_risk(KEY, solve, obs(), sigma=HALF)


def drawn(figure):
    axes = figure.axes[0]
    pyplot.close(figure)
    arrows = [x.U for x in axes.collections if hasattr(x, "U")]
    return arrows, [line.get_ydata() for line in axes.lines]


def answers(model):
    rows = (
        (TABLE[:4] > 0) + 0 * TABLE[:4]
        if model.report.loss == "logistic"
        else TABLE[:4]
    )
    return (
        dataclasses.asdict(model.report)["rank"],
        model.predict_interval([0, 1], 2),
        model.transform(jax.device_put(rows), min_count=12),
        model.transform_interval(rows),
        model.with_rows(([99], [0], [1.0])).top_k(99, 3, by="choice").score,
        model.factors.rows,
    )


SLOW = {
    "planted": lambda: sampling.planted(KEY, TALL, 2, decay=TWO, noise=np.float32(1)),
    "two_stage": lambda: sampling.two_stage(KEY, P, np.float32(100), 50 * TWO),
    "stage_one": lambda: sampling.stage_one(KEY, CHANCES, 50 * TWO),
    "with_replacement": lambda: sampling.with_replacement(KEY, P, 50 * TWO),
    "leveraged": lambda: sampling.leveraged(KEY, Z, 2, 99, uniform_share=HALF),
    "next_cells": lambda: [
        sampling.next_cells(KEY, obs(layout), 2, 5) for layout in ("dense", "sparse")
    ],
    "lambda_max": lambda: jaxmc.lambda_max(obs(), weights=C.weights, offsets=TWO),
    "noise_free_lambda": lambda: jaxmc.noise_free_lambda(KEY, obs(), weights=C.weights),
    "validation_loss": lambda: jax.grad(jaxmc.validation_loss, has_aux=True)(
        jaxmc.Params(HALF, HALF, HALF),
        *halves(),
        loss=huber,
        terms=lambda params, train: {"held_out_weights": np.ones(TALL)},
    ),
    "debias": debiased,
    "lambda_path": lambda: jaxmc.lambda_path(obs(), [1, 2], offsets=TWO),
    "cross_validate": lambda: jaxmc.cross_validate(KEY, obs(), [1, 2], mix=HALF),
    "estimate_risk": risk,
    "tune": lambda: tuned(offsets=True, folds=2, loss=huber, mix=HALF),
    "tune by risk": lambda: tuned(criterion="sure", sigma=HALF),
    "Tuner": stepped,
    "Tuner.run": lambda: jaxmc.Tuner(scaled=True, optimizer=optax.adam(0.1)).run(
        *halves(), max_evaluations=TWO
    ),
    "tune_many": lambda: jaxmc.tune_many(
        *jax.tree.map(lambda x: np.stack([x, x]), halves()), chunk=2
    ),
    "validation_surface": lambda: drawn(
        jaxmc.plots.validation_surface(*halves(), [0.1, 99], [0, 1], max_rank=1)
    ),
    "tuning_history": lambda: drawn(jaxmc.plots.tuning_history(tuned()[1])),
    "complete": lambda: jaxmc.complete(jax.device_put(TABLE), min_count=9),
    "impute": lambda: jaxmc.impute(TABLE, 2, method="weighted"),
    "fit": lambda: answers(jaxmc.fit(TABLE)),
    "fit in order": lambda: answers(jaxmc.fit(TABLE, ordered="rows", loss="huber")),
    "fit_entries": lambda: answers(jaxmc.fit_entries(*ENTRIES)),
    "fit_entries with features": lambda: answers(
        jaxmc.fit_entries(
            *ENTRIES[:2],
            ENTRIES[2] > 0,
            loss="logistic",
            method="pattern",
            col_features=Z[:2].T,
            cell_weights="propensity",
        )
    ),
    "sklearn": lambda: LowRankImputer(method="weighted").fit_transform(TABLE),
}


@pytest.mark.parametrize("name", QUICK)
def test_the_modes_change_nothing(name):
    assert_the_modes_change_nothing(QUICK[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_the_modes_change_no_sample_search_or_fit(name):
    assert_the_modes_change_nothing(SLOW[name])


def broadcasting(predicted, observed):
    return (predicted - observed) ** 2 * jnp.ones(TALL[1], predicted.dtype)


def promoting(params, train):
    return {"cell_weights": train.observed * train.values**2}


CALLERS = {
    "validation_loss": lambda **x: jaxmc.validation_loss({"lam": 1.0}, *halves(), **x),
    "Tuner": lambda **x: jaxmc.Tuner(**x).run(*halves()),
    "tune": lambda **x: jaxmc.tune(KEY, obs(), **x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLERS)
def test_the_modes_still_check_the_callers_own_functions(name):
    with modes(False):
        CALLERS[name](loss=broadcasting)
    with modes(True), pytest.raises(ValueError, match="rank_promotion"):
        CALLERS[name](loss=broadcasting)
    with modes(True), pytest.raises(ValueError, match="dtype_promotion"):
        CALLERS[name](terms=promoting)


@pytest.mark.slow
def test_new_limits_for_a_tuner_take_effect_and_compile_nothing(compilations):
    split, stack = halves(), jax.tree.map(lambda x: np.stack([x, x]), halves())

    def states(**limits):
        tuner = jaxmc.Tuner(**limits)
        first = tuner.update(tuner.init(split[0]), *split)
        last = tuner.run(*split, max_evaluations=1)
        many = jaxmc.tune_many(*stack, tuner=tuner, max_evaluations=1)
        return [jax.device_get(state.solution) for state in (first, last, many)]

    states()
    compilations.clear()
    loose, tight = states(tol=0.1), states(tol=np.float64(1e-4), max_steps=999)
    cut = states(tol=0, max_steps=1)
    assert not compilations
    for a, b, c in zip(loose, tight, cut, strict=True):
        assert np.all(b.gap <= 1e-4) and np.all((a.gap > 1e-4) & (a.gap <= 0.1))
        assert np.all(c.status == jaxmc.Status.MAX_STEPS)
