"""The solvers under each of JAX's transformations and modes."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import TALL, case, parameter_for, relative_error, solve

import jaxmc
from jaxmc import Status
from jaxmc._derivative import hessian
from jaxmc._problems.objectives import Bounded, Exact, Penalized, Scaled
from jaxmc._terms.datafits import Huber, Squared

slow = pytest.mark.slow
CASE = case(noise=0.3)


def error(sol):
    return jnp.mean((sol.to_dense() - CASE.truth) ** 2)


def mixed(mix):
    return jaxmc.smoothed_weights(jaxmc.marginals(CASE.obs()), mix)


def in_scan(f):
    def scanned(x):
        return jax.lax.scan(lambda c, t: (c + f(t * x), None), 0.0, jnp.ones(1))[0]

    return scanned


def in_map(f):
    return lambda x: jax.lax.map(f, jnp.stack([x]))[0]


def in_vmap(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, 1.1 * x]))[0]


def in_cond(f):
    return lambda x: jax.lax.cond(x > 0, f, lambda x: x, x)


def forward(f):
    return lambda x: jax.jvp(f, (x,), (1.0,))[1]


def by_scale(f):
    """``f``, by way of a first derivative that does not pass through it."""
    return lambda x: jax.grad(lambda c: in_map(lambda x: c * f(x))(x))(1.0)


@contextlib.contextmanager
def strictest():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        yield


FUNCTIONS = {
    "penalized": lambda x: error(jaxmc.solve_penalized(CASE.obs(), x, tol=1e-12)),
    "huber": lambda x: error(
        jaxmc.solve_penalized(
            CASE.obs("sparse"), x, offsets=1.0, datafit=Huber(0.5), tol=1e-12
        )
    ),
    "scaled": lambda x: error(jaxmc.solve_scaled(CASE.obs(), 0.06 * x, tol=1e-12)),
    "bounded": lambda x: error(jaxmc.solve_bounded(CASE.obs(), 4 * x, tol=1e-12)),
    "rank": lambda x: error(
        jaxmc.solve_rank(CASE.obs().with_values(CASE.data + x * CASE.truth**2 / 9), 2)
    ),
    "lambda_max": lambda x: jaxmc.lambda_max(CASE.obs(), weights=mixed(x / 2)),
    "path": lambda x: jnp.mean(
        jaxmc.lambda_path(CASE.obs(), jnp.stack([x, 2 * x]), tol=1e-12).to_dense() ** 2
    ),
}
grad = jax.grad
# The function, the order of the derivative, and the transformations from the outermost.
COMPOSITIONS = [
    ("penalized", 0, [jax.jit, in_scan]),
    ("penalized", 1, [grad, in_scan, in_vmap]),
    ("penalized", 2, [jax.hessian, in_map]),
    ("lambda_max", 2, [grad, grad, in_scan]),
    *(
        pytest.param(*composition, marks=slow)
        for composition in [
            ("penalized", 1, [grad, by_scale]),
            ("penalized", 2, [in_scan, jax.hessian]),
            ("penalized", 2, [grad, grad, in_scan, jax.checkpoint]),
            ("path", 2, [jax.hessian]),
            ("huber", 2, [forward, grad, in_scan]),
            ("scaled", 1, [jax.jit, in_vmap, grad, in_cond]),
            ("scaled", 2, [forward, grad, in_map]),
            ("bounded", 2, [grad, in_map, forward]),
            ("rank", 2, [grad, grad, in_scan]),
        ]
    ),
]


@pytest.mark.parametrize(("name", "order", "transformations"), COMPOSITIONS)
def test_compositions_agree_with_finite_differences(name, order, transformations):
    f, step = FUNCTIONS[name], 2e-3
    stencil = [[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]][order]
    expected = np.dot(stencil, [f(1 + k * step) for k in (-1, 0, 1)]) / step**order
    for transform in reversed(transformations):
        f = transform(f)
    with strictest():
        assert f(1.0) == pytest.approx(expected, rel=1e-3)


def test_a_fit_at_a_fixed_rank_can_leave_jit_under_debug_nans():
    with strictest():
        sol = jax.jit(lambda obs: jaxmc.solve_rank(obs, 2))(CASE.obs())
    assert sol.converged and not sol.gap < np.inf


@slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_where_sigma_collapses_the_gradient_is_that_of_the_exact_problem(transform):
    def scaled(lam, mix):
        options = {"weights": mixed(mix), "check_derivative": True}
        sol = jaxmc.solve_scaled(CASE.obs(), lam, **options)
        return error(sol) + sol.objective, sol

    def exact(mix):
        sol = jaxmc.solve_exact(CASE.obs(), weights=mixed(mix))
        return error(sol) + 0.01 * sol.objective, sol.objective

    (by_lam, by_mix), sol = transform(grad(scaled, (0, 1), has_aux=True))(0.01, 0.5)
    expected, nuclear = grad(exact, has_aux=True)(0.5)
    assert sol.collapsed and sol.derivative_status == jaxmc.DerivativeStatus.EXISTS
    assert by_lam == pytest.approx(float(nuclear), rel=1e-6)
    assert by_mix == pytest.approx(float(expected), rel=1e-4)


@slow
def test_a_collapse_keeps_its_free_mean_features_and_cells_of_no_weight():
    rng = np.random.default_rng(0)
    terms = {
        "offsets": 2.0,
        "features": jaxmc.Features(row=rng.normal(size=(24, 2))),
        "cell_weights": rng.uniform(0.5, 1.5, TALL) * (rng.random(TALL) < 0.95),
    }

    def f(mix):
        return error(jaxmc.solve_scaled(CASE.obs(), 0.005, weights=mixed(mix), **terms))

    assert grad(f)(0.5) == pytest.approx(float(f(0.51) - f(0.49)) / 0.02, rel=1e-2)


def test_a_member_that_is_masked_out_leaves_the_gradient_alone():
    def total(lam, is_masked):
        def member(steps, sign):
            sol = jaxmc.solve_penalized(CASE.obs(), sign * lam, max_steps=steps)
            # The square of an invalid estimate would have a derivative of NaN itself.
            estimate = jnp.where(sign > 0, sol.left, 0)
            loss = jnp.sum(estimate**2) + sol.objective
            return jnp.where(sol.converged | ~is_masked, loss, 0)

        return jax.vmap(member)(jnp.array([2, 999, 999]), jnp.array([1.0, 1, -1])).sum()

    def alone(lam):
        sol = jaxmc.solve_penalized(CASE.obs(), lam)
        return jnp.sum(sol.left**2) + sol.objective

    slope = jax.jit(grad(total))
    assert slope(1.0, True) == pytest.approx(float(grad(alone)(1.0)))
    assert np.isnan(slope(1.0, False))


def test_a_concrete_solve_that_does_not_converge_warns(recwarn):
    with pytest.warns(RuntimeWarning, match="Raise max_rank") as caught:
        jaxmc.solve_penalized(CASE.obs(), 0.1, max_rank=1)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(RuntimeWarning, match="Raise max_steps"):
        grad(lambda x: error(jaxmc.solve_penalized(CASE.obs(), x, max_steps=1)))(1.0)
    with pytest.warns(RuntimeWarning, match="Raise max_steps"):
        jaxmc.solve_rank(CASE.obs(), 2, max_steps=1)
    assert jaxmc.solve_penalized(CASE.obs(), 1.0).converged and not recwarn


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


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["admm", "factored"])
def test_a_member_of_a_batch_takes_the_steps_that_it_would_alone(solver):
    obs = case(noise=0.3).obs()

    def run(lam, max_steps):
        return jaxmc.solve_penalized(obs, lam, max_steps=max_steps, solver=solver)

    cases = np.array([0.05, 0.5, 3.0, 50.0, 0.5]), np.array([999, 999, 999, 999, 7])
    batch, alone = jax.vmap(run)(*cases), jax.lax.map(lambda x: run(*x), cases)
    assert (
        batch.steps.tolist() == alone.steps.tolist()
        and len({*alone.steps.tolist()}) > 3
    )
    np.testing.assert_allclose(batch.to_dense(), alone.to_dense(), atol=1e-6)


@pytest.mark.slow
def test_a_batch_of_gradients_is_right_where_only_some_members_need_blocks(monkeypatch):
    def error(lam):
        sol = jaxmc.solve_penalized(c.obs(), lam, tol=1e-10)
        return jnp.mean((sol.to_dense() - c.truth) ** 2)

    monkeypatch.setattr(hessian, "_MAX_CHEAP_WORK", 0)
    c, lams = case((23, 19), noise=0.3), jnp.array([0.02, 1.0, 4.0])
    errors = jax.jit(jax.vmap(error))
    expected = (errors(lams * 1.0001) - errors(lams * 0.9999)) / (2e-4 * lams)
    np.testing.assert_allclose(jax.vmap(jax.grad(error))(lams), expected, 2e-3)
