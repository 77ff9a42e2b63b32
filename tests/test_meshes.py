"""Solvers, samplers, certificates and sweeps on four devices give the results of one.

JAX fixes its devices as it starts, so each test runs this file in a new process.
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import case
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxmc
from jaxmc import sampling, sweeps

pytestmark = pytest.mark.slow

C, BATCH = case(share=0.85), PartitionSpec("batch")
MATRICES = np.stack([case(noise=0.3, seed=seed).data for seed in range(4)])
P = jaxmc.Marginals(np.arange(1.0, 25), np.arange(1.0, 17))


def mesh_of(kind):
    return jax.make_mesh((4,), ("batch",), (kind,))


def assert_meshes_change_nothing(function, members, check_vma=True):
    """Compare a vmapped function on one device, under shard_map and on a mesh."""
    mapped = jax.vmap(function)
    expected = jax.jit(mapped)(members)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh, run = mesh_of(kind), mapped
        spread = jax.device_put(members, NamedSharding(mesh, BATCH))
        if kind == AxisType.Auto:
            specs = {"in_specs": BATCH, "out_specs": BATCH}
            run = jax.shard_map(mapped, mesh=mesh, check_vma=check_vma, **specs)
        with jax.set_mesh(mesh):
            found = jax.jit(run)(spread)
        for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert len(x.sharding.device_set) == 4
            np.testing.assert_allclose(np.array(x, float), np.array(y), atol=1e-9)
    return expected


def samples(key, budget, matrix):
    return {
        "planted": sampling.planted(key, (24, 16), 2, decay=budget / 99, noise=0.1),
        "power_law": sampling.power_law((24, 16), budget / 99),
        "with_replacement": sampling.with_replacement(key, P, budget),
        "draw_counts": sampling.draw_counts(key, matrix**2, budget),
        "bernoulli": sampling.bernoulli(key, matrix**2, budget),
        "leveraged": sampling.leveraged(key, matrix, 2, budget),
        "next_cells": sampling.next_cells(key, jaxmc.observe(matrix, C.mask), 2, 5),
    }


def first_stages(key, budget, matrix):
    """They draw with `jax.random.binomial`, which fails the checks of shard_map."""
    stages = sampling.two_stage(key, P, budget, budget)
    return stages, sampling.stage_one(key, matrix**2, budget)


def samplers_by_key():
    keys = jax.random.split(jax.random.key(0), 4)
    assert_meshes_change_nothing(lambda key: samples(key, 99, C.truth), keys)
    assert_meshes_change_nothing(
        lambda key: first_stages(key, 99, C.truth), keys, check_vma=False
    )


def samplers_by_budget_and_matrix():
    matrices = np.stack([case(seed=seed).truth for seed in range(4)])
    members = np.array([50.0, 80, 99, 150]), matrices
    key = jax.random.key(0)
    assert_meshes_change_nothing(lambda x: samples(key, *x), members)
    assert_meshes_change_nothing(
        lambda x: first_stages(key, *x), members, check_vma=False
    )


def verdicts():
    # Above 64 columns, the norm of a certificate is bounded by a loop of its own.
    matrix, rng = case((70, 66)).truth, np.random.default_rng(0)
    masks = rng.random((70, 66)) < np.array([0.05, 0.22, 0.5, 0.9])[:, None, None]

    def decide(mask):
        verdict = jaxmc.certify_recovery(matrix, mask, rank=2)
        return verdict.evidence, verdict.steps, verdict.margin.round(4)

    evidence = assert_meshes_change_nothing(decide, masks)[0]
    assert {jaxmc.Evidence.LINE, jaxmc.Evidence.CERTIFICATE} <= set(evidence.tolist())


def margins_and_their_gradients():
    def margin(row):
        weights = jaxmc.Weights(row, np.ones(16))
        return jaxmc.recovery_margin(C.truth, C.mask, weights=weights, rank=2)

    rows = np.random.default_rng(0).uniform(0.8, 1.2, (4, 24))
    margins, slopes = assert_meshes_change_nothing(jax.value_and_grad(margin), rows)
    assert np.isfinite(margins).all() and np.isfinite(slopes).all()


def one_matrix_with_sharded_rows():
    def results(matrix):
        return (
            jaxmc.certify_recovery(matrix, C.mask, rank=2).margin,
            jaxmc.recovery_margin(matrix, C.mask, rank=2),
            samples(jax.random.key(0), 99, matrix),
            first_stages(jax.random.key(0), 99, matrix),
        )

    mesh, expected = mesh_of(AxisType.Explicit), results(C.truth)
    with jax.set_mesh(mesh):
        found = results(jax.device_put(C.truth, NamedSharding(mesh, BATCH)))
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.array(x, float), np.array(y), atol=1e-9)


def solves_and_their_gradients():
    def error(lam):
        sol = jaxmc.solve_penalized(C.obs(), lam, offsets=1.0, tol=1e-13)
        return jnp.mean((sol.to_dense() - C.truth) ** 2)

    assert_meshes_change_nothing(jax.value_and_grad(error), np.arange(1.0, 5))


def other_solvers():
    def estimates(data):
        obs, options = jaxmc.observe(data, C.mask), {"tol": 1e-13}
        huber = {"datafit": jaxmc.datafits.Huber(1.0)} | options
        solutions = (
            jaxmc.solve_scaled(obs, 0.06, **options),
            jaxmc.solve_penalized(obs, 1.0, **huber),
            jaxmc.solve_rank(obs, 2),
        )
        return [sol.to_dense() for sol in solutions], jaxmc.svt(data, 1.0)

    assert_meshes_change_nothing(estimates, MATRICES)


def paths_and_tuners():
    def results(data):
        obs = jaxmc.observe(data, C.mask)
        state = jaxmc.Tuner().run(*jaxmc.split(jax.random.key(0), obs, 0.2))
        path = jaxmc.lambda_path(obs, jnp.array([2.0, 1.0]), tol=1e-13)
        return state.params.lam, state.loss, path.objective

    assert_meshes_change_nothing(results, MATRICES)


def entries_on_devices_under_a_mesh():
    def estimate(devices):
        entries = *np.nonzero(C.mask), C.data[C.mask], C.mask.shape
        obs = jaxmc.observe_entries(*entries, devices=devices)
        assert len(obs.values.sharding.device_set) == len(devices or [0])
        return np.asarray(jaxmc.solve_penalized(obs, 1.0, tol=1e-10).to_dense())

    expected = estimate(None)
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh_of(kind)):
            np.testing.assert_allclose(estimate(jax.devices()), expected, atol=1e-5)


def sweep_under_a_mesh():
    def results():
        trials = sweeps.run(20, 1, [0.5, 8], trials=8, dtype="float32")
        return trials, sweeps.instance(20, 1, 8)[0]

    expected = results()
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh_of(kind)):
            trials, matrix = results()
        pd.testing.assert_frame_equal(trials, expected[0])
        np.testing.assert_array_equal(matrix, expected[1])


def sweep_on_the_default_device():
    def where(key, matrix, sample, weights, rank):
        ((given,), (own,)) = key.devices(), jnp.asarray(np.asarray(matrix)).devices()
        return {"given": given.id, "own": own.id}

    for device in jax.devices()[2:]:
        with jax.default_device(device):
            trials = sweeps.run(20, 1, 8, trials=4, method=where, workers=2)
        assert {*trials.given, *trials.own} == {device.id}


CHECKS = [
    samplers_by_key,
    samplers_by_budget_and_matrix,
    verdicts,
    margins_and_their_gradients,
    one_matrix_with_sharded_rows,
    solves_and_their_gradients,
    other_solvers,
    paths_and_tuners,
    entries_on_devices_under_a_mesh,
    sweep_under_a_mesh,
    sweep_on_the_default_device,
]


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_four_devices(name):
    subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    globals()[sys.argv[1]]()
