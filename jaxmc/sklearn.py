"""A scikit-learn imputer. It needs scikit-learn 1.6, from ``jaxmc[all]``."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxmc._model.fitting import fit_table, read_table
from jaxmc._model.options import FitOptions

__all__ = ["LowRankImputer"]


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill NaN by `jaxmc.fit`, whose arguments these are, and `Model.transform`.

    Columns are never dropped. ``random_state`` draws the held-out cells.

    With ``sample_posterior``, `fit` draws the model's parameters from their
    uncertainty, and each `transform` draws the holes from that model. For multiple
    imputation, fit several imputers, each with its own ``random_state``.

    Attributes:
        model_: The fitted `jaxmc.Model`.

    Example:
        >>> from jaxmc.sklearn import LowRankImputer
        >>> table = jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9))
        >>> new = [[5, 10, 15, 20, 25, 30, 35, jnp.nan]]
        >>> print(LowRankImputer().fit(table).transform(new)[0, 7].round())
        40.0
    """

    # scikit-learn reads the parameters from this signature, so it must name them all.
    def __init__(
        self,
        *,
        lam: float | None = None,
        mix: float | None = None,
        offsets: bool | float | tuple[float, float] = True,
        scale: Any = "auto",
        bounds: Any = "auto",
        folds: int | None = None,
        max_rank: int | None = None,
        tol: float = 1e-4,
        random_state: Any = 0,
        method: str = "auto",
        loss: str = "squared",
        ordered: str | None = None,
        discrete: bool = False,
        categories: Any = True,
        sample_posterior: bool = False,
    ) -> None:
        self.lam = lam
        self.mix = mix
        self.offsets = offsets
        self.scale = scale
        self.bounds = bounds
        self.folds = folds
        self.max_rank = max_rank
        self.tol = tol
        self.random_state = random_state
        self.method = method
        self.loss = loss
        self.ordered = ordered
        self.discrete = discrete
        self.categories = categories
        self.sample_posterior = sample_posterior

    def fit(self, X: Any, y: Any = None) -> Self:
        array = self._checked(X, reset=True, ensure_min_samples=2)
        options = self.get_params()
        seed = options.pop("random_state")
        del options["sample_posterior"]
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        settings = FitOptions(seed=int(seed), **options)
        self.model_, replicates = fit_table(
            read_table(self._frame(array), settings), settings
        )
        self._rng = np.random.default_rng(settings.seed % 2**32).spawn(1)[0]
        self._replicate = replicates(self._rng) if self.sample_posterior else None
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        frame = self._frame(array := self._checked(X, reset=False))
        if self._replicate is None:
            filled = self.model_.transform(frame)
        else:
            filled = self._replicate.draw(self.model_._new_rows(frame), self._rng)
        return filled.to_numpy(array.dtype, copy=True)

    def _frame(self, array: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(array, columns=getattr(self, "feature_names_in_", None))

    def _checked(self, X: Any, **options: Any) -> np.ndarray:
        floats = [np.float64, np.float32]
        return validate_data(
            self, X, dtype=floats, ensure_all_finite="allow-nan", **options
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
