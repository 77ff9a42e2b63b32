"""Higher derivatives of `svt` and `weighted_prox`: at ties, and in loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import case, relative_error

import jaxmc

SHAPE = (7, 5)
SPECTRA = {
    "apart": [4, 3, 2, 0.5, 0.1],
    "close": [3, 3 - 1e-5, 2, 0.5, 0.5 - 1e-6],
    "tied": [2, 2, 2, 0.5, 0.5],
    "tied and zero": [2, 2, 1.5, 0, 0],
    "all zero": [0, 0, 0, 0, 0],
}


def with_spectrum(values, shape=SHAPE):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.standard_normal((n, len(values))))[0] for n in shape)
    return (u * values) @ v.T


def shrunk(z, tau):
    u, s, vt = np.linalg.svd(z, full_matrices=False)
    return (u * np.maximum(s - tau, 0)) @ vt


def differences(function, order, step):
    """The derivative of a function at 0, from the polynomial through nine values."""
    values = np.array([function(k * step) for k in range(-4, 5)])
    terms = np.polynomial.polynomial.polyfit(range(-4, 5), values.reshape(9, -1), 8)
    scale = np.prod(range(1, order + 1)) / step**order
    return scale * terms[order].reshape(values.shape[1:])


def along(t, z, tau, dz, dtau):
    return jaxmc.svt(z + t * dz, tau + t * dtau)


curvature = jax.jit(jax.vmap(jax.jacfwd(jax.jacfwd(along)), (None, 0, *[None] * 3)))


@pytest.mark.parametrize(
    "dtype, tol, shape",
    [
        (np.float32, 1e-4, SHAPE),
        pytest.param(np.float64, 1e-8, SHAPE, marks=pytest.mark.slow),
        pytest.param(np.float64, 1e-8, (5, 7), marks=pytest.mark.slow),
        pytest.param(np.float32, 1e-4, (5, 5), marks=pytest.mark.slow),
    ],
)
def test_the_second_derivative_is_right_at_ties_and_zeros(dtype, tol, shape):
    z = np.array([with_spectrum(x, shape) for x in SPECTRA.values()], dtype)
    dz = np.random.default_rng(1).standard_normal(shape).astype(dtype)
    found = curvature(dtype(0), z, dtype(1), dz, dtype(0.5))
    assert found.dtype == dtype
    z, dz = z.astype(float), dz.astype(float)
    expected = differences(
        lambda t: [shrunk(x + t * dz, 1 + t / 2) for x in z], 2, 5e-3
    )
    np.testing.assert_allclose(found, expected, atol=tol)


def test_the_second_derivative_is_nan_only_for_the_member_at_the_kink():
    z = np.float32([with_spectrum([3, 2, s, 0.5, 0.1]) for s in (1, 1.1, 0.9, 1.5, 0)])
    one = np.float32(1)
    found = np.asarray(curvature(np.float32(0), z, one, np.ones_like(z[0]), one))
    assert np.isnan(found[0]).all() and np.isfinite(found[1:]).all()


def test_the_first_derivative_at_the_kink_is_that_of_one_side():
    values = np.array([3, 2, 1, 0.5, 0.1], np.float32)
    z = with_spectrum(values).astype(np.float32)
    taus = np.float32(1 + np.arange(-8, 9) * 2.0**-23)
    slope = jax.grad(lambda a, tau: jnp.vdot(jaxmc.svt(a * z, tau), z))
    found = np.asarray(jax.jit(jax.vmap(slope, (None, 0)))(np.float32(1), taus))
    assert set(found.round(4)) == {13, 14}


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-15, 1.0, 1e15])
def test_the_curvature_in_the_scale_has_its_closed_form_in_float32(unit, without_x64):
    z = np.random.default_rng(0).normal(size=(50, 50))
    s = np.linalg.svd(z, compute_uv=False)

    def energy(a):
        return jnp.sum((jaxmc.svt(a * (unit * z), 7 * unit) / unit) ** 2)

    found = jax.grad(jax.grad(energy))(1.0)
    assert found == pytest.approx(2 * np.sum(s[s > 7] ** 2), rel=1e-5)


@pytest.mark.slow
def test_at_a_threshold_of_zero_the_mixed_derivative_is_that_of_the_polar_factor():
    z, dz = with_spectrum([2, 2, 2, 0.5, 0.5]), case(SHAPE).data

    def polar(t):
        u, _, vt = np.linalg.svd(z + t * dz, full_matrices=False)
        return u @ vt

    found = jax.jit(jax.hessian(lambda x: jaxmc.svt(z + x[0] * dz, x[1])))(np.zeros(2))
    np.testing.assert_allclose(
        found[..., 0, 1], -differences(polar, 1, 2e-3), atol=1e-9
    )
    np.testing.assert_allclose(found[..., 0, 0], 0, atol=1e-12)


@pytest.mark.slow
def test_the_third_derivative_is_right_at_ties():
    z, dz = with_spectrum(SPECTRA["tied and zero"]), case(SHAPE).data
    third = jax.grad(jax.jacfwd(jax.grad(lambda t: along(t, z, 1.0, dz, 0.5)[0, 0])))
    expected = differences(lambda t: shrunk(z + t * dz, 1 + t / 2)[0, 0], 3, 5e-3)
    assert jax.jit(third)(0.0) == pytest.approx(expected, rel=1e-6)


def scanned(step, start, scales):
    return jax.lax.scan(lambda x, a: (step(x, a), None), start, scales)[0]


def looped(step, start, scales):
    for a in scales:
        start = step(start, a)
    return start


LOOPS = {
    "scan": (scanned, looped),
    "map": (
        lambda step, z, scales: jax.lax.map(lambda a: step(z, a), scales).sum(0),
        lambda step, z, scales: sum(step(z, a) for a in scales),
    ),
}
MODES = {"hessian": jax.hessian, "grad of grad": lambda f: jax.grad(jax.grad(f))}


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop, mode, skew, dtype, tol",
    [
        ("scan", "hessian", 1, np.float64, 1e-8),
        ("scan", "grad of grad", 3, np.float64, 1e-8),
        ("scan", "grad of grad", 1, np.float32, 1e-4),
        ("map", "hessian", 3, np.float32, 1e-4),
        ("map", "grad of grad", 1, np.float64, 1e-8),
    ],
)
def test_second_derivatives_in_a_loop_are_those_of_a_python_loop(
    loop, mode, skew, dtype, tol
):
    """Every step meets tied values, and the later steps of a scan zero ones too."""
    weights, dz = case(SHAPE, skew=skew).weights, case(SHAPE).data
    metric = np.outer(*weights)
    z = with_spectrum([4, 4, 3, 0.3, 0.3]) / metric

    def total(t, run, prox, dtype):
        def step(x, a):
            return prox(a * x + t * dz.astype(dtype), 0.7 + t)

        return (run(step, z.astype(dtype), np.array([1.2, 0.9, 1.1], dtype)) ** 3).sum()

    def ours(x, tau):
        return jaxmc.svt(x, tau) if skew == 1 else jaxmc.weighted_prox(x, tau, weights)

    def plain(x, tau):
        return shrunk(metric * x, tau) / metric

    in_jax, in_python = LOOPS[loop]
    found = jax.jit(MODES[mode](lambda t: total(t, in_jax, ours, dtype)))(dtype(0))
    expected = differences(lambda t: total(t, in_python, plain, float), 2, 2e-3)
    assert float(found) == pytest.approx(expected, rel=tol)


def test_weighted_prox_without_weights_is_svt():
    z = case(SHAPE).data
    assert relative_error(jaxmc.weighted_prox(z, 1.0, None), shrunk(z, 1.0)) < 1e-14
