"""Verdicts against their own witnesses, against solving, and against cvxpy."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from scipy.linalg import block_diag

import jaxmc
from jaxmc import Evidence, sampling, sweeps
from jaxmc._sweeps import builtin

SHAPE, RANK = (18, 14), 2


def coherent(key, shape, rank):
    """Half of the trials are incoherent, and half have a decay of up to 1."""
    first, second = jax.random.split(key)
    decay = jnp.maximum(jax.random.uniform(first, minval=-1), 0)
    return sampling.planted(second, shape, rank, decay=decay)


GRID = {"exponents": 0.6, "weights": ["uniform", "empirical"], "matrix": coherent}
GRID |= {"size": SHAPE, "ranks": RANK, "rates": [1, 1.5, 2.2, 3.3], "trials": 64}


@pytest.fixture(scope="module")
def certified():
    return sweeps.run(**GRID)


@pytest.fixture(scope="module")
def rounded():
    return sweeps.run(**GRID, dtype="float32")


@pytest.fixture(scope="module")
def solved_and_spent():
    """The trials by the paper's method, and the steps of every solve that ran."""
    spent = []

    def counted(*args, **options):
        sol = jaxmc.solve_exact(*args, **options)
        jax.debug.callback(lambda steps: spent.append(int(steps)), sol.steps)
        return sol

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin, "solve_exact", counted)
        solved = sweeps.run(**GRID, method="solve", chunk=4)
    jax.effects_barrier()
    return solved, spent


def case(row):
    matrix, sample = sweeps.instance(
        SHAPE, RANK, row.rate, row.trial, exponent=0.6, matrix=coherent
    )
    weights = jaxmc.smoothed_weights(sample.empirical, float(row.weights != "uniform"))
    return types.SimpleNamespace(data=matrix, mask=sample.observed, weights=weights)


def examples(trials, count):
    """Of each kind of proof, with the searched certificates apart."""
    kinds = trials[trials.evidence > 0].groupby(["evidence", trials.steps > 0])
    assert len(kinds) >= 4
    return kinds.tail(count).itertuples()


@pytest.mark.slow
def test_the_two_methods_never_disagree(certified, solved_and_spent):
    solved, _ = solved_and_spent
    assert len(solved) == 512 and 0.25 < certified.recovered.mean() < 0.75
    assert not (certified.recovered & solved.failed).any()
    assert not (certified.failed & solved.recovered).any()
    assert (certified.recovered | certified.failed).mean() > 0.98
    assert (solved.recovered | solved.failed).mean() > 0.95


@pytest.mark.slow
def test_a_decided_trial_takes_no_steps_while_its_chunk_goes_on(solved_and_spent):
    solved, spent = solved_and_spent
    assert sum(spent) == solved.steps.sum()


@pytest.mark.slow
def test_a_sweep_in_float32_decides_what_float64_does(certified, rounded):
    assert not (rounded.recovered & certified.failed).any()
    assert not (rounded.failed & certified.recovered).any()
    assert (rounded.evidence > 0)[certified.evidence > 0].all()
    # Where it falls back on float64, the margin is the same.
    assert (rounded.margin != certified.margin).mean() > 0.9


@pytest.mark.slow
def test_a_margin_from_float32_is_below_the_true_one(rounded):
    """Without steps, the certificate is the one that `recovery_margin` measures."""
    rows = rounded.query("recovered and steps == 0 and proved_at == rate")
    assert len(rows) > 50
    for row in rows.itertuples():
        c = case(row)
        assert row.margin < jaxmc.recovery_margin(c.data, c.mask, weights=c.weights)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", ["certified", "rounded"])
def test_cvxpy_agrees(sweep, request):
    trials = request.getfixturevalue(sweep)
    for row in examples(trials[trials.margin > 0.01], 3):
        c = case(row)
        # Clarabel stays quick on trials that narrowly fail, where SCS crawls.
        value, estimate = oracle.optimum("exact", c, None, solver="CLARABEL")
        planted = np.linalg.norm(np.outer(*c.weights) * c.data, "nuc")
        assert (np.linalg.norm(estimate - c.data) < 1e-6) == row.recovered
        assert (value < planted * (1 - 1e-8)) == row.failed


def test_witnesses_prove_what_they_claim(certified):
    for row in examples(certified, 6):
        c = case(row)
        verdict = jaxmc.certify_recovery(c.data, c.mask, weights=c.weights)
        assert verdict.evidence == row.evidence
        u, _, vt = np.linalg.svd(np.outer(*c.weights) * c.data)
        polar, witness = u[:, :RANK] @ vt[:RANK], np.asarray(verdict.witness)
        normal = u[:, RANK:].T @ witness @ vt[RANK:].T
        if verdict.recovered:
            assert not witness[~c.mask].any()
            assert np.linalg.norm(witness - polar, 2) <= 1 - verdict.margin
            assert np.linalg.norm(witness @ vt[:RANK].T - u[:, :RANK]) < 1e-5
        else:
            assert not witness[c.mask].any()
            assert np.sum(polar * witness) + np.linalg.norm(normal, "nuc") < 0


@pytest.mark.slow
def test_float32_and_transposes_never_contradict_float64(certified):
    rows = certified[certified.weights == "uniform"].iloc[::4]
    cases = [case(row) for row in rows.itertuples()]
    matrices = np.array([c.data.T for c in cases], np.float32)
    decide = jax.jit(jax.vmap(lambda m, s: jaxmc.certify_recovery(m, s, rank=RANK)))
    single = decide(matrices, np.array([c.mask.T for c in cases]))
    assert not (np.asarray(single.recovered) & rows.failed).any()
    assert not (np.asarray(single.failed) & rows.recovered).any()
    assert single.decided.mean() > 0.8


def test_a_row_with_fewer_cells_than_the_rank_can_be_recovered():
    matrix = block_diag(np.ones((16, 2)), np.full((2, 12), 2.0))
    seen = np.ones(SHAPE, bool)
    seen[0, 1:] = False
    assert jaxmc.certify_recovery(matrix, seen).recovered


def test_a_perfect_dual_point_does_not_prove_uniqueness():
    matrix = np.kron(np.eye(2), np.ones((9, 7)))
    assert not jaxmc.certify_recovery(matrix, matrix > 0).decided


BUT_THE_CORNER = np.array([[True, True], [True, False]])


@jax.jit
def traced(matrix):
    return jaxmc.certify_recovery(matrix, BUT_THE_CORNER, rank=1)


@pytest.mark.parametrize("corner", [0.9, 1 - 1e-15, 1, 1 + 1e-15, 1.1])
def test_the_boundary_of_a_closed_form_is_undecided(corner):
    """[[1, b], [b, ?]] is completed by min(b², 1)."""
    verdict = traced(np.outer([1.0, corner], [1.0, corner]))
    assert (verdict.recovered, verdict.failed) == (corner < 0.99, corner > 1.01)


def test_bad_input_is_an_error_or_under_jit_a_status():
    good = np.outer([1, 0.5], [1, 0.5])
    for matrix, cause in [
        (np.eye(2), "rank 2"),
        (0 * good, "zero"),
        (good * np.inf, "inf"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxmc.certify_recovery(matrix, BUT_THE_CORNER, rank=1)
        assert traced(matrix).evidence == Evidence.INVALID_INPUT
    assert traced(1e-200 * good).recovered and traced(1e200 * good).recovered
