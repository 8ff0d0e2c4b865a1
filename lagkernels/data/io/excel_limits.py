"""The size of a zipped workbook in memory, estimated from its XML before a sheet is loaded."""

import re
import zipfile
from collections.abc import Iterator

import numpy as np

from lagkernels.data.io import limits

_CHUNK_BYTES = 1 << 22
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_SHARED_STRING_INDEX = re.compile(rb' t="s"[^>]*><v>(\d{1,9})<')
_SHARED_STRINGS_NAME = "xl/sharedStrings.xml"


def validate_workbook_size(archive: zipfile.ZipFile) -> None:
    """Raise ValueError if loading `archive` would exceed the cell or byte limit.

    Calamine allocates every cell up to the farthest one, and copies a shared string for each use.
    """
    byte_count = sum(member.file_size for member in archive.infolist())
    limits.validate_byte_count(byte_count, limits.MAX_WORKBOOK_BYTES)
    names = archive.namelist()
    strings = archive.read(_SHARED_STRINGS_NAME) if _SHARED_STRINGS_NAME in names else b""
    string_lengths = np.fromiter(map(len, strings.split(b"</si>")), np.int64)
    for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, names):
        column_count = 0
        for chunk in _iterate_chunks(archive, name):
            if cells := _FILLED_CELL.findall(chunk):
                column_names = {column_name for column_name, _ in cells}
                column_count = max(column_count, *map(_parse_column_name, column_names))
                limits.validate_cell_count(
                    int(cells[-1][1]), column_count, "a sheet spans", limits.MAX_WORKBOOK_CELLS
                )
            indices = np.array(list(map(int, _SHARED_STRING_INDEX.findall(chunk))), np.int64)
            byte_count += int(string_lengths.take(indices, mode="clip").sum())
            limits.validate_byte_count(byte_count, limits.MAX_WORKBOOK_BYTES)


def _iterate_chunks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield the XML of member `name` in chunks that end at a cell boundary."""
    with archive.open(name) as file:
        remainder = b""
        while chunk := file.read(_CHUNK_BYTES):
            complete, separator, remainder = (remainder + chunk).rpartition(b"</c>")
            yield complete + separator
            remainder = remainder[-_CHUNK_BYTES:]


def _parse_column_name(letters: bytes) -> int:
    """Return the column number: 1 for A, 27 for AA."""
    return sum((code - ord("A") + 1) * int(26**power) for power, code in enumerate(letters[::-1]))
