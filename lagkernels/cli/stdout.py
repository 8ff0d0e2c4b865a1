"""Standard output on which an incomplete write is an error."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any


class _StandardOutput(io.FileIO):
    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError as error:
            raise OSError(error.errno, error.strerror, "standard output") from error


@contextmanager
def buffer_stdout() -> Iterator[None]:
    """Write through a buffer that is closed on exit, so that every error reaches the caller.

    With PYTHONUNBUFFERED, Python ignores a short write. Without it, a failed flush is repeated at
    shutdown, which changes the exit status to 120.
    """
    original_stream = sys.__stdout__
    if original_stream is None or sys.stdout is not original_stream or original_stream.isatty():
        yield
        return
    original_stream.flush()
    buffer = io.BufferedWriter(_StandardOutput(original_stream.fileno(), "w", closefd=False))
    with (
        io.TextIOWrapper(buffer, original_stream.encoding, original_stream.errors) as text_stream,
        redirect_stdout(text_stream),
    ):
        yield
