"""The result of every reader: named columns whose roles are not yet known."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import pandas as pd

_log = logging.getLogger(__name__)


class Dialect(NamedTuple):
    """A text file's separator and quote, and the decimal mark of the columns parsed as floats."""

    separator: str = ""
    decimal: str = ""
    quote: str = '"'


class RawTable(NamedTuple):
    """The cells of a source.

    Attributes:
        cells: Columns with unique names. The index is named "line" or "row", for messages.
        labels: Maps each column name to the label that the output uses for it.
        index_names: The columns that were the index of a frame.
        dialect: The default unless the source was text.
        source_dtypes: The dtypes of the columns that are categorical only to save memory.
    """

    cells: pd.DataFrame
    labels: dict[str, Hashable]
    index_names: tuple[str, ...] = ()
    dialect: Dialect = Dialect()
    source_dtypes: Mapping[Hashable, Any] = MappingProxyType({})


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with the suffixes " (2)", " (3)" and so on for repeats, and log each."""
    counts: dict[str, int] = {}
    for name in names:
        unique_name = name
        while unique_name in counts:
            counts[name] += 1
            unique_name = f"{name} ({counts[name]})"
        if unique_name != name:
            _log.warning(
                "the name %r occurs twice, so the later one is called %r", name, unique_name
            )
        counts[unique_name] = 1
    return list(counts)
