"""Random problems near the edges. All those of one `Program` compile once."""

from typing import NamedTuple

import numpy as np
import scipy.special
from cases import TALL, Case, case, solve
from weak_duality import Terms, true_gap

import jaxmc
from jaxmc import datafits


class Program(NamedTuple):
    kind: str
    solver: str | None
    loss: str
    layout: str
    dtype: str
    # Any of o, c, r and k: offsets, cell weights, row features and column features.
    parts: str = ""
    shape: tuple = TALL

    def __str__(self):
        return "-".join(str(x).replace(" ", "") for x in self if x)


class Hard(NamedTuple):
    program: Program
    c: Case
    parameter: float | None
    ridge: tuple | None
    terms: Terms

    def arguments(self):
        """The observations and the solver's keywords."""
        (_, _, loss, layout, dtype, parts, _), terms = self.program, self.terms
        options = {"weights": self.c.weights}
        if "o" in parts:
            options["offsets"] = self.ridge
        if loss != "squared":
            parameters = [terms.delta] * (loss == "huber")
            options["datafit"] = getattr(datafits, loss.title())(*parameters)
        if "c" in parts:
            cells = terms.cell_weights
            options["cell_weights"] = cells if layout == "dense" else cells[self.c.mask]
        if {"r", "k"} & set(parts):
            options["features"] = jaxmc.Features(*terms.features)
        return self.c.obs(layout, dtype), options

    def solve(self, **limits):
        obs, options = self.arguments()
        kind, solver = self.program[:2]
        return solve(kind, obs, self.parameter, solver, **options | limits)

    def true_gap(self, sol):
        kind = self.program.kind
        return true_gap(kind, self.c, self.parameter, sol, self.ridge, self.terms)


def hard_case(program, seed):
    """All its numbers are exact in the program's dtype."""
    rng, shape, parts = np.random.default_rng(seed), program.shape, program.parts

    def rounded(x):
        return np.asarray(x, program.dtype).astype(float)

    def spread(low, high, size=None):
        return 10 ** rng.uniform(low, high, size)

    c = case(shape, rng.integers(1, 4), 0, skew=rng.choice([1, 4, 100]), seed=seed)
    data = rounded(_values(rng, program, c.truth))
    c = c._replace(data=data, weights=jaxmc.Weights(*map(rounded, c.weights)))
    weights = rng.choice([1, 3, 8]) * rng.uniform(-0.5, 0.5, shape)
    weights = 10**weights * (rng.random(shape) < 0.97)
    if rng.random() < 0.3:
        weights = np.where(rng.random(shape) < 0.02, spread(4, 8), 1)
    terms = Terms(
        program.loss,
        float(rounded(spread(-2, 0.5) * np.median(abs(data - np.median(data))) or 1)),
        tuple(
            rounded(_features(rng, n)) if side in parts else None
            for side, n in zip("rk", shape, strict=True)
        ),
        rounded(weights) if "c" in parts else 1.0,
    )
    ridge = tuple(rounded(spread(-1, 2, 2))) if "o" in parts else None
    hard = Hard(program, c, None, ridge, terms)
    if program.kind == "exact":
        return hard
    share = spread(-6, -2) if rng.random() < 0.3 else spread(-2, 0.1)
    return hard._replace(parameter=float(rounded(share * _largest(hard))))


def _values(rng, program, truth):
    """A third have entries of one size, whose rounding errors are all alike."""
    if rng.random() < 1 / 3:
        truth = np.sign(np.outer(truth[:, 0], truth[0]))
    if program.loss == "logistic":
        chances = scipy.special.expit(truth * rng.choice([1, 5, 1000]))
        return chances if rng.random() < 0.2 else rng.random(truth.shape) < chances
    if program.loss == "poisson":
        return rng.poisson(np.exp(truth / 3) * 10 ** rng.uniform(-1, 7))
    noise = rng.choice([0, 1e-3, 0.3]) * rng.standard_normal(truth.shape)
    if program.loss == "huber":
        noise += 10 ** rng.uniform(0, 4) * (rng.random(truth.shape) < 0.05)
    level = rng.choice([0, 3, 1e3] if "o" in program.parts else [0, 3])
    return (truth + noise + level) * 10 ** rng.uniform(-4, 4)


def _features(rng, n):
    """Two of: a score, a height, a year and a price."""
    columns = [
        rng.standard_normal(n),
        rng.uniform(150, 200, n),
        rng.integers(1980, 2020, n),
        np.exp(rng.normal(12, 0.7, n)).round(),
    ]
    return np.column_stack(
        [columns[k] for k in rng.choice(4, 2, p=[0.5, 0.2, 0.2, 0.1])]
    )


def _largest(hard):
    """Roughly the λ or δ from which X is zero, without features or cell weights."""
    c, (kind, _, loss, *_) = hard.c, hard.program
    start = {"logistic": 0.5, "poisson": 1}.get(loss, 0)
    r = c.mask * (c.data - (c.data[c.mask].mean() if hard.ridge else start))
    if loss == "huber":
        r = np.clip(r, -hard.terms.delta, hard.terms.delta)
    if kind == "bounded":
        return np.linalg.norm(r)
    norm = np.linalg.norm(r / np.outer(*c.weights), 2) or 1
    if kind == "scaled":
        return 2 * norm / np.sqrt(c.mask.sum()) / (np.linalg.norm(r) or 1)
    return norm
