"""The append-only results file, with one line of JSON per completed run."""

import fcntl
import json
import logging
from pathlib import Path
from typing import Any

from lagkernels.reproduction.provenance import describe_code
from lagkernels.reproduction.recipes import Cell

_log = logging.getLogger(__name__)

Record = dict[str, Any]

_IDENTITY_FIELDS = ("model", "data", "horizon", "split", "settings", "seed")
_RECORD_PREFIX = b'{"model": '


class ResultStore:
    """The records of a results file.

    Args:
        path: The file. It need not exist. An incomplete last line is ignored, with a warning.

    Raises:
        ValueError: A complete line is not a record.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.inputs: dict[str, dict[str, str]] = {}
        """The result of `describe_inputs` for each data set that has a file."""
        self._records: dict[str, list[Record]] = {}
        stored = path.read_bytes() if path.exists() else b""
        if (content := _strip_partial_record(stored)) != stored:
            _log.warning("the last line of %s is an incomplete record, and is ignored", path)
        for line_number, line in enumerate(content.splitlines(), 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    self._index_record(json.loads(text))
            except (ValueError, KeyError, TypeError):
                raise ValueError(
                    f"line {line_number} of {path} is not a result; delete it, or name another file"
                ) from None

    def find_record(self, cell: Cell, seed: int) -> Record | None:
        """Return the last record of `cell` and `seed`, preferring one that is not stale."""
        records = self._records.get(_build_key(_build_identity(cell, seed)), [])[::-1]
        return min(records, key=lambda record: self.is_stale(cell, record), default=None)

    def is_stale(self, cell: Cell, record: Record) -> bool:
        """Whether `record` has another version, resolved settings, data file or device type.

        If `inputs` has the cell's data set, an absent field also counts as different.
        """
        expected = self._get_provenance(cell)
        names = expected.keys() if cell.data in self.inputs else expected.keys() & record.keys()
        return any(record.get(name) != expected[name] for name in names)

    def append_record(self, cell: Cell, seed: int, measured: Record) -> None:
        """Write the record of one run: `cell`, `seed`, the provenance and the `measured` fields.

        Raises:
            OSError: The file cannot be written.
        """
        record = _build_identity(cell, seed) | self._get_provenance(cell)
        record |= {name: value for name, value in measured.items() if name not in record}
        try:
            with self.path.open("a+b") as file:
                # The lock lets concurrent processes share the file.
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                content = _strip_partial_record(file.read())
                file.truncate(len(content))
                separator = "\n" if content and not content.endswith(b"\n") else ""
                file.write(f"{separator}{json.dumps(record)}\n".encode())
        except OSError as error:  # a write error lacks the file name
            raise OSError(error.errno, error.strerror, str(self.path)) from error
        self._index_record(record)

    def _index_record(self, record: Record) -> None:
        self._records.setdefault(_build_key(record), []).append(record)

    def _get_provenance(self, cell: Cell) -> dict[str, str]:
        return describe_code(cell) | self.inputs.get(cell.data, {})


def _build_identity(cell: Cell, seed: int) -> Record:
    fields = cell._asdict() | {"seed": seed}
    return {name: fields[name] for name in _IDENTITY_FIELDS}


def _build_key(record: Record) -> str:
    return json.dumps([record[name] for name in _IDENTITY_FIELDS], sort_keys=True)


def _strip_partial_record(content: bytes) -> bytes:
    """Remove an unterminated last line from `content` if it is a truncated record."""
    last_line = content.rpartition(b"\n")[2]
    if _RECORD_PREFIX.startswith(last_line[: len(_RECORD_PREFIX)]):
        try:
            json.loads(last_line)
        except ValueError:
            return content.removesuffix(last_line)
    return content
