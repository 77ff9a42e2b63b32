"""A user's own hyperparameters in `tune`, `Tuner` and `validation_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmc

KEY, N_FEATURES = jax.random.key(0), 40


def problem():
    """Only the first two of the features tell anything."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(120, N_FEATURES))
    data = table[:, :2] @ rng.normal(size=(2, 12)) + rng.normal(size=(120, 12))
    obs = jaxmc.observe(data, rng.random(data.shape) < 0.5)
    return jnp.asarray(table), *jaxmc.split(KEY, obs, 0.4)


TABLE, TRAIN, HELD_OUT = problem()


def terms(params, train):
    return {"features": jaxmc.Features(row=TABLE * params["scales"][None])}


START = {"scales": jaxmc.Hyperparameter(np.full(N_FEATURES, 0.2), log=True)}


def tuned(**options):
    """A search that is cut short."""
    with pytest.warns(RuntimeWarning, match="before it had settled"):
        return jaxmc.tune(
            KEY, TRAIN, validation=HELD_OUT, terms=terms, start=START, **options
        )


@pytest.mark.slow
def test_a_scale_for_each_feature_finds_those_that_matter():
    free, held = (tuned(shrinkage=x, max_evaluations=15) for x in (0.0, 0.01))
    assert set(np.argsort(held.params["scales"])[-2:]) == {0, 1}
    assert free.loss < held.loss < 0.97 * free.history.loss[0]
    moves = [np.linalg.norm(np.log(x.params["scales"] / 0.2)) for x in (free, held)]
    assert moves[1] < moves[0] / 2
    assert free.path["scales"].shape == (len(free.history.loss), N_FEATURES)


@pytest.mark.slow
def test_the_pure_tuner_takes_the_same_steps_as_tune():
    state = jaxmc.Tuner(terms=terms).run(TRAIN, HELD_OUT, START, max_evaluations=4)
    expected = tuned(max_evaluations=4)
    assert_allclose(state.params["scales"], expected.params["scales"], rtol=1e-3)
    assert_allclose(state.loss, expected.loss, rtol=1e-4)


def test_one_gradient_serves_a_whole_network():
    def network(params, train):
        layer = params["layer"]
        hidden = jnp.tanh(TABLE @ layer["weights"] + layer["bias"][None])
        return {"features": jaxmc.Features(row=hidden)}

    def loss(layer):
        params = {"lam": 8.0, "mix": 0.5, "layer": layer}
        return jaxmc.validation_loss(params, TRAIN, HELD_OUT, terms=network, tol=1e-11)[
            0
        ]

    rng = np.random.default_rng(1)
    layer, change = (
        {
            "weights": rng.normal(size=(N_FEATURES, N_FEATURES)) / 8,
            "bias": np.full(1, x),
        }
        for x in (0.1, 1.0)
    )
    gradient = jax.grad(loss)(layer)
    low, high = (
        loss({k: layer[k] + step * change[k] for k in layer}) for step in (-1e-4, 1e-4)
    )
    slope = sum(jnp.vdot(gradient[k], change[k]) for k in layer)
    assert_allclose(slope, (high - low) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": {"scales": 1.0}}, TypeError, "pass terms="),
        (
            {"start": {"scales": jaxmc.Hyperparameter(0.0, log=True)}, "terms": terms},
            ValueError,
            "scales needs a finite start",
        ),
        ({"terms": lambda params, train: {"lam": 1}}, ValueError, "terms must return"),
        ({"shrinkage": -1.0}, ValueError, "shrinkage"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jaxmc.tune(KEY, TRAIN, **options)
