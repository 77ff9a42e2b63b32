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
    solve,
    with_empty_lines,
)

import jaxmc
from jaxmc._solvers import hessian, implicit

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


@pytest.mark.parametrize(
    ("kind", "layout", "shape", "offsets"),
    [
        ("penalized", "dense", TALL, False),
        ("penalized", "sparse", WIDE, True),
        ("scaled", "dense", WIDE, True),
        ("scaled", "sparse", TALL, False),
    ],
)
def test_solver_derivatives_match_differences(kind, layout, shape, offsets):
    c = case(shape, noise=0.5)
    expected = differences(study(kind, layout, c, offsets))
    tight, default = (study(kind, layout, c, offsets, tol=t) for t in (1e-9, None))
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert np.allclose(jacobian(tight)(X), expected, rtol=1e-4, atol=1e-7)
        assert max(map(relative_error, jacobian(default)(X), expected)) < 1e-4
    if offsets:
        factored = study(kind, layout, c, offsets, tol=1e-9, solver="factored")
        assert np.allclose(jax.jacrev(factored)(X), expected, rtol=1e-4, atol=1e-7)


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


@pytest.mark.parametrize(("mix", "inward"), [(0.0, 1e-6), (1.0, -1e-6)])
def test_gradient_at_the_ends_of_mix_with_empty_lines(mix, inward):
    obs = with_empty_lines(case()).obs()
    at, beside = (loss_of(obs, 1.0, m, tol=1e-13) for m in (mix, mix + inward))
    slope = jax.grad(loss_of, 2)(obs, 1.0, mix)
    assert slope == pytest.approx(float(beside - at) / inward, rel=1e-3)


def test_a_derivative_that_cannot_be_had_is_nan(monkeypatch):
    c = case()
    collapsing = parameter_for("scaled", c, 0.1)
    assert np.isnan(jax.grad(loss_of, 1)(c.obs(), collapsing, kind="scaled"))
    assert np.isnan(jax.grad(loss_of, 1)(c.obs(), 1.0, max_steps=3))
    monkeypatch.setattr(hessian, "_MAX_STEPS", 1)
    monkeypatch.setattr(implicit, "_tangent", implicit._tangent.__wrapped__)
    assert np.isnan(jax.grad(loss_of, 1)(c.obs(), 1.0))


@pytest.mark.parametrize("kind", ["exact", "bounded"])
def test_exact_and_bounded_refuse_to_be_differentiated(kind):
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(loss_of, 2)(case().obs(), 1.0, 0.5, kind)


def test_jitted_gradient_follows_the_rank_into_a_wider_block():
    data = RNG.standard_normal((100, 96))
    values = np.linalg.svd(data, compute_uv=False)
    slope = jax.jit(jax.grad(lambda lam: loss_of(jaxmc.observe(data), lam)))
    for lam in (8.0, 17.0):
        assert slope(lam) == pytest.approx(-2 * np.maximum(values - lam, 0).sum(), 1e-4)


def test_second_derivative_in_lambda():
    obs = case(noise=0.5).obs()
    slope = jax.grad(lambda lam: loss_of(obs, lam, tol=1e-12))
    expected = float(central(slope, 2.0, 1.0, 1e-4))
    assert jax.jacfwd(slope)(2.0) == pytest.approx(expected, rel=1e-4)
