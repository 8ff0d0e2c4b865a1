"""Lookups in the IANA time zone database."""

import zoneinfo
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache

import numpy as np
import pandas as pd

from lagkernels.data.time_index.frequency import DAY, HOUR, MINUTE, Ticks

_MAX_PROBE_COUNT = 50_000


def serialize_zone(zone: tzinfo, ticks: Ticks) -> str | int:
    """Return a name or UTC offset in seconds that matches `zone` within a year of `ticks`.

    The zone's own name is verified too: a fixed offset may have any name, and tzlocal has none.

    Raises:
        ValueError: If no IANA zone or fixed offset matches.
    """
    start, stop = ticks.min() - 366 * DAY, ticks.max() + 366 * DAY
    stride = HOUR * (1 + (stop - start) // HOUR // _MAX_PROBE_COUNT)
    probes = pd.DatetimeIndex(np.arange(start, stop, stride).astype("M8[us]"), tz="UTC")
    expected = probes.tz_convert(zone).tz_localize(None)
    offset = expected[0] - probes[0].tz_localize(None)
    for candidate in _iterate_candidates(zone, int(offset.total_seconds())):
        with suppress(KeyError, ValueError):  # The database has no such name.
            if probes.tz_convert(deserialize_zone(candidate)).tz_localize(None).equals(expected):
                return candidate
    raise ValueError(
        f"cannot save the time zone {zone!r}, as no IANA zone has its offsets; convert the times "
        "with tz_convert, and fit again"
    )


def deserialize_zone(stored: str | int) -> tzinfo:
    """Invert `serialize_zone`. Raises KeyError for an unknown name."""
    if isinstance(stored, int):
        return timezone(timedelta(seconds=stored))
    return pd.DatetimeTZDtype(tz=stored).tz


def is_repeated_local_time(tick: int) -> bool:
    """Return whether local time `tick`, as the start or end of a step, occurs twice in any zone."""
    return _is_repeated_minute(tick // MINUTE) or _is_repeated_minute((tick - 1) // MINUTE)


@lru_cache(1024)
def _is_repeated_minute(minute_count: int) -> bool:
    time = datetime(1970, 1, 1) + timedelta(minutes=minute_count)
    repeated_time = time.replace(fold=1)
    return any(
        (zone.utcoffset(time) or timedelta()) > (zone.utcoffset(repeated_time) or timedelta())
        for zone in _load_zones().values()
    )


@cache
def _load_zones() -> dict[str, zoneinfo.ZoneInfo]:
    names = sorted(zoneinfo.available_timezones() - {"localtime"})
    return {name: zoneinfo.ZoneInfo(name) for name in names}


def _iterate_candidates(zone: tzinfo, offset_seconds: int) -> Iterator[str | int]:
    import pyarrow  # type: ignore[import-untyped, unused-ignore]

    # Arrow has one name for a zone, whichever library it came from.
    with suppress(AttributeError, ValueError):  # Arrow has no name for the zone.
        name = pyarrow.timestamp("us", zone).tz
        yield name
        if name in _load_zones():  # dateutil has no daylight saving changes after 2037.
            yield f"dateutil/{name}"
    yield offset_seconds
    yield from _load_zones()
