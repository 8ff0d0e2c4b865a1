"""The options of `read_series`."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from lagkernels.data.holiday_calendar import parse_region
from lagkernels.data.time_index.periods import parse_frequency

_CHOICES = {"duplicates": ("sum", "mean", "last"), "fill_gaps": ("missing", "zero")}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a source. All options are keywords, and an omitted one is inferred.

    Args:
        time: The column of dates or step numbers; or two, as "Date,Time".
        id: In the long layout, the column that identifies the series; or several, as "shop,item".
        values: The columns to forecast.
        covariates: The columns whose future values are known. Trailing rows in which no series has
            a value give those values, and are not part of the history.
        holidays: The country whose public holidays apply, such as "DE", or "DE-BY" for a region.
        date_format: A `strptime` format, such as "%d/%m/%Y".
        missing: The markers of missing values, such as -200 or "x". "none" keeps -999 as a number.
        as_is: Whether to treat each row as one step, in the given order.
        decimal: The decimal mark, "." or ",", of all numbers in text.
        frequency: The step, such as "15min", "1D" or "1M". Each row belongs to the period that
            contains it.
        duplicates: How rows on one step are combined: "sum", "mean" or "last". None rejects rows
            that conflict.
        fill_gaps: The value of a step without a row: "missing" or "zero". None is "missing", but
            rejects data in which zeros may have been omitted.
        encoding: The encoding of a text file, such as "cp1252" or "utf-16". None is UTF-8.
        sheet: The sheet of a workbook. None is the only visible sheet that has a table.
        legacy_defaults: Whether to use the defaults of checkpoint format version 1. It is set when
            such a model is loaded.

    Raises:
        ValueError: If a value is invalid, or `as_is` is combined with `frequency`, `duplicates` or
            `fill_gaps`.
    """

    time: str | None = None
    id: str | None = None
    values: Sequence[str] | None = None
    covariates: Sequence[str] | None = None
    holidays: str | None = None
    date_format: str | None = None
    missing: Sequence[str | float] = ()
    as_is: bool = False
    decimal: str | None = None
    frequency: str | None = None
    duplicates: str | None = None
    fill_gaps: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    legacy_defaults: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal is {self.decimal!r}; expected '.' or ','")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is None:
                continue
            if str(value).lower() not in choices:
                raise ValueError(
                    f"{_format_flag(name)} is {value!r}; expected one of {', '.join(choices)}"
                )
            object.__setattr__(self, name, value.lower())
        if self.frequency is not None:
            # A pandas offset, such as `index.freq`, has its alias in `freqstr`.
            frequency = str(getattr(self.frequency, "freqstr", self.frequency))
            parse_frequency(frequency)
            object.__setattr__(self, "frequency", frequency)
        for name in ("frequency", *_CHOICES):
            if self.as_is and getattr(self, name):
                raise ValueError(
                    f"--as-is treats each row as one step, so {_format_flag(name)} cannot apply; "
                    "remove one of them"
                )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"--encoding is {self.encoding!r}; expected a name such as cp1252 or utf-16"
            ) from None
        # Normalize to strings in tuples, so that a round trip through JSON gives an equal object.
        object.__setattr__(self, "values", _convert_to_strings(self.values) or None)
        object.__setattr__(self, "covariates", _convert_to_strings(self.covariates) or None)
        if self.holidays is not None:
            object.__setattr__(self, "holidays", parse_region(self.holidays))
        object.__setattr__(self, "missing", _convert_to_strings(self.missing))
        object.__setattr__(self, "as_is", bool(self.as_is))
        for name in ("time", "id", "sheet"):
            joined_names = ",".join(_convert_to_strings(getattr(self, name)))
            object.__setattr__(self, name, joined_names or None)

    @property
    def missing_markers(self) -> list[str]:
        """`missing` as strings without surrounding whitespace."""
        return [str(marker).strip() for marker in self.missing]

    @property
    def required_decimal(self) -> str | None:
        """The mark that all numbers must have. In version 1, `decimal` only resolved ambiguity."""
        return None if self.legacy_defaults else self.decimal


def _format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _convert_to_strings(value: Sequence[str | float] | None) -> tuple[str, ...]:
    if value is None:
        return ()
    return (str(value),) if isinstance(value, str | Real) else tuple(map(str, value))
