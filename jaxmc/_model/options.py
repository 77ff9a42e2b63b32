"""The options of a fit, declared and documented once."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from jaxmc._model.scaling import ClipRanges

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The keywords of `fit`, `fit_entries` and `complete`.

    Args:
        scale: Whether to give each column mean 0 and standard deviation 1 first. With
            "auto" it is done to tables, except to ratings and to sparse matrices.
        lam, mix: Fix that parameter.
        offsets: A penalty or a pair of them fixes it; False fits no mean or offsets.
        validation: Your own ``(row_ids, col_ids, values)`` to tune on. They are never
            trained on.
        folds: Tune by K-fold cross-validation. By default K is 5 for up to 5,000
            entries, and beyond that a random fifth is held out.
        bounds: ``(low, high)`` for the estimates, where either may be None, or a dict
            of those by column. By default ratings (at most 21 distinct values) are
            kept within their range.
        max_rank: The most that the rank may grow to; 508 by default on sparse data.
        tol: The relative duality gap to reach.
        seed: Draws the held-out entries.
        progress: Whether to show a progress bar.
    """

    scale: bool | Literal["auto"] = "auto"
    lam: float | None = None
    mix: float | None = None
    offsets: bool | float | tuple[float, float] = True
    validation: tuple[Any, Any, Any] | None = None
    folds: int | None = None
    bounds: ClipRanges = "auto"
    max_rank: int | None = None
    tol: float = 1e-4
    seed: int = 0
    progress: bool = False

    def updated(self, caller: str, keywords: dict[str, Any]) -> "FitOptions":
        """With the keywords that a user gave to the function named ``caller``."""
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
