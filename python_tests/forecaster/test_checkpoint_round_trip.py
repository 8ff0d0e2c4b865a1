"""Whatever `fit` accepts gives the same forecast after `save` and `load`."""

import datetime
import decimal
import time
import uuid
import zoneinfo

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import Forecaster, data

ROW_COUNT = 24
VALUES = data.generated(ROW_COUNT, 2).to_numpy()
DAYS = pd.date_range("2024-03-07", periods=ROW_COUNT)


def build_arrow_ids(values, arrow_type):
    return pd.Series(pa.array(values, arrow_type), dtype=pd.ArrowDtype(arrow_type))


# Their dtype survives too.
TYPED_IDS = {
    "str": pd.Series(["a", "=b"]),
    "object": pd.Series(["a", "b"], dtype=object),
    "uint64": pd.Series([1, 2**64 - 1], dtype="uint64"),
    "nullable": pd.Series([7, 12], dtype="Int16"),
    "float32": pd.Series([1, 2], dtype="float32"),
    "bool": pd.Series([False, True]),
    "category": pd.Series(pd.Categorical(["a", "b"], ["c", "b", "a"], ordered=True)),
    "period": pd.Series(pd.period_range("2020", periods=2, freq="Y")),
    "timestamp": pd.Series(pd.date_range("2020", periods=2, tz="Asia/Tokyo")),
    "date": pd.Series([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
    "decimal": pd.Series([decimal.Decimal("1.50"), decimal.Decimal("2.25")]),
    "bytes": pd.Series([b"\xfe\x02", b"\xff\x01"]),
    "mixed": pd.Series([1, "a"]),
    "large int": pd.Series([1, 2**70]),
    "arrow string": build_arrow_ids(["a", "=b"], pa.string()),
    "arrow dictionary": build_arrow_ids(["a", "b"], pa.dictionary(pa.int8(), pa.string())),
    "arrow decimal": build_arrow_ids([1, 2], pa.decimal128(10, 0)),
    "arrow binary": build_arrow_ids([b"\xfe\x02", b"\xff\x01"], pa.binary(2)),
}
IDS = TYPED_IDS | {
    "uuid": pd.Series([uuid.UUID(int=1), uuid.UUID(int=2)]),
    "interval": pd.Series(pd.cut([1, 9], [0, 5, 10])),
    "tuple": pd.Series([(1, "a"), (2, "b")]),
    "mixed scale": pd.Series([decimal.Decimal("1"), decimal.Decimal("2.50")]),
    "mixed category": pd.Series([1, "a"], dtype="category"),
}
ZONES = [
    None,
    datetime.UTC,
    zoneinfo.ZoneInfo("America/New_York"),
    dateutil.tz.gettz("Europe/Berlin"),
    dateutil.tz.tzutc(),
    dateutil.tz.tzoffset("BRST", -10_800),
    dateutil.tz.tzoffset("EST", 36_000),  # In the IANA database, EST is -05:00.
    datetime.timezone(datetime.timedelta(hours=2), "CEST"),
    datetime.timezone(datetime.timedelta(seconds=1172)),
]
FREQUENCIES = ["250ms", "15min", "h", "bh", "D", "B", "W-TUE", "SME", "BME", "QS", "YE"]
LAYOUTS = {
    "long": lambda frame: frame,
    "indexed": lambda frame: frame.set_index(["key", "ds"]),
    "two values": lambda frame: frame.assign(z=frame.y * 2),
    "two ids": lambda frame: frame.assign(shop="s"),
    "staggered": lambda frame: frame[:-5],
    "wide": lambda frame: frame[:ROW_COUNT].drop(columns="key"),
    "series": lambda frame: frame[:ROW_COUNT].set_index("ds").y,
}


def build_long_frame(ids, times):
    keys = ids.iloc[np.repeat([0, 1], ROW_COUNT)].reset_index(drop=True)
    return pd.DataFrame({"key": keys, "ds": times.append(times), "y": VALUES.T.flatten()})


@pytest.fixture
def round_trip(tmp_path):
    """Asserts equal CSV text, and returns the forecasts from after and before saving."""

    def run_round_trip(frame):
        names = frame.reset_index().columns
        id_names = [name for name in ("key", "shop") if name in names]
        forecaster = Forecaster("laglayer", horizon=3, lookback=2, id=id_names).fit(frame)
        forecaster.save(tmp_path / "model")
        actual, expected = Forecaster.load(tmp_path / "model").predict(), forecaster.predict()
        assert data.to_csv(actual) == data.to_csv(expected)
        return actual, expected

    return run_round_trip


@settings(max_examples=50)
@given(
    id_type=st.sampled_from(list(IDS)),
    zone=st.sampled_from(ZONES),
    frequency=st.sampled_from(FREQUENCIES),
    layout=st.sampled_from(list(LAYOUTS)),
    start=st.sampled_from(["1965-03-01 09:00", "2024-03-09 09:00", "2024-10-03 09:00"]),
)
def test_round_trip_keeps_csv_text(round_trip, id_type, zone, frequency, layout, start):
    times = pd.date_range(start, periods=ROW_COUNT, freq=frequency, tz=zone)
    round_trip(LAYOUTS[layout](build_long_frame(IDS[id_type], times)))


@pytest.mark.parametrize("id_type", IDS)
def test_round_trip_keeps_ids(round_trip, id_type):
    actual, expected = round_trip(build_long_frame(IDS[id_type], DAYS))
    if id_type in TYPED_IDS:
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("zone", ZONES[1:], ids=str)
def test_round_trip_keeps_utc_offsets(round_trip, zone):
    actual, _ = round_trip(pd.DataFrame(VALUES, DAYS.tz_localize(zone)))
    assert actual.index[0].utcoffset() == datetime.datetime(2024, 3, 31, tzinfo=zone).utcoffset()


@pytest.mark.parametrize(
    "index",
    [
        DAYS - DAYS[0],
        pd.date_range("2024", periods=ROW_COUNT, freq="WOM-3FRI"),
        pd.period_range("2020Q1", periods=ROW_COUNT, freq="Q-MAR"),
        pd.Index(np.arange(ROW_COUNT) / 4, name="time"),
    ],
    ids=["durations", "third Fridays", "periods", "fractions"],
)
def test_round_trip_keeps_the_index(round_trip, index):
    pd.testing.assert_frame_equal(*round_trip(pd.DataFrame(VALUES, index)))


def test_round_trip_keeps_clock_changes_of_the_system_zone(round_trip, monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "Europe/Berlin")
            time.tzset()
            actual, _ = round_trip(pd.DataFrame(VALUES, DAYS.tz_localize(dateutil.tz.tzlocal())))
    finally:
        time.tzset()
    assert list(actual.index.strftime("%d %H:%M%z")[:2]) == ["31 00:00+0100", "01 00:00+0200"]


def test_checkpoint_stores_trading_hours_once_and_keeps_its_header_small():
    minutes = pd.timedelta_range("09:30:00", periods=390, freq="min")
    times = np.add.outer(DAYS.values[4:7], minutes.values).ravel()

    def serialize_model(series_count):
        parts = [
            pd.DataFrame({"unique_id": f"{index:050}", "ds": times[-20 if index else 0 :]})
            for index in range(series_count)
        ]
        frame = pd.concat(parts).assign(y=lambda frame: np.arange(len(frame)) % 7)
        return Forecaster("laglayer", horizon=1, lookback=2).fit(frame).to_bytes()

    small, large = serialize_model(2), serialize_model(42)
    assert (len(large) - len(small)) / 40 < 2000  # The 2,730 slots alone take 16,000 bytes.
    header_sizes = [int.from_bytes(content[:8], "little") for content in (small, large)]
    assert header_sizes[1] < header_sizes[0] + 100
