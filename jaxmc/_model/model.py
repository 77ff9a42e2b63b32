"""A fitted model that answers by id."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._components.principal import Components, LazySignal, Signal, labelled
from jaxmc._model import storage
from jaxmc._model.report import Report
from jaxmc._model.state import Solved, State
from jaxmc._ranking import top
from jaxmc._tables.columns import CATEGORY, LABEL
from jaxmc._tables.features import as_feature_table
from jaxmc._tables.ids import as_ids, text_id
from jaxmc._tables.table import Hints, Table, read_new_rows, require_dense
from jaxmc._tables.timelines import in_order

_NOISELESS = (
    "Noiseless intervals",
    "The plain ones, which are wider, hold that value too",
)


class Factors(NamedTuple):
    """A model's parts, by id. Away from its bounds, the estimate of cell (i, j) is

    ``rows.loc[i] @ columns.loc[j] + column_offsets[j] + scales[j] * row_offsets[i]``.

    Under the logistic loss that is its logit, and under the Poisson loss its logarithm.

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> model.factors.rows.shape == (12, model.report.rank)
        True
    """

    rows: pd.DataFrame
    columns: pd.DataFrame
    row_offsets: pd.Series
    column_offsets: pd.Series
    scales: pd.Series


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of `fit`, `fit_entries` or `load`.

    The ``predict`` methods take pairs of ids; a single id goes with all the others.
    The ``transform`` methods take new rows: a table like that of the fit, or a tuple
    ``(row_ids, col_ids, values)``. Their features come from ``row_features`` or else,
    by id, from the table of the fit. Ordered rows form a stretch of their own.

    A cell is *undetermined* if its row or column is unknown, is empty or has fewer
    than ``min_count`` observations, or if the two lie in disconnected blocks. With
    ``min_count=0`` it is filled from means and offsets, with a warning; else it is NaN.
    Features and an order determine empty lines too, and connect all blocks. On an
    ordered side, the ``predict`` methods also take times that the fit did not have.

    Attributes:
        report: The `Report` of the fit.

    Example:
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> print(model.predict(2, [0, 4]).round())
        [ 3. 15.]
        >>> print(model.transform([[5, 10, 15, 20, 25, 30, None, None]])[0, 6:].round())
        [35. 40.]
        >>> model.transform_status([[5, 10, 15, 20, 25, 30, 35, None]])[0, 6:].tolist()
        ['observed', 'filled']
        >>> low, high = model.predict_interval(2, 4, level=0.9)
        >>> bool(low[0] < model.predict(2, 4)[0] < high[0])
        True
        >>> model.with_rows((["a"], [0], [5])).top_k("a", k=2).column.tolist()
        [7, 6]
    """

    report: Report
    _state: State

    def __repr__(self) -> str:
        return f"jaxmc.Model\n{self.report}"

    @property
    def factors(self) -> Factors:
        """The `Factors`, as pandas objects."""
        fitted = self._state.fitted
        rows, cols, scaling = self._state.rows.axis, fitted.cols, fitted.scaling
        return Factors(
            pd.DataFrame(rows.factors[:-1], rows.ids, copy=True),
            pd.DataFrame((cols.factors * scaling.scale[:, None])[:-1], cols.ids),
            pd.Series(rows.offsets[:-1], rows.ids, copy=True),
            pd.Series((scaling.centre + scaling.scale * cols.offsets)[:-1], cols.ids),
            pd.Series(scaling.scale[:-1], cols.ids, copy=True),
        )

    def components(self) -> Components:
        """Return the `Components` that stand above the noise, for the rows of the fit.

        They describe the data, whatever the method. For the parts that `predict` uses,
        see ``factors``. It is an error if the report's ``noise`` is undefined.
        """
        signal = self._signal(
            "The components", "Model.factors has the parts of the fit"
        )
        return labelled(signal, self._state.fitted.cols.ids, self._state.fitted.scaling)

    def predict(self, row_ids: Any, col_ids: Any, *, min_count: int = 0) -> np.ndarray:
        """Return the estimate for each pair, also where it was observed."""
        return State.estimate(*self._pairs(row_ids, col_ids), min_count)

    def predict_interval(
        self,
        row_ids: Any,
        col_ids: Any,
        level: float = 0.9,
        *,
        min_count: int = 0,
        noiseless: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``low, high``, which cover a share ``level`` of held-out cells.

        With ``noiseless=True`` they are for the cell's value without its noise, and
        not for a new observation. That needs the report's ``noise``.
        """
        signal = self._signal(*_NOISELESS) if noiseless else None
        return State.interval(*self._pairs(row_ids, col_ids), level, min_count, signal)

    def predict_status(
        self, row_ids: Any, col_ids: Any, *, min_count: int = 0
    ) -> np.ndarray:
        """Return each pair's status: "observed", "filled" or "undetermined"."""
        return State.status(*self._pairs(row_ids, col_ids), min_count)

    def transform(
        self, new_rows: Any, *, min_count: int = 0, row_features: Any = None
    ) -> Any:
        """Return the rows with their holes filled from the stored model, with no refit.

        Entries give a DataFrame, and a sparse matrix an array.
        """
        return self._solved(new_rows, row_features).filled(min_count)

    def transform_interval(
        self,
        new_rows: Any,
        level: float = 0.9,
        *,
        min_count: int = 0,
        row_features: Any = None,
        noiseless: bool = False,
    ) -> tuple[Any, Any]:
        """Return the intervals' ends as two tables. Observed cells stay as they are.

        With ``noiseless=True``, as in `predict_interval`, they get intervals too.
        """
        signal = self._signal(*_NOISELESS) if noiseless else None
        return self._solved(new_rows, row_features).intervals(level, min_count, signal)

    def transform_status(
        self, new_rows: Any, *, min_count: int = 0, row_features: Any = None
    ) -> Any:
        """Return a table of each cell's status, as `predict_status` names it."""
        return self._solved(new_rows, row_features).statuses(min_count)

    def with_rows(
        self, new_rows: Any, *, row_features: Any = None, replace: bool = False
    ) -> "Model":
        """Return a model that knows these rows too, with no refit.

        A known row is solved anew from the given values alone, since the model holds
        none. It is an error if they lack a cell that the row had, unless ``replace``
        is True. New ids in a DataFrame of ``row_features`` are added even if they have
        no entry.
        """
        old, table = self._state, self._new_rows(new_rows)
        if isinstance(row_features, pd.DataFrame | pd.Series):
            listed = as_feature_table("row_features", row_features).index
            ids, known = table.entries.row_ids, old.rows.axis.ids
            if len(others := listed[~listed.isin(ids) & ~listed.isin(known)]):
                ids = as_ids("ids", ids.append(others) if len(ids) else others)
                table = table._replace(entries=table.entries._replace(row_ids=ids))
        new = old.solved(table, row_features).state
        return Model(self.report, old.with_rows(new, replace))

    def top_k(
        self, row_ids: Any, k: int = 10, *, min_count: int = 1, by: str | None = None
    ) -> pd.DataFrame:
        """List each row's k best unseen columns, best first.

        With ``by="estimate"`` they have the highest estimates. With ``by="choice"``
        they are those that the row would most likely both pick and like, which makes
        far better recommendations; its first use learns that from the pattern. The
        default is "choice" for entries, sparse matrices and tables of ratings, and
        "estimate" for other tables.

        The result has the columns ``row``, ``place`` (from 1), ``column`` and
        ``prediction``, and by choice also ``score``. Only columns with ``min_count``
        observations are offered.
        """
        state, ids = self._state, as_ids("row_ids", row_ids)
        by = state.default_order if by is None else by
        if by not in ("estimate", "choice"):
            raise ValueError(f'by must be "estimate" or "choice", but is {by!r}.')
        choice = (state.choice.get(), state.liking) if by == "choice" else None
        return top.top_k(
            state.fitted, state.rows, state.observed, ids, k, min_count, choice
        )

    def save(self, path: str | os.PathLike[str], *, rows: bool | None = None) -> None:
        """Write one versioned file, atomically. `load` reads it.

        If ``top_k`` ranks by choice by default, that order is learnt now, and saved.

        Args:
            path: The file.
            rows: Whether to keep the rows' ids, factors and features, from which their
                values can be worked out. They serve only to answer for those rows by
                id, as ``predict`` and ``top_k`` do. By default a model of entries keeps
                them, and a model of a table does not.
        """
        report, state = self.report, self._state
        if state.default_order == "choice":
            state.choice.get()
        if state.is_table if rows is None else not rows:
            signal = report._signal.get()
            signal = signal if isinstance(signal, str) else signal.without_rows()
            report = dataclasses.replace(
                report, empty_rows=(), thin_rows=(), _signal=LazySignal(signal)
            )
            state = state.without_rows()
        storage.write(Path(path), report, state)

    def _signal(self, subject: str, remedy: str) -> Signal:
        if isinstance(signal := self.report._signal.get(), str):
            raise ValueError(
                f"{subject} need the noise level, which is undefined: {signal}. "
                f"{remedy}."
            )
        return signal

    def _with_text_ids(self) -> "Model":
        """Return the model with its ids spelled as those from a file are."""
        fitted, rows = self._state[:2]
        rows = rows._replace(axis=rows.axis._replace(ids=rows.axis.ids.map(text_id)))
        state = self._state._replace(fitted=fitted.with_ids(text_id), rows=rows)
        return Model(self.report, state)

    def _pairs(
        self, row_ids: Any, col_ids: Any
    ) -> tuple[State, np.ndarray, np.ndarray]:
        ids = as_ids("The row ids", row_ids), as_ids("The column ids", col_ids)
        return self._state.at_pairs(*ids)

    def _new_rows(self, source: Any, is_bare: bool = False) -> Table:
        """Read rows whose columns have the roles that they had in the fit."""
        fitted, report = self._state.fitted, self.report
        others = (x for x in report.text_columns if x not in fitted.cols.ids)
        roles = {
            x: CATEGORY if x in fitted.categories.labels else LABEL for x in others
        }
        codes = self._state.missing_values
        hints = Hints(roles, missing_values=codes, is_bare=is_bare)
        table = read_new_rows(source, hints, fitted.cols.ids)
        if table.source is None and fitted.orders_rows:
            return table._replace(entries=in_order(table.entries, 0))
        return table

    def _solved(self, source: Any, row_features: Any, is_bare: bool = False) -> Solved:
        table = self._new_rows(source, is_bare)
        require_dense(table.entries.shape)
        return self._state.solved(table, row_features)


def load(path: str | os.PathLike[str]) -> Model:
    """Read what `Model.save` wrote. No code in the file is run.

    Example:
        >>> import tempfile
        >>> model = jaxmc.fit(jnp.outer(jnp.arange(1, 13), jnp.arange(1, 9)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/model.jaxmc")
        ...     jaxmc.load(f"{folder}/model.jaxmc").report == model.report
        True
    """
    return Model(*storage.read(Path(path)))
