"""The solvers under jit and vmap, where faults become a status."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import TALL, case, parameter_for, relative_error, solve

import jaxmc
from jaxmc import Status
from jaxmc._solvers.objectives import Bounded, Exact, Penalized, Scaled
from jaxmc._terms.datafits import Squared


@pytest.mark.parametrize(
    ("kind", "layout", "solver"),
    [
        ("exact", "dense", None),
        ("bounded", "dense", None),
        ("penalized", "sparse", "admm"),
        ("scaled", "dense", "admm"),
        ("scaled", "dense", "factored"),
    ],
)
def test_vmap_matches_a_loop_and_isolates_invalid_members(kind, layout, solver):
    cases = [case(seed=seed, skew=1 + seed) for seed in range(8)]
    obs = cases[0].obs(layout)
    values = np.stack([c.obs(layout).values for c in cases])
    parameters = np.array([parameter_for(kind, c) for c in cases])
    row, col = (np.stack([c.weights[side] for c in cases]) for side in (0, 1))
    first_cell = np.unravel_index(np.argmax(obs.observed), obs.observed.shape)
    values[(3, *first_cell)], values[(4, *first_cell)] = np.inf, np.nan
    row[5, 0], col[6, 0], parameters[7] = -1, 0, -1

    def run(values, parameter, weights):
        return solve(kind, obs.with_values(values), parameter, solver, weights=weights)

    batch = jax.jit(jax.vmap(run))(values, parameters, jaxmc.Weights(row, col))
    for i, c in enumerate(cases[:3]):
        single = run(values[i], parameters[i], c.weights)
        assert batch.converged[i]
        assert relative_error(batch.to_dense()[i], single.to_dense()) < 1e-5
        assert batch.predict(2, 3)[i] == pytest.approx(batch.to_dense()[i, 2, 3])
    invalid = slice(3, 7 if kind == "exact" else 8)
    assert (batch.status[invalid] == Status.INVALID_INPUT).all()
    assert np.isnan(batch.to_dense()[invalid]).all() and "invalid" in batch.message


def test_jit_cannot_take_one_problem_or_layout_for_another():
    sparse = case().obs("sparse")
    parts = [Exact(), Squared(), Bounded(1.0), Penalized(1.0), Scaled(1.0)]
    parts += [case().obs(), sparse, sparse.packed()]
    for a, b in itertools.combinations(map(jax.tree.structure, parts), 2):
        assert a != b


def test_no_observations_under_jit_is_a_status(without_x64):
    run = jax.jit(lambda x: jaxmc.solve_penalized(jaxmc.observe(x), 1.0))
    assert run(jnp.full(TALL, jnp.nan)).status == Status.INVALID_INPUT
    sol = run(jnp.ones(TALL, int))
    assert sol.converged and sol.left.dtype == jnp.float32


def test_new_lambda_weights_and_starts_do_not_recompile(compilations):
    def run(seed, lam, **options):
        c = case(seed=seed, skew=1 + seed)
        return jaxmc.solve_penalized(c.obs(), lam, weights=c.weights, **options)

    assert run(0, 1.0, init=run(0, 1.0)).converged
    compilations.clear()
    assert run(2, 0.7, init=run(1, 2.0), tol=1e-5, max_steps=900).converged
    assert not compilations
    jax.jit(lambda x: x + 1)(0.0)
    assert compilations


def test_max_rank_keeps_every_factorisation_small():
    def shapes(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("svd", "eigh"):
                yield equation.invars[0].aval.shape
            for value in jax.tree.leaves(equation.params, lambda x: hasattr(x, "eqns")):
                if hasattr(value, "eqns"):
                    yield from shapes(value)

    obs = case((200, 150)).obs()
    found = list(shapes(jax.make_jaxpr(lambda: jaxmc.solve_exact(obs, max_rank=4))()))
    assert found and max(map(max, found)) <= 16
