"""Derivatives of the exact, bounded and fixed-rank problems, against differences."""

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
    with_empty_lines,
)

import jaxmc
from jaxmc import DerivativeStatus

# δ, the mix, one row's weight, and a random change of the values.
X = np.array([1.0, 0.5, 1.1, 0.0])


def study(kind, c, layout="dense", dtype=np.float64, **options):
    obs, rng = c.obs(layout, dtype), np.random.default_rng(0)
    probe = rng.standard_normal(c.data.shape).astype(dtype)
    nudge = rng.standard_normal(obs.values.shape).astype(dtype)

    def solve(x, **more):
        row, col = jaxmc.smoothed_weights(jaxmc.marginals(obs), x[1])
        data = obs.with_values(obs.values + x[3] * nudge)
        if kind == "rank":
            return jaxmc.solve_rank(data, 2, **options, **more)
        more |= options | {"weights": jaxmc.Weights(row.at[0].mul(x[2]), col)}
        if kind == "exact":
            return jaxmc.solve_exact(data, **more)
        return jaxmc.solve_bounded(data, x[0] * dtype(parameter_for(kind, c)), **more)

    def outputs(x):
        sol = solve(x)
        estimate, dual = jnp.sum(probe * sol.to_dense()), jnp.sum(nudge * sol.dual)
        return jnp.stack(
            [estimate, sol.objective, sol.sigma, sol.singular_values[1], dual]
        )

    return outputs, solve


def differences(function, step=1e-5):
    ends = ([function(X + s * e) for e in np.eye(X.size)] for s in (step, -step))
    return np.moveaxis(np.subtract(*ends) / 2 / step, 0, -1)


# Any two of kind, layout and mode meet in some line.
@pytest.mark.parametrize(
    ("kind", "layout", "jacobian"),
    [
        ("bounded", "dense", jax.jacfwd),
        slow("bounded", "sparse", jax.jacrev),
        slow("exact", "dense", jax.jacrev),
        slow("exact", "sparse", jax.jacfwd),
        slow("rank", "dense", jax.jacfwd),
        slow("rank", "sparse", jax.jacrev),
    ],
)
def test_derivatives_match_differences(kind, layout, jacobian):
    c = (
        case(noise=0.5)
        if layout == "dense"
        else with_empty_lines(case(WIDE, noise=0.5))
    )
    expected = differences(study(kind, c, layout, tol=1e-13)[0])
    tight, default = (study(kind, c, layout, tol=tol)[0] for tol in (1e-10, None))
    assert np.allclose(jacobian(tight)(X), expected, rtol=1e-4, atol=1e-6)
    found = jacobian(default)(X)
    assert max(relative_error(found[k], expected[k]) for k in (0, 1, 3)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bounded", "exact", "rank"])
def test_hessian_matches_differences_of_the_gradient(kind):
    outputs, _ = study(kind, case(noise=0.5), tol=1e-12)
    expected = differences(jax.jacfwd(outputs))
    assert np.allclose(jax.hessian(outputs)(X), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bounded", "exact", "rank"])
def test_float32_gradient_under_jit_and_vmap(kind):
    c = case(noise=0.5)
    expected = differences(study(kind, c, tol=1e-13)[0])[0]
    outputs, _ = study(kind, c, dtype=np.float32)
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: outputs(x)[0])))
    first, other = gradient(np.stack([X, X + 0.1]).astype(np.float32))
    assert first.dtype == np.float32 and relative_error(first, expected) < 2e-2
    assert np.isfinite(other).all()


def test_a_bound_above_the_data_has_slope_zero_and_one_of_zero_a_dual_slope():
    c = case(noise=0.5)
    outputs, solve = study("bounded", c, tol=1e-10)
    assert not jax.jacfwd(outputs)(X * [20, 1, 1, 1])[[0, 1, 3], :3].any()
    at_zero = X * [0, 1, 1, 1]
    slopes, sol = jax.jacfwd(outputs)(at_zero), solve(at_zero, check_derivative=True)
    assert np.isnan(slopes[0]).all()
    assert sol.derivative_status == DerivativeStatus.NOT_SMOOTH
    expected = -np.linalg.norm(sol.dual) * parameter_for("bounded", c)
    assert slopes[1, 0] == pytest.approx(expected)


@pytest.mark.slow
def test_a_recovered_matrix_ignores_the_weights_and_follows_only_its_own_rank():
    c = case(rank=1, noise=0, share=0.8)
    obs, turn = c.obs(), np.random.default_rng(0).standard_normal((TALL[0], TALL[0]))

    def solve(mix, change, **options):
        weights = jaxmc.smoothed_weights(jaxmc.marginals(obs), mix)
        data = obs.with_values(c.truth + change)
        return jaxmc.solve_exact(data, weights=weights, **options)

    def estimate(mix, change):
        return solve(mix, change).to_dense()

    zero = np.zeros(TALL)
    sol = solve(0.5, zero, check_derivative=True)
    assert relative_error(sol.to_dense(), c.truth) < 1e-5
    assert sol.derivative_status == DerivativeStatus.DEGENERATE
    by_mix, by_values = jax.grad(lambda *x: estimate(*x).sum(), (0, 1))(0.5, zero)
    assert abs(by_mix) < 1e-4 and np.isnan(by_values[c.mask]).all()
    along = jax.jvp(estimate, (0.5, zero), (0.0, turn @ c.truth))[1]
    assert relative_error(along, turn @ c.truth) < 1e-4
    assert np.isnan(jax.jvp(estimate, (0.5, zero), (0.0, turn[:, :16]))[1]).any()

    def norm(mix):
        row, col = jaxmc.smoothed_weights(jaxmc.marginals(obs), mix)
        return jnp.linalg.norm(row[:, None] * c.truth * col[None])

    slope = jax.grad(lambda mix: solve(mix, zero).objective)(0.5)
    assert slope == pytest.approx(float(jax.grad(norm)(0.5)), rel=1e-4)


@pytest.mark.slow
def test_one_optimum_of_many_has_a_slope_in_the_objective_alone():
    """Any [[1, t], [t, 1]] with |t| ≤ 1 has the norm 2."""

    def solve(first, **options):
        obs = jaxmc.observe(jnp.diag(jnp.array([first, 1.0])), np.eye(2, dtype=bool))
        return jaxmc.solve_exact(obs, **options)

    assert (
        solve(1.0, check_derivative=True).derivative_status != DerivativeStatus.EXISTS
    )
    assert np.isnan(jax.grad(lambda x: solve(x).predict(0, 1))(1.0))
    assert jax.grad(lambda x: solve(x).objective)(1.0) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["a line with one cell", "two separate blocks"])
def test_a_fit_of_fixed_rank_that_the_cells_do_not_determine_has_no_derivative(fault):
    c = case(noise=0.1, share=0.95)
    mask = c.mask.copy()
    if fault == "a line with one cell":
        mask[0] = np.arange(TALL[1]) == 3
    else:
        mask[:12, 8:] = mask[12:, :8] = False
    outputs, solve = study("rank", c._replace(mask=mask))
    assert solve(X, check_derivative=True).derivative_status in (
        DerivativeStatus.NOT_UNIQUE,
        DerivativeStatus.MAX_STEPS,
    )
    assert np.isnan(jax.jacfwd(outputs)(X)[0, 3])
