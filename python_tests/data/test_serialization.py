"""The stored keys of a dataset are fixed, and they cover every field."""

import json

import pandas as pd
import pytest

from lagkernels.data import read_series, serialization


def build_dataset(frequency):
    dates = pd.date_range("2024-01-01 09:00", periods=30, freq=frequency, tz="UTC")
    return read_series(pd.DataFrame({"date": dates, "y": 1.5}))


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        (
            "B",
            {
                "step": "1 day, 5 a week",
                "slots": [0, 1, 2, 3, 4],
                "timelines": [[{"step": 86_400_000_000, "origin": 378_000_000_000}, 14_115]],
            },
        ),
        (
            "BME",
            {
                "step": "1 month",
                "slots": None,
                "timelines": [
                    [
                        {"step": 1, "origin": 0, "days": [31], "roll": -1}
                        | {"clock": 32_400_000_000, "weekday": None},
                        678,
                    ]
                ],
            },
        ),
    ],
)
def test_metadata_has_the_stored_keys_and_round_trips(frequency, expected):
    dataset = build_dataset(frequency)
    metadata = json.loads(json.dumps(serialization.serialize_metadata(dataset)))
    assert metadata == expected | {
        "names": ["y"],
        "clock": {"zone": "UTC", "locally": True, "scale": None, "is_duration": False},
        "time": "date",
        "ids": [],
        "values": ["y"],
        "places": [0],
        "levels": [],
        "period": None,
    }
    restored = serialization.deserialize_dataset(metadata, dataset.table.to_numpy()[-4:])
    assert list(restored.future(9)) == list(dataset.future(9))


def test_key_tables_cover_every_field():
    for cls, fields_by_key in serialization._FIELDS_BY_KEY.items():
        assert set(fields_by_key.values()) == cls.__annotations__.keys() - {"slots"}
