"""The options of a fit, declared and documented once."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from jaxmc._methods import losses
from jaxmc._tables.codes import as_codes
from jaxmc._tables.columns import CATEGORY
from jaxmc._tables.ranges import Bounds
from jaxmc._tables.seasons import MAX_SEASONS
from jaxmc._tables.table import Hints

if TYPE_CHECKING:
    from jaxmc._terms.datafits import DataFit

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_TOL = 1e-4
_CHOICES = {
    "method": ("auto", "gaussian", "weighted", "pattern"),
    "ordered": (None, "rows", "columns"),
    "loss": losses.NAMES,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The keywords of `fit`, `fit_entries` and `complete`.

    Args:
        columns: What columns are, in place of what their cells suggest: a dict of
            "number", "real" for a number without bounds, ``(low, high)``, "category",
            "label" or "time". The bare words "number" and "real" hold for all the
            numbers. Under either word, a value such as −999 is data.
        missing_values: A number, or several, that mark holes, such as −999; or a dict
            of those by column, in which the key None stands for all columns.
        scale: Whether to give each column mean 0 and standard deviation 1 first. With
            "auto" it is done to tables whose columns do not share a unit.
        lam, mix: Fix that parameter.
        offsets: A penalty or a pair of them fixes it; False fits no mean or offsets.
        validation: Your own ``(row_ids, col_ids, values)`` to tune on. They are never
            trained on.
        folds: Tune by K-fold cross-validation. By default K is 5, and large data
            have only some of those folds held out.
        bounds: ``(low, high)`` for the estimates, where either may be None, or a dict
            of those by column. By default each column keeps to the domain that its
            values show; None removes all bounds.
        max_rank: The most that the rank may grow to; 508 by default on sparse data.
        tol: The relative duality gap to reach; 1e-4 by default.
        seed: Draws the held-out entries.
        progress: Whether to show a progress bar.
        method: "gaussian" learns the covariance of a table's columns, and averages it
            with mixtures of Gaussians. The other two are convex and certified:
            "weighted" learns one weight for each row and column from the sampling
            pattern, and "pattern" also describes each row by the columns that it has,
            and each column by its rows. With "auto" the report says why one was chosen.
        row_features, col_features: A DataFrame indexed by id, with numbers, categories
            and holes; or an array with a row for each position. An id that has features
            and no observation is estimated from them.
        ordered: "rows" or "columns", if neighbours along that side are alike, as in
            time. Whole missing stretches are then filled.
        season: With ``ordered``, the number of steps after which the series repeat
            themselves, or up to three such; or None. With "auto" they are found.
        loss: "squared"; "huber" for gross outliers; "logistic" for values from 0 to 1;
            or "poisson" for counts. Predictions are on the scale of the data. Or any of
            `jaxmc.datafits`, such as ``Censored(limit, sigma)``, or your own. Its
            parameters are in the units of the data, and are not tuned.
        cell_weights: How much each value counts, in the shape of the values; or
            "propensity", for one over the estimated chance that its cell is observed.
        discrete: Whether columns that are binary or whole numbers get only such values,
            and columns of categories get their holes filled.
        categories: Under the Gaussian method, text columns with few distinct values
            inform the numbers, unless this is False. A list of labels adds those
            columns, even if they hold numbers, and has their holes filled.
    """

    scale: bool | Literal["auto"] = "auto"
    lam: float | None = None
    mix: float | None = None
    offsets: bool | float | tuple[float, float] = True
    validation: tuple[Any, Any, Any] | None = None
    folds: int | None = None
    bounds: Bounds = "auto"
    max_rank: int | None = None
    tol: float | None = None
    seed: int = 0
    progress: bool = False
    method: Literal["auto", "gaussian", "weighted", "pattern"] = "auto"
    row_features: Any = None
    col_features: Any = None
    ordered: Literal["rows", "columns"] | None = None
    season: float | Sequence[float] | Literal["auto"] | None = "auto"
    loss: "str | DataFit" = "squared"
    cell_weights: Any = None
    discrete: bool = False
    categories: Any = True
    columns: Mapping[Any, Any] | str | None = None
    missing_values: Any = ()

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            given = getattr(self, name)
            if name == "loss" and not isinstance(given, str):
                losses.loss_of(given)  # for its checks
                continue
            if not (isinstance(given, str | None) and given in allowed):
                listed = ", ".join(map(repr, allowed))
                raise ValueError(f"{name} must be one of {listed}, but is {given!r}.")
        if self.seasons and self.ordered is None:
            raise ValueError('season needs ordered="rows" or "columns" (--ordered).')
        if not isinstance(self.discrete, bool | np.bool_):
            raise ValueError(
                f"discrete must be True or False, but is {self.discrete!r}."
            )
        if self.seed is None or np.asarray(self.seed).dtype.kind in "fc":
            raise ValueError(
                "seed must be a whole number of an integer type, so that a fit can be "
                f"repeated, but is {self.seed!r}."
            )
        if isinstance(self.cell_weights, str) and self.cell_weights != "propensity":
            raise ValueError(
                'cell_weights must be numbers or "propensity", but is '
                f"{self.cell_weights!r}."
            )

    @property
    def uses_categories(self) -> bool:
        return self.categories is not False and self.categories is not np.False_

    @property
    def named_categories(self) -> tuple:
        """The columns that ``categories`` or ``columns`` calls categories."""
        return tuple(k for k, role in self.hints.roles.items() if role == CATEGORY)

    @property
    def final_tol(self) -> float:
        return DEFAULT_TOL if self.tol is None else self.tol

    @property
    def hints(self) -> Hints:
        """The options that describe the table."""
        columns, listed = self.columns, self.categories
        if not isinstance(columns, Mapping | str | None):
            raise ValueError(
                f'columns must be a dict, such as {{"zip": "label"}}, not {columns!r}.'
            )
        if listed is None or isinstance(listed, bool | np.bool_):
            listed = ()
        named = dict.fromkeys([listed] if np.isscalar(listed) else listed, CATEGORY)
        return Hints(
            {**named, **(columns if isinstance(columns, Mapping) else {})},
            columns if isinstance(columns, str) else None,
            self.bounds,
            as_codes(self.missing_values),
            None if isinstance(self.cell_weights, str) else self.cell_weights,
            losses.loss_of(self.loss).name == "huber",
        )

    @property
    def ordered_axis(self) -> int | None:
        return None if self.ordered is None else ("rows", "columns").index(self.ordered)

    @property
    def seasons(self) -> tuple[float, ...] | None:
        """The lengths that were named, from the shortest; None for "auto"."""
        if isinstance(self.season, str) and self.season == "auto":
            return None
        given = np.ravel(() if self.season is None else self.season)
        is_valid = given.dtype.kind in "fiu" and len(given) <= MAX_SEASONS
        if not (is_valid and np.all((given >= 2) & (given < np.inf))):
            raise ValueError(
                f'season must be "auto", None, or up to {MAX_SEASONS} numbers of steps '
                f"from 2, such as (24, 168) for hours, but is {self.season!r}."
            )
        return tuple(np.unique(given).astype(float).tolist())

    def updated(self, caller: str, keywords: dict[str, Any]) -> "FitOptions":
        """Return these options with the keywords that a user gave to ``caller``."""
        if unknown := [name for name in keywords if name not in OPTION_NAMES]:
            raise TypeError(
                f"{caller}() got an unexpected keyword argument {unknown[0]!r}"
            )
        return dataclasses.replace(self, **keywords)


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(FitOptions))


def shows_options(defaults: FitOptions) -> Callable[[F], F]:
    """Spell out a function's ``**options`` in its signature and in its docstring.

    Their descriptions take the place of the line ``{options}``.
    """
    keywords = [
        keyword.replace(default=getattr(defaults, name))
        for name, keyword in inspect.signature(FitOptions).parameters.items()
    ]
    descriptions = (inspect.getdoc(FitOptions) or "").partition("Args:\n")[2]

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        function.__signature__ = signature.replace(parameters=[*own, *keywords])
        text = inspect.getdoc(function) or ""
        function.__doc__ = text.replace("    {options}", descriptions)
        return function

    return decorate
