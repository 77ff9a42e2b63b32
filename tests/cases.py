"""Small seeded problems. Most share one shape and count, so that they compile once."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxmc

TALL, WIDE = (24, 16), (16, 24)
LAYOUTS = ("dense", "sparse")
SOLVERS = ("admm", "factored")


def slow(*values):
    """One case of a parametrized test, which only the slow tier runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


class Case(NamedTuple):
    truth: np.ndarray
    data: np.ndarray
    mask: np.ndarray
    weights: jaxmc.Weights

    def obs(self, layout="dense", dtype=np.float64):
        data = self.data.astype(dtype)
        if layout == "dense":
            return jaxmc.observe(data, self.mask)
        return jaxmc.observe_entries(
            *np.nonzero(self.mask), data[self.mask], data.shape
        )

    def scatter(self, cells):
        """An array shaped like ``obs.values``, as a matrix."""
        cells = np.asarray(cells, float)
        matrix = np.zeros(self.mask.shape)
        matrix[self.mask] = cells[self.mask] if cells.ndim == 2 else cells
        return matrix


def case(shape=TALL, rank=2, noise=0.1, share=0.6, skew=1.0, seed=0):
    """The mask depends on the shape and share alone; weights span a factor ``skew``."""
    mask = np.random.default_rng(99).random(shape) < share
    rng = np.random.default_rng(seed)
    truth = rng.standard_normal((shape[0], rank)) @ rng.standard_normal(
        (rank, shape[1])
    )
    data = truth + noise * rng.standard_normal(shape)
    weights = (rng.permutation(np.geomspace(skew**-0.5, skew**0.5, n)) for n in shape)
    return Case(truth, data, mask, jaxmc.Weights(*weights))


def with_empty_lines(c):
    """Row 3 and column 5 lose their observations."""
    mask = c.mask.copy()
    mask[3] = mask[:, 5] = False
    return c._replace(mask=mask)


def solvers_of(kind):
    return SOLVERS if kind in ("penalized", "scaled") else (None,)


def solve(kind, obs, parameter=None, solver=None, **options):
    arguments = () if kind == "exact" else (parameter,)
    options |= {"solver": solver} if solver else {}
    return getattr(jaxmc, f"solve_{kind}")(obs, *arguments, **options)


def parameter_for(kind, c, strength=1.0):
    """A λ or δ that leaves a low rank at strength 1, and X = 0 at strength 20."""
    if kind == "bounded":
        return 0.1 * strength * np.linalg.norm(c.data[c.mask])
    plain = np.linalg.norm(c.mask * c.data / np.outer(*c.weights), 2)
    if kind == "scaled":
        largest = 2 * plain / np.sqrt(c.mask.sum()) / np.linalg.norm(c.data[c.mask])
        return 0.6 * strength * largest
    return 0.06 * strength * plain


def relative_error(x, y):
    return np.linalg.norm(np.asarray(x, float) - y) / np.linalg.norm(y)


def assert_gradient(function, *args, step=1e-5, rtol=1e-4):
    """Hold the gradient in each argument to a central difference on a random line."""
    function, rng = (
        jax.jit(jax.value_and_grad(function, range(len(args)))),
        np.random.default_rng(0),
    )
    args = [np.asarray(x, float) for x in args]
    for k, slopes in enumerate(function(*args)[1]):
        line = rng.standard_normal(args[k].shape)
        up, down = (
            function(*args[:k], args[k] + t * line, *args[k + 1 :])[0]
            for t in (step, -step)
        )
        expected = float(up - down) / (2 * step)
        assert abs(expected) > 1e-7, k
        assert np.sum(np.asarray(slopes) * line) == pytest.approx(expected, rel=rtol), k


def ratings():
    """Users, films and values of 1,800 cells; one in six is to be held out."""
    rng = np.random.default_rng(0)
    values = case((60, 30)).data + 3 + rng.standard_normal((60, 1))
    users = np.repeat([f"u{i}" for i in range(60)], 30)
    films = np.tile([f"{j:03}" for j in range(30)], 60)
    return users, films, values.ravel().round(2), rng.permutation(1800) < 300
