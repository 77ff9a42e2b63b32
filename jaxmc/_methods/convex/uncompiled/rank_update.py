"""The convex step that lets singular values enter and leave.

It is that of `_solvers.rank_update`. *Candidates* are unit vectors, beyond the rank,
that track the largest singular values of the loss's gradient.
"""

from typing import NamedTuple

import numpy as np

from jaxmc._host.starts import start_generator
from jaxmc._methods.convex.uncompiled.problem import Problem

# The candidates at rank zero; later at least this many, or this share of the rank. More
# let the rank grow in fewer rounds, but every product of the update pays for them.
_FIRST_CANDIDATES, _MIN_CANDIDATES, _CANDIDATE_SHARE = 24, 12, 0.25


class Spectrum(NamedTuple):
    """u diag(values) vᵀ, with orthonormal columns."""

    u: np.ndarray
    values: np.ndarray
    v: np.ndarray


class Survey(NamedTuple):
    """Y with the candidates after it, and minus the loss's gradient on them."""

    spectrum: Spectrum
    ritz_values: np.ndarray
    norm: float  # of that gradient on all of v: an underestimate of the dual norm
    active_norm: float  # the same, without the candidates


def balanced(a: np.ndarray, b: np.ndarray) -> Spectrum:
    """Return the SVD of ``a @ b.T``, without the values that are rounding error."""
    basis, triangle = np.linalg.qr(b)
    image = a @ triangle.T
    values, rotation = _right_vectors(image)
    kept = values > 16 * np.finfo(a.dtype).eps * values.max(initial=0)
    values, rotation = values[kept], rotation[:, kept]
    return Spectrum(image @ (rotation / values), values, basis @ rotation)


def survey(
    problem: Problem, y: np.ndarray, active: Spectrum, start: np.ndarray, steps: int
) -> Survey:
    """Improve the candidates in ``start`` by power steps on the dual point y."""
    (u, values, v), (forward, backward) = active, problem.operator(y)
    n, rank = v.shape
    wanted = max(_MIN_CANDIDATES, int(_CANDIDATE_SHARE * rank))
    count = min(wanted if rank else _FIRST_CANDIDATES, n - rank)
    block = start[:, :count]
    if missing := count - block.shape[1]:
        noise = start_generator(rank).standard_normal((n, missing), y.dtype)
        block = np.hstack([block, noise])

    def beyond_rank(block: np.ndarray) -> np.ndarray:
        return np.linalg.qr(np.hstack([v, block]))[0][:, rank:]

    def deflated(image: np.ndarray) -> np.ndarray:
        return image - u @ (u.T @ image)

    block = beyond_rank(block)
    for _ in range(steps if count < n - rank else 0):
        image = backward(deflated(forward(block)))
        # Centring the spectrum below the block doubles the rate of the power steps.
        least = np.sum(image * block, axis=0).min()
        block = beyond_rank(image - 0.45 * least * block)
    image = forward(np.hstack([v, block]))
    rest, gram = deflated(image[:, rank:]), image.T @ image
    lengths, rotation = _right_vectors(rest)
    rest = rest @ (rotation / np.where(lengths > 0, lengths, np.inf))
    return Survey(
        Spectrum(
            np.hstack([u, rest]),
            np.append(values, 0 * lengths),
            np.hstack([v, block @ rotation]),
        ),
        np.append(np.einsum("ij,ij->j", u, image[:, :rank]), lengths),
        _root_of_largest(gram),
        _root_of_largest(gram[:rank, :rank]),
    )


def new_values(
    problem: Problem, known: Survey, max_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """After a Newton step in the singular values; and the `core_curvature`."""
    u, old, v = known.spectrum
    left, right = problem.row.matmul(u), problem.col.matmul(v)
    core, excess = problem.core_curvature(left, right), known.ritz_values - problem.lam
    newton = excess / np.where(core.diagonal() > 0, core.diagonal(), np.inf)
    newton[max_rank:] = 0
    # Each value's step ignores the others, which matters if they share cells.
    change = np.maximum(old + newton, 0) - old
    along = problem.cells.sample(left * change, right)
    descent, curvature = float(change @ excess), float(problem.weights * along @ along)
    step = descent / curvature if descent < curvature else 1
    return np.maximum(old + step * newton, 0), core


def _right_vectors(tall: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values, descending, and the right singular vectors."""
    wide = tall.astype(float, copy=False)
    squares, vectors = np.linalg.eigh(wide.T @ wide)
    # A square this far below the largest is rounding error.
    squares[squares < 1e-14 * squares.max(initial=0)] = 0
    return np.sqrt(squares[::-1]).astype(tall.dtype), vectors[:, ::-1].astype(
        tall.dtype
    )


def _root_of_largest(gram: np.ndarray) -> float:
    return float(np.sqrt(np.linalg.eigvalsh(gram).max(initial=0)))
