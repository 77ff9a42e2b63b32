"""The sparse layout's products and the offsets' linear solve, against NumPy."""

import jax
import numpy as np
import pytest
from cases import LAYOUTS, WIDE, case

import jaxmc
from jaxmc._numerics.settings import core_settings
from jaxmc._observations import tiles
from jaxmc._terms import offsets


@pytest.mark.parametrize(
    ("shape", "share", "is_chunked"),
    [((30, 700), 0.02, False), ((40, 9), 0.7, False), ((2000, 600), 0.5, True)],
)
def test_products_in_the_order_of_the_tiles(shape, share, is_chunked):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal(shape) * (rng.random(shape) < share)
    rows, cols = rng.permutation(np.argwhere(matrix)).T
    obs = jaxmc.observe_entries(rows, cols, matrix[rows, cols], shape)
    left, right = (rng.standard_normal((n, 3)) for n in shape)

    @jax.jit
    def products(obs):
        packed = obs.packed()
        cells = packed.values
        return [
            packed.matmul(cells, right),
            packed.rmatmul(cells, left),
            packed.row_sums(cells),
            packed.col_sums(cells),
            packed.gram(cells),
            obs.unpack(packed.restrict(packed.sample(left, right))),
            jax.grad(lambda x: (packed.matmul(cells, x) * left).sum())(right),
        ]

    expected = [matrix @ right, matrix.T @ left, matrix.sum(1), matrix.sum(0)]
    expected += [matrix.T @ matrix, (left @ right.T)[rows, cols], matrix.T @ left]
    assert (obs.packed().values.shape[1] % tiles.CHUNK == 0) == is_chunked
    for found, right_answer in zip(products(obs), expected, strict=True):
        np.testing.assert_allclose(found, right_answer, atol=1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_solve_their_normal_equations(layout):
    c = case(WIDE)
    rows, cols = np.nonzero(c.mask)
    design = np.c_[np.ones(rows.size), np.eye(WIDE[0])[rows], np.eye(WIDE[1])[cols]]
    for ridge in ([2.0, 0.5], [1e-4, 1e3]):
        penalty = np.diag(np.repeat([0, *ridge], [1, *WIDE]))
        expected = np.linalg.solve(
            design.T @ design + penalty, design.T @ c.data[c.mask]
        )
        found = offsets.fit_offsets(c.obs(layout), np.array(ridge))
        np.testing.assert_allclose(np.hstack(found), expected, atol=1e-9)


def test_offsets_that_run_out_of_steps_are_nan(monkeypatch):
    monkeypatch.setattr(offsets, "_MAX_STEPS", 1)
    fit = jax.jit(core_settings(offsets.fit_offsets.__wrapped__))
    assert np.isnan(fit(case(WIDE).obs(), np.ones(2)).mean)
