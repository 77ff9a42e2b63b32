"""What a fit chose, how good it is, and what it could not know."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxmc._components.principal import LazySignal, Signal
from jaxmc._methods.axes import FittedAxis
from jaxmc._tables.columns import NUMBER, Column, described_range

# A row or column with fewer observations is reported as thin. A higher count would
# flag more of the unreliable estimates, and more of the sound ones.
_THIN_COUNT = 3
# The ids that the summary lists of each kind, which keeps it to one line.
_MAX_LISTED = 5
# The descriptions of columns that it lists, each on a line.
_MAX_KINDS = 12
# A noise level above the held-out error by this factor is marked as too high. A lower
# one would mark more that are so by chance.
_MAX_NOISE_RATIO = 1.1


_NOT_STORED = LazySignal("the model was saved without it, so fit it again")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """The figures of a fit. ``print`` it for a summary.

    λ, σ̂ and the errors are in the units of the data or, if the columns were ``scaled``,
    in their standard deviations. The noise is always in the units of the data.

    Attributes:
        shape, count: The numbers of rows and numeric columns, and of observed cells.
        columns: For a table, the `Column` that each one was taken for, by its label.
        method, reason: "gaussian", "weighted" or "pattern", and why it was chosen.
        lam, mix, offsets: The hyperparameters of a convex fit; otherwise None.
        rank: That of the low-rank part. By the Gaussian method it is None, unless the
            table has a low rank exactly.
        sigma: σ̂, the root mean square residual on the observed cells. It is not
            the noise level: see ``noise``.
        gap, converged: The relative duality gap, and whether it is within ``tol``. The
            Gaussian method has no gap: it is NaN, and ``converged`` says that the last
            step moved the fills by less than 3% of their standard deviations. Nor has
            a fit under the censored loss, whose ``converged`` is that of
            `jaxmc.penalties`.
        held_out_rmse: The error on cells held out while tuning. The parameters were
            chosen on those cells, so it is slightly optimistic.
        baselines: The error there of each simple estimate, by name.
        text_columns: Those that are no numbers, and were passed through.
        empty_rows, empty_columns: The ids without an observation.
        thin_rows, thin_columns: Those with holes, and one or two observations.
        blocks: The shapes of the parts that share no row or column, largest first.
        loss: The name of the loss.
        hyperparameters: The others that were tuned, by name: the scales of the
            features, such as ``row_pattern``; the length and smoothness of an order;
            Huber's ``delta``; and the Gaussian's ``shrinkage``, or its ``factors``.
        candidates: By the Gaussian method, the held-out error of each kind of model.
        shares: Their shares in the average that fills the table.
        categories: The columns of categories that informed it.
        skewed_columns: Those that it modelled by their logarithms.
        bounds: What the estimates are kept within, in the form that `fit` takes.
        assumed: Those of "scale" and "bounds" that the data decided, and not the
            caller.
        noise: The standard deviation of what the components leave unexplained. If the
            columns were ``scaled``, each has its own, and this is their median. NaN
            under a loss other than the squared, or with too few entries. It is
            computed when first read or saved. With many components, the summary gives
            only a bound until then. `Model.components` has it for each column.
        components: How many principal components stand above that noise, up to 50;
            None where it is NaN. `Model.components` gives them.

    Example:
        >>> report = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9))).report
        >>> report.blocks, report.held_out_rmse < report.baselines["column means"]
        (((12, 8),), True)
    """

    shape: tuple[int, int]
    count: int
    scaled: bool
    lam: float | None = None
    mix: float | None = None
    offsets: tuple[float, float] | None = None
    rank: int | None = None
    sigma: float
    gap: float
    converged: bool
    held_out_rmse: float
    baselines: dict[str, float]
    text_columns: tuple
    empty_rows: tuple
    empty_columns: tuple
    thin_rows: tuple
    thin_columns: tuple
    blocks: tuple[tuple[int, int], ...]
    method: str = "weighted"
    loss: str = "squared"
    hyperparameters: dict[str, float] = dataclasses.field(default_factory=dict)
    candidates: dict[str, float] = dataclasses.field(default_factory=dict)
    shares: dict[str, float] = dataclasses.field(default_factory=dict)
    categories: tuple = ()
    bounds: tuple | dict[Any, tuple] | None = None
    assumed: tuple[str, ...] = ()
    columns: dict[Any, Column] = dataclasses.field(default_factory=dict)
    reason: str = ""
    skewed_columns: tuple = ()
    _signal: LazySignal = _NOT_STORED

    @property
    def noise(self) -> float:
        signal = self._signal.get()
        return math.nan if isinstance(signal, str) else self._level(signal)

    @property
    def components(self) -> int | None:
        signal = self._signal.get()
        return None if isinstance(signal, str) else signal.scores.shape[1]

    def __eq__(self, other: object) -> bool:
        """Two figures of NaN are equal."""
        if not isinstance(other, Report):
            return NotImplemented
        mine, theirs = (
            vars(x)
            | {
                "gap": repr(float(x.gap)),
                "lam": repr(x.lam and float(x.lam)),
                "_signal": repr(x.noise),
            }
            for x in (self, other)
        )
        return mine == theirs

    def __repr__(self) -> str:
        unit = " standard deviations" if self.scaled else ""
        lines = {
            "data": "{:,} entries in {:,} x {:,}".format(self.count, *self.shape)
            + (", columns scaled" if self.scaled else ""),
            **self._assumption_lines(),
            **self._method_lines(),
            "noise": self._noise_line(),
            "held-out RMSE": f"{self.held_out_rmse:.4g}{unit}",
        }
        for name, error in self.candidates.items():
            lines["held-out RMSE"] += f"\n{'':<15}{error:.4g} by {name} alone"
        for name, error in self.baselines.items():
            note = "  (better than the fit)" if error < self.held_out_rmse else ""
            lines["held-out RMSE"] += f"\n{'':<15}{error:.4g} by {name}{note}"
        for name in (
            *(() if self.columns else ("text_columns", "categories")),
            "skewed_columns",
            "empty_rows",
            "empty_columns",
            "thin_rows",
            "thin_columns",
        ):
            if ids := getattr(self, name):
                lines[name.replace("_", " ")] = _abridged(ids)
        if len(self.blocks) > 1:
            shapes = tuple("{:,} x {:,}".format(*shape) for shape in self.blocks)
            lines["disconnected"] = f"blocks of {_abridged(shapes)}"
        return "\n".join(f"{name:<15}{text}" for name, text in lines.items())

    def _level(self, signal: Signal) -> float:
        """Return the noise level in the data's unit, without any constant column."""
        levels = signal.column_noise[signal.column_noise > 0]
        return float(np.median(levels) if self.scaled and len(levels) else signal.noise)

    def _assumption_lines(self) -> dict[str, str]:
        lines = {}
        if "scale" in self.assumed:
            units = "different units" if self.scaled else "one unit"
            lines["scaling"] = f"the columns are in {units}  (assumed: see scale)"
        if self.columns:
            lines["columns"] = self._column_lines()
        elif isinstance(self.bounds, dict):
            ranges = (
                f"{label} {described_range(*x)}" for label, x in self.bounds.items()
            )
            lines["clipping"] = _abridged(tuple(ranges))
        elif self.bounds is not None:
            note = "  (assumed: see bounds)" * ("bounds" in self.assumed)
            lines["clipping"] = described_range(*self.bounds) + note
        return lines

    def _column_lines(self) -> str:
        """List the columns by their description, those that are no numbers first."""
        groups: dict[str, list] = {}
        for label, x in sorted(self.columns.items(), key=lambda x: x[1].role == NUMBER):
            groups.setdefault(str(x), []).append(label)
        lines = [f"{name}: {_abridged(tuple(x))}" for name, x in groups.items()]
        more = [f"and {len(lines) - _MAX_KINDS:,} more kinds"] * (
            len(lines) > _MAX_KINDS
        )
        note = "(assumed: see columns)"
        return f"\n{'':<15}".join([*lines[:_MAX_KINDS], *more, note])

    def _noise_line(self) -> str:
        if isinstance(signal := self._signal.get(is_quick=True), str):
            return f"undefined: {signal}"
        noise, count = self._level(signal), signal.scores.shape[1]
        unit = " in the median column's unit" * self.scaled
        if signal.is_cut:
            return (
                f"at most {noise:.2g}{unit}, with {count} or more components above it"
            )
        line = f"{noise:.4g}{unit}, with {count} component{'s' * (count != 1)} above it"
        is_high = signal.noise > _MAX_NOISE_RATIO * self.held_out_rmse
        # Without noise, both figures are rounding error.
        is_high &= signal.noise > 1e-3 * max(self.baselines.values(), default=0)
        if is_high:
            line += "  (too high: the fit errs less)"
        elif 1 < count == np.isfinite(signal.means).sum() - 1:
            line += "  (doubtful: only one direction is left for it)"
        if self.scaled and len(levels := signal.column_noise[signal.column_noise > 0]):
            low, high = np.quantile(levels, [0.25, 0.75])
            line += (
                f"\n{'':<15}the columns' quartiles are {low:.3g} and {high:.3g}; "
                f"overall {signal.noise:.4g} standard deviations"
            )
        return line

    def _method_lines(self) -> dict[str, str]:
        """Give a line to each figure that applies."""
        shares = ", ".join(f"{x:.0%} {k}" for k, x in self.shares.items() if x >= 0.005)
        tuned = ", ".join(f"{name} {x:.3g}" for name, x in self.hyperparameters.items())
        penalties = "penalties {:.3g} (rows), {:.3g} (columns)"
        verdict = "certified" if self.converged else "NOT converged"
        no_gap = "none: the method is not convex" + " (NOT converged)" * (
            not self.converged
        )
        lines = {
            "method": self.method
            + f", {self.loss} loss" * (self.loss != "squared")
            + f", averaging {shares}" * bool(shares),
            "chosen since": self.reason,
            "lambda": self.lam is not None and f"{self.lam:.4g}",
            "mix": self.mix is not None and f"{self.mix:.2f}",
            "offsets": self.offsets and penalties.format(*self.offsets),
            "also tuned" if self.lam else "tuned": tuned,
            "rank": self.rank is not None and f"{self.rank}",
            "sigma": f"{self.sigma:.4g}",
            "gap": no_gap if math.isnan(self.gap) else f"{self.gap:.1e} ({verdict})",
        }
        return {name: text for name, text in lines.items() if text}


def pattern_summary(rows: FittedAxis, cols: FittedAxis) -> dict[str, Any]:
    """Return the report's empty and thin rows and columns, and its connected blocks."""
    found, sizes = {}, []
    for name, axis, other in (("rows", rows, cols), ("columns", cols, rows)):
        counts = axis.counts[:-1]
        is_thin = (counts > 0) & (counts < min(_THIN_COUNT, len(other.ids)))
        found[f"empty_{name}"] = tuple(axis.ids[counts == 0])
        found[f"thin_{name}"] = tuple(axis.ids[is_thin])
        sizes.append(np.bincount(axis.blocks[axis.counts > 0]).tolist())
    return found | {"blocks": tuple(zip(*sizes, strict=True))}


def _abridged(items: tuple) -> str:
    more = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more
