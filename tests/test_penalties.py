"""The concave penalties, a user's own, and the semidefinite one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import (
    SOLVERS,
    TALL,
    WIDE,
    assert_gradient,
    case,
    relative_error,
    slow,
    solve,
)

import jaxmc
from jaxmc.penalties import MCP, PSD, Log, Nuclear, Penalty, Truncated


@dataclasses.dataclass
class Root(Penalty):
    """Its slope at zero is not 1."""

    shift: float

    def value(self, s):
        return 3 * (jnp.sqrt(s + self.shift) - jnp.sqrt(self.shift))


# Each with φ and φ′ in NumPy.
CONCAVE = {
    "log": (Log(4.0), lambda s: 4 * np.log1p(s / 4), lambda s: 4 / (4 + s)),
    "mcp": (
        MCP(18.0),
        lambda s: np.where(s < 18, s - s**2 / 36, 9),
        lambda s: np.maximum(1 - s / 18, 0),
    ),
    "truncated": (
        Truncated(1),
        lambda s: np.r_[0, s[1:]],
        lambda s: np.r_[0, np.ones(len(s) - 1)],
    ),
    "own": (
        Root(4.0),
        lambda s: 3 * (s + 4) ** 0.5 - 6,
        lambda s: 1.5 / (s + 4) ** 0.5,
    ),
}


def assert_stationary(c, sol, lam, slope_of, residual, tol=1e-5):
    """Minus the loss's gradient in Y is λφ′ on Y's vectors, and small beyond them."""
    w, rank = np.outer(*c.weights), int(sol.rank)
    u, s, vt = np.linalg.svd(w * np.asarray(sol.left @ sol.right.T, float))
    slopes = lam * slope_of(np.r_[s[:rank], 0])
    core = u.T @ (residual / w) @ vt.T
    core[range(rank), range(rank)] -= slopes[:rank]
    assert rank and max(abs(core[:rank]).max(), abs(core[:, :rank]).max()) < tol * lam
    assert np.linalg.norm(core, 2) <= slopes[rank] * (1 + tol)
    return s[:rank]


@pytest.mark.parametrize("layout, shape", [("dense", TALL), slow("sparse", WIDE)])
@pytest.mark.parametrize("name", CONCAVE)
def test_a_concave_solve_is_stationary_and_below_its_convex_start(name, layout, shape):
    c, (penalty, value, slope) = case(shape, noise=0.3, skew=3), CONCAVE[name]
    sol = jaxmc.solve_penalized(c.obs(layout), 2.5, weights=c.weights, penalty=penalty)
    residual = c.mask * (c.data - np.asarray(sol.to_dense()))
    s = assert_stationary(c, sol, 2.5, slope, residual)
    objective = np.sum(residual**2) / 2 + 2.5 * value(s).sum()
    assert sol.converged and np.isnan(sol.gap)
    assert sol.objective == pytest.approx(objective, rel=1e-9)
    convex = jaxmc.solve_penalized(c.obs(layout), 2.5, weights=c.weights)
    errors = [relative_error(x.to_dense(), c.truth) for x in (sol, convex)]
    start = np.sum(c.mask * (c.data - np.asarray(convex.to_dense())) ** 2) / 2
    assert objective < start + 2.5 * value(np.asarray(convex.singular_values)).sum()
    assert errors[0] < errors[1]


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_log_penalty_has_its_closed_form_on_a_whole_matrix(solver, library):
    z, lam, scale = np.random.default_rng(0).normal(size=TALL), 4.0, 9.0
    u, s, vt = np.linalg.svd(z, full_matrices=False)
    root = (s - scale + np.sqrt(np.maximum((s + scale) ** 2 - 4 * lam * scale, 0))) / 2
    sol = jaxmc.solve_penalized(
        jaxmc.observe(z), lam, penalty=Log(scale), solver=solver
    )
    assert sol.converged
    assert relative_error(sol.to_dense(), u * np.where(s > lam, root, 0) @ vt) < 1e-5


@pytest.mark.parametrize("kind", ["huber", "scaled", "features"])
def test_a_concave_penalty_joins_the_other_parts(kind):
    c, (penalty, _, slope) = case(noise=0.3, skew=3), CONCAVE["log"]
    options = {"weights": c.weights, "offsets": 2.0, "penalty": penalty}
    if kind == "features":  # which, at a size of zero, change nothing
        options["features"] = jaxmc.Features(np.zeros((24, 2)), np.zeros((16, 1)))
    if kind == "scaled":
        sol = jaxmc.solve_scaled(c.obs(), 0.07, **options)
        lam = float(jaxmc.plain_lambda(c.obs(), 0.07, sol.sigma))
    else:
        datafit = jaxmc.datafits.Huber(0.3) if kind == "huber" else None
        sol = jaxmc.solve_penalized(c.obs(), lam := 2.0, datafit=datafit, **options)
    residual = c.mask * (c.data - np.asarray(sol.to_dense()))
    residual = residual.clip(-0.3, 0.3) if kind == "huber" else residual
    assert sol.converged
    assert_stationary(c, sol, lam, slope, residual)
    np.testing.assert_allclose(residual.sum(1), 2 * sol.row_offsets, atol=1e-3)


def test_free_values_enter_however_large_lam_is():
    c = case(noise=0.1)
    sol = jaxmc.solve_penalized(c.obs(), 1e5, penalty=Truncated(2))
    expected = np.asarray(jaxmc.solve_rank(c.obs(), 2).to_dense())
    assert sol.converged and relative_error(sol.to_dense(), expected) < 1e-5


def test_the_log_penalty_recovers_a_matrix_that_the_nuclear_norm_misses():
    c = case((40, 40), rank=4, noise=0, share=0.36)
    assert relative_error(jaxmc.solve_exact(c.obs()).to_dense(), c.truth) > 0.02
    sol = jaxmc.solve_exact(c.obs(), penalty=Log(10.0))
    assert sol.converged and relative_error(sol.to_dense(), c.truth) < 1e-5


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_scale_has_the_unit_of_the_data(unit):
    c = case(noise=0.3)
    plain = jaxmc.solve_penalized(c.obs(), 2.0, penalty=Log(4.0))
    obs = jaxmc.observe((unit * c.data).astype(np.float32), c.mask)
    sol = jaxmc.solve_penalized(obs, 2 * unit, penalty=Log(4 * unit))
    assert sol.converged and sol.left.dtype == np.float32
    assert relative_error(sol.to_dense(), unit * np.asarray(plain.to_dense())) < 2e-3


@pytest.mark.slow
def test_a_batch_of_scales_matches_a_loop_and_marks_a_bad_one():
    obs, scales = case(noise=0.3).obs(dtype=np.float32), np.float32([2, 30, -1])

    def fit(scale):
        return jaxmc.solve_penalized(obs, 2.0, penalty=Log(scale))

    batch = jax.jit(jax.vmap(fit))(scales)
    assert batch.status.tolist() == [0, 0, jaxmc.Status.INVALID_INPUT]
    for x, scale in zip(batch.to_dense(), scales[:2], strict=False):
        assert relative_error(x, np.asarray(fit(scale).to_dense())) < 2e-3


@pytest.mark.parametrize(
    "make, shape, kind, lam, layout",
    [
        (Log, 4.0, "penalized", 2.0, "dense"),
        slow(MCP, 18.0, "scaled", 0.07, "sparse"),
        slow(Root, 4.0, "penalized", 2.0, "dense"),
        slow(lambda _: Truncated(1), None, "penalized", 2.0, "dense"),
        slow(Log, 20.0, "bounded", 5.0, "dense"),
    ],
)
def test_concave_gradients_match_differences(make, shape, kind, lam, layout):
    c = case(noise=0.3, skew=3)
    obs, offsets = c.obs(layout), {} if kind == "bounded" else {"offsets": 3.0}

    def error(lam, values, row, shape=None):
        weights = jaxmc.Weights(row, c.weights.col)
        options = {"weights": weights, "penalty": make(shape), "tol": 1e-12}
        sol = solve(kind, obs.with_values(values), lam, **options, **offsets)
        return jnp.mean((sol.to_dense() - c.truth) ** 2) + sol.objective / 100

    arguments = lam, obs.values, c.weights.row, *([] if shape is None else [shape])
    assert_gradient(error, *arguments, step=1e-6 if kind == "scaled" else 1e-5)


@pytest.mark.slow
def test_second_derivatives_under_the_log_penalty_match_differences():
    c = case(noise=0.3)

    def error(scale, values):
        obs = c.obs().with_values(values)
        sol = jaxmc.solve_penalized(obs, 2.0, penalty=Log(scale), tol=1e-12)
        return jnp.mean((sol.to_dense() - c.truth) ** 2)

    def slope(scale, values):
        by_scale, by_values = jax.grad(error, (0, 1))(scale, values)
        return by_scale + jnp.vdot(by_values, np.cos(c.data))

    assert_gradient(slope, 4.0, c.data)


def test_tuning_the_scale_beats_the_tuned_nuclear_norm():
    c, key = case((100, 80), rank=4, noise=0.5, share=0.3), jax.random.key(0)
    convex, log = (jaxmc.tune(key, c.obs(), penalty=x) for x in (None, "log"))
    errors = [relative_error(x.solution.to_dense(), c.truth) for x in (log, convex)]
    assert log.solution.converged and errors[0] < 0.7 * errors[1]
    assert log.penalty == Log(float(log.params["scale"]))
    assert np.ptp(np.log(log.path["scale"])) > 0.5


@pytest.mark.slow
def test_a_compiled_search_tunes_the_scale_as_numpy_does(monkeypatch):
    c, key = case(noise=0.3, share=0.8), jax.random.key(0)
    first = jaxmc.tune(key, c.obs(), penalty="log", offsets=True)
    monkeypatch.setattr(jaxmc._solvers.uncompiled, "MAX_SIZE", 0)
    second = jaxmc.tune(key, c.obs(), penalty="log", offsets=True)
    assert second.loss == pytest.approx(first.loss, rel=0.02)
    np.testing.assert_allclose(second.path["scale"][:2], first.path["scale"][:2], 0.05)


@pytest.mark.slow
def test_a_path_takes_a_penalty():
    obs = case(noise=0.3).obs()
    path = jaxmc.lambda_path(obs, [2.0, 5.0], penalty=Log(20.0))
    alone = jaxmc.solve_penalized(obs, 2.0, penalty=Log(20.0))
    assert path.converged.all()
    assert relative_error(path.to_dense()[0], np.asarray(alone.to_dense())) < 1e-5


def symmetric(noise=0.3, share=0.6, n=16):
    """Its noise and its mask are not symmetric, and it has a negative eigenvalue."""
    c, rng = case((n, n), noise=0, share=share, skew=3), np.random.default_rng(0)
    factor = rng.normal(size=(n, 3))
    truth = factor * [1, 1, -1 if noise else 0] @ factor.T
    data = truth + noise * rng.normal(size=truth.shape)
    weights = jaxmc.Weights(c.weights.row, c.weights.row)
    return c._replace(truth=truth, data=data, weights=weights)


def top_eigenvalue(c, y):
    y = c.scatter(y) / np.outer(*c.weights)
    return np.linalg.eigvalsh(y + y.T)[-1] / 2


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize(
    "kind, parameter, solver, ridge, delta",
    [
        ("penalized", 1.5, "admm", None, None),
        ("penalized", 1.5, "admm", 2.0, None),
        ("penalized", 1.0, "factored", 2.0, 0.5),
        ("scaled", 0.03, "admm", None, None),
        ("scaled", 0.03, "factored", 2.0, None),
        ("bounded", 14.0, None, None, None),
        ("exact", None, None, None, None),
    ],
)
def test_the_semidefinite_optimum_is_cvxpys(
    kind, parameter, solver, ridge, delta, layout
):
    c = symmetric(noise=0.3 * (kind != "exact"))
    options = {"offsets": ridge} if ridge else {}
    options |= {"datafit": jaxmc.datafits.Huber(delta)} if delta else {}
    options |= {
        "weights": c.weights,
        "penalty": PSD(),
        "max_rank": 4 + 12 * bool(delta),
    }
    sol = solve(kind, c.obs(layout), parameter, solver, **options)
    ridge = ridge and (ridge, ridge)
    best, x = oracle.optimum(kind, c, parameter, ridge, psd=True, delta=delta)
    assert sol.converged and sol.objective == pytest.approx(best, rel=1e-6)
    assert (sol.objective - best) / sol.objective <= sol.gap + 1e-9
    assert relative_error(sol.to_dense(), x) < 1e-3
    np.testing.assert_allclose(sol.left, sol.right, atol=1e-12)
    limit = parameter if kind in ("penalized", "scaled") else 1
    assert 0.999 * limit < top_eigenvalue(c, sol.dual) <= limit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_semidefinite_gap_is_true_at_every_stop(solver, dtype, library):
    c = symmetric()
    data = c.data.astype(dtype).astype(float)
    for steps in (1, 5, 20, 1000):
        options = {"penalty": PSD(), "solver": solver, "weights": c.weights}
        sol = jaxmc.solve_penalized(c.obs(dtype=dtype), 1.5, max_steps=steps, **options)
        left, y = np.asarray(sol.left, float), np.asarray(sol.dual, float)
        primal = np.sum(c.mask * (data - left @ left.T) ** 2) / 2
        primal += 1.5 * np.sum((c.weights.row[:, None] * left) ** 2)
        assert 1 - (np.sum(y * data) - np.sum(y**2) / 2) / primal <= float(sol.gap)
        assert top_eigenvalue(c, y) <= 1.5
    assert sol.converged


@pytest.mark.parametrize("solver", SOLVERS)
def test_one_triangle_and_many_negative_eigenvalues_do_not_hide_the_optimum(solver):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(90, 32))
    data = factor * np.where(np.arange(32) < 2, 1.0, -2.0) @ factor.T
    obs = jaxmc.observe(data, np.triu(rng.random(data.shape) < 0.9, 1))
    weights = jaxmc.smoothed_weights(jaxmc.marginals(obs))
    lam = 0.8 * jaxmc.lambda_max(obs, weights=weights, penalty=PSD())
    options = {"weights": weights, "penalty": PSD(), "solver": solver, "max_rank": 12}
    assert not jaxmc.solve_penalized(obs, 1.26 * lam, **options).rank
    sol = jaxmc.solve_penalized(obs, lam, **options)
    assert sol.converged and sol.rank


@pytest.mark.parametrize(
    "kind, lam, share",
    [
        slow("penalized", 1.5, 0.6),
        slow("scaled", 0.03, 0.6),
        slow("bounded", 14.0, 0.6),
    ],
)
def test_semidefinite_gradients_match_differences(kind, lam, share):
    c = symmetric(share=share)
    offsets = {"offsets": 3.0} if kind == "penalized" else {}

    def error(lam, values, row, col):
        options = {"weights": jaxmc.Weights(row, col), "penalty": PSD(), "tol": 1e-12}
        sol = solve(kind, c.obs().with_values(values), lam, **options, **offsets)
        return jnp.mean((sol.to_dense() - c.data) ** 2) + sol.objective / 100

    assert_gradient(error, lam, c.data, *c.weights, step=1e-6)


class Summed(Penalty):
    def value(self, s):
        return s.sum()


class Steep(Penalty):
    def value(self, s):
        return jnp.sqrt(s)


@pytest.mark.parametrize(
    "penalty, cause",
    [
        (PSD(), "must be square, but this one is 24 x 16"),
        (Log(-1.0), "scale must be finite and positive"),
        (MCP(0.0), "threshold must be finite and positive"),
        (Truncated(16), "below the matrix's shorter side"),
        (Truncated(1.5), "whole number"),
        (Summed(), "a number for each singular value"),
        (Steep(), "finite, positive slope at 0"),
        (Nuclear, "must be an instance"),
        ("log", "must be an instance"),
    ],
)
def test_a_bad_penalty_is_named(penalty, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jaxmc.solve_penalized(case().obs(), 1.0, penalty=penalty)
