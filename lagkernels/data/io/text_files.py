"""Decompression, decoding and size validation of text files."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from lagkernels.data.io import limits

_MAX_BUFFERED_BYTES = 1 << 28
_CHUNK_LENGTH = 1 << 18
_ENCODING_ADVICE = (
    "name its encoding with --encoding, such as cp1252 (Western European), utf-16, gbk (Chinese) "
    "or cp932 (Japanese)"
)


def _open_zip_member(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names := [name for name in names if not name.endswith("/")]) != 1:
            raise ValueError(f"it contains {len(names)} files; extract the one to read")
        limits.validate_byte_count(archive.getinfo(names[0]).file_size)
        return archive.open(names[0])


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open `path` as a seekable text stream, decompressed according to its suffix.

    Raises:
        ValueError: If decompression fails, or decoding with `encoding` (UTF-8 if None).
    """
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as stream:
            buffer = stream if opener is open else _buffer_if_small(stream)
            with io.TextIOWrapper(buffer, encoding or "utf-8") as file:
                yield file
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding or 'UTF-8'} text; {_ENCODING_ADVICE}") from error
    except (EOFError, OSError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):  # An operating system error, not a decoding error.
            raise
        raise ValueError(f"it is not a valid {path.suffix} file ({error})") from error


def validate_text(file: TextIO) -> int:
    """Scan `file` in constant memory, rewind it, and return its line count.

    Raises:
        ValueError: At a NUL character, or as soon as a size limit is exceeded.
    """
    line_count = line_length = 0
    file.seek(0)
    while chunk := file.read(_CHUNK_LENGTH):
        if (index := chunk.find("\0")) >= 0:
            line_number = line_count + chunk.count("\n", 0, index) + 1
            is_wide_encoding = 4 * chunk.count("\0") > len(chunk) and line_number == 1
            advice = _ENCODING_ADVICE if is_wide_encoding else "remove it, or export the file again"
            raise ValueError(f"line {line_number} has a NUL byte; {advice}")
        head, newline, _ = chunk.partition("\n")
        line_length += len(head)
        if line_length > limits.MAX_LINE_LENGTH:
            raise ValueError(
                f"line {line_count + 1} is above the limit of {limits.MAX_LINE_LENGTH:,} "
                f"characters, which is enough for the limit of {limits.MAX_COLUMNS:,} series; "
                "write a line for each time step"
            )
        if newline:
            line_count += chunk.count("\n")
            line_length = len(chunk) - chunk.rindex("\n") - 1
        limits.validate_byte_count(file.buffer.tell())
        if line_count > limits.MAX_TEXT_CELLS + 1:
            raise ValueError(
                f"its line count is above the limit of {limits.MAX_TEXT_CELLS:,} cells; keep the "
                "newest rows"
            )
    file.seek(0)
    return line_count + (line_length > 0)


def _buffer_if_small(stream: IO[bytes]) -> IO[bytes]:
    """Cache the content, because each of several passes would decompress `stream` again."""
    content = stream.read(_MAX_BUFFERED_BYTES)
    if len(content) < _MAX_BUFFERED_BYTES:
        return io.BytesIO(content)
    stream.seek(0)
    return stream
