"""A fitted model that answers by id."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc._host import memory
from jaxmc._model import storage
from jaxmc._model.entries import as_ids
from jaxmc._model.new_rows import solve_rows
from jaxmc._model.report import Report
from jaxmc._model.sides import joined, text_id
from jaxmc._model.state import State
from jaxmc._model.tables import (
    Table,
    as_new_rows,
    filled_like,
    laid_out_like,
    require_dense,
)
from jaxmc._numerics.checks import static_count

# Cells that `top_k` scores at once: memory, for fewer Python calls.
_CHUNK = 2**21


class Factors(NamedTuple):
    """A model's parts, by id. Before clipping, the estimate of cell (i, j) is

    ``rows.loc[i] @ columns.loc[j] + column_offsets[j] + scales[j] * row_offsets[i]``.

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
    ``(row_ids, col_ids, values)``.

    A cell is *undetermined* if its row or column is unknown, is empty or has fewer
    than ``min_count`` observations, or if the two lie in disconnected blocks. With
    ``min_count=0`` it is filled from means and offsets, with a warning; else it is NaN.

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
        rows, cols, scaling = self._state.rows, self._state.cols, self._state.scaling
        return Factors(
            pd.DataFrame(rows.factors[:-1], rows.ids, copy=True),
            pd.DataFrame((cols.factors * scaling.scale[:, None])[:-1], cols.ids),
            pd.Series(rows.offsets[:-1], rows.ids, copy=True),
            pd.Series((scaling.centre + scaling.scale * cols.offsets)[:-1], cols.ids),
            pd.Series(scaling.scale[:-1], cols.ids, copy=True),
        )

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

    def transform(self, new_rows: Any, *, min_count: int = 0) -> Any:
        """The rows with their holes filled, from the stored factors and with no refit.

        Entries give a DataFrame, and a sparse matrix an array.
        """
        table, state, cells = self._whole(new_rows)
        return filled_like(table, state.estimate(*cells, min_count))

    def transform_interval(
        self, new_rows: Any, level: float = 0.9, *, min_count: int = 0
    ) -> tuple[Any, Any]:
        """`predict_interval` as two tables. Observed cells stay as they are."""
        table, state, cells = self._whole(new_rows)
        low, high = state.interval(*cells, level, min_count)
        return filled_like(table, low), filled_like(table, high)

    def transform_status(self, new_rows: Any, *, min_count: int = 0) -> Any:
        """`predict_status` as a table."""
        table, state, cells = self._whole(new_rows)
        status = state.status(*cells, min_count)
        status[table.entries.rows, table.entries.cols] = "observed"
        return laid_out_like(table, status)

    def with_rows(self, new_rows: Any) -> "Model":
        """A model with these rows too, in place of any namesakes, with no refit."""
        old, width = self._state, len(self._state.cols.ids)
        new, _ = self._solved(as_new_rows(new_rows, old.cols.ids))
        is_kept = ~old.rows.ids.isin(new.rows.ids)
        i, j = np.divmod(old.observed, width)
        renumbered = old.keys(np.cumsum(is_kept)[i] - 1, j)[is_kept[i]]
        observed = np.concatenate([renumbered, new.observed + is_kept.sum() * width])
        rows = joined(old.rows, np.flatnonzero(is_kept), new.rows)
        return Model(self.report, old._replace(rows=rows, observed=observed))

    def top_k(self, row_ids: Any, k: int = 10, *, min_count: int = 1) -> pd.DataFrame:
        """Each row's k unseen columns with the highest estimates, best first.

        The result has the columns ``row``, ``place`` (from 1), ``column`` and
        ``prediction``. Only columns with ``min_count`` observations are offered.
        """
        state, wanted = self._state, as_ids("row_ids", row_ids)
        rows = state.rows.positions("row", wanted)
        j = np.flatnonzero(state.cols.counts[:-1] >= min_count)
        k = min(static_count("k", k), len(j))
        memory.require(64 * len(rows) * k, "That list", "Ask for fewer rows at a time.")
        best, scores = np.zeros((len(rows), k), int), np.zeros((len(rows), k))
        for part in np.array_split(
            np.arange(len(rows)), len(rows) * len(j) // _CHUNK + 1
        ):
            i = rows[part, None]
            costs = np.where(state.is_observed(i, j), np.inf, -state.unclipped(i, j))
            top = np.argpartition(costs, k - 1, axis=1)[:, :k]
            top = np.take_along_axis(
                top, np.take_along_axis(costs, top, 1).argsort(), 1
            )
            best[part], scores[part] = j[top], -np.take_along_axis(costs, top, 1)
        which, place = np.nonzero(is_unobserved := scores > -np.inf)
        columns = {"row": wanted[which], "place": place + 1}
        columns["column"] = state.cols.ids[best[is_unobserved]]
        columns["prediction"] = state.scaling.clip(scores, best)[is_unobserved]
        return pd.DataFrame(columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one versioned file, atomically. `load` reads it."""
        storage.write(Path(path), self.report, self._state)

    def _with_text_ids(self) -> "Model":
        """For ids that come from a file."""
        rows, cols = (x._replace(ids=x.ids.map(text_id)) for x in self._state[:2])
        return Model(self.report, self._state._replace(rows=rows, cols=cols))

    def _pairs(self, row_ids: Any, col_ids: Any) -> tuple[np.ndarray, np.ndarray]:
        i = self._state.rows.positions("row", row_ids)
        j = self._state.cols.positions("column", col_ids)
        if len(i) != len(j) and 1 not in (len(i), len(j)):
            raise ValueError(f"There are {len(i)} row ids, but {len(j)} column ids.")
        i, j = np.broadcast_arrays(i, j)
        return i, j

    def _whole(self, new_rows: Any) -> tuple[Table, State, tuple[Any, Any]]:
        table = as_new_rows(new_rows, self._state.cols.ids)
        require_dense(table.entries.shape)
        state, j = self._solved(table)
        return table, state, (np.arange(len(state.rows.ids))[:, None], j)

    def _solved(self, table: Table) -> tuple[State, np.ndarray]:
        """The state with the table's rows for its own, and where its columns are."""
        state, entries = self._state, table.entries
        j = _column_positions(table, state)
        entries = entries._replace(cols=j[entries.cols]).subset(j[entries.cols] >= 0)
        rows = solve_rows(entries, state.cols, state.scaling, state.penalty)
        observed = np.sort(state.keys(entries.rows, entries.cols))
        return state._replace(rows=rows, observed=observed), j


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


def _column_positions(table: Table, state: State) -> np.ndarray:
    """By label; for a table without labels, by position."""
    ids, known = table.entries.col_ids, state.cols.ids
    if lost := [x for x in table.text_columns if x in known]:
        raise ValueError(
            f"Column {lost[0]!r} was numeric in the fit, but is not now. Convert it "
            "with pandas.to_numeric."
        )
    if table.source is None or isinstance(table.source, pd.DataFrame):
        if ids.equals(known):
            return np.arange(len(ids))
        if not ids.isin(known).any():
            raise ValueError(
                f"None of the columns, such as {ids[0]!r}, is among the model's, such "
                f"as {known[0]!r}. Rename them, or pass an array."
            )
        return state.cols.positions("column", ids)
    if len(ids) != len(known):
        raise ValueError(
            f"The new rows have {len(ids)} columns, but the model has {len(known)}."
        )
    return np.arange(len(ids))
