"""The long layout: inference of the id columns, and grouping of rows by id."""

import logging
import re
import unicodedata

import numpy as np
import pandas as pd

from lagkernels.data.io import limits
from lagkernels.data.io.cell_patterns import raise_for_invalid_cells
from lagkernels.data.io.codes import combine_codes, factorize_cells, factorize_values
from lagkernels.data.time_index.encoding import TimeColumn
from lagkernels.data.time_index.frequency import Ticks
from lagkernels.utils.array_types import BoolArray, IntArray
from lagkernels.utils.formatting import format_names

_log = logging.getLogger(__name__)

ID_NAME = re.compile(r"(?i:(.*[_ ])?id)|.*[a-z]I[dD]")
_SERIES_NAME = re.compile(r"unique.?id|item.?id|(time.?)?series(.?id|.?name)?|ticker|symbol", re.I)
_ENTITY_NAME = re.compile(
    r"(store|shop|item|sku|product|dept|station|sensor|site|meter|device|zone|region)"
    r"(.?(id|no|nr|nbr|number|code))?",
    re.I,
)

_Group = tuple[str, IntArray]  # The label of an id, and its row indices.


def find_id_columns_by_name(cells: pd.DataFrame, names: list[str]) -> list[str]:
    """Return the first of `names` that is a conventional id column, such as `unique_id`, or []."""
    return [
        name
        for name in filter(_SERIES_NAME.fullmatch, names)
        if name.lower() == "unique_id" or _factorize_key(cells[name]) is not None
    ][:1]


def is_key_name(name: str) -> bool:
    """Return whether a column `name`, such as `sensor_id` or `store`, suggests an id."""
    return bool(ID_NAME.fullmatch(name) or _ENTITY_NAME.fullmatch(name))


def infer_id_columns(
    cells: pd.DataFrame,
    times: TimeColumn | None,
    id_names: list[str],
    candidates: list[str],
    *,
    is_summed: bool,
) -> list[str]:
    """Find the columns without which the rows would not form regular series.

    Args:
        cells: The columns of the source.
        times: The time of each row, if known.
        id_names: The columns that are known to be ids.
        candidates: The columns that may be ids.
        is_summed: Whether duplicate rows will be summed. If so, a sparse key, such as the customer
            of a sale, is not an id.

    Returns:
        `id_names` and the selected candidates.
    """
    keys = {n: codes for n in candidates if (codes := _factorize_key(cells[n])) is not None}
    if not keys or (times is None and id_names):
        return id_names
    if times is None:
        names = [name for name in keys if is_key_name(name) and _is_grouped(keys[name])][:1]
    else:
        known_keys = [
            factorize_values(times.ticks),
            *(factorize_cells(cells[n])[0] for n in id_names),
        ]
        names = _select_distinguishing_keys(known_keys, keys)
        if is_summed and names and not _is_dense(times.ticks, [keys[name] for name in names]):
            names = []
        if not names and not id_names:
            names = [
                name
                for name in keys
                if _separates_runs(times.ticks, keys[name], has_key_name=is_key_name(name))
            ][:1]
    if names:
        id_names = [name for name in cells.columns if name in id_names + names]
        _log.warning("each value of %s is read as a series", format_names(id_names))
    return id_names


def group_rows_by_id(
    ids: pd.DataFrame, times: TimeColumn | None, value_count: int
) -> tuple[list[str], list[IntArray]]:
    """Group the source rows by their ids.

    Args:
        ids: The id columns. With no columns, all rows form one group, labelled "".
        times: The time of each row, if known.
        value_count: The number of value columns.

    Returns:
        The label and the row indices of each id, in natural sort order of the labels.

    Raises:
        ValueError: If an id is empty, or the series count is above `limits.MAX_SERIES`.
    """
    if not ids.shape[1]:
        limits.validate_series_count(value_count)
        return [""], [np.arange(len(ids))]
    keys = [factorize_cells(column) for _, column in ids.items()]
    for (_, column), (codes, texts) in zip(ids.items(), keys, strict=True):
        if "" in texts:
            problem = "is empty, so the row belongs to no series"
            raise_for_invalid_cells(column, codes == texts.index(""), problem)
    id_codes = factorize_values(combine_codes([codes for codes, _ in keys]))
    row_counts = np.bincount(id_codes)
    limits.validate_series_count(len(row_counts) * value_count)
    variants_by_id: dict[tuple[str, ...], list[_Group]] = {}
    order = id_codes.argsort(kind="stable").astype(limits.INDEX_DTYPE)
    for rows in np.split(order, row_counts.cumsum()[:-1]):
        parts = [texts[codes[rows[0]]] for codes, texts in keys]
        normalized = tuple(unicodedata.normalize("NFKC", p).casefold().rstrip(".") for p in parts)
        variants_by_id.setdefault(normalized, []).append(("/".join(parts), rows))
    groups = [g for variants in variants_by_id.values() for g in _merge_variants(variants, times)]
    groups.sort(key=lambda g: (re.sub(r"\d+", lambda match: match[0].zfill(20), g[0]), g[0]))
    return [label for label, _ in groups], [rows for _, rows in groups]


def _factorize_key(column: pd.Series) -> IntArray | None:
    """Return an integer code per row, or None if the values are fractional or rarely recur."""
    if column.dtype.kind == "f" and (column % 1).any():
        return None
    codes, distinct_values = factorize_cells(column)
    return codes if 2 * len(distinct_values) <= len(column) else None


def _is_grouped(codes: IntArray) -> bool:
    """Return whether there are several codes, each in one long run of consecutive rows."""
    return bool(0 < np.count_nonzero(np.diff(codes)) == codes.max() < len(codes) / 8)


def _select_distinguishing_keys(known_keys: list[IntArray], keys: dict[str, IntArray]) -> list[str]:
    """Greedily select `keys` until they distinguish 90% of the duplicates in `known_keys`."""

    def count_duplicates(names: list[str]) -> int:
        combined = combine_codes([*known_keys, *(keys[name] for name in names)])
        combined.sort()  # In place, which needs no memory for a hash table.
        return int(np.count_nonzero(combined[1:] == combined[:-1]))

    selected_names: list[str] = []
    remaining_count = initial_count = count_duplicates([])
    if initial_count < max(3, len(known_keys[0]) / 100):
        return []
    while remaining_count > initial_count / 10:
        costs = {n: (count_duplicates([*selected_names, n]), keys[n].max()) for n in keys}
        best_name = min(costs, key=costs.__getitem__)
        if costs[best_name][0] == remaining_count:
            return []
        selected_names.append(best_name)
        remaining_count = costs[best_name][0]
    return selected_names


def _is_dense(ticks: Ticks, keys: list[IntArray]) -> bool:
    """Return whether the series have rows at over half of the distinct times in their spans."""
    ranks = pd.Series(np.unique(ticks, return_inverse=True)[1]).groupby(keys)
    return bool(2 * ranks.nunique().sum() > (ranks.max() - ranks.min() + 1).sum())


def _separates_runs(ticks: Ticks, codes: IntArray, *, has_key_name: bool) -> bool:
    """Return whether `ticks` jump where `codes` change, but are regular within each code.

    This finds series with disjoint dates or different phases, which repeat no time.
    """
    intervals, is_boundary = np.diff(ticks), np.diff(codes) != 0
    if not is_boundary.any() or _mask_near_median(intervals)[is_boundary].mean() > 0.6:
        return False
    if not (
        has_key_name
        or (_is_grouped(codes) and (intervals[is_boundary] * np.median(intervals) < 0).any())
    ):
        return False
    order = np.lexsort((ticks, codes))
    intervals = np.diff(ticks[order])[np.diff(codes[order]) == 0]
    is_regular = _mask_near_median(intervals).mean() > 0.75
    return bool(is_regular and intervals.mean() < 1.5 * np.median(intervals))


def _mask_near_median(intervals: Ticks) -> BoolArray:
    return np.isclose(intervals, np.quantile(intervals, 0.5, method="lower"), rtol=0.15, atol=0)


def _merge_variants(variants: list[_Group], times: TimeColumn | None) -> list[_Group]:
    """Merge the spellings of an id under the most frequent one, unless they share a time."""
    if len(variants) == 1 or times is None:
        return variants
    variants.sort(key=lambda group: -len(group[1]))
    ticks = np.concatenate([np.unique(times.ticks[rows]) for _, rows in variants])
    if not pd.Index(ticks).is_unique:
        return variants
    _log.warning("ids %s are read as one series", format_names(label for label, _ in variants))
    return [(variants[0][0], np.concatenate([rows for _, rows in variants]))]
