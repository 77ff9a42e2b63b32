"""A scikit-learn imputer. It needs scikit-learn 1.6, from ``jaxmc[all]``."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxmc._methods.options import FitOptions
from jaxmc._model.fitting import fit_table
from jaxmc._tables.table import read_table

__all__ = ["LowRankImputer"]

# The arguments that are not those of `jaxmc.fit`.
_OWN = (
    "random_state",
    "sample_posterior",
    "missing_values",
    "add_indicator",
    "keep_empty_features",
    "copy",
)


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill NaN by `jaxmc.fit`, whose arguments these are, and `Model.transform`.

    ``random_state`` draws the held-out cells. ``missing_values``, ``add_indicator``,
    ``keep_empty_features`` and ``copy`` mean what they do in scikit-learn's imputers.
    Every column counts as a number, unless it is named as a category.

    With ``sample_posterior``, `fit` draws the model's parameters from their
    uncertainty, and each `transform` draws the holes from that model. For multiple
    imputation, fit several imputers, each with its own ``random_state``.

    Attributes:
        model_: The fitted `jaxmc.Model`.
        indicator_: The fitted ``MissingIndicator``; None without ``add_indicator``.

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
        tol: float | None = None,
        random_state: Any = 0,
        method: str = "auto",
        loss: str = "squared",
        ordered: str | None = None,
        season: float | Sequence[float] | str | None = "auto",
        discrete: bool = False,
        categories: Any = True,
        columns: Any = None,
        sample_posterior: bool = False,
        missing_values: Any = np.nan,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        copy: bool = True,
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
        self.season = season
        self.discrete = discrete
        self.categories = categories
        self.columns = columns
        self.sample_posterior = sample_posterior
        self.missing_values = missing_values
        self.add_indicator = add_indicator
        self.keep_empty_features = keep_empty_features
        self.copy = copy

    def fit(self, X: Any, y: Any = None) -> Self:
        array = self._marked(self._checked(X, reset=True, ensure_min_samples=2))
        is_empty = np.isnan(array).all(axis=0)
        self._fitted = ~is_empty | is_empty.all()
        self._kept = self._fitted | bool(self.keep_empty_features)
        self.indicator_ = None
        if self.add_indicator:
            indicator = MissingIndicator(error_on_new=False)
            self.indicator_ = indicator.set_output(transform="default").fit(array)
        options = {k: x for k, x in self.get_params().items() if k not in _OWN}
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        settings = FitOptions(seed=int(seed), **options)
        table = read_table(self._frame(array), settings.hints._replace(is_bare=True))
        self.model_, replicates = fit_table(table, settings)
        self._rng = np.random.default_rng(settings.seed % 2**32).spawn(1)[0]
        self._replicate = replicates(self._rng) if self.sample_posterior else None
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        given = self._checked(X, reset=False)
        frame = self._frame(array := self._marked(given))
        solved = self.model_._solved(frame, None, is_bare=True)
        if self._replicate is None:
            filled = solved.filled(0)
        else:
            filled = solved.drawn(self._replicate, self._rng)
        # A column that was empty in the fit has 0 in its holes, if it is kept.
        result = np.where(np.isnan(array), 0, array)
        result[:, self._fitted] = filled.to_numpy(array.dtype)
        result = result if self._kept.all() else result[:, self._kept]
        holes = [] if self.indicator_ is None else [self.indicator_.transform(array)]
        if not self.copy and given.flags.writeable and self._kept.all():
            given[...] = result
            result = given
        return np.hstack([result, *holes]) if holes else result

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The columns that are kept, and then the indicators."""
        names = super().get_feature_names_out(input_features)
        if self.indicator_ is None:
            return names[self._kept]
        return np.append(
            names[self._kept], self.indicator_.get_feature_names_out(names)
        )

    def _frame(self, array: np.ndarray) -> pd.DataFrame:
        frame = pd.DataFrame(array, columns=getattr(self, "feature_names_in_", None))
        return frame if self._fitted.all() else frame.iloc[:, self._fitted]

    def _marked(self, array: np.ndarray) -> np.ndarray:
        """With NaN in the holes."""
        if pd.isna(self.missing_values) is True:
            return array
        is_code = np.isin(array, np.array(self.missing_values, array.dtype))
        return np.where(is_code, np.nan, array)

    def _checked(self, X: Any, **options: Any) -> np.ndarray:
        marker, floats = self.missing_values, [np.float64, np.float32]
        if not (pd.isna(marker) is True or np.asarray(marker).dtype.kind in "fiu"):
            raise ValueError(
                "missing_values must be a number, a list of them, NaN, None or NA, but "
                f"is {marker!r}."
            )
        finite = "allow-nan" if np.ndim(marker) or pd.isna(marker) else True
        return validate_data(self, X, dtype=floats, ensure_all_finite=finite, **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = pd.isna(self.missing_values) is True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
