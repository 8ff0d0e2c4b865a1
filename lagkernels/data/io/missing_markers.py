"""Detection of numbers such as -999 that conventionally stand for a missing value."""

import logging

import numpy as np

from lagkernels.data.io.column_roles import ParsedColumns
from lagkernels.data.io.options import ReadOptions
from lagkernels.utils.array_types import IntArray
from lagkernels.utils.formatting import format_names

_log = logging.getLogger(__name__)

_MARKERS = np.array([-999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999])
_MARKERS_IN_ANY_PRECISION = np.r_[_MARKERS, _MARKERS.astype(np.float32)]


def mask_missing_markers(
    columns: ParsedColumns, rows_by_id: list[IntArray], options: ReadOptions
) -> ParsedColumns:
    """Replace each marker that is below twice the minimum of the rest of its series by NaN.

    Args:
        columns: The parsed source.
        rows_by_id: The source row indices of each id.
        options: `missing="none"`, `as_is` and `legacy_defaults` keep all markers.

    Returns:
        `columns` with new values. Masked markers, and kept ones that are a minimum, are logged.
    """
    if "none" in map(str.lower, options.missing_markers):
        return columns
    is_enabled = not (options.as_is or options.legacy_defaults)
    masked_names: dict[float, list[str]] = {}
    unmasked_names: dict[float, list[str]] = {}
    masked_values = dict(columns.values)
    for name, values in columns.values.items():
        if np.nanmin(values, initial=0) > _MARKERS.max():
            continue
        is_marker = np.isin(values, _MARKERS_IN_ANY_PRECISION)
        is_masked, is_minimum = np.zeros((2, len(values)), bool)
        for rows in rows_by_id:
            if len(marker_rows := rows[is_marker[rows]]):
                other_minimum = np.nanmin(values[rows[~is_marker[rows]]], initial=0)
                is_masked[marker_rows] = is_enabled & (values[marker_rows] < 2 * other_minimum)
                is_minimum[marker_rows] = values[marker_rows] < other_minimum
        for names, mask in (masked_names, is_masked), (unmasked_names, is_minimum & ~is_masked):
            for marker in np.unique(values[mask]):
                names.setdefault(round(marker, 2), []).append(name)
        masked_values[name] = np.where(is_masked, np.nan, values)
    for marker, column_names in masked_names.items():
        _log.warning(
            "%g is far below the other values, so it is read as missing in %s; --missing none "
            "keeps it as a number",
            marker,
            format_names(column_names),
        )
    for marker, column_names in unmasked_names.items():
        _log.warning(
            "%g is read as a number in %s; if it marks missing values, name it with --missing",
            marker,
            format_names(column_names),
        )
    return columns._replace(values=masked_values)
