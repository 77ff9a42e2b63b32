"""`debias` and `standard_error`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import LAYOUTS, case, relative_error, slow, with_empty_lines
from numpy.testing import assert_allclose

import jaxmc
from jaxmc._cli import main

C = case(noise=0.2)
EVERY = np.arange(24)[:, None], np.arange(16)


def fitted(obs, lam=0.7, **options):
    return jaxmc.debias(obs, jaxmc.solve_penalized(obs, lam, **options))


def tangent_basis(sol, has_offsets=False):
    """Its columns span the moves of the estimate, and it has a row for each cell."""
    (n1, n2), rank = sol.shape, int(sol.rank)
    a, b = (np.asarray(x[:, :rank], float) for x in (sol.left, sol.right))
    if has_offsets:
        a, b = np.c_[a, np.ones(n1)], np.c_[b, np.ones(n2)]
    return np.hstack([np.kron(np.eye(n1), b), np.kron(a, np.eye(n2))])


def planted(seed, shape, rank, share, skew=0.0, spread=0.0, noise=0.5):
    """The chances of a cell and the noise levels differ between rows and columns."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    chances = np.outer(*(np.arange(1, n + 1) ** -skew for n in shape))
    levels = np.outer(*(np.exp(spread * rng.normal(size=n)) for n in shape))
    data = truth + noise * levels * rng.normal(size=shape)
    mask = rng.random(shape) < share * chances / chances.mean()
    return truth, jaxmc.observe(data, mask)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_refit_is_least_squares_at_the_planted_rank(layout, dtype):
    obs = C.obs(layout, dtype)
    shrunk = jaxmc.solve_penalized(obs, 0.7)
    sol, expected = jaxmc.debias(obs, shrunk), jaxmc.solve_rank(C.obs(), 2)
    assert shrunk.rank > 2 and sol.rank == 2 and sol.converged
    assert sol.left.dtype == dtype and sol.dual.shape == obs.values.shape
    assert relative_error(sol.to_dense(), np.asarray(expected.to_dense())) < 1e-4
    freedom = C.mask.sum() - 2 * (24 + 16 - 2)
    assert sol.sigma**2 == pytest.approx(
        2 * float(expected.objective) / freedom, rel=1e-3
    )
    assert np.isnan(sol.gap)


def test_offsets_are_refitted_and_count_as_no_component():
    data = C.data + 100 + 3 * np.arange(24)[:, None] - 2 * np.arange(16)
    sol = fitted(jaxmc.observe(data, C.mask), offsets=0.01)
    residual = (C.mask * (data - np.asarray(sol.to_dense()))).ravel()
    assert sol.rank == 2 and sol.sigma == pytest.approx(0.2, rel=0.15)
    assert np.abs(residual @ tangent_basis(sol, True)).max() < 1e-3


@pytest.mark.parametrize(
    "rank, noise, lam", [(0, 1.0, 5.0), (3, 0.0, 0.1), (3, 1.0, 3.0), (12, 0.3, 1.0)]
)
def test_the_rank_is_that_of_the_signal(rank, noise, lam):
    _, obs = planted(0, (80, 60), rank, 0.7, 0.2, 0.3, noise)
    assert fitted(obs, lam).rank == rank


def test_a_rank_that_is_given_is_kept_or_named_as_missing():
    shrunk = jaxmc.solve_penalized(C.obs(), 3.0)
    assert jaxmc.debias(C.obs(), shrunk, 1).rank == 1
    with pytest.warns(RuntimeWarning, match="fewer components"):
        assert not jaxmc.debias(C.obs(), shrunk, 5).converged


@pytest.mark.parametrize("has_corner", [False, True])
@pytest.mark.parametrize("offsets", [None, 0.1])
def test_the_errors_are_those_of_the_whole_regression(has_corner, offsets):
    """Under noise of one size, the sandwich is near its expectation."""
    rng, shape = np.random.default_rng(0), (60, 40)
    mask = rng.random(shape) < 0.9
    mask[8:, 6:] &= not has_corner
    data = rng.normal(size=(60, 1)) * rng.normal(size=40) + 1
    obs = jaxmc.observe(data + 0.01 * rng.choice([-1, 1], shape), mask)
    sol = fitted(obs, 0.05, offsets=offsets)
    basis = tangent_basis(sol, offsets is not None)
    influence = basis @ np.linalg.pinv(basis[mask.ravel()], 1e-8)
    influence *= 0.01 * np.sqrt(1 + influence[mask.ravel()].diagonal() / 2)
    found = jaxmc.standard_error(obs, sol, np.arange(60)[:, None], np.arange(40))
    ratios = found.ravel() / np.linalg.norm(influence, axis=1)
    assert np.median(ratios) == pytest.approx(1, abs=0.06)
    cells = rng.permutation(found.size)[:12]
    forms = np.eye(found.size)[cells].reshape(-1, *shape)
    exact = [jaxmc.standard_error(obs, sol, form=x) for x in forms]
    assert_allclose(found.ravel()[cells], exact, 0.25 if has_corner else 0.1)
    block = np.zeros(shape)
    block[8:, 6:] = 1 / block[8:, 6:].size
    expected = np.linalg.norm(block.ravel() @ influence)
    assert jaxmc.standard_error(obs, sol, form=block) == pytest.approx(expected, 0.1)


@pytest.mark.slow
def test_intervals_cover_under_uneven_sampling_and_unequal_noise():
    @jax.jit
    def of_forms(obs, sol, forms):
        return jax.vmap(lambda x: jaxmc.standard_error(obs, sol, form=x))(forms)

    cells, means = [], []
    for seed in range(8):
        truth, obs = planted(seed, (120, 100), 3, 0.4, skew=0.4, spread=0.4)
        sol = fitted(obs, 4.0)
        errors = np.asarray(sol.to_dense()) - truth
        found = jaxmc.standard_error(obs, sol, np.arange(120)[:, None], np.arange(100))
        cells.append(np.abs(errors) < 1.96 * found)
        found = of_forms(obs, sol, np.eye(120)[:, :, None] * np.full(100, 0.01))
        means.append(np.abs(errors.mean(1)) < 1.96 * found)
    assert 0.93 < np.mean(cells) < 0.97 and 0.93 < np.mean(means) < 0.97


@pytest.mark.slow
def test_the_squared_error_is_that_of_the_theory():
    """Chen, Fan, Ma and Yan (2019) give σ²r(n1 + n2 − r)/p."""
    truth, obs = planted(0, (500, 500), 5, 0.4)
    error = np.sum((fitted(obs, 12.0).to_dense() - truth) ** 2)
    assert error == pytest.approx(0.5**2 * 5 * 995 / 0.4, rel=0.15)


def test_what_the_cells_do_not_determine_has_no_finite_error():
    c = with_empty_lines(C)
    c.mask[7] = np.arange(16) == 2
    sol = fitted(c.obs())
    expected = np.zeros(c.mask.shape, bool)
    expected[[3, 7]] = expected[:, 5] = True
    found = jaxmc.standard_error(c.obs(), sol, *EVERY)
    np.testing.assert_array_equal(np.isinf(found), expected & ~c.mask)
    assert np.isinf(jaxmc.standard_error(c.obs(), sol, form=np.ones((24, 16))))


def test_blocks_that_share_no_line_say_nothing_of_each_other():
    c = case(rank=1, share=1, noise=0.05)
    is_linked = (EVERY[0] < 12) == (EVERY[1] < 8)
    obs = jaxmc.observe(c.data, is_linked)
    sol = jaxmc.solve_rank(obs, 1, init=c.truth)
    found = jaxmc.standard_error(obs, sol, *EVERY)
    np.testing.assert_array_equal(np.isfinite(found), is_linked)


@pytest.mark.parametrize(
    "layout, dtype", [slow("dense", np.float32), slow("sparse", np.float64)]
)
def test_a_jitted_batch_gives_what_single_calls_do(layout, dtype):
    obs = C.obs(layout, dtype)

    def study(values):
        data = obs.with_values(values)
        sol = fitted(data, max_rank=8)
        cells = jaxmc.standard_error(data, sol, *EVERY)
        mean = jaxmc.standard_error(data, sol, form=jnp.ones((24, 16)))
        return sol.to_dense(), cells, mean, sol.rank

    stack = jnp.stack(
        [case(rank=k, noise=0.2).obs(layout, dtype).values for k in (1, 2)]
    )
    found = jax.jit(jax.vmap(study))(stack)
    assert found[3].tolist() == [1, 2]
    for k, values in enumerate(stack):
        for x, expected in zip(found, study(values), strict=True):
            assert_allclose(x[k], expected, rtol=0.02, atol=1e-3)


@pytest.mark.slow
def test_under_jit_faults_are_a_status_or_nan():
    _, obs = planted(0, (60, 50), 18, 1.0, noise=0.05)
    shrunk = jaxmc.solve_penalized(obs, 0.5)
    debias = jax.jit(jaxmc.debias)
    assert debias(obs, shrunk).status == jaxmc.Status.RANK_CAPPED
    broken = jax.tree.map(lambda x: x * jnp.nan if x.dtype == float else x, shrunk)
    assert debias(obs, broken).status == jaxmc.Status.INVALID_INPUT
    shrunk = jaxmc.solve_penalized(C.obs(), 2.0, max_rank=4)
    assert np.isnan(jax.jit(jaxmc.standard_error)(C.obs(), shrunk, 0, 0))


def test_bad_input_is_named():
    obs, shrunk = C.obs(), jaxmc.solve_penalized(C.obs(), 2.0)
    sol, table = jaxmc.debias(obs, shrunk), jaxmc.Features(row=np.ones((24, 1)))
    with pytest.raises(ValueError, match=r"Pass jaxmc\.debias"):
        jaxmc.standard_error(obs, shrunk, 0, 0)
    with pytest.raises(TypeError, match="either rows and cols, or form"):
        jaxmc.standard_error(obs, sol, 0)
    with pytest.raises(ValueError, match="out of range"):
        jaxmc.standard_error(obs, sol, 24, 0)
    with pytest.raises(ValueError, match="matrix's shape"):
        jaxmc.standard_error(obs, sol, form=np.ones(16))
    with pytest.raises(ValueError, match="finite"):
        jaxmc.standard_error(obs, sol, form=np.full((24, 16), np.nan))
    with pytest.raises(ValueError, match="one solution of shape"):
        jaxmc.debias(obs.transpose(), sol)
    with pytest.raises(ValueError, match="features"):
        jaxmc.debias(obs, jaxmc.solve_penalized(obs, 2.0, features=table))


def test_one_very_noisy_row_is_no_component():
    truth, obs = planted(0, (60, 200), 2, 0.7, noise=0.2)
    noisy = np.array(obs.values)
    noisy[5] += 3 * np.random.default_rng(1).normal(size=200)
    sol = fitted(obs.with_values(noisy), 2.0)
    assert sol.rank == 2 and relative_error(sol.to_dense(), truth) < 0.1


@pytest.mark.parametrize("method", ["gaussian", "weighted"])
def test_a_models_noiseless_intervals_hold_the_truth_closely(method):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(100, 3)) @ rng.normal(size=(3, 60))
    is_hole = rng.random(truth.shape) < 0.5
    table = np.where(is_hole, np.nan, truth + 0.5 * rng.normal(size=truth.shape))
    model = jaxmc.fit(table, method=method)
    low, high = model.transform_interval(table, noiseless=True)
    is_covered = (low <= truth) & (truth <= high)
    assert 0.87 < is_covered[is_hole].mean() < 0.97
    assert is_covered[~is_hole].mean() > is_covered[is_hole].mean() - 0.02
    needed = np.quantile(abs(model.transform(table) - truth)[is_hole], 0.9)
    assert np.mean((high - low)[is_hole] / 2) < 1.3 * needed
    by_id = model.predict_interval(
        *np.indices(truth.shape).reshape(2, -1), noiseless=True
    )
    np.testing.assert_allclose(by_id, [low.ravel(), high.ravel()], atol=0.02)


def test_the_command_gives_noiseless_intervals_for_a_whole_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth = 50 + 5 * rng.normal(size=(80, 2)) @ rng.normal(size=(2, 12))
    table = pd.DataFrame((truth + 2 * rng.normal(size=truth.shape)).round().astype(int))
    table.add_prefix("x").to_csv("in.csv", index=False)
    flags = ["in.csv", "-o", "out.csv", "--noiseless", "--quiet", "--no-cache"]
    assert main(["complete", *flags]) == 1
    assert main(["complete", *flags, "--interval", "0.9"]) == 0
    low, high = (pd.read_csv(f"out.{x}.csv").to_numpy() for x in ("low", "high"))
    assert np.mean((low <= truth) & (truth <= high)) > 0.85
    assert np.mean(high - low) < 2 * 1.645 * 2


def test_noiseless_intervals_need_a_noise_level():
    counts = np.random.default_rng(0).poisson(3, (20, 8))
    model = jaxmc.fit(counts, loss="poisson", lam=5, mix=0, offsets=1)
    with pytest.raises(ValueError, match="Noiseless intervals need the noise level"):
        model.predict_interval(0, 0, noiseless=True)
