"""A fitted model that answers by id."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._components.principal import Components, labelled
from jaxmc._methods.axes import joined, text_id
from jaxmc._methods.gaussian.model import SolvedRows
from jaxmc._model import storage
from jaxmc._model.filling import filled_table, solve_table, status_table
from jaxmc._model.report import Report
from jaxmc._model.state import State
from jaxmc._ranking import top as ranking
from jaxmc._tables.entries import as_ids
from jaxmc._tables.features import as_feature_table
from jaxmc._tables.table import (
    Table,
    as_new_rows,
    numbers_like,
    require_dense,
)
from jaxmc._tables.times import in_order


class Factors(NamedTuple):
    """A model's parts, by id. Before clipping, the estimate of cell (i, j) is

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
    Features and an order determine empty lines too, and connect all blocks.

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
    _choice: ranking.LazyChoice = dataclasses.field(default_factory=ranking.LazyChoice)

    def __repr__(self) -> str:
        return f"jaxmc.Model\n{self.report}"

    @property
    def factors(self) -> Factors:
        """The `Factors`, as pandas objects."""
        rows, cols, scaling = self._state.rows, self._state.cols, self._state.scaling
        return Factors(
            pd.DataFrame(rows.factors[:-1], rows.ids, copy=True),
            pd.DataFrame((cols.factors * scaling.scale[:, None])[:-1], cols.ids),
            pd.Series(rows.offsets[:-1], rows.ids, copy=True),
            pd.Series((scaling.centre + scaling.scale * cols.offsets)[:-1], cols.ids),
            pd.Series(scaling.scale[:-1], cols.ids, copy=True),
        )

    def components(self) -> Components:
        """The `Components` that stand above the noise, for the rows of the fit.

        They describe the data, whatever the method. For the parts that `predict` uses,
        see ``factors``. It is an error if the report's ``noise`` is undefined.
        """
        if isinstance(signal := self.report._signal.get(), str):
            raise ValueError(
                f"The components need the noise level, which is undefined: {signal}. "
                "Model.factors has the parts of the fit."
            )
        return labelled(signal, self._state.cols.ids, self._state.scaling)

    def predict(self, row_ids: Any, col_ids: Any, *, min_count: int = 0) -> np.ndarray:
        """The estimate for each pair, also where it was observed."""
        return self._state.estimate(*self._pairs(row_ids, col_ids), min_count)

    def predict_interval(
        self, row_ids: Any, col_ids: Any, level: float = 0.9, *, min_count: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """``low, high``, which hold a share ``level`` of cells like those held out."""
        return self._state.interval(*self._pairs(row_ids, col_ids), level, min_count)

    def predict_status(
        self, row_ids: Any, col_ids: Any, *, min_count: int = 0
    ) -> np.ndarray:
        """For each pair, "observed", "filled" or "undetermined"."""
        return self._state.status(*self._pairs(row_ids, col_ids), min_count)

    def transform(
        self, new_rows: Any, *, min_count: int = 0, row_features: Any = None
    ) -> Any:
        """The rows with their holes filled, from the stored factors and with no refit.

        Entries give a DataFrame, and a sparse matrix an array.
        """
        table, state, cells = self._whole(new_rows, row_features)
        return filled_table(table, state, state.estimate(*cells, min_count), min_count)

    def transform_interval(
        self,
        new_rows: Any,
        level: float = 0.9,
        *,
        min_count: int = 0,
        row_features: Any = None,
    ) -> tuple[Any, Any]:
        """`predict_interval` as two tables. Observed cells stay as they are."""
        table, state, cells = self._whole(new_rows, row_features)
        low, high = state.interval(*cells, level, min_count)
        return numbers_like(table, low), numbers_like(table, high)

    def transform_status(
        self, new_rows: Any, *, min_count: int = 0, row_features: Any = None
    ) -> Any:
        """`predict_status` as a table."""
        table, state, cells = self._whole(new_rows, row_features)
        return status_table(table, state, state.status(*cells, min_count), min_count)

    def with_rows(self, new_rows: Any, *, row_features: Any = None) -> "Model":
        """A model with these rows too, in place of any namesakes, with no refit.

        New ids in a DataFrame of ``row_features`` are added even if they have no entry.
        """
        old, width = self._state, len(self._state.cols.ids)
        table = self._new_rows(new_rows)
        if isinstance(row_features, pd.DataFrame | pd.Series):
            listed, ids = (
                as_feature_table("row_features", row_features).index,
                table.entries.row_ids,
            )
            if len(others := listed[~listed.isin(ids) & ~listed.isin(old.rows.ids)]):
                ids = as_ids("ids", ids.append(others) if len(ids) else others)
                table = table._replace(entries=table.entries._replace(row_ids=ids))
        new, _ = solve_table(self._state, table, row_features)
        is_kept = ~old.rows.ids.isin(new.rows.ids)
        i, j = np.divmod(old.observed, width)
        renumbered = old.keys(np.cumsum(is_kept)[i] - 1, j)[is_kept[i]]
        observed = np.concatenate([renumbered, new.observed + is_kept.sum() * width])
        rows = joined(old.rows, np.flatnonzero(is_kept), new.rows)
        weights = old.cell_weights
        if weights is not None:
            weights = np.concatenate([weights[is_kept[i]], np.ones(len(new.observed))])
        state = old._replace(rows=rows, observed=observed, cell_weights=weights)
        if old.solved is not None and new.solved is not None:
            spreads = np.vstack([old.solved.spreads[:-1][is_kept], new.solved.spreads])
            state = state._replace(solved=SolvedRows(spreads))
        return Model(self.report, state, self._choice.of(old))

    def top_k(
        self, row_ids: Any, k: int = 10, *, min_count: int = 1, by: str = "estimate"
    ) -> pd.DataFrame:
        """Each row's k best unseen columns, best first.

        With ``by="estimate"`` they have the highest estimates. With ``by="choice"``
        they are those that the row would most likely both pick and like, which makes
        far better recommendations; its first use learns that from the pattern.

        The result has the columns ``row``, ``place`` (from 1), ``column`` and
        ``prediction``, and by choice also ``score``. Only columns with ``min_count``
        observations are offered.
        """
        if by not in ("estimate", "choice"):
            raise ValueError(f'by must be "estimate" or "choice", but is {by!r}.')
        choice = self._choice.of(self._state).fitted if by == "choice" else None
        return ranking.top_k(self._state, row_ids, k, min_count, choice)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one versioned file, atomically. `load` reads it."""
        storage.write(Path(path), self.report, self._state)

    def _with_text_ids(self) -> "Model":
        """For ids that come from a file."""
        rows, cols = (x._replace(ids=x.ids.map(text_id)) for x in self._state[:2])
        prior = self._state.prior
        if (table := prior.table) is not None:
            prior = prior._replace(table=table._replace(ids=table.ids.map(text_id)))
        return Model(
            self.report, self._state._replace(rows=rows, cols=cols, prior=prior)
        )

    def _pairs(self, row_ids: Any, col_ids: Any) -> tuple[np.ndarray, np.ndarray]:
        i = self._state.rows.positions("row", row_ids)
        j = self._state.cols.positions("column", col_ids)
        if len(i) != len(j) and 1 not in (len(i), len(j)):
            raise ValueError(f"There are {len(i)} row ids, but {len(j)} column ids.")
        i, j = np.broadcast_arrays(i, j)
        return i, j

    def _new_rows(self, source: Any) -> Table:
        table = as_new_rows(source, self._state.cols.ids, self.report.text_columns)
        if table.source is None and self._state.prior.order is not None:
            return table._replace(entries=in_order(table.entries, 0))
        return table

    def _whole(
        self, new_rows: Any, row_features: Any
    ) -> tuple[Table, State, tuple[Any, Any]]:
        table = self._new_rows(new_rows)
        require_dense(table.entries.shape)
        state, j = solve_table(self._state, table, row_features)
        return table, state, (np.arange(len(state.rows.ids))[:, None], j)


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
