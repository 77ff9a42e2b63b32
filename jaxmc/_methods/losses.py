"""The losses of a fit: as data fits for the core, and in NumPy for new rows."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.special

from jaxmc._tables.entries import Entries

if TYPE_CHECKING:
    from jaxmc._terms.datafits import DataFit

# Keeps Newton's weights positive where an estimate is extreme. A higher floor would
# slow the last steps there.
_MIN_VARIANCE = 1e-9
NAMES = ("squared", "huber", "logistic", "poisson")


class Loss(NamedTuple):
    name: str = "squared"
    delta: float = np.inf  # Huber's, in standardised units
    limit: float | None = None  # this and the next are the censored loss's
    sigma: float | None = None
    own: "DataFit | None" = None  # of the user's own class, which a file cannot hold

    @property
    def has_link(self) -> bool:
        """Whether estimates are logits or log rates, so values cannot be scaled."""
        return self.name in ("logistic", "poisson")

    @property
    def is_in_data_units(self) -> bool:
        """Whether it must see the values as they are, before any δ is tuned."""
        return self.has_link or self.delta < np.inf or self._is_general

    @property
    def _is_general(self) -> bool:
        """Whether new rows need its data fit."""
        return self.limit is not None or self.own is not None

    @property
    def limits(self) -> tuple[float, float]:
        """Of the values."""
        limits = {"logistic": (0, 1), "poisson": (0, np.inf)}
        return limits.get(self.name, (-np.inf, np.inf))

    def datafit(self) -> "DataFit | None":
        """Return the core's data fit; None for squares, and for Huber's tuned one."""
        from jaxmc import datafits  # here, since it loads JAX

        if self.limit is not None and self.sigma is not None:
            return datafits.Censored(float(self.limit), float(self.sigma))
        if self.delta < np.inf:
            return datafits.Huber(self.delta)
        named = {"logistic": datafits.Logistic(), "poisson": datafits.Poisson()}
        return named.get(self.name, self.own)

    def _evaluated(self, method: str, *arrays: np.ndarray) -> np.ndarray:
        """Return the result of a method of the data fit, in float64."""
        from jaxmc._numerics.arrays import as_float, float64
        from jaxmc._numerics.backend import in_numpy

        with float64(), in_numpy(self.own is None):
            found = getattr(self.datafit(), method)(*map(as_float, arrays))
        return np.asarray(found, float)

    def recorded(self, values: np.ndarray) -> np.ndarray:
        """Return values as the data would show them: no lower than a limit."""
        return values if self.limit is None else np.maximum(values, self.limit)

    def mean(self, x: np.ndarray) -> np.ndarray:
        if self.own is not None:
            return self._evaluated("mean", x)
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
        if self._is_general:
            slopes = self._evaluated("derivative", x, values)
            weights = self._evaluated("_model_curvature", x, values)
            # No step is to be longer than the way to the value, lest it overshoot.
            reach = np.maximum(np.abs(values - x), self.sigma or _MIN_VARIANCE)
            weights = np.maximum(weights, np.abs(slopes) / reach)
            return weights, x - slopes / weights
        variance = self.variance(mean := self.mean(x))
        return variance, x + (values - mean) / variance if self.has_link else values

    def unit_of_steps(self, values: np.ndarray) -> float:
        """Return the size against which a move of the estimates is small."""
        if self._is_general:
            return self.sigma or float(np.std(values)) or 1.0
        return 1.0 if self.has_link else self.delta

    def is_at_a_limit(self, entries: Entries) -> bool:
        """Return whether all the values equal one of the `limits`."""
        return any((entries.values == limit).all() for limit in self.limits)

    def check(self, entries: Entries) -> None:
        low, high = self.limits
        bad = (entries.values < low) | (entries.values > high)
        if self.own is not None:
            bad = self._evaluated("accepts", entries.values) == 0
        if bad.any():
            domain = getattr(self.datafit(), "domain", "")
            raise ValueError(
                f"The values must be {domain}, but one is "
                f"{entries.describe(int(bad.argmax()))} ({bad.sum():,} in all). "
                "Correct it, or choose another loss."
            )


def loss_of(option: "str | DataFit") -> Loss:
    """Return the loss that the option ``loss`` names or holds."""
    if isinstance(option, str):
        return Loss(option)
    from jaxmc import datafits

    if not isinstance(option, datafits.DataFit):
        raise ValueError(
            f"loss must be one of {', '.join(map(repr, NAMES))}, or a data fit such as "
            f"jaxmc.datafits.Censored(0.1, 0.02), but is {option!r}."
        )
    option._check()
    name = type(option).__name__
    if not option.suits_numpy:
        return Loss(name, own=option)
    return Loss(name.lower())._replace(**{k: float(x) for k, x in vars(option).items()})  # type: ignore[arg-type]
