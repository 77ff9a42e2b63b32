"""Entries spread over devices and hosts give the optimum of one device."""

import subprocess
import sys

import numpy as np
import pytest

import jaxmc

PROBLEM = """
import numpy as np, jax, jaxmc
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
matrix = rng.normal(size=(21, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(21, 30))
rows, cols = np.divmod(rng.permutation(matrix.size)[:401], 30)

def results(devices, with_slope):
    values = matrix[rows, cols]
    obs = jaxmc.observe_entries(rows, cols, values, (21, 30), devices=devices)
    assert len(obs.values.sharding.device_set) == len(devices or [0])
    train, held_out = obs, obs.with_values(values / 2)
    params, slope = jaxmc.Params(4.0, 0.5, 2.0), []
    if with_slope:
        both = jax.grad(jaxmc.validation_loss, has_aux=True)
        slope, sol = both(params, train, held_out)
    else:
        _, sol = jaxmc.validation_loss(params, train, held_out)
    assert sol.converged
    if with_slope:
        _, other = jaxmc.validation_loss(params, train, held_out, solver="factored")
        assert other.converged and abs(other.objective / sol.objective - 1) < 1e-7
    return np.r_[np.ravel(sol.to_dense()), sol.objective, np.array(slope)]
"""


@pytest.fixture(scope="module")
def on_one_device():
    scope = {}
    exec(PROBLEM, scope)
    return scope["results"](None, True)


@pytest.mark.slow
def test_two_devices(on_one_device, tmp_path):
    program = f"""import jax; jax.config.update("jax_num_cpu_devices", 2){PROBLEM}
np.save({str(tmp_path / "x.npy")!r}, results(jax.devices(), True))"""
    subprocess.run([sys.executable, "-c", program], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), on_one_device, atol=1e-5)


@pytest.mark.slow
def test_two_hosts(on_one_device, tmp_path, on_two_hosts):
    on_two_hosts(f"""{PROBLEM}
path = {str(tmp_path)!r} + f"/{{jax.process_index()}}"
np.save(path, results(jax.devices(), False))""")
    for name in ("0.npy", "1.npy"):
        np.testing.assert_allclose(
            np.load(tmp_path / name), on_one_device[:-3], atol=1e-5
        )


def test_one_full_row_does_not_blow_up_the_padding():
    rows = np.r_[np.zeros(5000, int), np.repeat(np.arange(1, 1001), 8)]
    cols = np.r_[np.arange(5000), np.tile(np.arange(8), 1000)]
    obs = jaxmc.observe_entries(rows, cols, np.ones(rows.size), (1001, 5000))
    assert obs.packed().values.size == 8 * 1632  # 1,625 full tiles, in blocks of 32
