"""The same formulas in NumPy and in XLA, and which of the two a call gets."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import case, relative_error, slow, with_empty_lines

import jaxmc
from jaxmc._methods.convex import selection
from jaxmc._numerics import backend, cells
from jaxmc._solvers import driver, uncompiled
from jaxmc._tuning import host, tune, tuner

C = with_empty_lines(case((34, 40), noise=0.3))
TABLE = np.where(C.mask, C.data + 1, np.nan)
FEATURES = pd.DataFrame({"x": C.truth[:, 0], "y": np.resize([*"abc"], 34)})
WEIGHTS = np.random.default_rng(0).integers(1, 4, C.mask.shape) / 1.5
FITS = {
    "weights": {"method": "weighted", "cell_weights": WEIGHTS},
    "no offsets": {"method": "weighted", "offsets": False},
    "features": {"method": "pattern", "row_features": FEATURES},
    "huber": {"loss": "huber"},
    "order": {"ordered": "rows"},
}


class Found(Exception):
    pass


def first_search(monkeypatch, examine, **options):
    """Return ``examine(at, point)`` on a fit's first fold. ``at`` scores a point."""

    def intercept(obs, terms, folds, given, search, start, **_):
        search = jaxmc.Tuner(tol=1e-9, max_steps=20_000, solver=search.solver)
        (fold, *_), start = folds, start | {"offsets": given["offsets"] or None}
        space, state = tuner.begin(search, fold.train, fold.terms, start)

        def at(point):
            values = tuner.params_at(space, point)
            sol = host.solve_on_host(
                search, values, fold[0], fold[2], None, is_final=True
            )
            assert sol.converged
            return tuner.evaluation(search, space, point, fold, sol)

        raise Found(examine(at, state.point))

    monkeypatch.setattr(selection, "tune_on_folds", intercept)
    with pytest.raises(Found) as found:
        jaxmc.fit(TABLE, scale=False, **options)
    return found.value.args[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FITS)
def test_the_gradient_in_numpy_matches_central_differences(name, monkeypatch):
    def examine(at, point):
        steps = 1e-4 * np.eye(len(point))
        losses = np.array([[at(point + x).loss, at(point - x).loss] for x in steps])
        return at(point).gradient, (losses[:, 0] - losses[:, 1]) / 2e-4

    monkeypatch.setattr(cells, "_MAX_DENSE_CELLS", 10**6 * (name != "features"))
    gradient, expected = first_search(monkeypatch, examine, **FITS[name])
    np.testing.assert_allclose(gradient, expected, 2e-3, 1e-3 * abs(expected).max())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [slow("weights"), slow("features")])
def test_both_libraries_evaluate_a_search_alike(name, monkeypatch, request):
    def evaluation():
        return first_search(monkeypatch, lambda at, point: at(point), **FITS[name])

    found = evaluation()
    request.getfixturevalue("compiled")
    expected = evaluation()
    assert isinstance(expected.gradient, jax.Array) and found.rank == expected.rank
    assert found.loss == pytest.approx(float(expected.loss), rel=1e-6)
    assert relative_error(found.gradient, expected.gradient) < 1e-3
    assert relative_error(found.strength, expected.strength) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"offsets": 1.0, "max_rank": 3},
        {"datafit": jaxmc.datafits.Huber(1.0), "cell_weights": WEIGHTS, "offsets": 1.0},
        {"features": jaxmc.features.pattern, "offsets": 1.0},
        {"features": jaxmc.Features(row=np.arange(34.0)[:, None] + 9)},
        {"features": jaxmc.Features(col=jaxmc.features.smooth(40, 5.0))},
        {"datafit": jaxmc.datafits.Huber(1.0), "solver": "factored"},
    ],
)
def test_numpy_keeps_float32_and_changes_no_argument(options, monkeypatch):
    def checked(problem, *args):
        for leaf in jax.tree.leaves(problem):
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False
        end = iterate(problem, *args)
        dtypes.update(np.asarray(x).dtype.name for x in jax.tree.leaves(end))
        return end

    iterate, dtypes = driver._iterate, set()
    monkeypatch.setattr(driver, "_iterate", checked)
    sol = jaxmc.solve_penalized(
        C.obs("sparse" if len(options) < 3 else "dense", np.float32), 9.0, **options
    )
    assert sol.converged and isinstance(sol.left, jax.Array)
    assert "float32" in dtypes and "float64" not in dtypes


def test_a_solver_in_numpy_widens_to_the_rank():
    obs = case((120, 90), noise=3).obs()
    wide, admm = (
        jaxmc.solve_penalized(obs, 15.0, solver=x, max_rank=90)
        for x in ("factored", "admm")
    )
    assert wide.converged and wide.rank == admm.rank > 40
    assert wide.objective == pytest.approx(float(admm.objective), rel=1e-6)


@pytest.mark.slow
def test_a_long_solve_goes_on_in_xla(monkeypatch, compilations):
    obs = case((21, 14)).obs()
    expected = jaxmc.solve_penalized(obs, 1.0)
    monkeypatch.setattr(uncompiled, "MAX_SOLVE_STEPS", 10)
    assert jaxmc.solve_penalized(obs, 1.0, max_steps=10).steps == 10
    assert "jit(solve)" not in [x["fun_name"] for x in compilations]
    assert jaxmc.solve_penalized(obs, 1.0, max_steps=13).steps == 13
    sol = jaxmc.solve_penalized(obs, 1.0)
    assert sol.converged and relative_error(sol.to_dense(), expected.to_dense()) < 1e-3


def test_a_long_search_begins_again_in_xla(monkeypatch):
    def search(*args):
        libraries.append(backend.is_numpy())
        if not backend.is_numpy():
            raise Found
        return host.search_on_host(*args)

    libraries = []
    monkeypatch.setattr(tune, "search_on_host", search)
    monkeypatch.setattr(uncompiled, "MAX_SEARCH_STEPS", 10)
    with pytest.raises(Found):
        jaxmc.tune(jax.random.key(0), C.obs())
    with pytest.raises(Found):
        jaxmc.fit_entries(*np.nonzero(C.mask), C.data[C.mask], method="weighted")
    assert libraries == [True, False] * 2


def test_a_high_rank_is_found_in_few_rounds():
    data = np.random.default_rng(0).standard_normal((300, 260))
    values = np.linalg.svd(data, compute_uv=False)
    lam = values[219:221].mean()
    sol = jaxmc.solve_penalized(jaxmc.observe(data), lam, solver="factored")
    assert sol.converged and sol.steps < 100  # growing by quarters takes 135
    np.testing.assert_allclose(sol.singular_values[:220], values[:220] - lam, atol=1e-2)


def test_a_fit_without_the_memory_for_numpy_is_compiled(monkeypatch):
    def search(*_):
        raise Found(backend.is_numpy())

    monkeypatch.setattr("jaxmc._methods.convex.training.select_fit", search)
    for size, is_numpy in ((600, True), (200, False)):
        capacity = size * C.mask.sum()
        monkeypatch.setattr("jaxmc._host.memory.host_memory", lambda x=capacity: x)
        with pytest.raises(Found, match=str(is_numpy)):
            jaxmc.fit_entries(*np.nonzero(C.mask), C.data[C.mask], method="weighted")


def test_what_needs_jax_or_a_device_stays_out_of_numpy():
    class Own(jaxmc.datafits.Huber):
        pass

    x = jnp.ones(4)
    assert uncompiled.suits_numpy((x, jaxmc.datafits.Huber(1.0)), np.ones(2**22))
    assert not uncompiled.suits_numpy(
        np.ones(uncompiled.MAX_SIZE + 1)
    ) and not uncompiled.suits_numpy(Own(1.0))
    assert not uncompiled.suits_numpy(jax.device_put(x, jax.devices()[0]))
    assert not jax.jit(lambda: uncompiled.suits_numpy(x))()
    assert not jax.vmap(lambda y: uncompiled.suits_numpy(x, y))(x).any()


def test_the_choice_of_library_holds_for_one_thread():
    with backend.in_numpy(), ThreadPoolExecutor(1) as pool:
        assert isinstance(backend.xp.ones(1), np.ndarray)
        assert isinstance(pool.submit(lambda: backend.xp.ones(1)).result(), jax.Array)
    assert isinstance(backend.xp.ones(1), jax.Array)
