"""Paths, cross-validation and the tuner, against plain loops and grids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import case, relative_error, slow

import jaxmc
from jaxmc import plots
from jaxmc._observations.splitting import fold, shuffled_positions
from jaxmc._solvers import driver
from jaxmc._solvers.start import zero_solution
from jaxmc._tuning import host, hyperparameters, search

KEY = jax.random.key(0)
C = case((40, 30), noise=0.4)
C = C._replace(mask=C.mask & (np.add.outer(np.arange(40), np.arange(30)) % 47 < 38))
OBS = C.obs()
TRAIN, HELD_OUT = jaxmc.split(KEY, OBS, 0.2)
GROWTH = float(OBS.count / TRAIN.count) ** 0.5


def loss_at(lam, mix, **options):
    params = {"lam": lam, "mix": mix}
    return float(jaxmc.validation_loss(params, TRAIN, HELD_OUT, **options)[0])


@functools.cache
def grid_best():
    lams, mixes = np.geomspace(0.3, 10, 15), np.linspace(0, 1, 7)
    return min(loss_at(lam, mix) for lam in lams for mix in mixes)


def tune(**options):
    return jaxmc.tune(KEY, TRAIN, validation=HELD_OUT, **options)


def test_path_matches_separate_solves_in_fewer_steps():
    lams = np.array([2.0, 2.2, 100.0, 1.8, 2.1])
    path = jaxmc.lambda_path(OBS, lams)
    separate = [jaxmc.solve_penalized(OBS, lam) for lam in lams]
    assert path.converged.all()
    assert np.allclose(path.objective, [s.objective for s in separate], rtol=2e-7)
    assert int(path.steps.sum()) < sum(int(s.steps) for s in separate)


def test_cross_validation_matches_a_loop_over_folds():
    lams = [20.0, 1.5, 0.05]
    result = jaxmc.cross_validate(KEY, OBS, lams, folds=3, mix=0.5)
    splits = [fold(OBS, shuffled_positions(KEY, OBS), k, 3) for k in range(3)]
    assert (sum(np.array(held.observed, int) for _, held in splits) == C.mask).all()
    expected = [
        [jaxmc.validation_loss(jaxmc.Params(lam, 0.5), *pair)[0] for lam in lams]
        for pair in splits
    ]
    assert np.allclose(result.errors, expected, rtol=1e-4) and result.lam == 1.5


def test_validation_loss_takes_its_weights_from_the_training_part():
    weights = jaxmc.smoothed_weights(jaxmc.marginals(TRAIN), 0.7)
    errors = (jaxmc.solve_penalized(TRAIN, 2.0, weights=weights).to_dense() - C.data)[
        HELD_OUT.observed
    ]
    assert loss_at(2.0, 0.7) == pytest.approx(np.sqrt(np.mean(errors**2)))
    absolute = loss_at(2.0, 0.7, loss=lambda a, b: abs(a - b))
    assert absolute == pytest.approx(np.mean(np.abs(errors)))
    with pytest.raises(ValueError, match="one loss for each cell"):
        loss_at(2.0, 0.7, loss=lambda a, b: abs(a - b).mean())


@pytest.mark.parametrize("factor", [None, 100, 0.01])
@pytest.mark.parametrize("scaled", [False, slow(True)])
def test_tuner_matches_the_grid_from_any_start(scaled, factor):
    start = factor and {"lam": factor * tune(scaled=scaled).lam}
    tuned = tune(scaled=scaled, start=start)
    assert tuned.loss <= 1.001 * grid_best() and len(tuned.history.loss) <= 20
    again = loss_at(tuned.lam, tuned.mix, scaled=scaled)
    assert again == pytest.approx(tuned.loss, rel=1e-3)


def test_refit_uses_all_the_data_and_a_larger_lambda():
    tuned = jaxmc.tune(KEY, OBS)
    assert tuned.lam == pytest.approx(tune().lam * GROWTH)
    weights = jaxmc.smoothed_weights(jaxmc.marginals(OBS), tuned.mix)
    expected = jaxmc.solve_penalized(OBS, tuned.lam, weights=weights)
    assert relative_error(tuned.solution.to_dense(), expected.to_dense()) < 1e-5


def test_scaling_the_data_scales_the_answer():
    plain = jaxmc.tune(KEY, OBS, tol=1e-9)
    large = jaxmc.tune(KEY, OBS.with_values(1000 * OBS.values), tol=1e-9)
    assert np.allclose(large.history.lam, 1000 * plain.history.lam, rtol=1e-6)
    assert large.mix == pytest.approx(plain.mix, abs=1e-6)
    estimate = large.solution.to_dense() / 1000
    assert relative_error(estimate, plain.solution.to_dense()) < 1e-6


def test_fixed_parameters_stay():
    tuned = jaxmc.tune(KEY, OBS, lam=1.7)
    assert tuned.lam == 1.7 and np.allclose(tuned.history.lam, 1.7 / GROWTH)
    assert np.ptp(tuned.history.mix) > 0
    tuned = tune(mix=0.1)
    assert tuned.mix == 0.1 and (tuned.history.mix == 0.1).all()
    assert tuned.loss <= 1.001 * min(loss_at(x, 0.1) for x in np.geomspace(0.5, 5, 15))


@pytest.mark.slow
def test_folds_average_their_losses():
    tuned = jaxmc.tune(KEY, OBS, folds=3)
    best = tuned.history.loss.argmin()
    lam, mix = tuned.history.lam[best], tuned.history.mix[best]
    errors = jaxmc.cross_validate(KEY, OBS, [lam] * 3, folds=3, mix=mix).errors
    assert tuned.loss == pytest.approx(float(errors.mean()), rel=1e-3)
    assert tuned.lam == pytest.approx(lam * 1.5**0.5, rel=1e-2)


@pytest.mark.slow
def test_own_optimiser_and_loss():
    options = {"loss": optax.huber_loss}
    tuned = tune(optimizer=optax.adam(0.2), max_evaluations=200, **options)
    assert np.log(tuned.history.lam[0] / tuned.history.lam[1]) == pytest.approx(
        0.2, 1e-3
    )
    least = min(loss_at(x, tuned.mix, **options) for x in np.geomspace(0.5, 5, 15))
    assert tuned.loss <= 1.005 * least


@pytest.mark.parametrize("offsets", [(), slow((2.0, 5.0))])
def test_an_optimiser_gets_coordinates_for_offsets_only_if_there_are_some(offsets):
    received = []

    def update(grads, state, params, **extra):
        jax.debug.callback(lambda *x: received.append(x), grads, params, extra)
        return 0 * grads, state

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
    start = {"lam": 2.0, "mix": 0.25, "offsets": offsets or None}
    tune(optimizer=optimizer, start=start)
    ((grads, point, extra),) = received
    weights = jaxmc.smoothed_weights(jaxmc.marginals(TRAIN), 0.25)
    largest = jaxmc.lambda_max(TRAIN, weights=weights, offsets=start["offsets"])
    np.testing.assert_allclose(point, [np.log(2 / largest), 0.25, *np.log(offsets)])
    low, high = (
        jaxmc.validation_loss(start | {"lam": 2 * np.exp(x)}, TRAIN, HELD_OUT)[0]
        for x in (0, 0.01)
    )
    assert grads[0] == pytest.approx(np.log(high / low) / 0.01, rel=0.05)
    assert grads.shape == point.shape and set(extra) == {"value", "lower", "upper"}
    lower, upper = np.log([[1e-5, 1, 1e-2, 1e-2], [1e3, np.e, 1e4, 1e4]])
    np.testing.assert_allclose(extra["lower"], lower[: len(point)])
    np.testing.assert_allclose(extra["upper"], upper[: len(point)])


def test_a_search_moves_arrays_within_their_bounds_and_keeps_what_is_fixed():
    def declare(start, log):
        return jaxmc.Hyperparameter(start, log, 0.1, 5.0)

    given = {"lam": 1.0, "mix": 0.0, "scales": declare(np.ones((2, 2)), True)}
    given |= {"held": declare(0.7, True), "delta": declare(1.0, False)}
    target, fixed = np.array([[0.5, 2.0], [3.0, 50.0]]), ("lam", "mix", "held")
    start = hyperparameters.checked_start(given, TRAIN)
    box = hyperparameters.make_space(start, fixed, TRAIN, False, None, 0.0)

    def loss(point):
        x = box.values(point)
        misfit = jnp.sum(jnp.log(x["scales"] / target) ** 2) + (x["delta"] - 2) ** 2
        return jnp.exp(misfit + x["held"])

    def step(state):
        found = jax.value_and_grad(loss)(state.point)
        evaluation = search.Evaluation(*found, 1, True, 0 * state.point)
        return search.advance(state, evaluation, box.coordinates, None)

    first = search.initial_search(box.coordinates, None)
    found = box.values(jax.lax.while_loop(lambda s: ~s.done, step, first).best)
    np.testing.assert_allclose(found["scales"], np.minimum(target, 5), rtol=0.02)
    assert found["delta"] == pytest.approx(2, rel=0.02) and found["held"] == 0.7


@pytest.mark.slow
def test_a_long_way_back_from_an_overshoot_is_not_given_up():
    def stride(grads, count, params=None):
        # Far past the best λ, and then back in small steps.
        return (0 * grads).at[0].set(jnp.where(count == 0, -3.0, 0.1)), count + 1

    optimizer = optax.GradientTransformation(lambda _: jnp.int32(0), stride)
    best = tune(mix=0.5).loss
    tuned = tune(mix=0.5, optimizer=optimizer, max_evaluations=200, start={"lam": 2.2})
    assert (tuned.history.loss[1:12] > tuned.history.loss[0]).all()
    assert tuned.loss < 1.001 * best


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_offsets_penalties_follow_the_data():
    rows = 3 * np.random.default_rng(0).standard_normal((40, 1))
    noise = np.random.default_rng(1).standard_normal((40, 30))
    data = 5 + rows + noise
    train, held_out = TRAIN.with_values(data), HELD_OUT.with_values(data)
    tuned = jaxmc.tune(KEY, train, validation=held_out, offsets=True)
    row_means = np.mean(data, axis=1, where=np.array(train.observed), keepdims=True)
    baseline = np.sqrt(np.mean((data - row_means)[np.array(held_out.observed)] ** 2))
    assert tuned.offsets[0] < 1 < tuned.offsets[1] and tuned.loss < 1.01 * baseline


@pytest.mark.usefixtures("library")
def test_pure_noise_is_left_out():
    noise = np.random.default_rng(0).standard_normal((40, 30))
    assert abs(jaxmc.tune(KEY, OBS.with_values(noise)).solution.to_dense()).mean() < 0.1


@pytest.mark.slow
def test_stopping_early_warns():
    with pytest.warns(RuntimeWarning, match="Raise max_evaluations"):
        tune(max_evaluations=2)
    with pytest.warns(RuntimeWarning, match="Raise max_rank"):
        tune(max_rank=1)


@pytest.mark.slow
def test_a_study_runs_under_jit_and_vmap():
    tuner, starts = jaxmc.Tuner(), np.array([0.02, 2.0, 200.0, -1.0])
    study = jax.jit(jax.vmap(lambda lam: tuner.run(TRAIN, HELD_OUT, {"lam": lam})))
    states = study(starts)
    assert states.done[:3].all() and (states.loss[:3] <= 1.001 * grid_best()).all()
    assert states.loss[3] == np.inf
    assert states.params.lam[1] == pytest.approx(tune(start={"lam": 2.0}).lam, rel=1e-3)


@pytest.mark.slow
def test_a_vmapped_search_may_close_over_its_member():
    def loss(power):
        tuner = jaxmc.Tuner(loss=lambda x, y: abs(x - y) ** power)
        return tuner.run(TRAIN, HELD_OUT).loss

    losses = jax.vmap(loss)(np.array([1.5, 2.0]))
    assert (
        losses[1] == pytest.approx(tune().loss ** 2, rel=2e-3)
        and losses[0] != losses[1]
    )


def test_plots_show_the_losses_and_the_path():
    history = tune().history
    ax = plots.validation_surface(
        TRAIN, HELD_OUT, [0.3, 9], [0, 1], history=history
    ).axes[0]
    assert np.array_equal(ax.lines[0].get_xdata(), history.lam)
    # The arrows point into the valley between the two λs.
    assert np.sign(ax.collections[-1].U).tolist() == [1, -1, 1, -1]
    drawn = plots.tuning_history(history).axes[0].lines[0].get_ydata()
    assert np.array_equal(drawn, history.loss)


@pytest.fixture
def caps_tried(monkeypatch, compiled):
    """Stands in for the driver: the optimum's rank is obs.values.max(), in 7 steps."""
    tried = []

    def solve(problem, init, limits, cap, solver):
        tried.append(cap)
        rank = problem.obs.values.max()
        status = jnp.where(rank > cap, jaxmc.Status.RANK_CAPPED, 0).astype(jnp.int32)
        values = (jnp.arange(cap) < rank).astype(float)
        zero = zero_solution(problem.obs, cap)
        return zero._replace(singular_values=values, status=status, steps=jnp.int32(7))

    monkeypatch.setattr(driver, "solve", solve)
    return tried


def diagonal(rank):
    """Sparse observations of a 600 x 600 matrix."""
    return jaxmc.observe_entries(*[np.arange(600)] * 2, np.full(600, rank), (600, 600))


def test_the_host_tries_only_the_caps_that_it_needs(caps_tried):
    def solve(rank, init=None, trial_cap=None, **options):
        caps_tried.clear()
        tuner, params = jaxmc.Tuner(**options), jaxmc.Params(1.0)._asdict()
        return host.solve_on_host(tuner, params, diagonal(rank), None, init, trial_cap)

    sol = solve(100.0)
    first, last = caps_tried
    assert first < 100 <= last < 200 and sol.left.shape[1] == last and sol.steps == 14
    assert solve(300.0, sol).converged and caps_tried[0] == last
    assert len(caps_tried) == 3 and caps_tried[1] < 300 <= caps_tried[2]
    assert not solve(300.0, trial_cap=first).converged and caps_tried == [first]
    assert not solve(300.0, trial_cap=last).converged and caps_tried == [first, last]
    assert not solve(300.0, max_rank=200).converged and caps_tried == [first, 200]


@pytest.mark.slow
def test_a_trial_abandoned_at_a_cap_is_no_failure_and_no_limit(monkeypatch):
    uncapped, outcomes = tune(), []
    monkeypatch.setattr(host, "FIRST_TRIAL_CAP", 6)
    monkeypatch.setattr(host, "search_caps", lambda *_: (6, 30))
    monkeypatch.setattr(
        "jaxmc._tuning.tune.warn_of_outcome", lambda x, *_: outcomes.extend(x)
    )
    tuned = tune()
    assert jaxmc.Status.RANK_CAPPED in tuned.history.status
    assert set(outcomes) == {jaxmc.Status.CONVERGED}
    assert tuned.loss == pytest.approx(uncapped.loss, rel=1e-3)


def test_a_rank_that_proves_of_use_raises_the_trials_cap_by_one_step():
    caps = [host.cap_beyond(rank) for rank in (0, 30, 60, 124, 252, 508)]
    assert caps == [60, 60, 124, 252, 508, None]


def test_traced_input_compiles_every_cap_and_runs_those_it_needs(caps_tried):
    obs = diagonal(1.0)

    def solve(rank):
        return jaxmc.solve_penalized(obs.with_values(rank * obs.values), 1.0)

    assert solve(5.0).left.shape[1] == 128
    (cap,) = caps_tried
    assert 5 <= cap < 50
    sols = jax.jit(jax.vmap(solve))(np.array([5.0, 50.0, 500.0]))
    assert sols.rank.tolist() == [5, 50, 128] and sols.steps.tolist() == [7, 14, 14]
    assert sols.converged.tolist() == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [None, 2])
def test_many_searches_end_where_each_would_alone(chunk):
    def scaled(unit):
        return [obs.with_values(obs.values * unit) for obs in (TRAIN, HELD_OUT)]

    units = np.array([1.0, 8.0, 0.125])
    states = jaxmc.tune_many(*jax.vmap(scaled)(units), chunk=chunk)
    alone = tune()
    assert states.done.all() and states.solution.converged.all()
    assert np.allclose(states.params.lam / units, alone.lam, rtol=1e-3)
    assert np.allclose(states.loss / units, alone.loss, rtol=1e-4)
    with pytest.raises(ValueError, match="leading axis"):
        jaxmc.tune_many(TRAIN, HELD_OUT)
