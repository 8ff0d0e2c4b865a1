"""The time axes and layout of a dataset as JSON, so that a saved model can date its forecast.

Every stored key is a string literal in this module. Renaming a field changes the right side of a
key table, never the left. Older formats are converted by `migrate_version_1`.
"""

import base64
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow  # type: ignore[import-untyped, unused-ignore]

from lagkernels.data.dataset import Dataset, Layout, Timeline
from lagkernels.data.time_index.encoding import TimeEncoding
from lagkernels.data.time_index.frequency import FixedFrequency, Grid, MonthlyFrequency
from lagkernels.data.time_index.zones import deserialize_zone, serialize_zone
from lagkernels.utils.array_types import FloatArray, IntArray

_log = logging.getLogger(__name__)

# Per class, stored key -> field name. The `slots` of a FixedFrequency are stored once per dataset.
_FIELDS_BY_KEY: dict[type, dict[str, str]] = {
    TimeEncoding: {
        "zone": "zone",
        "locally": "is_local",
        "scale": "scale",
        "is_duration": "is_duration",
    },
    FixedFrequency: {"step": "step", "origin": "origin"},
    MonthlyFrequency: {
        "step": "step",
        "origin": "origin",
        "days": "days",
        "roll": "roll_direction",
        "clock": "time_of_day",
        "weekday": "weekday",
    },
    Layout: {
        "time": "time_label",
        "ids": "ids",
        "values": "value_labels",
        "places": "series_indices",
        "levels": "index_levels",
        "period": "period_frequency",
    },
}


def replace_rows(dataset: Dataset, tail: FloatArray) -> Dataset:
    """Return a copy of `dataset` whose table is `tail` [rows, series].

    The last row of `tail` must be the last row of each series' history.
    """
    table = pd.DataFrame(tail, columns=dataset.names, copy=False)
    return replace(dataset, table=table, ends=[len(tail)] * tail.shape[1])


def serialize_metadata(dataset: Dataset) -> dict[str, Any]:
    """Convert all of `dataset` except its rows and read options to JSON types.

    Raises:
        ValueError: If no IANA zone or fixed offset is equivalent to the dataset's time zone.
    """
    layout, zone, timelines = dataset.layout, dataset.time_encoding.zone, dataset.timelines
    stored_zone = zone and serialize_zone(
        zone, np.concatenate([timeline.compute_ticks(0, 1) for timeline in timelines])
    )
    ids = [[label, *_serialize_ids(column)] for label, column in layout.ids.items()]
    period = layout.period_frequency and pd.PeriodIndex([], freq=layout.period_frequency).freqstr
    grid = timelines[0].grid
    return {
        "names": dataset.names,
        "step": dataset.step,
        "clock": _serialize_fields(dataset.time_encoding, zone=stored_zone),
        # All grids of a dataset have the same slots, of which there may be 604,800.
        "slots": _convert_to_json_types(grid.slots if isinstance(grid, FixedFrequency) else None),
        "timelines": [[_serialize_fields(grid), int(end_index)] for grid, end_index in timelines],
        **_serialize_fields(layout, ids=ids, period_frequency=period),
    }


def deserialize_dataset(metadata: dict[str, Any], tail: FloatArray) -> Dataset:
    """Rebuild a dataset.

    Args:
        metadata: The result of `serialize_metadata` or `migrate_version_1`.
        tail: [rows, series], as for `replace_rows`.

    Returns:
        A dataset with the default read options.
    """
    stored_zone = metadata["clock"]["zone"]
    zone = None if stored_zone is None else deserialize_zone(stored_zone)
    encoding = _deserialize_fields(TimeEncoding, metadata["clock"], zone=zone)
    slots = metadata["slots"] and np.array(metadata["slots"])
    timelines = [
        Timeline(_deserialize_grid(grid, slots), end_index)
        for grid, end_index in metadata["timelines"]
    ]
    ids = {_deserialize_label(label): _deserialize_ids(*rest) for label, *rest in metadata["ids"]}
    layout = _deserialize_fields(
        Layout,
        metadata,
        time_label=_deserialize_label(metadata["time"]),
        ids=pd.DataFrame(ids, pd.RangeIndex(len(timelines))),
        value_labels=list(map(_deserialize_label, metadata["values"])),
        series_indices=np.array(metadata["places"]),
    )
    table = pd.DataFrame(columns=metadata["names"])
    return replace_rows(Dataset(table, [], metadata["step"], encoding, timelines, layout), tail)


def migrate_version_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Convert `metadata` of format version 1 to the input of `deserialize_dataset`.

    Version 1 stored the names of dtypes and zones, including some that cannot be parsed, and
    repeated the slots in each grid.
    """
    encoding, ids = metadata["clock"], []
    try:
        if encoding["zone"]:
            deserialize_zone(encoding["zone"])
    except (KeyError, ValueError):
        _log.warning(
            "the saved time zone %r has no known offset, so predict() without data gives %s times",
            encoding["zone"],
            "local" if encoding["locally"] else "UTC",
        )
        encoding = encoding | {"zone": None if encoding["locally"] else "UTC"}
    for label, dtype, values in metadata["ids"]:
        try:
            column = pd.Series(values, dtype=dtype)
        except (TypeError, ValueError, NotImplementedError):
            column = pd.Series(values, dtype=object)
        ids.append([label, *_serialize_ids(column)])
    slots = metadata["timelines"][0][0].get("slots")
    return metadata | {"clock": encoding, "ids": ids, "slots": slots}


def _serialize_fields(instance: Any, **overrides: Any) -> dict[str, Any]:
    """Return the fields of `instance` by stored key. `overrides` replace values by field name."""
    return {
        key: _convert_to_json_types(overrides.get(name, getattr(instance, name)))
        for key, name in _FIELDS_BY_KEY[type(instance)].items()
    }


def _deserialize_fields(cls: type, stored: dict[str, Any], **overrides: Any) -> Any:
    """Invert `_serialize_fields`. A key that an older format lacks takes the field's default."""
    fields = {name: stored[key] for key, name in _FIELDS_BY_KEY[cls].items() if key in stored}
    return cls(**fields | overrides)


def _deserialize_grid(stored: dict[str, Any], slots: IntArray | None) -> Grid:
    grid: Grid = (
        _deserialize_fields(MonthlyFrequency, stored, days=tuple(stored["days"]))
        if "days" in stored
        else _deserialize_fields(FixedFrequency, stored, slots=slots)
    )
    return grid


def _serialize_ids(ids: pd.Series) -> tuple[str, Any]:
    """Return an encoding and the encoded ids: an Arrow stream if lossless, else a JSON list."""
    encoding = "arrow" if isinstance(ids.dtype, pd.ArrowDtype) else "pandas"
    encoding = "object" if ids.dtype == object else encoding
    # Arrow has no type for mixed values, user-defined classes or categories of intervals.
    with suppress(pyarrow.ArrowException, OverflowError, TypeError):
        table = pyarrow.Table.from_pandas(ids.to_frame("id"), preserve_index=False)
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        stream = base64.b64encode(sink.getvalue()).decode()
        if list(map(str, _deserialize_ids(encoding, stream))) == list(map(str, ids)):
            return encoding, stream
    return "json", [_convert_to_json_types(v) if np.isscalar(v) else str(v) for v in ids]


def _deserialize_ids(encoding: str, stored: Any) -> pd.Series:
    if encoding == "json":
        return pd.Series(stored, dtype=object)
    table = pyarrow.ipc.open_stream(base64.b64decode(stored)).read_all()
    if encoding == "arrow":
        return pd.Series(table["id"], dtype=pd.ArrowDtype(table["id"].type))
    ids: pd.Series = table.to_pandas()["id"]
    return ids.astype(object) if encoding == "object" else ids


def _convert_to_json_types(value: Any) -> Any:
    """Convert arrays and tuples to lists, and scalars that JSON lacks to strings."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json_types, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def _deserialize_label(stored: Any) -> Any:
    """Restore the tuple labels of a MultiIndex, which JSON stores as lists."""
    return tuple(map(_deserialize_label, stored)) if isinstance(stored, list) else stored
