"""The solvers' answers and certificates, against cvxpy and full SVDs."""

import numpy as np
import pytest
from cases import (
    LAYOUTS,
    SOLVERS,
    WIDE,
    case,
    parameter_for,
    relative_error,
    slow,
    solve,
    solvers_of,
    with_empty_lines,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import optimum
from weak_duality import primal_value, true_gap

import jaxmc
from jaxmc import Status

pytestmark = pytest.mark.usefixtures("library")

KINDS = ("exact", "bounded", "penalized", "scaled")
METHODS = [(kind, solver) for kind in KINDS for solver in solvers_of(kind)]
# Float32 is another program for each method, so the quick tier takes one kind.
IN_FLOAT32 = [x if x[0] == "penalized" else slow(*x) for x in METHODS]
CASES = {
    "tall": (case(), 1),
    "wide": (case(WIDE, skew=4), 1),
    "skewed": (case(skew=100), 1),
    "high rank": (case(rank=16, noise=1), 1),
}
RIDGE = (2.0, 0.5)


def with_offsets(c):
    rng = np.random.default_rng(1)
    rows, cols = (rng.standard_normal(n) for n in c.data.shape)
    return c._replace(data=c.data + 3 + rows[:, None] + cols)


@pytest.mark.parametrize("name", [slow(x) if x == "wide" else x for x in CASES])
@pytest.mark.parametrize("kind", KINDS)
def test_objective_agrees_with_cvxpy(kind, name):
    c, strength = CASES[name]
    parameter = None if kind == "exact" else parameter_for(kind, c, strength)
    value = optimum(kind, c, parameter)[0]
    for solver in solvers_of(kind):
        sol = solve(kind, c.obs(), parameter, solver, weights=c.weights)
        assert sol.converged
        assert sol.objective == pytest.approx(value, rel=1e-6)
        assert true_gap(kind, c, parameter, sol) <= sol.gap <= 1e-7
        assert name != "high rank" or sol.rank >= 8


# Any two of kind, layout and solver meet in some line.
@pytest.mark.parametrize(
    ("kind", "layout", "solvers"),
    [
        ("penalized", "dense", SOLVERS),
        slow("penalized", "sparse", SOLVERS),
        slow("scaled", "dense", SOLVERS),
        slow("scaled", "sparse", ["admm"]),
    ],
)
def test_offsets_agree_with_cvxpy(kind, layout, solvers):
    c = case(WIDE, skew=10)
    lam = parameter_for(kind, c)
    c = with_offsets(c)
    value, estimate = optimum(kind, c, lam, RIDGE)
    options = {"weights": c.weights, "offsets": RIDGE, "tol": 1e-10}
    for solver in solvers:
        sol = solve(kind, c.obs(layout), lam, solver, **options)
        assert sol.converged and sol.rank > 0
        assert sol.objective == pytest.approx(value, rel=1e-6)
        assert relative_error(sol.to_dense(), estimate) < 1e-5
        assert true_gap(kind, c, lam, sol, RIDGE) <= sol.gap


@pytest.mark.parametrize("kind", [x if x == "penalized" else slow(x) for x in KINDS])
def test_layouts_agree(kind):
    c = case(skew=10)
    dense, sparse = (
        solve(kind, c.obs(layout), parameter_for(kind, c), weights=c.weights, tol=1e-10)
        for layout in LAYOUTS
    )
    assert sparse.converged
    assert relative_error(sparse.to_dense(), dense.to_dense()) < 1e-7
    assert sparse.sigma == pytest.approx(float(dense.sigma), abs=1e-8)


@pytest.mark.parametrize(("kind", "solver"), METHODS)
def test_zero_optimum(kind, solver):
    c = case(skew=10)
    parameter = parameter_for(kind, c, 20)
    if kind == "exact":
        c, parameter = c._replace(data=0 * c.data), None
    sol = solve(kind, c.obs(), parameter, solver, weights=c.weights)
    assert sol.converged and sol.rank == 0 and not sol.to_dense().any()
    assert sol.objective == pytest.approx(optimum(kind, c, parameter)[0], abs=1e-6)
    assert sol.sigma == pytest.approx(np.sqrt(np.mean(c.data[c.mask] ** 2)))


def test_exact_recovers_a_well_sampled_matrix():
    c = case(rank=1, noise=0, share=0.8)
    assert relative_error(jaxmc.solve_exact(c.obs()).to_dense(), c.truth) < 1e-6


def test_exact_optimum_need_not_be_the_planted_matrix():
    c = case(rank=3, noise=0, share=0.45)
    sol = jaxmc.solve_exact(c.obs())
    assert sol.objective == pytest.approx(optimum("exact", c, None)[0], rel=1e-6)
    assert sol.objective < 0.99 * np.linalg.norm(c.truth, "nuc")
    capped = jaxmc.solve_exact(c.obs(), max_rank=3)
    assert capped.status == Status.RANK_CAPPED and "max_rank" in capped.message


@pytest.mark.parametrize(("kind", "solver"), IN_FLOAT32)
def test_float32_converges_at_its_default_tolerance(kind, solver, without_x64):
    for c, _ in (CASES["tall"], CASES["skewed"], CASES["high rank"]):
        c = c._replace(data=c.data.astype(np.float32).astype(float))
        parameter = None if kind == "exact" else parameter_for(kind, c)
        sol = solve(kind, c.obs(), parameter, solver, weights=c.weights)
        assert sol.converged and sol.left.dtype == np.float32
        assert true_gap(kind, c, parameter, sol) <= sol.gap <= 1e-4


@pytest.mark.parametrize(("kind", "solver"), IN_FLOAT32)
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_extreme_scales_in_float32(kind, solver, scale, without_x64):
    c = case()
    parameter = parameter_for(kind, c)
    plain = solve(kind, c.obs(), parameter, solver)
    far = c._replace(data=scale * c.data)
    sol = solve(kind, far.obs(), parameter * (1 if kind == "scaled" else scale), solver)
    assert sol.converged and 0 < sol.gap <= 1e-4
    assert relative_error(sol.to_dense() / scale, plain.to_dense()) < 1e-2
    assert sol.sigma / scale == pytest.approx(float(plain.sigma), rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(("kind", "solver"), METHODS)
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_extreme_scales_in_float64(kind, solver, scale):
    c = case()
    parameter = None if kind == "exact" else parameter_for(kind, c)
    plain = solve(kind, c.obs(), parameter, solver, tol=1e-11)
    c = c._replace(data=scale * c.data)
    parameter = parameter * scale if kind in ("bounded", "penalized") else parameter
    sol = solve(kind, c.obs(), parameter, solver, tol=1e-11)
    assert true_gap(kind, c, parameter, sol) <= sol.gap <= 1e-11
    assert relative_error(sol.to_dense() / scale, plain.to_dense()) < 1e-7
    assert sol.sigma / scale == pytest.approx(float(plain.sigma), abs=1e-8)


@pytest.mark.parametrize(("kind", "solver"), METHODS)
def test_unsampled_lines_have_weight_and_estimate_zero(kind, solver):
    c = with_empty_lines(case())
    weights = jaxmc.smoothed_weights(jaxmc.marginals(c.obs()), 1.0)
    assert weights.row[3] == weights.col[5] == 0
    parameter = parameter_for(kind, c)
    sol = solve(kind, c.obs(), parameter, solver, weights=weights)
    estimate = sol.to_dense()
    assert sol.converged and not estimate[3].any() and not estimate[:, 5].any()
    c = c._replace(weights=[np.where(side > 0, side, 1) for side in weights])
    assert sol.objective == pytest.approx(optimum(kind, c, parameter)[0], rel=1e-6)


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
)
@given(
    kind=st.sampled_from(KINDS),
    seed=st.integers(0, 1000),
    steps=st.integers(1, 60),
    skew=st.floats(1, 100),
    strength=st.floats(0.2, 1.5),
)
def test_gap_is_honest_wherever_the_solver_stops(kind, seed, steps, skew, strength):
    c = case(seed=seed, skew=skew)
    parameter = None if kind == "exact" else parameter_for(kind, c, strength)
    for solver in solvers_of(kind):
        sol = solve(
            kind, c.obs(), parameter, solver, weights=c.weights, max_steps=steps
        )
        assert sol.steps <= steps
        assert true_gap(kind, c, parameter, sol) <= sol.gap
        assert sol.status == (Status.CONVERGED if sol.gap <= 1e-7 else Status.MAX_STEPS)


@pytest.mark.parametrize(
    ("kind", "solver"),
    [("penalized", "admm"), slow("scaled", "admm"), slow("scaled", "factored")],
)
def test_a_binding_cap_is_not_converged(kind, solver):
    c = case(rank=5)
    lam = parameter_for(kind, c)
    sol = solve(kind, c.obs(), lam, solver, max_rank=3)
    assert sol.status == Status.RANK_CAPPED and sol.rank == 3
    primal = float(primal_value(kind, c, lam, sol))
    assert sol.gap >= 1 - optimum(kind, c, lam)[0] / primal


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tolerance_beyond_float32_asks_for_float64(solver, without_x64):
    c = case()
    sol = jaxmc.solve_penalized(c.obs(), 1.0, tol=1e-12, solver=solver)
    assert sol.status == Status.PRECISION_FLOOR and "float64" in sol.message
    assert sol.gap < 1e-4 and sol.steps < 2000


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
def test_dense_layout_finds_a_rank_above_the_first_block(solver):
    data = np.random.default_rng(0).standard_normal((100, 96))
    sol = jaxmc.solve_penalized(jaxmc.observe(data), 8.0, tol=1e-12, solver=solver)
    assert sol.converged and sol.rank > 40
    assert relative_error(sol.to_dense(), jaxmc.svt(data, 8.0)) < 1e-5


@pytest.mark.parametrize(("kind", "solver"), METHODS)
def test_a_warm_start_at_the_optimum_stops_at_once(kind, solver):
    c = case(skew=10)
    arguments = (kind, c.obs(), parameter_for(kind, c), solver)
    cold = solve(*arguments, weights=c.weights, tol=1e-9)
    warm = solve(*arguments, weights=c.weights, init=cold)
    assert warm.converged and warm.steps <= 5 < cold.steps


def test_scaled_and_plain_give_the_same_matrix():
    c = case(noise=0.5)
    obs, lam = c.obs(), parameter_for("scaled", c)
    scaled = jaxmc.solve_scaled(obs, lam, tol=1e-12)
    assert scaled.sigma == pytest.approx(jaxmc.sigma_update(obs, scaled))
    plain_lam = jaxmc.plain_lambda(obs, lam, scaled.sigma)
    plain = jaxmc.solve_penalized(obs, plain_lam, tol=1e-12)
    assert relative_error(plain.to_dense(), scaled.to_dense()) < 1e-7
    assert jaxmc.scaled_lambda(obs, plain_lam, plain.sigma) == pytest.approx(lam)


@pytest.mark.parametrize("solver", SOLVERS)
def test_sigma_collapses_to_the_exact_solution(solver):
    c = case()
    sol = jaxmc.solve_scaled(c.obs(), parameter_for("scaled", c, 0.1), solver=solver)
    assert sol.converged and sol.collapsed and sol.sigma == 0
    assert relative_error(sol.to_dense(), optimum("exact", c, None)[1]) < 1e-3


@pytest.mark.parametrize("solver", SOLVERS)
def test_constant_data_is_all_mean(solver):
    c = case(WIDE)
    sol = jaxmc.solve_penalized(
        c._replace(data=np.full(WIDE, 0.1)).obs(), 1.0, offsets=RIDGE, solver=solver
    )
    assert sol.converged and sol.objective == 0 and (sol.to_dense() == 0.1).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("values", [(0, 1, 2, 3), (0, 0, 0, 3), (1e-15, 0, 3, 3)])
@pytest.mark.parametrize("solver", SOLVERS)
def test_data_of_lower_rank_than_the_block(values, dtype, solver):
    obs, eps = jaxmc.observe(np.diag(values).astype(dtype)), np.finfo(dtype).eps
    for lam in (0.01, 0.5, 1.5, 2.9):
        assert jaxmc.solve_penalized(obs, lam, solver=solver).converged
        sol = jaxmc.solve_penalized(obs, lam, tol=64 * eps, solver=solver)
        shrunk = np.maximum(np.array(values) - lam, 0)
        # The objective is 1-strongly convex, so the gap bounds the error.
        bound = np.sqrt(2 * sol.gap * sol.objective)
        error = np.linalg.norm(np.asarray(sol.to_dense()) - np.diag(shrunk))
        assert error <= bound and error <= 1e-3 * (eps / 1e-7) ** 0.5


def test_each_solver_goes_on_from_the_other():
    c = case(skew=10)
    arguments = ("penalized", c.obs(), parameter_for("penalized", c))
    for first, second in (SOLVERS, SOLVERS[::-1]):
        rough = solve(*arguments, first, weights=c.weights, tol=1e-4)
        cold = solve(*arguments, second, weights=c.weights)
        warm = solve(*arguments, second, weights=c.weights, init=rough)
        assert warm.converged and 0 < warm.steps < cold.steps


@pytest.mark.parametrize("solver", ["ADMM", "als", 1, ["admm"]])
def test_an_unknown_solver_is_refused(solver):
    with pytest.raises(ValueError, match="one of 'admm', 'factored', None, or"):
        jaxmc.solve_scaled(case().obs(), 1.0, solver=solver)


@pytest.mark.parametrize("steps", [1, 3, 20_000])
@pytest.mark.parametrize("max_rank", [4, None])
def test_tied_singular_values_come_out_with_orthogonal_factors(steps, max_rank):
    c, rng = case(share=0.9), np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, 2)))[0] for n in c.mask.shape)
    obs = c._replace(data=u @ v.T).obs()
    sol = jaxmc.solve_exact(obs, max_steps=steps, max_rank=max_rank)
    values = np.linalg.svd(sol.to_dense(), compute_uv=False)[: sol.left.shape[1]]
    np.testing.assert_allclose(sol.singular_values, values, atol=1e-7)
    assert steps < 10 or (sol.converged and abs(values[:2] - 1).max() < 1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_optimum_above_the_cap_does_not_converge_as_a_start(solver):
    obs = case(noise=0.3).obs()
    optimum = jaxmc.solve_penalized(obs, 1.0)
    cap = int(optimum.rank) - 1
    sol = jaxmc.solve_penalized(obs, 1.0, init=optimum, max_rank=cap, solver=solver)
    assert sol.status == Status.RANK_CAPPED and sol.rank == cap
