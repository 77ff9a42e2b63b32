"""The losses by name: as data fits for the core, and in NumPy for new rows."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.special

from jaxmc._tables.entries import Entries

if TYPE_CHECKING:
    from jaxmc._terms.datafits import DataFit

# Keeps Newton's weights positive where an estimate is extreme. A higher floor would
# slow the last steps there.
_MIN_VARIANCE = 1e-9


class Loss(NamedTuple):
    name: str = "squared"
    delta: float = np.inf  # Huber's, in standardised units

    @property
    def has_link(self) -> bool:
        """Whether estimates are logits or log rates, so values cannot be scaled."""
        return self.name in ("logistic", "poisson")

    @property
    def limits(self) -> tuple[float, float]:
        """Of the values."""
        limits = {"logistic": (0, 1), "poisson": (0, np.inf)}
        return limits.get(self.name, (-np.inf, np.inf))

    def datafit(self) -> "DataFit | None":
        """Return the core's data fit; None for squares, and for Huber's tuned one."""
        from jaxmc._terms import datafits  # here, since it loads JAX

        return {"logistic": datafits.Logistic(), "poisson": datafits.Poisson()}.get(
            self.name
        )

    def mean(self, x: np.ndarray) -> np.ndarray:
        if not self.has_link:
            return x
        return scipy.special.expit(x) if self.name == "logistic" else np.exp(x)

    def variance(self, mean: np.ndarray) -> np.ndarray:
        """Return the variance of a value with this mean, up to a factor."""
        if not self.has_link:
            return np.ones_like(mean)
        return np.maximum(mean * (1 - mean * (self.name == "logistic")), _MIN_VARIANCE)

    def linearised(
        self, x: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and targets of a step of reweighted least squares."""
        if self.name == "huber":
            return self.delta / np.maximum(np.abs(values - x), self.delta), values
        variance = self.variance(mean := self.mean(x))
        return variance, x + (values - mean) / variance if self.has_link else values

    def is_at_a_limit(self, entries: Entries) -> bool:
        """Return whether all the values equal one of the `limits`."""
        return any((entries.values == limit).all() for limit in self.limits)

    def check(self, entries: Entries) -> None:
        low, high = self.limits
        if (bad := (entries.values < low) | (entries.values > high)).any():
            domain = getattr(self.datafit(), "domain", "")
            raise ValueError(
                f"The values must be {domain}, but one is "
                f"{entries.describe(int(bad.argmax()))} ({bad.sum():,} in all). "
                "Correct it, or choose another loss."
            )
