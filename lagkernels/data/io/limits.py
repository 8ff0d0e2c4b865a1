"""Size limits of the input. Each `validate_*` function raises ValueError above its limit."""

from typing import Any

MAX_CELLS = 500_000_000
INDEX_DTYPE: Any = "int32"  # Holds the index of any row or cell within `MAX_CELLS`.
MAX_SERIES = 500_000
MAX_PARQUET_BYTES = 4 * 10**9
# A column costs far more than an id, and a cell of text or of a workbook far more than a number.
MAX_COLUMNS = 100_000
MAX_TEXT_CELLS = 200_000_000
MAX_WORKBOOK_CELLS = 50_000_000
MAX_FILE_BYTES = 2 * 10**9
MAX_WORKBOOK_BYTES = 500_000_000
MAX_LINE_LENGTH = 100 * MAX_COLUMNS


def validate_cell_count(
    row_count: int, column_count: int, prefix: str = "it has", limit: int | None = None
) -> None:
    """Check the product against `limit`, by default `MAX_CELLS`. `prefix` starts the message."""
    if row_count * column_count > (limit := limit or MAX_CELLS):
        raise ValueError(
            f"{prefix} {row_count:,} rows of {column_count:,} columns, above the limit of "
            f"{limit:,} cells; keep the newest rows, or fewer series"
        )


def validate_column_count(column_count: int) -> None:
    """Check `column_count`, which excludes the time column, against `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"it has {column_count:,} series, above the limit of {MAX_COLUMNS:,} columns; use the "
            "long layout, or split them among several files"
        )


def validate_series_count(series_count: int) -> None:
    """Check `series_count` against `MAX_SERIES`."""
    if series_count > MAX_SERIES:
        raise ValueError(
            f"it has {series_count:,} series, above the limit of {MAX_SERIES:,}; split them among "
            "several files"
        )


def validate_byte_count(byte_count: int, limit: int | None = None) -> None:
    """Check the decompressed `byte_count` against `limit`, by default `MAX_FILE_BYTES`."""
    if byte_count > (limit := limit or MAX_FILE_BYTES):
        raise ValueError(
            f"its uncompressed size is at least {byte_count:,} bytes, above the limit of "
            f"{limit:,}; keep the newest rows, or fewer columns"
        )
