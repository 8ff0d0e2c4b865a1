"""Validation of the steps that have no row."""

import numpy as np

from lagkernels.data.io.column_roles import ParsedColumns
from lagkernels.data.io.options import ReadOptions
from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.formatting import format_count

_MAX_ABSENT_RATIO = 0.2


def validate_gap_length(
    columns: ParsedColumns,
    rows: IntArray,
    step_indices: IntArray,
    time_count: int,
    options: ReadOptions,
) -> None:
    """Reject a gap so long that it more likely comes from a wrong date than from an outage.

    Args:
        columns: The parsed source, which must have times.
        rows: The source row indices of one id, sorted by time.
        step_indices: The step index of each of `rows`.
        time_count: The number of distinct times in the source.
        options: The read options.

    Raises:
        ValueError: If a gap exceeds max(100, 10 * time_count) steps, or max(100, time_count) if
            it isolates at most 2 rows.
    """
    times = columns.times
    assert times is not None
    if not len(increments := np.diff(step_indices)):
        return
    index = int(increments.argmax())
    is_outlier = min(index + 1, len(increments) - index) <= 2
    if increments[index] > max(100, time_count if is_outlier else 10 * time_count):
        start, end = (
            f"{times.encoding.format_tick(times.ticks[row])} on {columns.format_location(row)}"
            for row in rows[index : index + 2]
        )
        advice = "pass --as-is to treat each row as one step"
        raise ValueError(
            f"there is a gap of {increments[index] - 1:,} steps between {start} and {end}, above "
            f"the limit for {format_count(time_count, 'row')}; correct the wrong time, or "
            + ("give a longer --frequency" if options.frequency else advice)
        )


def reject_ambiguous_gaps(
    columns: ParsedColumns, steps_by_id: list[IntArray], options: ReadOptions
) -> None:
    """Require `fill_gaps` if a step without a row may be either 0 or unknown.

    Args:
        columns: The parsed source.
        steps_by_id: The sorted step indices of each id.
        options: The read options.

    Raises:
        ValueError: If summed rows leave a gap, or an id lacks over 20% of its steps and a column
            has integers with a minimum of 1.
    """
    spans = np.array([steps[-1] - steps[0] + 1 for steps in steps_by_id])
    absent_counts = spans - [np.count_nonzero(np.diff(steps)) + 1 for steps in steps_by_id]
    index = (absent_counts / spans).argmax()
    if options.duplicates == "sum" and absent_counts[index]:
        reason = "the values are sums"
    elif absent_counts[index] > _MAX_ABSENT_RATIO * spans[index] and (
        names := [name for name, values in columns.values.items() if _is_positive_count(values)]
    ):
        reason = f"column {names[0]!r} has counts with a minimum of 1"
    else:
        return
    raise ValueError(
        f"a series has no row for {absent_counts[index]:,} of its {spans[index]:,} steps, and "
        f"{reason}, so zeros may have been omitted; pass --fill-gaps zero if those steps are 0, or "
        "--fill-gaps missing if they are unknown"
    )


def _is_positive_count(values: FloatArray) -> bool:
    return bool(np.nanmin(values, initial=np.inf) == 1 and not (values % 1 > 0).any())
