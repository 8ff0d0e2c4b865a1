"""Lets the "cuda" back end take CPU tensors, as Triton's interpreter does for its own.

The Python and the kernels' source are the GPU's. The host's compiler replaces NVRTC, and
native/emulated_driver.cpp the driver. LAGKERNELS_SANITIZE names sanitizers to build with.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import uuid
from pathlib import Path

from lagkernels.ops.common import backends, cuda_driver, routing
from lagkernels.ops.common.interfaces import RouteError

ROOT = Path(__file__).parents[2]
NATIVE, CSRC = ROOT / "python_tests/native", ROOT / "csrc"
MULTIPROCESSOR_COUNT = 3
get_real_unsupported_reason = backends._get_unsupported_reason

_SANITIZERS = os.environ.get("LAGKERNELS_SANITIZE")
_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{CSRC}", f"-I{NATIVE}"]
if _SANITIZERS:
    _FLAGS += [f"-fsanitize={_SANITIZERS}", "-fno-sanitize-recover=all", "-g1", "-DUSE_THREADS"]


@functools.cache
def _get_build_directory():
    sources = sorted([*CSRC.rglob("*.h"), *NATIVE.glob("emulated_*")])
    digest = hashlib.sha256(repr([_FLAGS, *map(Path.read_bytes, sources)]).encode()).hexdigest()
    directory = ROOT / "build/emulated" / digest[:16]
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _build_library(source, optimization):
    """Return the library's path. It is cached until a source file changes."""
    path = _get_build_directory() / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        temporary_path = path.with_suffix(f".{uuid.uuid4()}")
        compiler = os.environ.get("CXX", "c++")
        command = [compiler, *_FLAGS, optimization, "-shared", "-xc++", "-", "-o", temporary_path]
        environment = os.environ | {"LD_PRELOAD": ""}  # do not sanitize the compiler
        result = subprocess.run(
            command, input=source, capture_output=True, text=True, env=environment
        )
        if result.returncode:
            raise RouteError(result.stderr)
        temporary_path.replace(path)
    return path


@functools.cache
def load_driver():
    """Build and load the fake libcuda."""
    path = _build_library('#include "emulated_driver.cpp"\n', "-O2")
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def skip_kernels():
    """Make later launches return immediately, so that the host overhead can be timed."""
    ctypes.c_int.in_dll(load_driver(), "runs_kernels").value = 0


def _compile_kernel(device, header, kernel_type):
    source = '#include "emulated_gpu.h"\n' + cuda_driver.generate_source(header, kernel_type)
    return bytes(_build_library(source, "-O1"))


def prefer_gpu_routes(monkeypatch):
    """Give a call on CPU tensors that names no back end the routes of a GPU."""
    monkeypatch.setattr(backends, "_DEVICE_TYPES", {"cpu": "none", "triton": "cpu", "cuda": "cpu"})


def install_emulator():
    """Replace the CUDA driver and NVRTC by the emulator for the rest of the process."""
    unavailable = backends.get_unavailable_reason
    backends.get_unavailable_reason = lambda name: None if name == "cuda" else unavailable(name)
    backends._get_unsupported_reason = lambda name, *tensor: (
        None if name == "cuda" else get_real_unsupported_reason(name, *tensor)
    )
    routing.is_capturing = lambda: False
    cuda_driver.load_library, cuda_driver.compile_kernel = load_driver, _compile_kernel
    cuda_driver.get_current_stream = lambda _: 0
    cuda_driver.get_multiprocessor_count = lambda _: MULTIPROCESSOR_COUNT
    cuda_driver.get_max_shared_bytes = lambda _: 227 * 1024
