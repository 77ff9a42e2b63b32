"""Stacked observations give one result for each member, or an error that names vmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import LAYOUTS, TALL, case

import jaxmc

KEY = jax.random.key(0)
FRACTIONS = np.array([0.1, 0.2, 0.3, 0.4])


def stack_of(layout):
    """Four members that differ in their counts."""
    obs = case().obs(layout)
    return jax.vmap(lambda share: jaxmc.split(KEY, obs, share)[1])(FRACTIONS)


REFUSED = {
    "split": lambda x: jaxmc.split(KEY, x, 0.2),
    "marginals": jaxmc.marginals,
    "solve_penalized": lambda x: jaxmc.solve_penalized(x, 1.0),
    "solve_scaled": lambda x: jaxmc.solve_scaled(x, 1.0),
    "solve_bounded": lambda x: jaxmc.solve_bounded(x, 1.0),
    "solve_exact": jaxmc.solve_exact,
    "solve_rank": lambda x: jaxmc.solve_rank(x, 1),
    "sigma_update": lambda x: jaxmc.sigma_update(x, np.ones(TALL)),
    "lambda_max": jaxmc.lambda_max,
    "noise_free_lambda": lambda x: jaxmc.noise_free_lambda(KEY, x),
    "lambda_path": lambda x: jaxmc.lambda_path(x, [1.0]),
    "cross_validate": lambda x: jaxmc.cross_validate(KEY, x, [1.0]),
    "validation_loss": lambda x: jaxmc.validation_loss({"lam": 1.0}, x, x),
    "held_out": lambda x: jaxmc.validation_loss({"lam": 1.0}, case().obs(), x),
    "estimate_risk": lambda x: jaxmc.estimate_risk(KEY, jaxmc.solve_exact, x),
    "tune": lambda x: jaxmc.tune(KEY, x),
    "Tuner.init": jaxmc.Tuner().init,
    "Tuner.update": lambda x: jaxmc.Tuner().update(None, x, x),
    "Tuner.run": lambda x: jaxmc.Tuner().run(x, x),
    "pattern": jaxmc.features.pattern,
    "centred": lambda x: jaxmc.features.centred(jaxmc.Features(), x),
    "next_cells": lambda x: jaxmc.sampling.next_cells(KEY, x, 1, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", REFUSED)
def test_a_stack_is_refused_with_advice_to_vmap(name, layout):
    for function in (REFUSED[name], jax.jit(REFUSED[name])):
        with pytest.raises(ValueError, match=r"stack of shape \(4,\). Use jax.vmap"):
            function(stack_of(layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_member_has_its_own_count_and_lambda(layout):
    stack, counts = stack_of(layout), np.round(FRACTIONS * case().mask.sum())
    assert stack.shape == TALL
    assert stack.count.tolist() == counts.tolist()
    assert jax.vmap(lambda obs: obs.count)(stack).tolist() == counts.tolist()
    twice = jax.tree.map(lambda x: jnp.stack([x, x]), stack)
    assert jax.jit(lambda obs: obs.count)(twice).tolist() == [counts.tolist()] * 2
    np.testing.assert_allclose(jaxmc.plain_lambda(stack, 0.1, 3.0), 0.15 * counts)
    np.testing.assert_allclose(jaxmc.scaled_lambda(stack, 0.1, 4.0), 0.05 / counts)
    doubled = stack.with_values(2 * stack.values)
    np.testing.assert_array_equal(doubled.values, 2 * stack.values)


def test_stacked_marginals_weights_and_masks_are_refused_too():
    stack, obs = stack_of("dense"), case().obs()
    p = jax.vmap(jaxmc.marginals)(stack)
    weights = jax.vmap(lambda p: jaxmc.smoothed_weights(p, 0.5))(p)
    for call in (
        lambda: jaxmc.marginals(stack.observed),
        lambda: jaxmc.smoothed_weights(p),
        lambda: jaxmc.hoeffding_samples(p, 0.5, 0.05),
        lambda: jaxmc.solve_penalized(obs, 1.0, weights=weights),
        lambda: jaxmc.weighted_prox(obs.values, 1.0, weights),
    ):
        with pytest.raises(ValueError, match="Use jax.vmap"):
            call()


@pytest.mark.slow
def test_the_error_of_a_whole_path_is_refused():
    obs = case().obs()
    with pytest.raises(ValueError, match="stack of solutions. Use jax.vmap"):
        jaxmc.sigma_update(obs, jaxmc.lambda_path(obs, [1.0, 2.0]))
