"""Features, cell weights and losses, against cvxpy and central differences."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import scipy.special
from cases import TALL, WIDE, case, relative_error, slow, with_empty_lines
from numpy.testing import assert_allclose

import jaxmc
from jaxmc import Features, Status, datafits, features
from jaxmc._numerics.settings import core_settings
from jaxmc._terms import spectral

DELTA, RIDGE = 0.3, (2.0, 0.5)
LOSSES = {
    "squared": lambda delta: datafits.Squared(),
    "huber": datafits.Huber,
    "logistic": lambda delta: datafits.Logistic(),
    "poisson": lambda delta: datafits.Poisson(),
}


def planted(loss, shape=TALL):
    c, rng = with_empty_lines(case(shape, skew=2)), np.random.default_rng(1)
    data = {
        "squared": c.data + 1,
        "huber": c.data + 1 + 8 * (rng.random(shape) < 0.05),
        "logistic": rng.random(shape) < scipy.special.expit(2 * c.truth + 0.5),
        "poisson": rng.poisson(np.exp(c.truth / 2 + 1)),
    }[loss]
    return c._replace(data=data.astype(float))


def side_information(c):
    rng = np.random.default_rng(2)
    weights = rng.uniform(0.2, 2, c.mask.shape) * (rng.random(c.mask.shape) < 0.95)
    return rng.normal(size=(len(c.mask), 3)) / 2, weights


def unit_rows(matrix):
    lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
    return matrix / np.where(lengths > 0, lengths, 1)


def cosines(n, length, smoothness):
    steps = 2 * np.sin(np.pi * np.arange(n) / (2 * n))
    powers = (1 + (length * steps) ** 2) ** -smoothness
    return scipy.fft.idct(
        np.diag(np.sqrt(powers / powers.mean())), axis=0, norm="ortho"
    )


def all_features(obs, table, x=(0.7, 1.2, 0.9, 3.0)):
    pattern = features.pattern(obs, x[0], x[1])
    order = features.smooth(obs.shape[1], x[3], x[2])
    return Features((table, pattern.row), (pattern.col, order))


def as_matrices(c, table):
    order = cosines(c.mask.shape[1], 3.0, 1)
    row = np.hstack([table, 0.7 * unit_rows(1.0 * c.mask)])
    return row, np.hstack([1.2 * unit_rows(1.0 * c.mask.T), 0.9 * order])


def kernel_roots(own, shared):
    return [
        np.linalg.cholesky(np.diag(d**2) + f @ f.T)
        for d, f in zip(own, shared, strict=True)
    ]


def optimum(loss, c, lam, shared, cell_weights, ridge, scaled=False):
    """With the kernels formed, and Cholesky factors in place of the feature maps."""
    n_rows, n_cols = c.mask.shape
    left, right = kernel_roots([1 / w for w in c.weights], shared)
    y = cp.Variable(c.mask.shape)
    x, total = left @ y @ right.T, 0
    if ridge:
        left, right = kernel_roots(map(np.ones, c.mask.shape), shared)
        a, b = cp.Variable((n_rows, 1)), cp.Variable((n_cols, 1))
        x += cp.Variable() + left @ a @ np.ones((1, n_cols))
        x += np.ones((n_rows, 1)) @ (right @ b).T
        total = (ridge[0] * cp.sum_squares(a) + ridge[1] * cp.sum_squares(b)) / 2
    z, m, w = x[c.mask], c.data[c.mask], cell_weights[c.mask]
    if scaled:
        parts = [cp.multiply(w**0.5, z - m), ridge[0] ** 0.5 * a[:, 0]]
        total = (
            2 * cp.norm(cp.hstack([*parts, ridge[1] ** 0.5 * b[:, 0]])) / len(m) ** 0.5
        )
    else:
        total += (
            w
            @ {
                "squared": lambda: cp.square(z - m) / 2,
                "huber": lambda: cp.huber(z - m, DELTA) / 2,
                "logistic": lambda: cp.logistic(z) - cp.multiply(m, z),
                "poisson": lambda: (
                    cp.exp(z) - cp.multiply(m, z + 1) + scipy.special.xlogy(m, m)
                ),
            }[loss]()
        )
    problem = cp.Problem(cp.Minimize(total + lam * cp.normNuc(y)))
    problem.solve(solver="SCS", eps=1e-9, max_iters=500_000)
    assert problem.status == "optimal"
    return problem.value, x.value


def keywords(loss, c, layout, parts, dtype=np.float64):
    """Observations, and the solver's keywords with any of the parts f, c and o."""
    obs, (table, weights) = c.obs(layout, dtype), side_information(c)
    cells = weights if layout == "dense" else weights[c.mask]
    return obs, {
        "weights": c.weights,
        "datafit": LOSSES[loss](DELTA),
        "features": all_features(obs, table) if "f" in parts else None,
        "cell_weights": cells if "c" in parts else None,
        "offsets": RIDGE if "o" in parts else None,
    }


def expected(loss, c, lam, parts, scaled=False):
    table, weights = side_information(c)
    none = [np.zeros((n, 0)) for n in c.mask.shape]
    shared = as_matrices(c, table) if "f" in parts else none
    weights = weights if "c" in parts else np.ones_like(weights)
    return optimum(loss, c, lam, shared, weights, RIDGE * ("o" in parts), scaled)


@pytest.mark.parametrize(
    "loss, layout, shape, parts",
    [
        slow("huber", "dense", TALL, "fco"),
        ("poisson", "dense", TALL, ""),
        slow("squared", "sparse", WIDE, "f"),
        slow("huber", "dense", TALL, ""),
        slow("logistic", "sparse", WIDE, "co"),
        slow("squared", "dense", TALL, "fco"),
        slow("logistic", "dense", TALL, "fco"),
        slow("poisson", "dense", TALL, "fco"),
    ],
)
@pytest.mark.usefixtures("library")
def test_the_optimum_is_cvxpys(loss, layout, shape, parts):
    c = planted(loss, shape)
    obs, options = keywords(loss, c, layout, parts)
    lam = 0.25 * jaxmc.lambda_max(obs, **options)
    sol = jaxmc.solve_penalized(obs, lam, **options)
    value, estimate = expected(loss, c, float(lam), parts)
    assert sol.converged and sol.objective == pytest.approx(value, rel=1e-6)
    assert relative_error(sol.to_dense(), estimate) < 2e-3
    rough = jaxmc.solve_penalized(obs, lam, max_steps=5, **options)
    assert 1e-6 < 1 - value / rough.objective <= rough.gap
    above, below = (
        jaxmc.solve_penalized(obs, 4 * lam * x, **options) for x in (1.001, 0.99)
    )
    assert (above.rank, below.rank) == (0, 1)
    assert jaxmc.solve_penalized(obs, lam, init=sol, **options).steps == 0


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_derivatives_match_central_differences(loss):
    c, rng = planted(loss), np.random.default_rng(3)
    obs, options = keywords(loss, c, "dense", "fco")
    table, weights = side_information(c)
    lam = 0.25 * jaxmc.lambda_max(obs, **options)
    probe, d_table = rng.normal(size=TALL), rng.normal(size=table.shape)

    def outputs(x):
        moved = {
            "features": all_features(obs, table + x[4] * d_table, x[:4]),
            "cell_weights": weights * jnp.exp(x[5] * probe),
            "datafit": LOSSES[loss](x[6]),
        }
        sol = jaxmc.solve_penalized(obs, lam * x[7], tol=1e-12, **options | moved)
        return jnp.vdot(probe, sol.to_dense()) + sol.objective

    x = np.array([0.7, 1.2, 0.9, 3.0, 0, 0, DELTA, 1])
    central = [(outputs(x + d) - outputs(x - d)) / 2e-5 for d in 1e-5 * np.eye(len(x))]
    assert_allclose(jax.grad(outputs)(x), central, rtol=1e-4, atol=1e-5)
    if loss == "huber":
        forward = jax.jvp(outputs, (x,), (np.ones(len(x)),))[1]
        assert_allclose(forward, sum(central), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_the_scaled_optimum_is_cvxpys():
    c = planted("squared")
    obs, options = keywords("squared", c, "dense", "fco")
    largest = jaxmc.lambda_max(obs, scaled=True, **options)
    sol, above, below = (
        jaxmc.solve_scaled(obs, x * largest, **options) for x in (0.5, 1.001, 0.99)
    )
    value, _ = expected("squared", c, 0.5 * float(largest), "fco", scaled=True)
    assert sol.converged and sol.objective == pytest.approx(value, rel=1e-6)
    assert (above.rank, below.rank) == (0, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_strong_features_with_a_small_penalty_on_the_offsets_converge():
    rng, shape = np.random.default_rng(0), (300, 200)
    left, right = (rng.normal(size=(n, 3)) for n in shape)
    chance = scipy.special.expit(np.add.outer(*map(rng.standard_normal, shape)) - 2.5)
    data = left @ right.T / 1.7 + rng.normal(size=shape) + rng.normal(size=(300, 1)) / 2
    obs = jaxmc.observe(data, rng.random(shape) < chance)
    row, col = (
        scale * (x @ rng.normal(size=(3, 8)) + noise * rng.normal(size=(len(x), 8)))
        for x, noise, scale in ((left, 1, 2), (right, 3, 2 / 3))
    )
    options = {"features": Features(row, col), "offsets": (0.5, 0.5), "max_rank": 20}
    assert jaxmc.solve_penalized(
        obs, 40.0, tol=1e-4, max_steps=200, **options
    ).converged


@pytest.mark.slow
def test_float32_under_jit_and_vmap_with_statuses_for_bad_input():
    c = planted("poisson")
    obs, options = keywords("poisson", c, "dense", "fco", np.float32)

    def solve(x):
        changed = {"cell_weights": x[0] * np.float32(options["cell_weights"])}
        counts = obs.with_values(x[1] * obs.values)
        return jaxmc.solve_penalized(counts, 10.0, **options | changed)

    sols = jax.jit(jax.vmap(solve))(np.array([[1, 1], [-1, 1], [1, -1]], np.float32))
    assert sols.status.tolist() == [0, Status.INVALID_INPUT, Status.INVALID_INPUT]
    assert sols.left.dtype == np.float32
    value, _ = expected("poisson", c, 10.0, "fco")
    assert sols.objective[0] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("size", [spectral.RIGOROUS_SIZE, 4])
@core_settings
def test_the_dual_norm_is_bounded_from_above(size, monkeypatch):
    monkeypatch.setattr(spectral, "RIGOROUS_SIZE", size)
    c = planted("squared")
    obs, options = keywords("squared", c, "dense", "f")
    problem = jaxmc.problems.penalized(obs, 1.0, **options)
    shared = as_matrices(c, side_information(c)[0])
    left, right = kernel_roots([1 / w for w in c.weights], shared)
    norm = np.linalg.norm(left.T @ np.asarray(obs.values) @ right, 2)
    basis = np.eye(problem.weighting.maps[1].width, 3)
    bound = jax.jit(
        lambda p, x: p.dual_matrix(obs.values).bound(basis, x, 1e-3, np.inf)
    )
    for share, most in ((0.5, 3), (0.999, 1.005)):
        assert norm <= bound(problem, share * norm) <= most * norm


@core_settings
def test_each_block_is_the_matrix_that_it_describes():
    c, rng = planted("squared"), np.random.default_rng(4)
    links = np.eye(5)
    links[[0, 1, 1, 3], [1, 0, 3, 1]] = [2, 2, 0.5, 0.5]
    stored = scipy.sparse.random_array((7, 4), density=0.5, rng=rng)
    for block, matrix in [
        (features.pattern(c.obs("sparse"), col=2.0).col, 2 * unit_rows(1.0 * c.mask.T)),
        (features.smooth(9, 2.5, 3.0, smoothness=2), 3 * cosines(9, 2.5, 2)),
        (features.graph([0, 3, 1], [1, 1, 0], 5, 1.0, [1, 0.5, 3]), unit_rows(links)),
        (features.sparse(stored, 2.0), 2 * stored.toarray()),
    ]:
        n, width = block.shape
        assert_allclose(block.matmul(jnp.eye(width)), matrix, atol=1e-12)
        assert_allclose(block.rmatmul(jnp.eye(n)), matrix.T, atol=1e-12)
        assert_allclose(block.diagonal(jnp.ones((n, 1)))[:, 0], np.sum(matrix**2, 0))


@pytest.mark.parametrize("loss", LOSSES)
def test_conjugates_meet_fenchels_equality(loss):
    rng, fit = np.random.default_rng(5), LOSSES[loss](DELTA)
    data = rng.choice([0, 0.3, 1] + [40.0] * (loss != "logistic"), 200)
    x = jnp.asarray(3 * rng.normal(size=200))
    slope = fit.derivative(x, data)
    assert_allclose(slope, datafits.DataFit.derivative(fit, x, data), atol=1e-12)
    assert_allclose(fit.curvature(x, data), datafits.DataFit.curvature(fit, x, data))
    assert_allclose(
        fit.value(x, data) + fit.conjugate(slope, data), slope * x, atol=1e-9
    )


@pytest.mark.slow
def test_paths_and_folds_take_the_terms():
    c = planted("huber")
    obs, options = keywords("huber", c, "dense", "fco")
    path = jaxmc.lambda_path(obs, [3.0, 6.0], **options)
    value, _ = expected("huber", c, 3.0, "fco")
    assert path.converged.all() and path.objective[0] == pytest.approx(value, rel=1e-6)
    key, fit = jax.random.key(0), options["datafit"]
    found = jaxmc.cross_validate(
        key, obs, [3.0], folds=2, features=features.pattern, datafit=fit
    )
    splitting = jaxmc._observations.splitting
    train, held_out = splitting.fold(obs, splitting.shuffled_positions(key, obs), 0, 2)
    fold = c._replace(
        mask=np.asarray(train.observed), weights=jaxmc.uniform_weights(TALL)
    )
    shared = unit_rows(1.0 * fold.mask), unit_rows(1.0 * fold.mask.T)
    _, estimate = optimum("huber", fold, 3.0, shared, np.ones(TALL), None)
    error = np.abs(estimate - c.data)[np.asarray(held_out.observed)].mean()
    assert found.errors[0, 0] == pytest.approx(error, rel=1e-3)


OBS = case().obs()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"cell_weights": -np.ones(TALL)}, r"not negative, but that of cell \(0, "),
        ({"cell_weights": np.zeros(TALL)}, "All cell weights are zero"),
        ({"cell_weights": np.ones(3)}, "cell weights have shape"),
        ({"datafit": datafits.Logistic()}, "between 0 and 1"),
        ({"datafit": datafits.Poisson()}, "counts, which are not negative"),
        ({"datafit": datafits.Huber(0.0)}, "delta must be finite and positive"),
        ({"datafit": "huber"}, "must be an instance"),
        ({"features": Features(row=np.ones((16, 2)))}, "length 16, but .* 24 rows"),
        ({"features": Features(col=np.ones(16))}, "must be a matrix"),
        ({"features": Features(col=np.full((16, 1), np.nan))}, "must be finite"),
        ({"features": Features(col=scipy.sparse.eye_array(16))}, "features.sparse"),
        ({"features": np.ones((24, 2))}, "must be a jaxmc.Features"),
        ({"features": features.pattern, "solver": "admm"}, "ADMM takes only"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxmc.solve_penalized(OBS, 1.0, **options)


def test_the_scaled_problem_refuses_other_losses():
    with pytest.raises(ValueError, match="Use solve_penalized"):
        jaxmc.solve_scaled(OBS, 1.0, datafit=datafits.Huber(1.0))
