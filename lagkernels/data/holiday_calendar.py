"""Public holidays, from the `holidays` package, which is imported on first use."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from lagkernels.utils.array_types import IntArray

if TYPE_CHECKING:
    from holidays import HolidayBase


def parse_region(region: object) -> str:
    """Return a code such as "DE" or "DE-BY", with the country in upper case.

    Raises:
        ValueError: If the country or its subdivision is unknown.
    """
    country, separator, subdivision = str(region).strip().partition("-")
    # Most subdivision codes are in upper case, but some are names.
    subdivision = subdivision.upper() if len(subdivision) <= 3 else subdivision
    code = country.upper() + separator + subdivision
    try:
        _create_calendar(code, ())
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"--holidays is {region!r}; expected an ISO 3166 country code such as DE, or one with "
            f"a subdivision such as DE-BY ({error})"
        ) from error
    return code


@lru_cache(maxsize=16)
def find_holidays(region: str, first_year: int, last_year: int) -> dict[str, IntArray]:
    """Return, by the name of each holiday, its days since 1970 in ascending order."""
    calendar = _create_calendar(region, range(first_year, last_year + 1))
    days_by_name: dict[str, list[np.datetime64]] = {}
    for date in sorted(calendar):
        for name in calendar.get_list(date):
            days_by_name.setdefault(name, []).append(np.datetime64(date, "D"))
    return {name: np.array(days).astype(np.int64) for name, days in days_by_name.items()}


def _create_calendar(region: str, years: Iterable[int]) -> "HolidayBase":
    import holidays

    country, _, subdivision = region.partition("-")
    # A saved model stores the names, so they must not depend on the locale.
    return holidays.country_holidays(country, subdivision or None, years, language="en_US")
