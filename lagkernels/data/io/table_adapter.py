"""Conversion of polars and Arrow tables to pandas frames, and of results back to their type.

narwhals is imported only when there is such a table, and it uses the table's own library.
"""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
import pyarrow  # type: ignore[import-untyped, unused-ignore]

from lagkernels.data.io import sources
from lagkernels.data.io.frame_reader import read_frame
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw


class TableType(NamedTuple):
    """The library of a table, "polars" or "pyarrow", and its Arrow schema."""

    library: Any
    schema: Any


def read_table(source: Any, options: ReadOptions) -> RawTable:
    """Return the columns of a polars frame or series, or of an Arrow table.

    Raises:
        ValueError: If `source` is lazy or a record batch, or is rejected by `read_frame`.
    """
    table = _wrap_table(source).to_arrow()
    return read_frame(table.to_pandas(date_as_object=False, split_blocks=True), options)


def get_table_type(source: Any) -> TableType | None:
    """Return the type of a polars or Arrow `source`, or None for any other source."""
    if sources.select_object_reader(type(source)) != sources.TABLE_READER:
        return None
    table = _wrap_table(source)
    return TableType(table.implementation.value, table.head(0).to_arrow().schema)


def convert_frame(
    frame: pd.DataFrame,
    table_type: TableType | None,
    source_names: Mapping[str, Hashable] | None = None,
) -> Any:
    """Convert a result to the type of the input.

    Args:
        frame: The result. NaN becomes null.
        table_type: From `get_table_type`. None returns `frame` itself.
        source_names: Maps columns to the input columns whose dtypes they take. None maps each to
            the one with its name.

    Returns:
        A table in which times and ids have the input's dtypes, if those can hold them.
    """
    if table_type is None:
        return frame
    import narwhals.stable.v2 as nw

    # An Arrow table that came from pandas is read with its index.
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None:
        frame = frame.reset_index()
    table = pyarrow.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    source_fields = {field.name: field for field in table_type.schema}
    for index, name in enumerate(table.column_names):
        field = source_fields.get(name if source_names is None else source_names.get(name))
        if field is not None and (column := _cast_column(table[index], field.type)) is not None:
            # The metadata of the field distinguishes a polars Enum from a Categorical.
            table = table.set_column(index, field.with_name(name), column)
    return nw.from_arrow(table, backend=table_type.library).to_native()


def _wrap_table(source: Any) -> "nw.DataFrame[Any]":
    import narwhals.stable.v2 as nw

    table = nw.from_native(source, allow_series=True, pass_through=True)
    if isinstance(table, nw.Series):
        return table.to_frame()
    if isinstance(table, nw.DataFrame):
        return table
    advice = "call collect()" if isinstance(table, nw.LazyFrame) else "call pyarrow.table()"
    raise ValueError(f"it is a {type(source).__name__}; {advice} on it first")


def _cast_column(column: Any, target_type: Any) -> Any:
    """`column` as `target_type`; None if that is another kind of type or would change a value."""
    kind = _get_type_kind(column.type)
    if kind is None or kind != _get_type_kind(target_type):
        return None
    try:
        converted = column.cast(target_type)
    except pyarrow.ArrowInvalid:  # Such as a step number above the range of int8.
        return None
    # Arrow's checked cast to a date drops the time of day.
    return converted if kind != "time" or converted.cast(column.type) == column else None


def _get_type_kind(arrow_type: Any) -> str | None:
    types = pyarrow.types
    checks = {
        "time": (types.is_timestamp, types.is_date),
        "duration": (types.is_duration,),
        "integer": (types.is_integer,),
        "text": (types.is_string, types.is_large_string),
        "dictionary": (types.is_dictionary,),
    }
    return next((kind for kind in checks if any(check(arrow_type) for check in checks[kind])), None)
