"""The reader of Parquet files and directories. Sizes are checked before the data is decoded."""

from pathlib import Path
from typing import Any

import pyarrow  # type: ignore[import-untyped, unused-ignore]
from pyarrow import compute, parquet  # type: ignore[import-untyped, unused-ignore]

from lagkernels.data.io import limits
from lagkernels.data.io.frame_reader import read_frame
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable

_BATCH_ROW_COUNT = 1024


def read_parquet(path: Path, options: ReadOptions) -> RawTable:
    """Return the columns of a file or directory. Partitions such as `shop=a/` become columns.

    Raises:
        ValueError: If a file is damaged, the files have different columns, or the data is empty
            or above a size limit.
    """
    try:
        dataset = parquet.ParquetDataset(path)
        if not dataset.files:
            raise ValueError("it is a directory with no Parquet files")
        plain_names = _validate_files(dataset.files)
        # Ids that repeat on every row are far smaller as dictionaries.
        text_names = [n for n in _find_text_columns(dataset.schema) if n not in plain_names]
        table = parquet.ParquetDataset(path, read_dictionary=text_names).read()
        # Arrow's own pool keeps freed memory, which NumPy and torch cannot reuse.
        pyarrow.default_memory_pool().release_unused()
        frame = table.to_pandas(
            pyarrow.system_memory_pool(),
            date_as_object=False,
            split_blocks=True,
            self_destruct=True,
        )
        del table
        pyarrow.default_memory_pool().release_unused()
        empty_table = pyarrow.Table.from_batches([], dataset.schema).select(text_names)
        source_dtypes = empty_table.to_pandas().dtypes.to_dict()
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # An operating system error, not a decoding error.
            raise
        expected = "a directory of Parquet files" if path.is_dir() else "a valid Parquet file"
        raise ValueError(f"it is not {expected} ({error})") from error
    return read_frame(frame, options)._replace(source_dtypes=source_dtypes)


def _find_text_columns(schema: Any) -> list[str]:
    """Return the string columns outside the index."""
    index_names = (schema.pandas_metadata or {}).get("index_columns", [])
    text_types = pyarrow.string(), pyarrow.large_string()
    return [f.name for f in schema if f.type in text_types and f.name not in index_names]


def _validate_files(paths: list[str]) -> set[str]:
    """Check the sizes, and return the text columns that are not dictionary-encoded throughout."""
    plain_names = set()
    row_count = byte_count = 0
    first_names = None
    for path in paths:
        metadata = parquet.read_metadata(path)
        limits.validate_column_count(metadata.num_columns - 1)  # One may be the time column.
        # Arrow would drop the columns that the first file lacks.
        names = set(metadata.schema.names)
        if names != (first_names := first_names or names):
            raise ValueError(f"{path} has different columns from {paths[0]}")
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        columns = [[group.column(i) for group in groups] for i in range(metadata.num_columns)]
        # In a column of lists, each element is a value.
        row_count += max((sum(c.num_values for c in chunks) for chunks in columns), default=0)
        limits.validate_cell_count(row_count, len(columns), "it has at least")
        for column, chunks in zip(metadata.schema, columns, strict=True):
            stored_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
            limits.validate_byte_count(byte_count + stored_bytes, limits.MAX_PARQUET_BYTES)
            if column.physical_type == "BYTE_ARRAY":
                byte_count = _add_text_bytes(byte_count, path, metadata, column.path, chunks)
                if not _is_dictionary_encoded(chunks):
                    plain_names.add(column.path)
            else:
                fixed_width_bytes = (column.length or 0) * sum(chunk.num_values for chunk in chunks)
                byte_count += max(stored_bytes, fixed_width_bytes)
        limits.validate_byte_count(byte_count, limits.MAX_PARQUET_BYTES)
    return plain_names


def _is_dictionary_encoded(chunks: list[Any]) -> bool:
    return all(
        chunk.has_dictionary_page and not any("DELTA" in encoding for encoding in chunk.encodings)
        for chunk in chunks
    )


def _add_text_bytes(byte_count: int, path: str, metadata: Any, name: str, chunks: list[Any]) -> int:
    """Add the decoded size of column `name`. The metadata counts a repeated string only once."""
    is_dictionary = _is_dictionary_encoded(chunks)
    dictionary_names = [name] if is_dictionary else None
    with parquet.ParquetFile(path, metadata=metadata, read_dictionary=dictionary_names) as file:
        # By row group, since Arrow 17 cannot join the dictionaries of a nested column.
        for index in range(metadata.num_row_groups):
            batch_size = max(metadata.num_rows, 1) if is_dictionary else _BATCH_ROW_COUNT
            for batch in file.iter_batches(batch_size, [index], [name]):
                byte_count += _count_bytes(batch.column(0))
                limits.validate_byte_count(byte_count, limits.MAX_PARQUET_BYTES)
    return byte_count


def _count_bytes(array: Any) -> int:
    """Return the size of an Arrow array with its dictionaries expanded."""
    if pyarrow.types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(lengths.sum().as_py() or 0)
    if pyarrow.types.is_struct(array.type):
        return sum(map(_count_bytes, array.flatten()))
    return _count_bytes(array.values) if pyarrow.types.is_nested(array.type) else int(array.nbytes)
