"""Validation of output paths, and atomic writes."""

import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Check that each output path is writable and overwrites no input or other output.

    Args:
        outputs: The files to be written. None is skipped.
        inputs: The files and directories that are read. None is skipped.

    Raises:
        ValueError: With the path and the cause.
    """
    roles = {path: "an input" for path in inputs if path}
    for path in filter(None, outputs):
        if _is_stream(path):
            continue
        for other, role in roles.items():
            if _is_same_file(path, other):
                raise ValueError(f"cannot write {path}: {other} is {role}; choose another name")
            if other.is_dir() and _resolve_links(path).is_relative_to(_resolve_links(other)):
                raise ValueError(f"cannot write {path}: {other} is {role}; write outside it")
        roles[path] = "another output"
        target = _resolve_links(path)
        if target.is_dir():
            raise ValueError(f"cannot write {path}: it is a directory; name a file")
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no directory {target.parent}")
        for location in target.parent, target:
            if location.exists() and not os.access(location, os.W_OK):
                raise ValueError(f"cannot write {path}: {location} is read-only")


def write_files_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write every file under a temporary name, then rename each over its destination.

    Args:
        contents: The bytes for each path. A device or a pipe is written directly.

    Raises:
        OSError: With the destination path. If a write fails, no destination is replaced.
    """
    temporary_paths = {}
    try:
        for path, content in contents.items():
            if _is_stream(path):
                path.write_bytes(content)
                continue
            temporary_paths[path] = _resolve_links(path).with_name(
                f".lagkernels-{secrets.token_hex(8)}.tmp"
            )
            with temporary_paths[path].open("xb") as file:
                if path.exists():
                    shutil.copymode(path, temporary_paths[path])
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(_resolve_links(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def _resolve_links(path: Path) -> Path:
    """Follow symbolic links, so that the target is replaced and the link is kept."""
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    """A character device or a pipe must be written to, not replaced."""
    return path.is_char_device() or path.is_fifo()


def _is_same_file(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return _resolve_links(path) == _resolve_links(other)
