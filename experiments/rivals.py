"""Run the peers to a given accuracy, judged by a routine that uses no jaxmc code."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse.linalg

HERE = Path(__file__).parent
PEERS = HERE.parent / ".peers"
COMMANDS = {
    "softImpute": [PEERS / "r/bin/Rscript", HERE / "peers/softimpute.R"],
    "cmfrec": [PEERS / "python/bin/python", HERE / "peers/cmfrec_fit.py"],
    "ratings": [PEERS / "ratings/bin/python", HERE / "peers/ratings_fit.py"],
    "panels": [PEERS / "panels/bin/python", HERE / "peers/panels_fit.py"],
    "fancyimpute": [
        PEERS / "fancyimpute/bin/python",
        HERE / "peers/fancyimpute_fit.py",
    ],
}


def spectral_norm(sparse):
    """From the whole spectrum where that is small, and else by ARPACK."""
    tall = sparse.T if sparse.shape[0] < sparse.shape[1] else sparse
    if tall.shape[1] <= 2000:
        return np.sqrt(np.linalg.eigvalsh((tall.T @ tall).toarray())[-1])
    options = {"ncv": 80, "tol": 1e-3, "return_singular_vectors": False}
    return scipy.sparse.linalg.svds(tall, 1, rng=0, **options)[0]


def penalized_gap(entries, lam, left, right):
    """The relative duality gap of ``left @ right.T``."""
    rows, cols, values, shape = entries
    left, right = np.asarray(left, float), np.asarray(right, float)
    residual = values - np.einsum("ij,ij->i", left[rows], right[cols])
    core = np.linalg.qr(left)[1] @ np.linalg.qr(right)[1].T
    primal = residual @ residual / 2 + lam * np.linalg.norm(core, "nuc")
    sparse = scipy.sparse.csr_array((residual, (rows, cols)), shape)
    y = residual * min(1, lam / spectral_norm(sparse))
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


def fancyimpute(table):
    """The seconds that its SoftImpute takes, and the filled table."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "table.npy"), table)
        output = subprocess.check_output([*COMMANDS["fancyimpute"], path])
        return float(output), np.load(path)


def textbook_exact(matrix, observed, row, col, error, boost):
    """The augmented Lagrangian method with a full SVD a step, for up to 1,000 steps.

    The threshold is fixed at ‖RMC‖₂ on the observed cells, divided by ``boost``. It
    also stops once it has settled elsewhere. Returns the seconds, the steps, and
    whether the relative error was reached.
    """
    start = time.perf_counter()
    weights = np.outer(row, col)
    data = observed * weights * matrix
    tau, size = np.linalg.norm(data, 2) / boost, np.linalg.norm(data)
    estimate, multiplier = np.zeros_like(data), np.zeros_like(data)
    steps, reached, settled = 0, False, False
    while steps < 1000 and not (reached or settled):
        filled = np.where(observed, data + multiplier, estimate)
        u, s, vt = np.linalg.svd(filled, full_matrices=False)
        rank, last = np.count_nonzero(s > tau), estimate
        estimate = (u[:, :rank] * (s[:rank] - tau)) @ vt[:rank]
        multiplier += (misfit := observed * (data - estimate))
        distance = np.linalg.norm(estimate / weights - matrix)
        reached = distance <= error * np.linalg.norm(matrix)
        settled = max(map(np.linalg.norm, (misfit, estimate - last))) < 1e-8 * size
        steps += 1
    return time.perf_counter() - start, steps, reached
