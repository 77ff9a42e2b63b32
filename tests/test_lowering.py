"""Each hot path, lowered for CUDA without a device, stays there at full precision."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import case

import jaxmc
from jaxmc._numerics.settings import core_settings
from jaxmc._recovery import search, uniqueness
from jaxmc._sweeps import stacks, verdicts
from jaxmc._sweeps.stacks import Stack, Static

pytestmark = pytest.mark.slow

C = case()
KEY = jax.random.key(0)


def tuning_step(obs):
    tuner, (train, held_out) = jaxmc.Tuner(), jaxmc.split(KEY, obs, 0.2)
    return tuner.update(tuner.init(train, {"offsets": True}), train, held_out).loss


def with_terms(obs):
    options = {"datafit": jaxmc.datafits.Huber(1.0), "offsets": 1.0}
    features = jaxmc.Features(row=C.data[:, :2].astype(np.float32))
    return jaxmc.solve_penalized(obs, 1.0, features=features, **options)


def gradient(solve):
    def loss(values, obs):
        return jnp.sum(solve(obs.with_values(values)).to_dense() ** 2)

    return lambda obs: jax.grad(loss)(obs.values, obs)


def margin(obs):
    def of_weights(row):
        weights = jaxmc.Weights(row, jnp.ones(16, np.float32))
        return jaxmc.recovery_margin(obs.values, C.mask, weights=weights, rank=2)

    return jax.grad(of_weights)(jnp.ones(24, np.float32))


def regrouped_trials(obs):
    """The stages of a sweep's verdicts, each as a vmapped chunk."""

    def stage(function, *arguments):
        function = core_settings(function)
        return stacks._regrouped(function, jnp.array([[0, 1]]), 1, (arguments, {}))

    inputs = obs.values, obs.observed, jaxmc.uniform_weights(obs.shape)
    inputs = jax.tree.map(lambda x: jnp.stack([x, x]), inputs)
    space = Stack(stage(verdicts._screen, *map(Stack, inputs), Static(2)).space)
    state = stage(search.advance, space, Stack(stage(search.start, space)), 0, 4)
    return stage(search.evaluate, space, Stack(state)), stage(
        uniqueness.is_injective, space
    )


PATHS = {
    "exact": ("dense", gradient(jaxmc.solve_exact)),
    "bounded": ("dense", gradient(lambda obs: jaxmc.solve_bounded(obs, 1.0))),
    "scaled": ("sparse", gradient(lambda obs: jaxmc.solve_scaled(obs, 0.1))),
    "features": ("dense", gradient(with_terms)),
    "rank": ("sparse", gradient(lambda obs: jaxmc.solve_rank(obs, 2))),
    "tuning": ("dense", tuning_step),
    "verdict": (
        "dense",
        lambda obs: jaxmc.certify_recovery(obs.values, C.mask, rank=2),
    ),
    "sweep": ("dense", regrouped_trials),
    "margin": ("dense", margin),
}


def faults(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    if callbacks := re.findall(r"\w+_callback|debug_print", str(traced.jaxpr)):
        return callbacks
    lowered = traced.lower(lowering_platforms=("cuda",))
    lines = lowered.as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    rounded = [line for line in products if "[HIGHEST, HIGHEST]" not in line]
    return rounded + [x for x in lines if "@lapack" in x]


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", PATHS)
def test_no_host_callback_and_no_product_at_default_precision(name, without_x64):
    layout, function = PATHS[name]
    assert not faults(function, C.obs(layout, np.float32))


def test_both_faults_would_be_found():
    def on_host(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((2, 2), x.dtype), x)

    assert faults(lambda x: x @ x, jnp.ones((2, 2)))
    assert faults(on_host, jnp.ones((2, 2)))
