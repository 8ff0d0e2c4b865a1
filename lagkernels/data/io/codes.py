"""Integer codes for the cells of key columns, so that each distinct cell is processed once."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lagkernels.data.io.cell_patterns import strip_cells
from lagkernels.utils.array_types import IntArray


def factorize_values(values: IntArray) -> IntArray:
    """Return codes from 0 in order of appearance, in the narrowest signed dtype."""
    codes, distinct_values = pd.factorize(values)
    return _narrow_codes(codes, len(distinct_values))


def factorize_cells(column: pd.Series) -> tuple[IntArray, list[str]]:
    """Return codes [rows] of `strip_cells(column)` as `factorize_values` does, and their texts."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, categories = column.cat.codes.to_numpy(), column.cat.categories
    else:  # Other cells may be unhashable, or equal although their texts differ.
        codes, categories = pd.factorize(
            column if column.dtype.kind in "iu" else strip_cells(column)
        )
    # The code of a missing cell is -1, which indexes the last text.
    texts = np.append(strip_cells(pd.Series(categories)).to_numpy(object), "")
    used_codes, new_codes = pd.unique(codes), np.zeros(len(texts), np.int64)
    new_codes[used_codes], distinct_texts = pd.factorize(texts[used_codes])
    return _narrow_codes(new_codes, len(distinct_texts))[codes], list(distinct_texts)


def combine_codes(columns: Sequence[IntArray]) -> IntArray:
    """Return a new array [rows] whose elements are equal where the codes of all `columns` are."""
    combined = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        if combined.max() > len(combined):  # Keeps the product within int64.
            combined = pd.factorize(combined)[0]
        combined *= int(codes.max()) + 1
        combined += codes
    return combined


def _narrow_codes(codes: IntArray, code_count: int) -> IntArray:
    return codes.astype(np.min_scalar_type(-code_count - 1))
