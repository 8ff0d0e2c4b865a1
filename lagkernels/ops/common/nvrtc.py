"""NVRTC, the run-time compiler that every CUDA build of torch includes."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch

from lagkernels.ops.common.interfaces import RouteError


@functools.cache
def load_library() -> ctypes.CDLL:
    """Load the NVRTC of torch's CUDA version. Raises OSError if there is none."""
    major = str(torch.version.cuda).partition(".")[0]
    name = f"libnvrtc.so.{major}"
    for root, package in itertools.product(sys.path, (f"cu{major}", "cuda_nvrtc")):
        if (path := Path(root, "nvidia", package, "lib", name)).exists():
            # The library in the 13.0 wheel does not search its own directory for these.
            for builtins_path in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins_path))
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)  # from conda or the system


def get_version() -> str:
    """Return the NVRTC version as "major.minor"."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    load_library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def get_headers() -> dict[str, str]:
    """Return the kernels' source, by path in csrc/."""
    # The import is lazy, because Triton routes do not require the native module.
    return dict(import_module("lagkernels._native").get_cuda_headers())


def _create_string_array(strings: Sequence[str]) -> object:
    return (ctypes.c_char_p * len(strings))(*map(str.encode, strings))


def _read_output(program: ctypes.c_void_p, kind: str) -> bytes:
    library, size = load_library(), ctypes.c_size_t()
    getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library, f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def get_supported_architectures() -> list[int]:
    """Return the compute capabilities that this NVRTC knows, such as 90."""
    count = ctypes.c_int()
    load_library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    load_library().nvrtcGetSupportedArchs(architectures)
    return list(architectures)


def compile_source(source: str, architecture: int) -> bytes:
    """Compile `source`, which may include the headers of csrc/, for sm_ARCHITECTURE.

    Returns:
        A cubin. For a card of a later generation than NVRTC knows, PTX that the driver compiles.

    Raises:
        RouteError: With the compiler's log.
    """
    # A cubin also runs on later minor versions.
    supported = (each for each in get_supported_architectures() if each <= architecture)
    target = max(supported, default=architecture)
    prefix, output_kind = (
        ("sm", "CUBIN") if target // 10 == architecture // 10 else ("compute", "PTX")
    )
    library, headers, program = load_library(), get_headers(), ctypes.c_void_p()
    contents, names = (_create_string_array(list(part)) for part in (headers.values(), headers))
    library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"lagkernels.cu", len(headers), contents, names
    )
    options = [f"--gpu-architecture={prefix}_{target}", "--std=c++17", "-default-device"]
    try:
        if library.nvrtcCompileProgram(program, len(options), _create_string_array(options)):
            log = _read_output(program, "ProgramLog").decode().strip("\0\n")
            raise RouteError(f"NVRTC {get_version()} cannot compile for sm_{architecture}: {log}")
        return _read_output(program, output_kind)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def compile_cached(source: str, architecture: int) -> bytes:
    """As `compile_source`, through a cache in $XDG_CACHE_HOME/lagkernels."""
    key = repr((source, architecture, get_version(), get_headers()))
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = cache_directory / "lagkernels" / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    cubin = compile_source(source, architecture)
    # If the cache is not writable, the next process compiles again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(cubin)
        os.replace(file.name, path)
    return cubin
