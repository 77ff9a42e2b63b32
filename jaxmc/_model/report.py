"""What a fit chose, how good it is, and what it could not know."""

import dataclasses

# A row or column with fewer observations is reported as thin. A higher count would
# flag more of the unreliable estimates, and more of the sound ones.
THIN_COUNT = 3
# The ids that the summary lists of each kind, which keeps it to one line.
_MAX_LISTED = 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The figures of a fit. ``print`` it for a summary.

    λ, σ̂ and the errors are in the units of the data or, if the columns were
    ``scaled``, in their standard deviations.

    Attributes:
        shape, count: The numbers of rows and numeric columns, and of observed cells.
        lam, mix, offsets: The hyperparameters of the final fit. By the Gaussian method,
            those of its "weighted" candidate.
        rank: That of the low-rank part.
        sigma: σ̂, the root mean square residual on the observed cells.
        gap, converged: The relative duality gap, and whether it is within ``tol``. The
            Gaussian method has no gap: it is NaN, and ``converged`` says that the last
            step moved the fills by less than 3% of their standard deviations.
        held_out_rmse: The error on cells held out while tuning. The parameters were
            chosen on those cells, so it is slightly optimistic.
        baselines: The error there of each simple estimate, by name.
        text_columns: Those that were passed through.
        empty_rows, empty_columns: The ids without an observation.
        thin_rows, thin_columns: Those with holes, and one or two observations.
        blocks: The shapes of the parts that share no row or column, largest first.
        method: "gaussian", "weighted" or "pattern": see `fit`.
        loss: The name of the loss.
        hyperparameters: The others that were tuned, by name: the scales of the
            features, such as ``row_pattern``; the length and smoothness of an order;
            Huber's ``delta``; and the Gaussian's ``shrinkage``.
        candidates: By the Gaussian method, the held-out error of each kind of model.
        shares: Their shares in the average that fills the table.
        categories: The columns of categories that informed it.

    Example:
        >>> report = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9))).report
        >>> report.blocks, report.held_out_rmse < report.baselines["column means"]
        (((12, 8),), True)
    """

    shape: tuple[int, int]
    count: int
    scaled: bool
    lam: float
    mix: float
    offsets: tuple[float, float] | None
    rank: int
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

    def __eq__(self, other: object) -> bool:
        """Two gaps of NaN are equal."""
        if not isinstance(other, Report):
            return NotImplemented
        mine, theirs = (vars(x) | {"gap": repr(float(x.gap))} for x in (self, other))
        return mine == theirs

    def __repr__(self) -> str:
        unit = " standard deviations" if self.scaled else ""
        lines = {
            "data": "{:,} entries in {:,} x {:,}".format(self.count, *self.shape)
            + (", columns scaled" if self.scaled else ""),
            **(self._gaussian_lines() if self.candidates else self._convex_lines()),
            "held-out RMSE": f"{self.held_out_rmse:.4g}{unit}",
        }
        for name, error in self.candidates.items():
            lines["held-out RMSE"] += f"\n{'':<15}{error:.4g} by {name} alone"
        for name, error in self.baselines.items():
            note = "  (better than the fit)" if error < self.held_out_rmse else ""
            lines["held-out RMSE"] += f"\n{'':<15}{error:.4g} by {name}{note}"
        for name in (
            "text_columns",
            "categories",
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

    def _gaussian_lines(self) -> dict[str, str]:
        shares = ", ".join(f"{x:.0%} {k}" for k, x in self.shares.items() if x >= 0.005)
        return {
            "method": f"gaussian, averaging {shares}",
            "shrinkage": f"{self.hyperparameters['shrinkage']:.2g}",
            "rank": f"{self.rank}",
            "sigma": f"{self.sigma:.4g}",
            "gap": "none: the method is not convex"
            + ("" if self.converged else " (NOT converged)"),
        }

    def _convex_lines(self) -> dict[str, str]:
        penalties = "penalties {:.3g} (rows), {:.3g} (columns)"
        verdict = "certified" if self.converged else "NOT converged"
        tuned = ", ".join(f"{name} {x:.3g}" for name, x in self.hyperparameters.items())
        return {
            "method": self.method + f", {self.loss} loss" * (self.loss != "squared"),
            "lambda": f"{self.lam:.4g}",
            "mix": f"{self.mix:.2f}",
            "offsets": penalties.format(*self.offsets) if self.offsets else "none",
            **({"also tuned": tuned} if tuned else {}),
            "rank": f"{self.rank}",
            "sigma": f"{self.sigma:.4g}",
            "gap": f"{self.gap:.1e} ({verdict})",
        }


def _abridged(items: tuple) -> str:
    more = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(str, items[:_MAX_LISTED])) + more
