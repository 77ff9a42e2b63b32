"""A program written against the release at commit 3dda71b. It must pass unchanged.

It uses public names only, and asks nothing that a correct solver or tuner could fail:
no step counts, and no path of a search. Its shapes are those that other tests compile.
stored/released/ holds what that release wrote and answered.
"""

import ast
import contextlib
import functools
import inspect
import io
import json
import pkgutil
import re
import runpy
import shlex
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from cases import TALL, case, ratings, relative_error
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import jaxmc
from jaxmc import Evidence, Status, plots, sampling, sweeps, theory
from jaxmc.sklearn import LowRankImputer

STORED = Path(__file__).parent / "stored/released"
KEY = jax.random.key(0)


@functools.cache
def stored(name):
    return json.loads((STORED / f"{name}.json").read_text(encoding="utf-8"))


# The core

CASE = case(skew=10)
OBS, WEIGHTS, COUNT = CASE.obs(), CASE.weights, CASE.mask.sum()
SCALE = np.outer(*WEIGHTS)


def shrunk(matrix, tau):
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    return (u * np.maximum(s - tau, 0)) @ vt


def residual(sol):
    return (CASE.data - np.asarray(sol.to_dense()))[CASE.mask]


def test_observations():
    rows, cols = np.nonzero(CASE.mask)
    values = CASE.data[CASE.mask]
    dense = jaxmc.observe(CASE.data, observed=CASE.mask)
    sparse = jaxmc.observe_entries(rows, cols, values, TALL, devices=None)
    for obs, expected in ((dense, CASE.mask * CASE.data), (sparse, values)):
        assert isinstance(obs, jaxmc.Observations)
        assert (obs.shape, int(obs.count), np.sum(obs.observed)) == (TALL, COUNT, COUNT)
        assert_array_equal(obs.values, expected)
        assert_array_equal(obs.with_values(2 * expected).values, 2 * expected)
    holed = jaxmc.observe(np.where(CASE.mask, CASE.data, np.nan))
    assert_array_equal(holed.observed, CASE.mask)
    train, held_out = jaxmc.split(KEY, dense, fraction=0.25)
    assert int(held_out.count) == round(COUNT / 4)
    assert_array_equal(np.add(train.observed, held_out.observed, dtype=int), CASE.mask)


def test_marginals_and_weights():
    row, col = CASE.mask.sum(1) / COUNT, CASE.mask.sum(0) / COUNT
    drawn = jaxmc.marginals_from_draws(*np.nonzero(CASE.mask), shape=TALL)
    for p in (jaxmc.marginals(OBS), drawn):
        assert_allclose(p.row, row)
        assert_allclose(p.col, col)
    weights = jaxmc.smoothed_weights(jaxmc.Marginals(row=row, col=col), mix=0.3)
    assert_allclose(np.square(weights.row), 24 * 0.3 * row + 0.7)
    assert_allclose(np.square(weights.col), 16 * 0.3 * col + 0.7)
    assert_array_equal(np.outer(*jaxmc.uniform_weights(TALL)), np.ones(TALL))


def test_proximal_operators():
    assert_allclose(jaxmc.svt(CASE.data, tau=2.0), shrunk(CASE.data, 2), atol=1e-10)
    weights = jaxmc.Weights(row=WEIGHTS.row, col=WEIGHTS.col)
    found = jaxmc.weighted_prox(CASE.data, tau=2.0, weights=weights)
    assert_allclose(found, shrunk(SCALE * CASE.data, 2) / SCALE, atol=1e-10)


def test_a_solution_of_a_whole_matrix_has_its_closed_form():
    sol = jaxmc.solve_penalized(jaxmc.observe(CASE.data), 2.0, tol=1e-12)
    expected = shrunk(CASE.data, 2)
    values = np.linalg.svd(expected, compute_uv=False)
    assert isinstance(sol, jaxmc.Solution) and sol.converged and not sol.collapsed
    assert sol.status == Status.CONVERGED and sol.message == Status.CONVERGED.message
    assert sol.rank == 2 and sol.gap <= 1e-12
    assert_allclose(sol.to_dense(), expected, atol=1e-4)
    assert sol.predict(rows=2, cols=3) == approx(expected[2, 3], abs=1e-4)
    assert_allclose(sol.singular_values, values, atol=1e-4)
    assert_allclose(sol.dual, CASE.data - expected, atol=1e-4)
    for factor in map(np.asarray, (sol.left, sol.right)):
        assert_allclose(factor.T @ factor, np.diag(values), atol=1e-4)
    square = np.sum((CASE.data - expected) ** 2)
    assert sol.objective == approx(square / 2 + 2 * values.sum())
    assert sol.sigma == approx(np.sqrt(square / expected.size), rel=1e-4)
    assert not np.any(np.r_[sol.mean, sol.row_offsets, sol.col_offsets])


LIMITS = {"weights": WEIGHTS, "tol": 1e-8, "max_steps": 20_000, "max_rank": 16}
SOLVERS = {
    "exact": lambda init: jaxmc.solve_exact(OBS, init=init, **LIMITS),
    "bounded": lambda init: jaxmc.solve_bounded(OBS, delta=2.0, init=init, **LIMITS),
    "penalized": lambda init: jaxmc.solve_penalized(OBS, lam=1.0, init=init, **LIMITS),
    "scaled": lambda init: jaxmc.solve_scaled(OBS, lam=0.04, init=init, **LIMITS),
}


@pytest.mark.parametrize("kind", SOLVERS)
def test_each_solver_reaches_the_released_optimum(kind):
    cold, warm = SOLVERS[kind](None), SOLVERS[kind](SOLVERS["penalized"](None))
    for sol in (cold, warm):
        assert sol.converged and sol.gap <= 1e-8
        assert sol.objective == approx(stored("answers")["objectives"][kind], rel=1e-6)
        length = np.linalg.norm(residual(sol))
        nuclear = np.linalg.norm(SCALE * np.asarray(sol.to_dense()), "nuc")
        value = {
            "penalized": length**2 / 2 + nuclear,
            "scaled": 2 * length / COUNT**0.5 + 0.04 * nuclear,
        }.get(kind, nuclear)
        assert sol.objective == approx(value, rel=1e-6)
        assert length <= {"exact": 0, "bounded": 2}.get(kind, np.inf) + 1e-5


def test_offsets_meet_their_optimality_conditions():
    c = case(TALL[::-1])
    data = c.data + 3 + np.arange(16)[:, None] / 8
    obs, options = jaxmc.observe(data, c.mask), {"tol": 1e-12}
    for sol in (
        jaxmc.solve_penalized(obs, 1.0, offsets=(2.0, 0.5), **options),
        jaxmc.solve_scaled(obs, 0.04, offsets=(2.0, 0.5), **options),
    ):
        parts = sol.left, sol.right, sol.mean, sol.row_offsets, sol.col_offsets
        left, right, mean, a, b = map(np.asarray, parts)
        assert_allclose(sol.to_dense(), left @ right.T + mean + a[:, None] + b)
        r = c.mask * (data - np.asarray(sol.to_dense()))
        assert sol.converged and abs(r.sum()) < 1e-3
        assert_allclose(np.r_[r.sum(1), r.sum(0)], np.r_[2 * a, b / 2], atol=1e-3)


def test_each_status_has_its_cause():
    early = jaxmc.solve_penalized(OBS, 1.0, weights=WEIGHTS, tol=1e-12, max_steps=1)
    assert early.status == Status.MAX_STEPS and early.steps <= 1
    capped = jaxmc.solve_penalized(case(rank=5).obs(), 1.0, max_rank=3)
    assert capped.status == Status.RANK_CAPPED and "max_rank" in capped.message
    assert not (early.converged or capped.converged)
    assert "float64" in Status.PRECISION_FLOOR.message
    assert "invalid" in Status.INVALID_INPUT.message
    with pytest.raises(ValueError, match="lam"):
        jaxmc.solve_penalized(OBS, -1.0)


def test_the_scales_of_lambda():
    largest = np.linalg.norm(CASE.mask * CASE.data / SCALE, 2)
    length = np.linalg.norm(CASE.data[CASE.mask])
    assert jaxmc.lambda_max(OBS, weights=WEIGHTS, offsets=None) == approx(largest)
    scaled = jaxmc.lambda_max(OBS, weights=WEIGHTS, scaled=True)
    assert scaled == approx(2 * largest / COUNT**0.5 / length)
    assert jaxmc.sigma_update(OBS, x=np.zeros(TALL)) == approx(length / COUNT**0.5)
    assert jaxmc.plain_lambda(OBS, lam=0.25, sigma=0.5) == approx(COUNT / 16)
    assert jaxmc.scaled_lambda(OBS, lam=1.0, sigma=0.5) == approx(4 / COUNT)
    noise = np.random.default_rng(0).standard_normal((200, *TALL)) * CASE.mask
    ratios = np.array([np.linalg.norm(x / SCALE, 2) / np.linalg.norm(x) for x in noise])
    found = jaxmc.noise_free_lambda(KEY, OBS, weights=WEIGHTS, draws=4)
    assert found == approx(2 * ratios.mean() / COUNT**0.5, rel=0.25)


def test_the_gradient_in_lambda_has_its_closed_form():
    """The objective's derivative is the penalty's norm, by the envelope theorem."""

    def objective(lam):
        return jaxmc.solve_penalized(OBS, lam, weights=WEIGHTS, tol=1e-10).objective

    nuclear = np.sum(np.asarray(SOLVERS["penalized"](None).singular_values))
    assert jax.grad(objective)(1.0) == approx(nuclear, rel=1e-3)


def test_verdicts():
    matrix = case((18, 14)).truth
    observed = ~np.eye(18, 14, dtype=bool)
    verdict = jaxmc.certify_recovery(matrix, observed, rank=2, max_steps=50)
    assert isinstance(verdict, jaxmc.Verdict) and verdict.steps <= 50
    assert verdict.recovered and verdict.decided and not verdict.failed
    assert verdict.evidence == Evidence.CERTIFICATE
    u, _, vt = np.linalg.svd(matrix)
    y = np.asarray(verdict.witness)
    assert np.linalg.norm(y - u[:, :2] @ vt[:2], 2) <= 1 - verdict.margin < 1
    assert not y[~observed].any()
    observed[0] = False
    weights = case((18, 14), skew=4).weights
    verdict = jaxmc.certify_recovery(matrix, observed, weights=weights)
    assert verdict.failed and verdict.evidence in (Evidence.LINE, Evidence.DESCENT)
    blocks = np.kron(np.eye(2), np.ones((9, 7)))
    assert jaxmc.certify_recovery(blocks, blocks > 0).evidence == Evidence.NONE
    assert Evidence(4) is Evidence.INVALID_INPUT


# Tuning

NOISY = case((40, 30), noise=0.4)


def train_and_held_out():
    """A split that depends on no random key."""
    held = np.random.default_rng(0).random(NOISY.mask.shape) < 0.2
    return [jaxmc.observe(NOISY.data, NOISY.mask & part) for part in (~held, held)]


def held_out_errors(sol):
    errors = np.asarray(sol.to_dense()) - NOISY.data
    return errors[np.asarray(train_and_held_out()[1].observed)]


PATH = {"scaled": False, "offsets": None, "tol": None, "max_steps": 5000}
PATH |= {"max_rank": None}


def test_a_path_and_its_cross_validation():
    obs, lams = jaxmc.observe(NOISY.data), np.array([6.0, 8.0, 100.0, 5.0, 7.0])
    path = jaxmc.lambda_path(obs, lams, weights=None, **PATH)
    expected = [shrunk(NOISY.data, lam) for lam in lams]
    assert np.all(path.converged) and relative_error(path.to_dense(), expected) < 1e-3
    lams = [100.0, 1.5, 20.0]
    found = jaxmc.cross_validate(KEY, NOISY.obs(), lams, folds=3, mix=0.5, **PATH)
    assert isinstance(found, jaxmc.CrossValidation) and found.lam == 1.5
    assert_array_equal(found.lams, lams)
    assert_array_equal(found.status, np.full((3, 3), Status.CONVERGED))
    # The estimate is zero at the largest λ, so the folds' errors are the data.
    at_zero = np.mean(np.square(found.errors)[:, 0])
    assert at_zero == approx(np.mean(NOISY.data[NOISY.mask] ** 2), rel=0.01)


def test_the_validation_loss_and_its_gradient():
    train, held_out = train_and_held_out()

    def loss(lam, mix):
        params = {"lam": lam, "mix": mix}
        return float(jaxmc.validation_loss(params, train, held_out, tol=1e-13)[0])

    params = jaxmc.Params(lam=np.float64(3), mix=np.float64(0.5), offsets=None)
    with_gradient = jax.value_and_grad(jaxmc.validation_loss, has_aux=True)
    (value, sol), gradient = with_gradient(params, train, held_out, tol=1e-10)
    assert value == approx(np.sqrt(np.mean(held_out_errors(sol) ** 2)))
    by_lam = (loss(3.01, 0.5) - loss(2.99, 0.5)) / 0.02
    by_mix = (loss(3.0, 0.51) - loss(3.0, 0.49)) / 0.02
    assert (gradient.lam, gradient.mix) == approx((by_lam, by_mix), abs=2e-4)
    value, sol = jaxmc.validation_loss(
        jaxmc.Params(0.02), train, held_out, scaled=True, loss=lambda a, b: abs(a - b)
    )
    assert value == approx(np.mean(abs(held_out_errors(sol))))


def test_tune_and_its_plots():
    train, held_out = train_and_held_out()
    tuned = jaxmc.tune(KEY, train, validation=held_out, max_evaluations=60)
    assert isinstance(tuned, jaxmc.Tuned) and tuned.offsets is None
    assert tuned.loss == approx(stored("answers")["least loss"], rel=0.01)
    error = np.sqrt(np.mean(held_out_errors(tuned.solution) ** 2))
    assert tuned.solution.converged and error == approx(tuned.loss, rel=0.01)
    history, best = tuned.history, np.nanargmin(tuned.history.loss)
    assert isinstance(history, jaxmc.History) and history.offsets is None
    assert (history.lam[best], history.mix[best]) == approx((tuned.lam, tuned.mix))
    assert history.status[best] == Status.CONVERGED and history.rank[best] >= 2
    assert history.steps.shape == history.loss.shape and history.steps.sum() > 0

    drawn = plots.tuning_history(history).axes[0].lines[0].get_ydata()
    assert_array_equal(drawn, history.loss)
    figure, ax = pyplot.subplots()
    assert figure is plots.validation_surface(
        train, held_out, [1, 9], mixes=[0, 1], history=history, offsets=None, ax=ax
    )
    assert_array_equal(ax.lines[0].get_xdata(), history.lam)
    pyplot.close("all")


def test_the_options_of_tune():
    obs = NOISY.obs()
    fixed = jaxmc.tune(KEY, obs, lam=1.7, fraction=0.25, tol=1e-6, max_rank=30)
    assert fixed.lam == 1.7 and fixed.solution.gap <= 1e-6
    assert_allclose(fixed.history.lam, 1.7 * 0.75**0.5, rtol=1e-3)
    folded = jaxmc.tune(KEY, obs, folds=3, mix=0.1, start={"lam": 2.0}, progress=True)
    assert folded.mix == 0.1 and folded.history.lam[0] == approx(2)
    scaled = jaxmc.tune(KEY, obs, scaled=True)
    shifted = jaxmc.tune(KEY, obs.with_values(NOISY.data + 5), offsets=True)
    assert len(shifted.offsets) == shifted.history.offsets.shape[1] == 2
    adam, huber = optax.adam(0.2), optax.huber_loss
    own = jaxmc.tune(KEY, obs, optimizer=adam, loss=huber, max_evaluations=200)
    assert own.loss < 0.4**2 < 0.4 < scaled.loss
    for tuned, shift in ((fixed, 0), (folded, 0), (scaled, 0), (own, 0), (shifted, 5)):
        estimate = np.asarray(tuned.solution.to_dense()) - shift
        assert relative_error(estimate, NOISY.truth) < 0.3


def test_the_tuner_step_by_step(without_x64):
    obs = case(noise=0.4).obs(dtype=np.float32)
    train, held_out = jaxmc.split(KEY, obs, 0.2)
    tuner = jaxmc.Tuner()
    state, losses = tuner.init(train, start=None), []
    assert isinstance(state, jaxmc.TunerState) and state.loss == np.inf
    while not state.done and len(losses) < 60:
        state = tuner.update(state, train, held_out)
        losses.append(float(state.loss))
    assert state.done and state.evaluations == len(losses)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]
    assert isinstance(state.solution, jaxmc.Solution)
    loss, _ = jaxmc.validation_loss(state.params, train, held_out)
    assert loss == approx(losses[-1], rel=0.01)


def test_the_tuner_in_one_call():
    train, held_out = train_and_held_out()
    tuner = jaxmc.Tuner(
        scaled=False,
        fixed=("mix",),
        optimizer=optax.adam(0.2),
        loss=optax.l2_loss,
        tol=1e-5,
        max_steps=3000,
        max_rank=30,
    )
    state = tuner.run(train, held_out, start=jaxmc.Params(5.0, 0.5), max_evaluations=40)
    assert state.params.mix == 0.5 and state.evaluations <= 40
    assert (2 * float(state.loss)) ** 0.5 == approx(
        stored("answers")["least loss"], 0.03
    )


# Models. A fit that fixes λ, the mix and the offsets has one right answer.

USERS, FILMS, VALUES, HIDDEN = ratings()
ENTRIES = USERS[~HIDDEN], FILMS[~HIDDEN], VALUES[~HIDDEN]
VALIDATION = USERS[HIDDEN], FILMS[HIDDEN], VALUES[HIDDEN]
PAIRS = USERS[HIDDEN][::10], FILMS[HIDDEN][::10]
TABLE = np.where(HIDDEN, np.nan, VALUES).reshape(60, 30)
TABLE = pd.DataFrame(TABLE, pd.Index(USERS[::30], name="user"), FILMS[:30])
FIXED = {"lam": 2.0, "mix": 0.5, "offsets": (1.0, 4.0), "bounds": (0, 6)}
FIXED |= {"max_rank": 30, "tol": 1e-9}
FIXED_FLAGS = "--lam 2 --mix 0.5 --offsets 1,4 --bounds 0,6 --max-rank 30 --tol 1e-9"


@functools.cache
def fit_table():
    return jaxmc.fit(
        TABLE, scale=True, validation=None, folds=2, seed=1, progress=False, **FIXED
    )


@functools.cache
def fit_list():
    return jaxmc.fit_entries(*ENTRIES, scale=False, validation=VALIDATION, **FIXED)


def assert_released(predictions, name):
    assert_allclose(predictions, stored("answers")[name]["predictions"], atol=2e-3)


def at_pairs(table):
    return np.asarray(table, float).ravel()[HIDDEN][::10]


@pytest.mark.parametrize("name, fit", [("fit", fit_table), ("entries", fit_list)])
def test_a_fit_with_fixed_parameters_is_the_released_model(name, fit):
    model, released = fit(), stored("answers")[name]
    report = model.report
    assert isinstance(model, jaxmc.Model) and isinstance(report, jaxmc.Report)
    assert_released(model.predict(*PAIRS), name)
    assert (report.shape, report.count) == ((60, 30), 1500)
    assert (report.lam, report.mix, report.offsets) == (2, 0.5, (1, 4))
    assert report.scaled == (name == "fit") and report.rank == released["rank"]
    assert report.converged and report.gap <= 1e-9
    assert report.sigma == approx(released["sigma"], rel=1e-3)
    assert report.held_out_rmse < report.baselines["column means"]
    assert report.blocks == ((60, 30),) and "1,500 entries in 60 x 30" in str(report)
    assert not (report.text_columns or report.empty_rows or report.empty_columns)
    assert not (report.thin_rows or report.thin_columns)


def test_tuned_fits_come_near_the_noise():
    model = jaxmc.fit_entries(*ENTRIES, folds=3, seed=1, progress=True)
    filled = jaxmc.complete(TABLE, min_count=1, seed=1)
    assert filled.mask(TABLE.isna()).equals(TABLE)
    for found in (model.predict(*VALIDATION[:2]), filled.to_numpy().ravel()[HIDDEN]):
        assert np.sqrt(np.mean((found - VALUES[HIDDEN]) ** 2)) < 0.15


def test_a_model_agrees_with_its_factors_and_its_file(tmp_path):
    model = fit_table()
    parts = model.factors
    assert isinstance(parts, jaxmc.Factors)
    whole = parts.rows @ parts.columns.T + parts.column_offsets
    whole += np.outer(parts.row_offsets, parts.scales)
    assert_released(at_pairs(whole.clip(0, 6)), "fit")
    assert_released(at_pairs(model.transform(TABLE)), "fit")
    model.save(path=tmp_path / "model")
    loaded = jaxmc.load(path=tmp_path / "model")
    assert loaded.report == model.report
    assert_array_equal(loaded.predict(*PAIRS), model.predict(*PAIRS))


def test_the_imputer():
    imputer = LowRankImputer(scale=True, folds=2, random_state=1, **FIXED)
    assert_released(at_pairs(imputer.fit(TABLE).transform(TABLE)), "fit")
    assert imputer.model_.report.lam == 2


# The ids of the stored models.
ROWS = np.array(["Åland", "007", *(f"row {k}" for k in range(10))])
COLUMNS = np.array(["007", "é", *"cdefgh"])


def answers_of(model):
    """What every method says of a stored model."""
    pairs = np.repeat([*ROWS[:4], "unknown"], 8), np.tile(COLUMNS, 5)
    new = np.array([[4, 5, np.nan, 2, np.nan, 3, 1, np.nan], [3] + [np.nan] * 7])
    new = pd.DataFrame(new, ["new", "thin"], COLUMNS)
    best = model.with_rows(new).top_k(["new", *ROWS[:4]], k=2, min_count=1)
    found = {
        "predict": model.predict(*pairs, min_count=3),
        "predict_interval": model.predict_interval(*pairs, level=0.8, min_count=3),
        "predict_status": model.predict_status(*pairs, min_count=3),
        "transform": model.transform(new, min_count=2),
        "transform_interval": model.transform_interval(new, level=0.5, min_count=1),
        "transform_status": model.transform_status(new, min_count=2),
        "top_k": best[["row", "column"]],
        "top_k numbers": best[["place", "prediction"]],
    }
    for name in stored("interface")["names"]["jaxmc.Factors"]["tuple"]:
        found[f"factors.{name}"] = getattr(model.factors, name)
    found = {name: np.asarray(x).tolist() for name, x in found.items()}
    fields = stored("interface")["names"]["jaxmc.Report"]["attributes"]
    return found | {"report": {name: getattr(model.report, name) for name in fields}}


@pytest.mark.filterwarnings("ignore:.*(unknown|undetermined):RuntimeWarning")
@pytest.mark.parametrize("name", ["table.jaxmc", "ratings.jaxmc"])
def test_a_released_model_opens_whole(name):
    found, expected = answers_of(jaxmc.load(STORED / name)), stored("answers")[name]
    assert found.keys() == expected.keys()
    assert json.loads(json.dumps(found.pop("report"))) == expected["report"]
    for key, value in found.items():
        if np.asarray(value).dtype.kind == "U":
            assert value == expected[key], key
        else:
            assert_allclose(value, expected[key], rtol=1e-7, atol=1e-9, err_msg=key)


# Sampling and theory


def test_samplers():
    p = sampling.power_law((5, 7), exponent=1.2)
    row, col = (np.arange(1, n + 1) ** -1.2 for n in (5, 7))
    cells = np.outer(row, col) / row.sum() / col.sum()
    assert_allclose(np.outer(*p), cells)
    counts = np.asarray(sampling.draw_counts(KEY, p, draws=100_000))
    assert counts.sum() == 100_000
    assert_allclose(counts / 100_000, cells, atol=0.01)
    few = np.asarray(sampling.draw_counts(KEY, p, 30))
    sample = sampling.with_replacement(KEY, p, draws=30)
    assert_array_equal(sample.observed, few > 0)
    assert_allclose(sample.empirical.row, few.sum(1) / 30)
    chances = np.minimum(12 * cells, 1)
    assert_allclose(sampling.bernoulli_probabilities(p, expected=12), chances)
    estimate = sampling.stage_one(KEY, p, draws=10**10)
    both = sampling.two_stage(KEY, p, draws=10**10, expected=12)
    for found in (estimate, both.empirical, sample.true):
        assert_allclose(np.outer(*found), cells, atol=1e-4)
    for found in (both, sampling.bernoulli(KEY, p, expected=12)):
        mask = np.asarray(found.observed)
        assert mask[chances == 1].all() and abs(mask.sum() - chances.sum()) < 8
    assert sampling.Sample(observed=mask, true=p, empirical=estimate)[1] is p


def test_planted_matrices_and_their_leverage():
    matrix = np.asarray(sampling.planted(KEY, (80, 60), rank=3, decay=1.0))
    noisy = np.asarray(sampling.planted(KEY, (80, 60), 3, decay=1.0, noise=0.5))
    assert np.linalg.matrix_rank(matrix) == 3 and np.linalg.norm(matrix) == approx(1)
    assert np.linalg.norm(noisy - matrix) == approx(0.5, rel=0.05)
    u, _, vt = np.linalg.svd(matrix)
    expected = np.r_[80 * np.mean(u[:, :3] ** 2, 1), 60 * np.mean(vt[:3] ** 2, 0)]
    assert_allclose(np.hstack(theory.leverage_scores(matrix, rank=3)), expected)
    assert theory.coherence(matrix, rank=3) == approx(expected.max())


LEVELS = {"alpha": 0.2, "eps": 0.1}
UNIFORM = jaxmc.Marginals(np.full(12, 1 / 12), np.full(12, 1 / 12))


def test_the_papers_bounds_and_weights_under_uniform_sampling():
    hoeffding = np.ceil(np.log(48 / 0.1) / 2 / (0.2 / 12) ** 2)
    chernoff = np.ceil(2.2 * np.log(48 / 0.1) / (0.2**2 / 12))
    assert jaxmc.hoeffding_samples(UNIFORM, two_sided=True, **LEVELS) == hoeffding
    assert theory.chernoff_samples(UNIFORM, two_sided=True, **LEVELS) == chernoff
    assert theory.hoeffding_samples is jaxmc.hoeffding_samples
    plan = theory.plan(UNIFORM, rank=2, coherence=1.5, **LEVELS)
    assert isinstance(plan, theory.Plan)
    assert (plan.hoeffding, plan.chernoff) == (hoeffding, chernoff)
    assert (plan.relaxation, plan.price) == approx((1, 1.5**2))
    assert_allclose(theory.paper_smoothed_weights(UNIFORM), 12**-0.5 / 2 + 1 / 24)
    assert_allclose(theory.theorem_weights(UNIFORM, rank=2, coherence=1.5), 432**-0.5)


def test_the_papers_conditions_under_uniform_sampling():
    """With μ₀ r = 3, each sum is over the four least of twelve equal numbers."""
    half, ones = np.full((12, 12), 0.5), jaxmc.uniform_weights((12, 12))
    estimated = theory.estimated_condition(half, UNIFORM, ones, 2, 1.5, **LEVELS)
    for condition, margin, probability in [
        (theory.leverage_condition(half, half, rank=1), 3, 1),
        (theory.unweighted_condition(half, rank=2, coherence=1.5), 2, 1),
        (theory.weighted_condition(half, ones, rank=2, coherence=1.5), 1, 1),
        (estimated, 1 / 1.2**2, 0.9),
        (theory.learned_condition(half, 2, 1.5, **LEVELS), 1 / 1.5**2, 0.9),
    ]:
        assert isinstance(condition, theory.Condition)
        assert condition.margin == approx(margin / np.log(24) ** 2)
        assert condition.probability == approx(probability)


# Sweeps

GRID = {"size": 20, "ranks": 1, "rates": [0.5, 2, 8], "exponents": 1.2}
GRID |= {"weights": ["uniform", "empirical"], "method": "certificate"}
PARTS = {"matrix": "gaussian", "sampler": "with-replacement", "seed": 0}
VERDICTS = ["rate", "weights", "trial", "revealed", "recovered", "failed"]


def assert_released_trials(trials, count):
    expected = pd.DataFrame(stored("answers")["sweep"]).query(f"trial < {count}")
    assert trials[VERDICTS].to_dict("list") == expected.to_dict("list")


def test_a_released_sweep_opens_and_resumes(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    before = sweeps.load(folder)
    assert_released_trials(before, 8)
    summary = pd.read_csv(STORED / "sweep/summary.csv")
    pd.testing.assert_frame_equal(sweeps.summarize(before)[summary.columns], summary)
    after = sweeps.run(
        **GRID, **PARTS, trials=16, folder=folder, chunk=8, progress=True
    )
    assert_released_trials(after, 16)
    assert after.query("trial < 8").reset_index(drop=True).equals(before)
    assert sweeps.load(folder).equals(after) and after.attrs == before.attrs
    matrix, sample = sweeps.instance(20, 1, 2, trial=3, exponent=1.2, **PARTS)
    assert np.linalg.matrix_rank(matrix) == 1
    revealed = after.query("rate == 2 and trial == 3").revealed
    assert revealed.tolist() == [sample.observed.mean()] * 2


def test_transitions_and_their_plots():
    trials = sweeps.load(STORED / "sweep")
    trials["recovered"] = trials.trial < trials.rate.map({0.5: 0, 2: 2, 8: 6})
    trials["failed"] = ~trials.recovered
    assert_allclose(sweeps.transitions(trials).rate, [4, 4])
    curve = plots.recovery_curves(trials, x="rate").axes[0].lines[0]
    assert_allclose(curve.get_xydata(), [[0.5, 0], [2, 0.25], [8, 0.75]])
    assert_allclose(plots.phase_diagram(trials).axes[0].lines[0].get_xydata(), [[4, 1]])
    pyplot.close("all")


# The command line


def command(line):
    """Runs ``python -m jaxmc`` in this process, and returns its standard output."""
    with (
        mock.patch("sys.argv", ["jaxmc", *shlex.split(line)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_module("jaxmc", run_name="__main__")
    assert not end.value.code
    return output.getvalue()


@pytest.fixture
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_command_predicts_pairs(in_new_folder):
    for name, entries in (("in", ENTRIES), ("held", VALIDATION), ("pairs", PAIRS)):
        columns = dict(zip(("user", "film", "stars"), entries, strict=False))
        pd.DataFrame(columns).to_csv(f"{name}.csv", index=False)
    pairs = "--entries user,film,stars --predict pairs.csv"
    report = command(
        f"complete in.csv {pairs} {FIXED_FLAGS} --no-scale --validation held.csv "
        "--interval 0.8 --status --min-count 1 --save model -o out.csv"
    )
    found = pd.read_csv("out.csv")
    assert_released(found.prediction, "entries")
    interval = fit_list().predict_interval(*PAIRS, 0.8)
    assert_allclose([found.low, found.high], interval, atol=2e-3)
    assert (found.status == "filled").all() and "1,500 entries" in report
    again = command(f"complete --model model {pairs} --quiet")
    assert pd.read_csv(io.StringIO(again)).prediction.equals(found.prediction)


def test_the_command_fills_tables(in_new_folder):
    table = TABLE.assign(année=2020)
    text = "skip|this|line\n" + table.to_csv(sep="|", decimal=",", na_rep="-99")
    Path("in.txt").write_bytes(text.encode("cp1252"))
    command(
        f"complete in.txt {FIXED_FLAGS} --scale --folds 2 --seed 1 --separator | "
        "--decimal , --encoding cp1252 --skip-rows 1 --missing -99 --labels user,année "
        "--header --save model --output out.csv"
    )
    found = pd.read_csv("out.csv", index_col="user")
    assert (found.pop("année") == 2020).all()
    assert_released(at_pairs(found), "fit")
    with pd.ExcelWriter("in.xlsx") as book:
        pd.DataFrame(["A cover note"]).to_excel(book, sheet_name="cover")
        TABLE.to_excel(book, sheet_name="data", header=False, index=False)
    command("complete in.xlsx --sheet data --no-header --model model -o out.npy")
    assert_released(at_pairs(np.load("out.npy")), "fit")


def test_the_command_sweeps(in_new_folder):
    line = (
        "sweep --size 20x20 --ranks 1 --rates 0.5,2,8 --exponents 1.2 --seed 0 "
        "--weights uniform,empirical --method certificate --chunk 8 --workers 1"
    )
    assert not command(f"{line} --trials 3 --quiet -o runs")
    assert "undecided" in command(f"{line} --trials 8 --output runs")
    assert_released_trials(sweeps.load("runs"), 8)


def test_the_command_describes_itself():
    assert re.match(r"\d+\.\d+", command("--version"))
    assert command("-h") == command("--help") != ""


# The interface


def parameters(function):
    """The name, kind and default of each, as text."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def flags(subcommand):
    text = command(f"{subcommand} --help")
    # The lines that define flags are indented less than those that describe them.
    heads = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(heads))))


def accepts_every_released_call(now, released):
    def positional(found):
        return [name for name, kind, _ in found if kind == "POSITIONAL_OR_KEYWORD"]

    today = {name: (kind, default) for name, kind, default in now}
    for name, kind, default in released:
        new_kind, new_default = today.pop(name, (None, None))
        is_freer = (kind, new_kind) == ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        if not (new_kind == kind or is_freer) or default not in (None, new_default):
            return False
    order = positional(released)
    return positional(now)[: len(order)] == order and all(
        default is not None or kind.startswith("VAR")
        for kind, default in today.values()
    )


@pytest.mark.parametrize(
    "now, is_compatible",
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1, **options: 0, False),
    ],
)
def test_only_optional_additions_count_as_compatible(now, is_compatible):
    released = parameters(lambda a, b=1, *, c=2: 0)
    assert accepts_every_released_call(parameters(now), released) == is_compatible


def test_the_interface_holds_the_released_one():
    for name, released in stored("interface")["names"].items():
        item = pkgutil.resolve_name(name)
        if "parameters" in released:
            now = parameters(item)
            assert accepts_every_released_call(now, released["parameters"]), name
        for member, value in released.get("values", {}).items():
            assert item[member] == value, name
        fields = released.get("tuple", [])
        assert list(getattr(item, "_fields", ()))[: len(fields)] == fields, name
    for subcommand, released in stored("interface")["flags"].items():
        assert set(released) <= set(flags(subcommand))


def test_this_program_uses_every_released_name_parameter_and_flag():
    nodes = list(ast.walk(ast.parse(Path(__file__).read_text(encoding="utf-8"))))

    def last_name(node):
        return getattr(node, "attr", getattr(node, "id", None))

    def passed(call, names):
        """A starred argument counts for the required parameters that follow it."""
        is_starred = any(isinstance(x, ast.Starred) for x in call.args)
        for k, (name, _, default) in enumerate(names):
            if k < len(call.args) or (is_starred and default is None):
                yield name
        for x in call.keywords:
            yield from [x.arg] if x.arg else globals().get(last_name(x.value), ())

    mentioned, unused = set(map(last_name, nodes)), []
    for name, released in stored("interface")["names"].items():
        short = name.rpartition(".")[2]
        members = (released.get(k, ()) for k in ("values", "tuple", "attributes"))
        unused += [(name, x) for x in {short}.union(*members) - mentioned]
        wanted = [p for p in released.get("parameters", ()) if p[1] != "VAR_KEYWORD"]
        calls = (x for x in nodes if last_name(getattr(x, "func", None)) == short)
        given = {x for call in calls for x in passed(call, wanted)}
        unused += [(name, p[0]) for p in wanted if p[0] not in given]
    texts = (x.value for x in nodes if isinstance(x, ast.Constant))
    words = {word for text in texts for word in str(text).split()}
    for subcommand, released in stored("interface")["flags"].items():
        unused += [(subcommand, flag) for flag in set(released) - words]
    assert not unused
