"""Readers of pandas objects, dicts of columns, arrays and tensors."""

from typing import Any

import numpy as np
import pandas as pd

from lagkernels.data.io import limits
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable, deduplicate_names


def read_frame(source: pd.DataFrame | pd.Series | dict[Any, Any], options: ReadOptions) -> RawTable:
    """Return the index levels and the columns of `source`, without copying them.

    Raises:
        ValueError: If `source` is empty or above a size limit.
    """
    if isinstance(source, pd.Series):
        source = source.to_frame()
    frame = pd.DataFrame(source) if isinstance(source, dict) else source
    if frame.empty:
        raise ValueError("it is empty")
    limits.validate_cell_count(*frame.shape)
    has_time_column = not all(dtype.kind == "f" for dtype in frame.dtypes)
    limits.validate_column_count(frame.shape[1] - has_time_column)
    index = frame.index
    is_row_number = index.name is None and index.dtype.kind in "iu"
    levels = [] if is_row_number else [index.get_level_values(i) for i in range(index.nlevels)]
    # `set_index(drop=False)` leaves a level that duplicates a column.
    levels = [level for level in levels if level.name is None or level.name not in frame.columns]
    labels = [level.name for level in levels] + list(frame.columns)
    names = deduplicate_names("index" if label is None else str(label).strip() for label in labels)
    row_index = (index if is_row_number else pd.RangeIndex(len(frame))).rename("row")
    columns = [level.array for level in levels] + [column.array for _, column in frame.items()]
    cells = pd.DataFrame(dict(zip(names, columns, strict=True)), row_index, copy=False)
    output_labels = {
        name: name if label is not None and name != str(label).strip() else label
        for name, label in zip(names, labels, strict=True)
    }
    return RawTable(cells, output_labels, tuple(names[: len(levels)]))


def read_array(source: Any, options: ReadOptions) -> RawTable:
    """Return the columns of an array, tensor or list [rows] or [rows, series].

    Raises:
        ValueError: If `source` has another shape, is not numeric, or is rejected by `read_frame`.
    """
    values = source.detach().cpu().double().numpy() if hasattr(source, "detach") else source
    values = np.asanyarray(values)
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiubO":
        raise ValueError(
            f"it is a {type(source).__name__} of {values.dtype} with shape {list(values.shape)}; "
            "expected a path, a pandas frame, or numbers [rows] or [rows, series]"
        )
    return read_frame(pd.DataFrame(values.astype(np.float64, copy=False), copy=False), options)
