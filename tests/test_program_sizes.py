"""The size of each entry point's program, which its compile time follows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import case

import jaxmc
from jaxmc._solvers.admm import ADMM

C = case((30, 24))


def error(lam, obs):
    return jnp.mean((jaxmc.solve_penalized(obs, lam).to_dense() - C.truth) ** 2)


def study(obs):
    return jax.vmap(jax.grad(error), (0, None))(jnp.arange(1.0, 5), obs)


def search(obs):
    return jaxmc.Tuner().run(*jaxmc.split(jax.random.key(0), obs, 0.2))


# Each with its layout, and the most fusions that it may have: 3% above its count.
ENTRY_POINTS = {
    "exact": (jaxmc.solve_exact, "dense", 193),
    "bounded": (lambda obs: jaxmc.solve_bounded(obs, 1.0), "dense", 200),
    "penalized": (lambda obs: jaxmc.solve_penalized(obs, 1.0), "dense", 191),
    "sparse": (lambda obs: jaxmc.solve_penalized(obs, 1.0), "sparse", 261),
    "scaled": (lambda obs: jaxmc.solve_scaled(obs, 0.1), "dense", 205),
    "factored": (
        lambda x: jaxmc.solve_penalized(x, 1.0, solver="factored"),
        "dense",
        259,
    ),
    "rank": (lambda obs: jaxmc.solve_rank(obs, 2), "dense", 204),
    "study": (study, "dense", 427),
    "search": (search, "dense", 611),
    "verdict": (
        lambda x: jaxmc.certify_recovery(x.values, x.observed, rank=2),
        "dense",
        287,
    ),
}


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__[:2] != (0, 10), reason="Counts vary with XLA.")
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_no_program_outgrows_its_count_of_fusions(name):
    function, layout, most = ENTRY_POINTS[name]
    text = jax.jit(function).lower(C.obs(layout)).compile().as_text()
    assert 0.8 * most < text.count(" fusion(") <= most


@pytest.mark.parametrize("width", [8, 24])
def test_the_steps_of_admm_hold_no_factorisation(width):
    def factorisations(function, *args):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return re.findall(
            r"= (svd|eigh|qr|geqrf|cholesky|lu|sort)\b", str(traced)
        ), shapes

    problem = jaxmc.problems.penalized(C.obs(), 1.0, offsets=1.0)
    at_start, state = factorisations(lambda: ADMM.init(problem, None, width))
    in_steps, _ = factorisations(lambda x: ADMM.step(problem, x, np.int32(5), 4), state)
    assert at_start and not in_steps
