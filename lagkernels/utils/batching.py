"""Division of many series into batches, so that temporary arrays stay small."""

_BATCH_VALUE_COUNT = 1 << 20


def split_into_batches(item_count: int, values_per_item: int) -> list[slice]:
    """Return consecutive slices of about a million values each; one empty slice for no items."""
    size = max(1, _BATCH_VALUE_COUNT // max(values_per_item, 1))
    return [slice(start, start + size) for start in range(0, max(item_count, 1), size)]
