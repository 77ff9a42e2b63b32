"""Entries with their features, and the problem that hyperparameters make of them."""

import functools
from typing import Any

import numpy as np

from jaxmc._methods.convex.design import SIDES, Design, as_matrix
from jaxmc._methods.convex.uncompiled.offsets import NoOffsets, Offsets
from jaxmc._methods.convex.uncompiled.problem import Problem, joined
from jaxmc._methods.convex.uncompiled.side import Features, Side
from jaxmc._methods.convex.uncompiled.solver import Result
from jaxmc._methods.pattern import pattern_features
from jaxmc._numerics.cells import Cells
from jaxmc._solvers.solution import Solution
from jaxmc._tables.entries import Entries
from jaxmc._terms.features import Coefficients
from jaxmc._tuning.terms import Values


class Sample:
    """Pairs of attributes have the long side first, whose axis is ``axes[0]``."""

    def __init__(self, entries: Entries, unit: float, dtype: Any, design: Design):
        self.entries, self.design, self.dtype = entries, design, dtype
        self.count = len(entries.values)
        self.axes = long, short = (
            (1, 0) if entries.shape[0] < entries.shape[1] else (0, 1)
        )
        shape = entries.shape[long], entries.shape[short]
        rows, cols = (np.asarray(entries[axis], np.intp) for axis in self.axes)
        order = np.argsort(rows * shape[1] + cols, kind="stable")
        self.cells = Cells(rows[order], cols[order], shape)
        self.values = (entries.values[order] / unit).astype(dtype)
        weights = np.ones(self.count) if entries.weights is None else entries.weights
        self.weights = weights[order].astype(dtype)

    @functools.cached_property
    def blocks(self) -> list[dict[str, Any]]:
        """Each side's features at a scale of 1, by the name of that scale."""
        sides = []
        for axis in self.axes:
            blocks = {}
            if (table := self.design.descriptions[axis]) is not None:
                blocks[f"{SIDES[axis]}_features"] = as_matrix(table.matrix)
            if self.design.uses_pattern:
                whole = pattern_features(self.entries, axis)
                basis = self.design.pattern_bases[axis]
                blocks[f"{SIDES[axis]}_pattern"] = (
                    whole if basis is None else whole @ basis
                )
            sides.append({name: x.astype(self.dtype) for name, x in blocks.items()})
        return sides

    def relative_counts(self) -> list[np.ndarray]:
        """Return the lines' squared weights at a mix of 1."""
        return [len(counts) * counts / self.count for counts in self.cells.counts]

    def problem(self, params: Values) -> Problem:
        mix, sides = float(params["mix"]), []
        for relative, blocks in zip(self.relative_counts(), self.blocks, strict=True):
            squares = np.where(relative > 0, mix * relative + 1 - mix, np.inf)
            scales = [float(params[name]) for name in blocks]
            features = (
                Features([*blocks.values()], scales, relative) if blocks else None
            )
            sides.append(Side((squares**-0.5).astype(self.dtype), features))
        row, col = sides
        offsets: Offsets | NoOffsets = NoOffsets(self.dtype)
        if params["offsets"] is not None:
            ridge = np.broadcast_to(params["offsets"], 2)
            first, second = (float(ridge[axis]) for axis in self.axes)
            both = row.features, col.features
            offsets = Offsets(self.cells, self.weights, (first, second), both)
        lam = float(params["lam"])
        return Problem(self.cells, self.values, self.weights, lam, row, col, offsets)

    def point(self, problem: Problem, sol: Any) -> np.ndarray:
        """Return the point that has a solution's estimate and coefficients."""
        sol, term = sol._transpose() if self.axes[0] else sol, problem.offsets
        known = sol.coefficients
        a = problem.row.coordinates(sol.left, known.left)
        b = problem.col.coordinates(sol.right, known.right)
        if isinstance(term, NoOffsets):
            return joined(a, b, term.ridge)
        row, col = (
            side.coordinates(x[:, None], None if shared is None else shared[:, None])
            for side, x, shared in zip(
                term.sides, sol._offsets[1:], known[2:], strict=True
            )
        )
        return joined(a, b, np.concatenate([[sol.mean], row[:, 0], col[:, 0]]))

    def solution(self, problem: Problem, result: Result) -> Solution:
        """Turn a result into a NumPy `Solution`, with its dual in the cells' order."""
        (a, b, x), term = problem.parts(result.point), problem.offsets
        sides = problem.row, problem.col
        if isinstance(term, NoOffsets):
            mean, offsets = (
                np.zeros((), self.dtype),
                [np.zeros(side.size) for side in sides],
            )
            coordinates = [np.zeros(side.width) for side in sides]
        else:
            mean, offsets = x[0], [part[:, 0] for part in term.expand(x)]
            coordinates = [x[part] for part in term.parts]
        coefficients: Any = (
            part[side.size :] if side.features else None
            for part, side in zip((a, b, *coordinates), sides * 2, strict=True)
        )
        fields: list[Any] = [
            *problem.expand(result.point),
            result.singular_values,
            mean,
            *offsets,
            result.dual,
            result.objective,
            result.gap,
            np.sqrt(np.mean(result.errors**2, dtype=float)),
            np.int32(result.steps),
            np.int32(result.status),
            Coefficients(*coefficients),
        ]
        return Solution(*fields)._transpose() if self.axes[0] else Solution(*fields)
