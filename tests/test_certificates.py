"""Every gap is a true bound, and ordinary input converges."""

import jax
import numpy as np
import pytest
from cases import WIDE, Case, case, relative_error, slow
from hard_cases import Program, hard_case
from weak_duality import Terms, true_gap

import jaxmc
from jaxmc import Status, datafits

F32, F64, LONG = "float32", "float64", (3000, 4)
# Each loss, problem, solver, layout, dtype and term meets each of the others.
PROGRAMS = [
    Program("penalized", "admm", "squared", "dense", F64),
    Program("penalized", None, "logistic", "dense", F32),
    Program("penalized", "admm", "squared", "sparse", F32, "o", WIDE),
    Program("penalized", "admm", "squared", "dense", F32, "", LONG),
    Program("penalized", "factored", "squared", "sparse", F32, "o", LONG),
    Program("penalized", "factored", "squared", "dense", F64, "ocr"),
    Program("penalized", None, "squared", "dense", F32, "rk", WIDE),
    Program("penalized", None, "logistic", "sparse", F64, "ock", WIDE),
    Program("penalized", None, "huber", "dense", F64, "or"),
    Program("penalized", None, "huber", "sparse", F32, "ck"),
    Program("penalized", None, "poisson", "dense", F64, "c", WIDE),
    Program("penalized", None, "poisson", "sparse", F32, "or"),
    Program("penalized", "admm", "squared", "dense", F32, "oc"),
    Program("scaled", "admm", "squared", "sparse", F64, "oc", WIDE),
    Program("scaled", "admm", "squared", "dense", F32, "o"),
    Program("scaled", "admm", "squared", "sparse", F64, "", WIDE),
    Program("scaled", "factored", "squared", "dense", F64, "ok"),
    Program("scaled", "factored", "squared", "sparse", F32, "cr", WIDE),
    Program("exact", None, "squared", "dense", F32, "", WIDE),
    Program("exact", None, "squared", "sparse", F64),
    Program("bounded", None, "squared", "dense", F64, "", WIDE),
    Program("bounded", None, "squared", "sparse", F32),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=str)
@pytest.mark.usefixtures("library")
def test_no_gap_is_below_the_true_one(program):
    converged = 0
    for seed in range(12):
        hard = hard_case(program, seed)
        sol = hard.solve(max_steps=(5, 1000, 1000, 1000)[seed % 4])
        assert np.isfinite(sol.to_dense()).all(), seed
        assert hard.true_gap(sol) <= float(sol.gap) < np.inf, seed
        converged += bool(sol.converged)
    assert converged >= 2  # lest all the gaps be trivial


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(("rows", "solver"), [(10_000, "admm"), (200_000, "factored")])
def test_a_long_column_in_float32_leaves_the_gap_true(rows, solver):
    rng, lam = np.random.default_rng(0), 20 * (rows / 200_000) ** 0.5
    mask = rng.random((rows, 30)) < np.r_[1, np.full(29, 0.01)]
    data = np.float32(0.3) * np.outer(*(rng.choice([-1.0, 1], n) for n in mask.shape))
    c = Case(data, data, mask, jaxmc.Weights(*map(np.ones, mask.shape)))
    sol = jaxmc.solve_penalized(c.obs("sparse", F32), lam, solver=solver, max_steps=60)
    y = c.scatter(sol.dual)
    x = np.asarray(sol.left, float) @ np.asarray(sol.right, float).T
    primal = np.sum((x - data)[mask] ** 2) / 2 + lam * np.linalg.norm(x, "nuc")
    assert np.linalg.norm(y, 2) <= lam
    assert 1 - np.sum(y * (data - y / 2)) / primal <= float(sol.gap) < 1e-3


@pytest.mark.slow
def test_a_fit_with_a_long_column_converges(without_x64):
    rng = np.random.default_rng(0)
    i, j = np.nonzero(rng.random((200_000, 30)) < np.r_[1, np.full(29, 0.01)])
    signs = rng.choice([-0.3, 0.3], 200_000)[i] * rng.choice([-1, 1], 30)[j]
    model = jaxmc.fit_entries(i, j, signs, lam=20.0, mix=0.5, offsets=False)
    assert model.report.converged


@pytest.mark.parametrize("lam", [5e-5, 3e-4, 2e-3])
@pytest.mark.usefixtures("library")
def test_saturated_logits_in_float32_are_within_their_gap_of_the_closed_form(lam):
    rng = np.random.default_rng(0)
    ones = np.outer(rng.normal(size=14), rng.normal(size=9)) > 0
    obs = jaxmc.observe(ones.astype(F32))
    sol = jaxmc.solve_penalized(obs, lam, datafit=datafits.Logistic())

    def objective(x):
        loss = np.logaddexp(0, np.where(ones, -x, x)).sum()
        return loss + lam * np.linalg.norm(x, "nuc")

    least = objective(np.log(126**0.5 / lam - 1) * (2 * ones - 1))
    found = objective(np.asarray(sol.left, float) @ np.asarray(sol.right, float).T)
    assert sol.converged and 0 <= 1 - least / found <= float(sol.gap)


@pytest.mark.parametrize("lam", np.linspace(60, 90, 8))
@pytest.mark.usefixtures("library")
def test_equal_terms_that_all_round_alike_leave_the_gap_true(lam):
    hard = hard_case(PROGRAMS[1], 98)._replace(parameter=float(np.float32(lam)))
    sol = hard.solve()
    assert sol.converged and hard.true_gap(sol) <= float(sol.gap)


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_a_zero_that_violates_its_constraint_is_not_converged():
    hard = hard_case(Program("bounded", None, "squared", "sparse", F32), 219)
    sol = hard.solve(max_steps=5)
    assert sol.objective == 0 and sol.status == Status.MAX_STEPS and sol.gap > 0.9


RAW = {
    "years": lambda rng: rng.integers(1980, 2020, (24, 1)) * 1.0,
    "heights": lambda rng: rng.uniform(150, 200, (24, 1)).round(),
    "prices": lambda rng: np.exp(rng.normal(12, 0.7, (24, 1))).round(),
}


@pytest.mark.parametrize("name", ["years", "heights", slow("prices")])
@pytest.mark.usefixtures("library")
def test_features_in_raw_units_reach_the_optimum_in_float32(name):
    c, table = case(noise=0.3), RAW[name](np.random.default_rng(0))
    c = c._replace(data=c.data.astype(F32).astype(float))
    features = jaxmc.Features(row=table.astype(F32))
    sol = jaxmc.solve_penalized(c.obs(dtype=F32), 0.75, features=features)
    assert sol.converged and sol.left.dtype == F32
    assert (
        true_gap("penalized", c, 0.75, sol, None, Terms(features=(table, None))) < 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64])
def test_features_too_large_for_any_proof_give_a_finite_result(dtype):
    c, rng = case(noise=0.3), np.random.default_rng(0)
    tables = ((1e10 * rng.uniform(1, 2, (n, 1))).astype(dtype) for n in c.mask.shape)
    features = jaxmc.Features(*tables)
    for run in (jaxmc.solve_penalized, jax.jit(jaxmc.solve_penalized)):
        sol = run(c.obs(dtype=dtype), 0.75, features=features, max_steps=500)
        assert not sol.converged and sol.status != Status.INVALID_INPUT
        assert np.isfinite(sol.to_dense()).all() and not np.isnan(sol.gap)


@pytest.mark.slow
@pytest.mark.parametrize("heaviest", [1e4, 1e8])
@pytest.mark.usefixtures("library")
def test_a_very_heavy_cell_is_fitted_exactly_and_spoils_nothing(heaviest):
    c = case(noise=0.3)
    cell, weights = tuple(np.argwhere(c.mask)[7]), np.ones(c.mask.shape)
    weights[cell] = heaviest
    sol = jaxmc.solve_penalized(c.obs(), 1.0, cell_weights=weights)
    # The optimum has it within λ / heaviest, and the gap allows this much more.
    allowed = 1 / heaviest + (2 * sol.gap * sol.objective / heaviest) ** 0.5
    assert sol.converged and abs(sol.to_dense()[cell] - c.data[cell]) < allowed
    assert true_gap("penalized", c, 1.0, sol, None, Terms(cell_weights=weights)) < 1e-7


@pytest.mark.parametrize(("seed", "heaviest"), [(0, 1e8), (1, 1e6), (1, 1e8)])
def test_a_fit_with_one_very_heavy_cell_is_as_good_as_one_without(seed, heaviest):
    c = case((40, 20), noise=0.3, seed=seed)
    entries, hidden = (*np.nonzero(c.mask), c.data[c.mask]), np.nonzero(~c.mask)
    weights = np.ones(c.mask.sum())
    weights[100] = heaviest
    plain, heavy = (
        jaxmc.fit_entries(*entries, cell_weights=w) for w in (None, weights)
    )
    errors = [
        relative_error(x.predict(*hidden), c.truth[hidden]) for x in (plain, heavy)
    ]
    assert heavy.report.converged and errors[1] < 1.03 * errors[0]
    # With the search's capped weight alone, it would be off by about 0.01.
    assert abs(heavy.predict(*entries[:2])[100] - entries[2][100]) < 1e-4


@pytest.mark.slow
def test_counts_in_the_millions_are_fitted_to_within_their_noise():
    c, rng = case((30, 12)), np.random.default_rng(0)
    rates = 1e6 * np.exp(c.truth / 3)
    table = np.where(rng.random(rates.shape) < 0.8, rng.poisson(rates), np.nan)
    model = jaxmc.fit(table, loss="poisson")
    assert model.report.converged
    assert np.median(abs(model.transform(table) / rates - 1)[np.isnan(table)]) < 2e-3


@pytest.mark.parametrize(
    ("loss", "value"), [("logistic", 1), ("logistic", 0), ("poisson", 0)]
)
def test_a_fit_to_values_at_a_limit_of_the_loss_predicts_that_limit(loss, value):
    table = np.where(case().mask, value, np.nan)
    model = jaxmc.fit(table, loss=loss)
    assert model.report.converged and (model.transform(table) == value).all()


@pytest.mark.slow
@pytest.mark.usefixtures("library")
def test_a_free_mean_at_infinity_has_its_own_status():
    c = case()
    options = {"datafit": datafits.Logistic(), "offsets": 1.0}
    sol = jaxmc.solve_penalized(c._replace(data=c.data * 0 + 1).obs(), 1.0, **options)
    assert sol.status == Status.NO_MINIMUM and sol.steps == 0
    assert np.isfinite(sol.to_dense()).all() and "offsets=None" in sol.message
    assert jaxmc.solve_penalized(
        c._replace(data=c.data > 0).obs(), 1.0, **options
    ).converged
