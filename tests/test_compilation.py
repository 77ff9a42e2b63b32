"""What is compiled, how often, and for how long it is kept."""

import gc
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import case

import jaxmc
from jaxmc._numerics import programs
from jaxmc._tuning import evaluation

MAPS = Path("/proc/self/maps")


def entries(shape):
    c = case(shape, noise=0.3)
    return *np.nonzero(c.mask), c.data[c.mask]


def drop_programs(between=lambda: None):
    """Use more programs than are kept. Tracing them is enough."""
    identity = programs.program()(lambda x: x)
    for size in range(40):
        jax.eval_shape(identity, np.ones(size))
        between()


def names(compilations):
    return sorted(details["fun_name"] for details in compilations)


@pytest.mark.parametrize(
    "options",
    [{"method": "weighted"}, {"method": "pattern"}, {"lam": 1.0}, {"loss": "huber"}],
)
def test_a_small_fit_compiles_nothing(options, compilations):
    assert jaxmc.fit_entries(*entries((31, 12)), **options).report.converged
    assert not compilations


def test_a_small_solve_compiles_no_solver(compilations):
    jaxmc.solve_penalized(case((23, 13)).obs(), 1.0)
    assert names(compilations) == ["jit(_masked)"]


def test_a_large_solve_compiles_one_program_for_cold_and_warm_starts(
    compiled, compilations
):
    obs = case((22, 13)).obs()
    jaxmc.solve_penalized(obs, 2.0, init=jaxmc.solve_penalized(obs, 1.0))
    assert names(compilations) == ["jit(_masked)", "jit(solve)"]


@pytest.mark.slow
def test_a_fit_leaves_no_program_that_cannot_be_dropped(compiled, compilations):
    def fit(shape):
        i, j, values = entries(shape)
        options = {"loss": "logistic", "cell_weights": 1 + i % 2, "method": "weighted"}
        jaxmc.fit_entries(i, j, values > 0, **options)

    fit((14, 9))
    compilations.clear()
    fit((15, 9))
    first = names(compilations)
    drop_programs()
    compilations.clear()
    fit((15, 9))
    assert first and not Counter(first) - Counter(names(compilations))


def test_no_gradient_is_taken_when_nothing_is_tuned(monkeypatch, library):
    monkeypatch.setattr(jax, "value_and_grad", None)
    monkeypatch.setattr(evaluation, "first_order_changes", None)
    obs, key = case((13, 7)).obs(), jax.random.key(0)
    tuned = jaxmc.tune(key, obs, lam=1.0, mix=0.5)
    train, held_out = jaxmc.split(key, obs, 0.2)
    loss, _ = jaxmc.validation_loss(
        jaxmc.Params(*tuned.history.lam, 0.5), train, held_out
    )
    assert tuned.loss == pytest.approx(float(loss), rel=1e-3)


def test_the_least_recently_used_program_is_dropped(compilations):
    double = programs.program()(lambda x: 2 * x)

    def compiles(size):
        compilations.clear()
        assert np.array_equal(double(np.ones(size)), np.full(size, 2))
        return len(compilations)

    assert [compiles(size) for size in (1, 2, 1, 2)] == [1, 1, 0, 0]
    meanwhile = []
    drop_programs(lambda: meanwhile.append(compiles(1)))
    assert not any(meanwhile) and [compiles(1), compiles(2)] == [0, 1]


@pytest.mark.skipif(not MAPS.exists(), reason="Only Linux lists the memory maps.")
@pytest.mark.slow
def test_dropped_programs_release_their_memory(compiled):
    def maps_after(*sizes):
        drop_programs()
        for rows in sizes:
            assert jaxmc.solve_exact(case((rows, 6)).obs()).converged
        gc.collect()
        return len(MAPS.read_text().splitlines())

    one, none = maps_after(7), maps_after()
    assert max(maps_after(8), maps_after(9)) - one < one - none


def test_a_program_on_constants_can_be_called_under_any_transformation():
    """JAX refuses the options of a quick compilation anywhere but at the top level."""
    double, x = programs.program()(lambda x: 2 * x), np.ones(())

    def times(y):
        return y * double(x)

    assert times(1.0) == jax.jit(times)(1.0) == jax.grad(times)(1.0) == 2
    assert jax.jit(jax.grad(times))(1.0) == jax.checkpoint(times)(1.0) == 2
    for batched in jax.vmap(times), lambda y: jax.lax.map(times, y):
        assert batched(jnp.ones(3)).tolist() == [2, 2, 2]
