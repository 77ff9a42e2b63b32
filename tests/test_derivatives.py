"""Derivatives against central differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    TALL,
    WIDE,
    case,
    parameter_for,
    relative_error,
    slow,
    solve,
    with_empty_lines,
)
from statsmodels.datasets import fertility

import jaxmc

RNG = np.random.default_rng(0)


def central(function, x, direction, step=1e-5):
    return (function(x + step * direction) - function(x - step * direction)) / 2 / step


def with_spectrum(shape, values):
    u, v = (np.linalg.qr(RNG.standard_normal((n, len(values))))[0] for n in shape)
    return (u * values) @ v.T


@pytest.mark.parametrize("shape", [(7, 5), (5, 7)])
@pytest.mark.parametrize("values", [[4, 3, 2, 0.5, 0.1], [2, 2, 2, 0, 0], [0, 0]])
@pytest.mark.parametrize("weighted", [False, True])
def test_prox_derivative_at_repeated_and_zero_values(shape, values, weighted):
    weights = case(shape, skew=3 if weighted else 1).weights
    z = with_spectrum(shape, values) / np.outer(*weights)

    def prox(x):
        z, tau = x[1:].reshape(shape), x[0]
        return jaxmc.weighted_prox(z, tau, weights) if weighted else jaxmc.svt(z, tau)

    x = np.append(1.0, z)
    direction = RNG.standard_normal(x.size)
    expected = central(prox, x, direction)
    assert np.allclose(jax.jvp(prox, (x,), (direction,))[1], expected, atol=1e-7)
    assert np.allclose(jax.jacrev(prox)(x) @ direction, expected, atol=1e-7)


def test_svt_divergence_has_its_closed_form():
    """Candès, Sing-Long and Trzasko (2013), for distinct singular values."""
    s, tau = np.array([4, 3, 2, 0.5, 0.1]), 1.0
    f, apart = np.maximum(s - tau, 0), s[:, None] ** 2 - s**2 + np.diag([np.inf] * 5)
    expected = np.sum((s > tau) + 2 * f / s) + 2 * np.sum((s * f)[:, None] / apart)
    jacobian = jax.jacfwd(jaxmc.svt)(with_spectrum((7, 5), s), tau)
    assert np.trace(jacobian.reshape(35, 35)) == pytest.approx(expected)


def study(kind, layout, c, offsets, dtype=np.float64, tol=1e-13, solver=None):
    """Four outputs, as a function of λ, mix, the ridges, a weight and the values."""
    obs = c.obs(layout, dtype)
    rng = np.random.default_rng(0)
    probe = rng.standard_normal(c.data.shape).astype(dtype)
    nudge = rng.standard_normal(obs.values.shape).astype(dtype)

    def outputs(x):
        row, col = jaxmc.smoothed_weights(jaxmc.marginals(obs), x[1])
        sol = solve(
            kind,
            obs.with_values(obs.values + x[5] * nudge),
            x[0] * np.asarray(parameter_for(kind, c), dtype),
            solver,
            weights=jaxmc.Weights(row.at[0].mul(x[4]), col),
            offsets=(x[2], x[3]) if offsets else None,
            tol=tol,
        )
        loss = jnp.sum(probe * sol.to_dense()) + sol.predict(1, 2)
        return jnp.stack([loss, sol.sigma, sol.objective, sol.singular_values[0]])

    return outputs


X = np.array([1.0, 0.5, 2.0, 0.5, 1.1, 0.0])


def differences(outputs):
    return np.stack([central(outputs, X, unit, 1e-4) for unit in np.eye(X.size)], 1)


# Any two of kind, layout, offsets and mode meet in some line.
@pytest.mark.parametrize(
    ("kind", "layout", "shape", "offsets", "modes"),
    [
        ("penalized", "dense", TALL, False, (jax.jacfwd, jax.jacrev)),
        slow("penalized", "sparse", WIDE, True, (jax.jacrev,)),
        slow("scaled", "dense", WIDE, True, (jax.jacfwd, jax.jacrev)),
        slow("scaled", "sparse", TALL, False, (jax.jacfwd,)),
    ],
)
def test_solver_derivatives_match_differences(kind, layout, shape, offsets, modes):
    c = case(shape, noise=0.5)
    expected = differences(study(kind, layout, c, offsets))
    tight, default = (study(kind, layout, c, offsets, tol=t) for t in (1e-9, None))
    for jacobian in modes:
        assert np.allclose(jacobian(tight)(X), expected, rtol=1e-4, atol=1e-7)
        assert max(map(relative_error, jacobian(default)(X), expected)) < 1e-4
    if offsets:
        factored = study(kind, layout, c, offsets, tol=1e-9, solver="factored")
        assert np.allclose(jax.jacrev(factored)(X), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lam", "row ridge", "weight", "value"])
@pytest.mark.parametrize("kind", ["penalized", "scaled"])
def test_gradient_in_one_argument_alone_with_offsets(kind, name):
    c = case(WIDE, noise=0.5)
    obs, lam = c.obs(), parameter_for(kind, c)

    def loss(x, tol=1e-9):
        at = {"lam": 1.0, "row ridge": 1.0, "weight": 1.0, "value": 1.0, name: x}
        weights = jaxmc.Weights(
            jnp.ones(WIDE[0]).at[0].set(at["weight"]), c.weights.col
        )
        data = obs.with_values(obs.values.at[0].mul(at["value"]))
        options = {
            "weights": weights,
            "offsets": (2 * at["row ridge"], 0.5),
            "tol": tol,
        }
        return jnp.sum(solve(kind, data, lam * at["lam"], **options).to_dense() ** 2)

    expected = central(lambda x: loss(x, 1e-13), 1.0, 1.0, 1e-4)
    assert jax.grad(loss)(1.0) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"), [("penalized", "sparse"), ("scaled", "dense")]
)
def test_float32_gradient_under_jit_and_vmap(kind, layout):
    c = case(noise=0.5)
    expected = differences(study(kind, layout, c, False))[0]
    outputs = study(kind, layout, c, False, np.float32, None)
    far = X * [40, 1, 1, 1, 1, 1]
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: outputs(x)[0])))
    near, above_lambda_max = gradient(np.stack([X, far]).astype(np.float32))
    assert near.dtype == np.float32 and np.allclose(near, expected, rtol=1e-2)
    assert not above_lambda_max.any()


def loss_of(obs, lam, mix=0.5, kind="penalized", **options):
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), mix)
    return jnp.sum(solve(kind, obs, lam, weights=weights, **options).to_dense() ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("mix", "inward"), [(0.0, 1e-6), (1.0, -1e-6)])
def test_gradient_at_the_ends_of_mix_with_empty_lines(mix, inward):
    obs = with_empty_lines(case()).obs()
    at, beside = (loss_of(obs, 1.0, m, tol=1e-13) for m in (mix, mix + inward))
    slope = jax.grad(loss_of, 2)(obs, 1.0, mix)
    assert slope == pytest.approx(float(beside - at) / inward, rel=1e-3)


@pytest.mark.parametrize(
    ("cause", "kind", "strength", "options"),
    [
        ("EXISTS", "penalized", 1, {}),
        slow("EXISTS", "scaled", 0.1, {}),
        ("NOT_SMOOTH", "penalized", 0, {}),
        ("NOT_CONVERGED", "penalized", 1, {"max_steps": 3}),
        ("MAX_STEPS", "penalized", 1, {"derivative_steps": 1}),
    ],
)
def test_a_derivative_that_cannot_be_had_is_nan_and_says_why(
    cause, kind, strength, options
):
    c = case()

    def loss(lam):
        sol = solve(kind, c.obs(), lam, check_derivative=True, **options)
        return jnp.sum(sol.to_dense() ** 2), sol.derivative_status

    slope, status = jax.grad(loss, has_aux=True)(parameter_for(kind, c, strength))
    assert jaxmc.DerivativeStatus(status).name == cause
    assert np.isnan(slope) == (cause != "EXISTS")


@pytest.mark.slow
def test_the_cause_and_the_step_limit_are_traced():
    def loss(lam, steps):
        options = {"derivative_steps": steps, "check_derivative": True}
        sol = jaxmc.solve_penalized(case().obs(), lam, **options)
        return sol.predict(0, 1), sol.derivative_status

    slopes = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))
    slope, status = slopes(1.0, np.array([1, 500]))
    assert np.isnan(slope).tolist() == [True, False]
    assert "derivative_steps" in jaxmc.DerivativeStatus(status[0]).message
    assert status[1] == jaxmc.DerivativeStatus.EXISTS


@pytest.mark.slow
def test_gradient_along_the_whole_path_of_a_table_of_high_rank():
    rates = fertility.load_pandas().data.filter(regex=r"^\d+$").to_numpy()
    train, held_out = jaxmc.split(jax.random.key(0), jaxmc.observe(rates), 0.3)

    def loss(lam, init, **options):
        return jaxmc.validation_loss(
            {"lam": lam, "mix": 0.0}, train, held_out, init=init, **options
        )

    sol = jaxmc.solve_penalized(train, 100.0)
    for lam in float(jaxmc.lambda_max(train)) * np.array([1e-2, 1e-3, 1e-4, 1e-5]):
        # The diagonal preconditioner alone needs thousands of steps at the end.
        slope, sol = jax.grad(loss, has_aux=True)(
            lam, sol, tol=1e-9, derivative_steps=400
        )
        ends = [loss(x, sol, tol=1e-11)[0] for x in lam * np.array([0.999, 1.001])]
        assert slope == pytest.approx(float(ends[1] - ends[0]) / lam / 0.002, rel=1e-4)
    assert sol.rank >= 50  # of at most 52


@pytest.mark.slow
def test_jitted_gradient_follows_the_rank_into_a_wider_block():
    data = RNG.standard_normal((100, 96))
    values = np.linalg.svd(data, compute_uv=False)
    slope = jax.jit(jax.grad(lambda lam: loss_of(jaxmc.observe(data), lam)))
    for lam in (8.0, 17.0):
        assert slope(lam) == pytest.approx(-2 * np.maximum(values - lam, 0).sum(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "offsets"),
    [("penalized", "dense", False), ("scaled", "dense", True)],
)
def test_hessian_matches_differences_of_the_gradient(kind, layout, offsets):
    outputs = study(kind, layout, case(WIDE if offsets else TALL, noise=0.5), offsets)
    expected = np.stack(
        [central(jax.jacfwd(outputs), X, e, 1e-4) for e in np.eye(6)], -1
    )
    assert np.allclose(jax.hessian(outputs)(X), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_hessian_under_another_loss_with_features_and_lambda_max():
    c = case(noise=0.5)
    obs = c._replace(data=(c.data > 0) * 1.0).obs()

    def loss(x):
        terms = {"datafit": jaxmc.datafits.Logistic(), "offsets": x[0]}
        terms["weights"] = jaxmc.smoothed_weights(jaxmc.marginals(obs), x[1])
        terms["features"] = jaxmc.Features(row=x[2] * c.truth[:, :1])
        lam = 0.4 * jaxmc.lambda_max(obs, **terms)
        return jnp.sum(
            jaxmc.solve_penalized(obs, lam, tol=1e-12, **terms).to_dense() ** 2
        )

    x, slope = np.array([2.0, 0.5, 0.3]), jax.grad(loss)
    expected = [central(slope, x, unit, 1e-4) for unit in np.eye(3)]
    assert np.allclose(jax.hessian(loss)(x), expected, rtol=1e-3)


@pytest.mark.parametrize("values", [[4, 3, 2, 0.5, 0.1], [2, 2, 1.5, 0, 0]])
def test_the_second_derivative_of_svt_is_right(values):
    z, direction = with_spectrum((7, 5), values), RNG.standard_normal((7, 5))
    slope = jax.grad(lambda t: jnp.sum(jaxmc.svt(z + t * direction, 1.0) ** 3))
    assert jax.grad(slope)(0.0) == pytest.approx(float(central(slope, 0.0, 1.0)))
