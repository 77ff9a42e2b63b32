"""Run the peers to a given accuracy, judged by a routine that uses no jaxmc code."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse

HERE = Path(__file__).parent
PEERS = HERE.parent / ".peers"
COMMANDS = {
    "softImpute": [PEERS / "r/bin/Rscript", HERE / "peers/softimpute.R"],
    "cmfrec": [PEERS / "python/bin/python", HERE / "peers/cmfrec_fit.py"],
}


def penalized_gap(entries, lam, left, right):
    """The relative duality gap of ``left @ right.T``, from exact spectra."""
    rows, cols, values, shape = entries
    left, right = np.asarray(left, float), np.asarray(right, float)
    residual = values - np.einsum("ij,ij->i", left[rows], right[cols])
    core = np.linalg.qr(left)[1] @ np.linalg.qr(right)[1].T
    primal = residual @ residual / 2 + lam * np.linalg.norm(core, "nuc")
    sparse = scipy.sparse.csr_array((residual, (rows, cols)), shape)
    gram = sparse @ sparse.T if shape[0] < shape[1] else sparse.T @ sparse
    y = residual * min(1, lam / np.sqrt(np.linalg.eigvalsh(gram.toarray())[-1]))
    return (primal - y @ values + y @ y / 2) / primal


def run_peer(name, variant, entries, lam, rank, sweeps):
    """The seconds and the gap of a fixed number of sweeps."""
    *columns, shape = entries
    # cmfrec's BLAS calls are too small to gain from threads.
    threads = {"OPENBLAS_NUM_THREADS": "1"} if name == "cmfrec" else {}
    with tempfile.TemporaryDirectory() as folder:
        np.array(columns, float).tofile(Path(folder, "entries.bin"))
        command = [*COMMANDS[name], folder, *shape, lam, rank, sweeps, variant]
        output = subprocess.check_output(map(str, command), env=os.environ | threads)
        left, right = (
            np.fromfile(Path(folder, f"{side}.bin")).reshape(n, -1)
            for side, n in zip(("left", "right"), shape, strict=True)
        )
    return float(output), penalized_gap(entries, lam, left, right)


def peer_seconds(name, variant, entries, lam, rank, target, sweeps):
    """The time to reach the target gap, between a run short of it and one past it.

    The logarithm of the gap is taken to fall evenly between the two.
    """
    short = past = None
    while not (short and past):
        took, gap = run_peer(name, variant, entries, lam, rank, sweeps)
        print(f"  {name}: {sweeps} sweeps, {took:.1f} s, gap {gap:.1e}", flush=True)
        if gap <= target:
            past, sweeps = (np.log(gap), took), int(sweeps / 1.4)
        else:
            short, sweeps = (np.log(gap), took), int(sweeps * 1.4) + 1
    return np.interp(np.log(target), *zip(past, short, strict=True))


def textbook_exact(matrix, observed, row, col, error, boost):
    """Seconds and steps for the augmented Lagrangian method with a full SVD a step.

    The threshold is fixed at ‖RMC‖₂ on the observed cells, divided by ``boost``.
    """
    start = time.perf_counter()
    weights = np.outer(row, col)
    data = observed * weights * matrix
    tau = np.linalg.norm(data, 2) / boost
    estimate, multiplier = np.zeros_like(data), np.zeros_like(data)
    for step in range(1, 1001):
        filled = np.where(observed, data + multiplier, estimate)
        u, s, vt = np.linalg.svd(filled, full_matrices=False)
        rank = np.count_nonzero(s > tau)
        estimate = (u[:, :rank] * (s[:rank] - tau)) @ vt[:rank]
        multiplier += observed * (data - estimate)
        if np.linalg.norm(estimate / weights - matrix) <= error * np.linalg.norm(
            matrix
        ):
            return time.perf_counter() - start, step
    raise RuntimeError("The textbook method did not reach the error in 1,000 steps.")
