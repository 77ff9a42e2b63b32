"""Users' containers as DataFrames, and results back in the container that came in."""

import json
import sys
from typing import Any

import numpy as np
import pandas as pd


def as_frame(source: Any) -> tuple[pd.DataFrame, bool]:
    """Return a dense table as a DataFrame, and whether it came with labels."""
    if isinstance(source, pd.DataFrame):
        return source, True
    if _is_xarray(source):
        check_axes(source.shape)
        return source.to_pandas(), True
    if (frame := _as_narwhals(source)) is not None:
        return pd.DataFrame({x.name: _as_pandas(x) for x in frame.iter_columns()}), True
    array = np.asanyarray(source)
    check_axes(array.shape)
    is_bfloat = array.dtype.name == "bfloat16"
    return pd.DataFrame(array.astype(float) if is_bfloat else array), False


def check_axes(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"A table must have two axes, but has shape {shape}.")


def like(source: Any, result: pd.DataFrame, changed: list[int]) -> Any:
    """Return a result in the source's container. Only ``changed`` columns differ."""
    if isinstance(source, pd.DataFrame):
        result.index, result.columns = source.index, source.columns
        result.attrs = source.attrs
        return result
    if _is_batch(source):
        table = like(_as_arrow_table(source), result, changed)
        return table.combine_chunks().to_batches()[0]
    if (frame := _as_narwhals(source)) is not None:
        new = (_column_like(frame[:, k], result.iloc[:, k]) for k in changed)
        filled = frame.with_columns(*new) if changed else frame
        retyped = [k for k, x in frame.schema.items() if filled.schema[k] != x]
        return _without_stale_types(filled.to_native(), retyped)
    is_numeric = all(x.kind in "fiu" for x in result.dtypes)
    return array_like(
        source, result.to_numpy(None if is_numeric else object, copy=True)
    )


def array_like(source: Any, array: np.ndarray) -> Any:
    """Return an array of the source's kind and, if both hold floats, of its dtype."""
    dtype, is_numeric = np.asanyarray(source).dtype, array.dtype.kind != "O"
    if is_numeric and (dtype.kind == "f" or dtype.name == "bfloat16"):
        array = array.astype(dtype, copy=False)
    if _is_xarray(source):
        return source.copy(data=array)
    # Whoever has a JAX array has imported JAX. The others need not wait for it.
    if is_numeric and (jax := sys.modules.get("jax")) and isinstance(source, jax.Array):
        return jax.device_put(array)
    if is_numeric and np.ma.isMaskedArray(source):
        return np.ma.array(array, mask=pd.isna(array))
    return array


def _without_stale_types(table: Any, names: list[str]) -> Any:
    """Drop pandas's notes in an Arrow table on the columns that changed their type."""
    if not (noted := names and getattr(table.schema, "pandas_metadata", None)):
        return table
    noted["columns"] = [x for x in noted["columns"] if x["field_name"] not in names]
    metadata = table.schema.metadata | {b"pandas": json.dumps(noted)}
    return table.replace_schema_metadata(metadata)


def _is_xarray(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("xarray"), "DataArray", ()))


def _is_batch(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("pyarrow"), "RecordBatch", ()))


def _as_arrow_table(batch: object) -> object:
    return sys.modules["pyarrow"].Table.from_batches([batch])


def _as_narwhals(source: object) -> Any:
    """Return a frame of polars, Arrow or the like in narwhals; None for all else."""
    if not hasattr(type(source), "schema"):
        return None
    import narwhals  # here, since most users have pandas or NumPy

    source = _as_arrow_table(source) if _is_batch(source) else source
    frame = narwhals.from_native(source, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise TypeError("The table is lazy. Collect it first, and pass the result.")
    return frame if isinstance(frame, narwhals.DataFrame) else None


def _as_pandas(column: Any) -> Any:
    """Convert a narwhals series. Integers keep their digits, even around holes."""
    if column.dtype.is_float() or (
        column.dtype.is_integer() and not column.null_count()
    ):
        return column.to_numpy()
    if column.dtype.is_integer():
        is_signed = column.dtype.is_signed_integer()
        return pd.array(column.to_list(), "Int64" if is_signed else "UInt64")
    return pd.Series(column.to_list(), dtype=object)


def _column_like(old: Any, new: pd.Series) -> Any:
    """Return a pandas column as a narwhals one, in the old type if that can hold it."""
    import narwhals

    cells = new.astype(object).where(new.notna(), None).tolist()
    backend = old.implementation
    if old.dtype.is_numeric() and pd.api.types.infer_dtype(new) == "string":
        return narwhals.new_series(old.name, cells, backend=backend)  # statuses
    if new.dtype.kind == "f" and not old.dtype.is_float():
        return narwhals.new_series(old.name, cells, narwhals.Float64(), backend=backend)
    column = narwhals.new_series(old.name, cells, backend=backend)
    if column.dtype.is_numeric() == old.dtype.is_numeric() and (
        old.dtype.is_numeric() or set(cells) <= {None, *old.to_list()}
    ):
        return column if column.dtype == old.dtype else column.cast(old.dtype)
    return column
