"""What a fit chose, and how good it is."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Report:
    """The figures of a fit, in the units of the data. ``print`` it for a summary.

    Attributes:
        shape, count: The numbers of row and column ids, and of observed cells.
        lam, mix, offsets: The hyperparameters of the final fit.
        rank: That of the low-rank part.
        sigma: σ̂, the root mean square residual on the observed cells.
        gap, converged: The relative duality gap, and whether it is within ``tol``.
        held_out_rmse: The error on cells held out while tuning. The parameters were
            chosen on those cells, so it is slightly optimistic.
        baseline_rmse: The error there of a mean and offsets alone.
    """

    shape: tuple[int, int]
    count: int
    lam: float
    mix: float
    offsets: tuple[float, float] | None
    rank: int
    sigma: float
    gap: float
    converged: bool
    held_out_rmse: float
    baseline_rmse: float

    def __str__(self) -> str:
        penalties = "not fitted"
        if self.offsets is not None:
            penalties = "penalties {:.3g} (rows), {:.3g} (columns)".format(
                *self.offsets
            )
        verdict = "certified" if self.converged else "NOT converged"
        lines = {
            "data": "{:,} entries in {:,} x {:,}".format(self.count, *self.shape),
            "lambda": f"{self.lam:.4g}",
            "mix": f"{self.mix:.2f}",
            "offsets": penalties,
            "rank": f"{self.rank}",
            "sigma": f"{self.sigma:.4g}",
            "gap": f"{self.gap:.1e} ({verdict})",
            "held-out RMSE": (
                f"{self.held_out_rmse:.4g} (offsets alone: {self.baseline_rmse:.4g})"
            ),
        }
        return "\n".join(f"{name:<15}{text}" for name, text in lines.items())
