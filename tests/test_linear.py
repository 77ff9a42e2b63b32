"""Linear measurements in place of cells."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_gradient, case, relative_error, slow, solve

import jaxmc

SHAPE, COUNT = (8, 12), 70
C = case(SHAPE, noise=0, skew=3)
RNG = np.random.default_rng(0)
# Its measurements differ a hundredfold in size.
OPERATOR = (
    RNG.normal(size=(COUNT, *SHAPE)) * np.geomspace(0.1, 10, COUNT)[:, None, None]
)
CLEAN = np.tensordot(OPERATOR, C.truth)
VALUES = CLEAN + RNG.normal(size=COUNT)
OBS = jaxmc.observe_linear(OPERATOR, VALUES, SHAPE)


@pytest.mark.parametrize(
    "kind, parameter, solver",
    [
        ("exact", None, None),
        slow("bounded", 8.0, None),
        ("penalized", 20.0, "admm"),
        slow("penalized", 20.0, "factored"),
        slow("scaled", 0.8, "admm"),
        slow("scaled", 0.8, "factored"),
    ],
)
def test_the_optimum_is_cvxpys_and_the_dual_point_is_feasible(kind, parameter, solver):
    sol = solve(kind, OBS, parameter, solver, weights=C.weights)
    best, x = oracle.optimum(kind, C, parameter, linear=(OPERATOR, VALUES))
    assert sol.converged and sol.objective == pytest.approx(best, rel=1e-6)
    assert (sol.objective - best) / sol.objective <= sol.gap + 1e-9
    assert relative_error(sol.to_dense(), x) < 2e-3
    adjoint = np.tensordot(sol.dual, OPERATOR, 1) / np.outer(*C.weights)
    limit = parameter if kind in ("penalized", "scaled") else 1
    assert 0.999 * limit < np.linalg.norm(adjoint, 2) <= limit


@pytest.mark.slow
def test_a_function_that_picks_cells_gives_the_completion_in_float32():
    c = case(noise=0.3)
    cells, values = np.nonzero(c.mask), c.data[c.mask].astype(np.float32)
    obs = jaxmc.observe_linear(lambda x: x[cells], values, c.data.shape)
    sol, expected = (jaxmc.solve_penalized(x, 2.0) for x in (obs, c.obs()))
    assert sol.converged and sol.left.dtype == np.float32
    assert relative_error(sol.to_dense(), np.asarray(expected.to_dense())) < 2e-3
    np.testing.assert_allclose(
        jaxmc.marginals(obs).row, c.mask.mean(1) / c.mask.mean() / 24, 1e-5
    )


@pytest.mark.slow
def test_a_fourier_operator_recovers_a_semidefinite_matrix():
    rng = np.random.default_rng(0)
    factor, signs = rng.normal(size=(20, 1)), rng.choice([-1.0, 1.0], (20, 20))
    kept = rng.permutation(400)[:60]

    def measure(x):
        waves = jnp.fft.fft2((signs * x).astype(complex)).ravel()[kept]
        return jnp.concatenate([waves.real, waves.imag])

    obs = jaxmc.observe_linear(measure, measure(factor @ factor.T), (20, 20))
    sol = jaxmc.solve_exact(obs, penalty=jaxmc.penalties.PSD())
    assert sol.converged and relative_error(sol.to_dense(), factor @ factor.T) < 1e-5


@pytest.mark.slow
def test_the_other_calls_take_measurements():
    clean = OBS.with_values(CLEAN)
    assert relative_error(jaxmc.solve_rank(clean, 2).to_dense(), C.truth) < 1e-6
    largest = np.linalg.norm(np.tensordot(VALUES, OPERATOR, 1), 2)
    assert jaxmc.lambda_max(OBS) == pytest.approx(largest, rel=1e-9)
    operator = RNG.normal(size=(120, *SHAPE))
    values = np.tensordot(operator, C.truth) + RNG.normal(size=120)
    obs = jaxmc.observe_linear(operator, values)
    tuned = jaxmc.tune(jax.random.key(0), obs).solution
    grid = [jaxmc.solve_penalized(obs, lam) for lam in np.geomspace(5, 200, 9)]
    errors = [relative_error(x.to_dense(), C.truth) for x in (tuned, *grid)]
    assert errors[0] < 1.15 * min(errors[1:]) < max(errors[1:]) / 2


@pytest.mark.parametrize(
    "kind, parameter, is_function",
    [slow("penalized", 20.0, True), slow("bounded", 8.0, False)],
)
def test_gradients_match_differences_in_the_operator_too(kind, parameter, is_function):
    def error(parameter, operator, values, row):
        given = (lambda x: jnp.tensordot(operator, x)) if is_function else operator
        obs = jaxmc.observe_linear(given, values, SHAPE)
        weights = jaxmc.Weights(row, C.weights.col)
        sol = solve(kind, obs, parameter, weights=weights, tol=1e-12)
        return jnp.mean((sol.to_dense() - C.truth) ** 2)

    assert_gradient(error, parameter, OPERATOR, VALUES, C.weights.row)


@pytest.mark.slow
def test_a_batch_of_operators_marks_one_that_is_not_linear():
    def fit(bend):
        def measure(x):
            return jnp.tensordot(OPERATOR, x + bend * x**2)

        return jaxmc.solve_exact(jaxmc.observe_linear(measure, CLEAN, SHAPE))

    sol = jax.jit(jax.vmap(fit))(jnp.array([0.0, 0.1]))
    assert sol.status.tolist() == [0, jaxmc.Status.INVALID_INPUT]
    assert relative_error(sol.to_dense()[0], C.truth) < 1e-5


@pytest.mark.parametrize(
    "operator, shape, cause",
    [
        (OPERATOR[1:], SHAPE, r"must have shape \(70, 8, 12\), but has shape \(69,"),
        (OPERATOR, (12, 8), r"must have shape \(70, 12, 8\)"),
        (OPERATOR.reshape(COUNT, -1), None, r"must have shape \(70, n1, n2\)"),
        (0 * OPERATOR, SHAPE, "not all zero"),
        (np.nan * OPERATOR, SHAPE, "must be finite"),
        (lambda x: x.ravel(), SHAPE, r"vector of shape \(70,\).*\(96,\)"),
        (lambda x: x.ravel()[:COUNT], None, "needs the matrix's shape"),
        (lambda x: x.ravel()[:COUNT] + 1, SHAPE, "not linear"),
        (lambda x: abs(x.ravel()[:COUNT]), SHAPE, "not linear"),
        (lambda x: x.ravel()[:COUNT] ** 3, SHAPE, "not linear"),
        (lambda x: jnp.fft.fft(x.ravel()[:COUNT]), SHAPE, "complex"),
    ],
)
def test_a_bad_operator_is_named(operator, shape, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jaxmc.observe_linear(operator, VALUES, shape)


def test_parts_that_need_cells_are_refused():
    with pytest.raises(ValueError, match="linear measurements take neither"):
        jaxmc.solve_penalized(OBS, 1.0, offsets=1.0)
    with pytest.raises(ValueError, match="takes observed cells"):
        jaxmc.solve_robust(OBS)


def test_the_gaussian_threshold_has_its_published_values_and_its_limits():
    found = [jaxmc.theory.gaussian_threshold((40, 40), r) for r in (0, 4, 8, 40)]
    np.testing.assert_allclose(found, [0, 0.351, 0.572, 1], atol=6e-4)
    # The same expectation, over random matrices.
    s = np.linalg.svd(RNG.normal(size=(20, 57, 147)), compute_uv=False)
    least = min(
        3 * t**2 + np.sum(np.maximum(s - t, 0) ** 2) / 20
        for t in np.linspace(5, 20, 99)
    )
    expected = (3 * 207 + least) / 9000
    assert jaxmc.theory.gaussian_threshold((150, 60), 3) == pytest.approx(
        expected, 0.02
    )
