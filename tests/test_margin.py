"""The differentiable margin, against NumPy's least squares and central differences."""

import jax
import numpy as np
import pytest
from cases import TALL, WIDE, case, slow

import jaxmc


def by_numpy(c, cell_weights):
    u, _, vt = np.linalg.svd(c.truth * np.outer(*c.weights))
    (n, m), u, v = c.truth.shape, u[:, :2], vt[:2].T
    constraints = np.vstack([np.kron(np.eye(n), v.T), np.kron(u.T, np.eye(m))])
    scale = np.sqrt(cell_weights * c.mask).ravel()
    y = scale * np.linalg.lstsq(constraints * scale, np.append(u, v.T), 1e-10)[0]
    return 1 - np.linalg.norm(y.reshape(n, m) - u @ v.T, 2)


@pytest.mark.parametrize("shape", [TALL, slow(WIDE)])
def test_the_margin_is_numpys_and_agrees_with_the_verdict(shape):
    c = case(shape, share=0.85, skew=1.5)
    margin = jaxmc.recovery_margin(c.truth, c.mask, weights=c.weights)
    assert margin == pytest.approx(by_numpy(c, 1)) and margin > 0
    verdict = jaxmc.certify_recovery(c.truth, c.mask, weights=c.weights)
    assert verdict.recovered and verdict.margin == pytest.approx(
        float(margin), rel=1e-3
    )
    cells = np.random.default_rng(0).uniform(0.5, 2, shape)
    margin = jaxmc.recovery_margin(
        c.truth, c.mask, weights=c.weights, cell_weights=cells
    )
    assert margin == pytest.approx(by_numpy(c, cells))


@pytest.mark.parametrize("has_equal_values", [False, True])
@pytest.mark.slow
def test_the_gradient_matches_differences(has_equal_values):
    c, rng = case(), np.random.default_rng(0)
    u, _, vt = np.linalg.svd(c.truth)
    matrix = u[:, :2] @ vt[:2] if has_equal_values else c.truth

    def margin(x, dtype=np.float64):
        weights = jaxmc.Weights(x[:24], x[24:])
        return jaxmc.recovery_margin(
            matrix.astype(dtype), c.mask, weights=weights, rank=2
        )

    x, step = np.ones(40), 1e-5 * rng.standard_normal(40)
    slope = jax.grad(margin)(x)
    assert slope @ step == pytest.approx(
        float(margin(x + step) - margin(x - step)) / 2, 1e-5
    )
    single = jax.jit(jax.vmap(jax.grad(lambda x: margin(x, np.float32))))
    found = single(np.ones((2, 40), np.float32))
    assert found.dtype == np.float32 and np.allclose(found, slope, atol=2e-3)


@pytest.mark.parametrize("cells", [0, 1])
def test_a_line_with_too_few_cells_has_no_margin(cells):
    c = case()
    mask = c.mask.copy()
    mask[0] = np.arange(16) < cells
    assert np.isnan(jaxmc.recovery_margin(c.truth, mask))
