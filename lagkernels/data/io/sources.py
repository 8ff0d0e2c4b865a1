"""Selection of the reader for a file or an object.

A reader is a function `(source, options: ReadOptions) -> RawTable` that raises ValueError for
invalid input. A new one needs an entry in one of the two tables. Its module is imported on first
use, so it can import a slow or optional library at the top.
"""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from lagkernels.data.io import limits
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable

# Values are "module.function" in this package. The key None is the default.
READERS_BY_SUFFIX: dict[str | None, str] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet_reader.read_parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel_reader.read_workbook"),
    None: "csv_reader.read_csv",
}
TABLE_READER = "table_adapter.read_table"
# Keys are "package.Class", so that matching a type does not import its library.
READERS_BY_TYPE: dict[str | None, str] = {
    "pandas.DataFrame": "frame_reader.read_frame",
    "pandas.Series": "frame_reader.read_frame",
    "builtins.dict": "frame_reader.read_frame",
    **dict.fromkeys(("polars.DataFrame", "polars.Series", "polars.LazyFrame"), TABLE_READER),
    **dict.fromkeys(("pyarrow.Table", "pyarrow.RecordBatch"), TABLE_READER),
    None: "frame_reader.read_array",
}


def read_source(source: Any, options: ReadOptions) -> RawTable:
    """Read the cells of `source` with the reader for its suffix or type.

    Args:
        source: As for `read_series`.
        options: The read options.

    Returns:
        The named columns.

    Raises:
        ValueError: If the source is unsupported, invalid or above a size limit.
        OSError: If a file cannot be opened.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        reader_name = _select_file_reader(source)
    else:
        reader_name = select_object_reader(type(source))
    return import_reader(reader_name)(source, options)


def import_reader(reader_name: str) -> Callable[[Any, ReadOptions], RawTable]:
    """Return the function that a value of `READERS_BY_SUFFIX` or `READERS_BY_TYPE` names."""
    module_name, function_name = reader_name.split(".")
    module = import_module(f"{__package__}.{module_name}")
    reader: Callable[[Any, ReadOptions], RawTable] = getattr(module, function_name)
    return reader


def _select_file_reader(path: Path) -> str:
    if path.is_fifo() or path.is_char_device():
        raise ValueError("it is a stream, which can be read only once; save it to a file")
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    is_parquet = READERS_BY_SUFFIX.get(suffix) == READERS_BY_SUFFIX[".parquet"]
    limits.validate_byte_count(
        path.stat().st_size, limits.MAX_PARQUET_BYTES if is_parquet else None
    )
    if suffix in READERS_BY_SUFFIX:
        return READERS_BY_SUFFIX[suffix]
    if suffix in (".json", ".jsonl"):
        raise ValueError(f"{path.suffix} files are not supported; save it as CSV or Parquet")
    return READERS_BY_SUFFIX[None]


def select_object_reader(source_type: type) -> str:
    """Return the value of `READERS_BY_TYPE` for a type or its nearest base class."""
    keys = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in source_type.__mro__)
    return READERS_BY_TYPE[next((key for key in keys if key in READERS_BY_TYPE), None)]
