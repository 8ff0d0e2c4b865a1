"""The CUDA driver's API: loading modules and launching their kernels."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_void_p
from importlib import import_module
from typing import Any, NamedTuple

import torch

from lagkernels.ops.common import nvrtc
from lagkernels.ops.common.interfaces import RouteError
from lagkernels.utils.torch_compat import get_raw_cuda_stream

_MAX_BLOCK_COUNT = 2**31 - 1  # kernels loop over the tasks that a grid cannot hold
# Values of the driver's enumerations.
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8
_RELAXED_CAPTURE_MODE, _PORTABLE_AND_MAPPED = 2, 3
_OUT_OF_MEMORY = 2
# Faults of earlier kernels, and failed graph captures. They say nothing about the current route.
_CONTEXT_ERRORS = {700, 702, 710, *range(714, 720), *range(900, 909)}


class Launch(NamedTuple):
    """A kernel's struct, the header in csrc/ that defines it, and its geometry."""

    header: str
    kernel_type: str
    block_count: int
    thread_count: int
    shared_bytes: int


def get_max_shared_bytes(device: torch.device) -> int:
    """Return the maximum shared memory per block on `device`."""
    major, minor = torch.cuda.get_device_capability(device)
    return 1024 * (227 if major in (9, 10, 11) else 163 if (major, minor) == (8, 0) else 99)


def get_multiprocessor_count(device: torch.device) -> int:
    """Return the number of streaming multiprocessors of `device`."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def get_current_stream(device_index: int) -> int:
    """Return the handle of torch's current stream on a device."""
    # The public `current_stream` builds an object, which takes longer than a launch.
    return get_raw_cuda_stream(device_index)


@functools.cache
def load_library() -> ctypes.CDLL:
    """Load the driver. Raises OSError if it is not installed."""
    return ctypes.CDLL("libcuda.so.1")


def _check_status(status: int) -> None:
    if status:
        message = c_char_p(b"unknown error")
        load_library().cuGetErrorString(status, byref(message))
        text = f"CUDA error {status}: {(message.value or b'').decode()}"
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(text)
        raise (RuntimeError if status in _CONTEXT_ERRORS else RouteError)(text)


@functools.cache
def _get_context(device_index: int) -> c_void_p:
    """The device's primary context, which torch uses too."""
    library, device, context = load_library(), c_int(), c_void_p()
    _check_status(library.cuInit(0))
    _check_status(library.cuDeviceGet(byref(device), device_index))
    _check_status(library.cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextlib.contextmanager
def _enter_context(device: torch.device) -> Iterator[Any]:
    """Make the device current, and allow calls that a graph capture would otherwise reject."""
    library, mode = load_library(), c_int(_RELAXED_CAPTURE_MODE)
    _check_status(library.cuCtxPushCurrent_v2(_get_context(device.index)))
    library.cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield library
    finally:
        library.cuThreadExchangeStreamCaptureMode(byref(mode))
        library.cuCtxPopCurrent_v2(byref(c_void_p()))


def generate_source(header: str, kernel_type: str) -> str:
    """Return the source of a module with one kernel, which has the name of its template."""
    name = kernel_type.partition("<")[0]
    return (
        f'#include "{header}"\n'
        f"namespace lk::gpu {{ using Kernel = {kernel_type}; }}\n"
        f"LK_DEFINE_KERNEL({name}, lk::gpu::Kernel)\n"
    )


def compile_kernel(device: torch.device, header: str, kernel_type: str) -> bytes:
    """Return the cubin of `kernel_type` for `device`. Raises RouteError on a compile error."""
    major, minor = torch.cuda.get_device_capability(device)
    return nvrtc.compile_cached(generate_source(header, kernel_type), 10 * major + minor)


@functools.cache
def load_kernel(device: torch.device, header: str, kernel_type: str) -> c_void_p:
    """Compile and load the struct `kernel_type` of a header in csrc/. Raises RouteError."""
    image, name = compile_kernel(device, header, kernel_type), kernel_type.partition("<")[0]
    module, function, static_bytes = c_void_p(), c_void_p(), c_int()
    with _enter_context(device) as library:
        if (status := library.cuModuleLoadData(byref(module), image)) == _OUT_OF_MEMORY:
            torch.cuda.empty_cache()  # which may hold all the free memory
            status = library.cuModuleLoadData(byref(module), image)
        _check_status(status)
        _check_status(library.cuModuleGetFunction(byref(function), module, name.encode()))
        library.cuFuncGetAttribute(byref(static_bytes), _STATIC_SHARED_BYTES, function)
        dynamic_bytes = get_max_shared_bytes(device) - static_bytes.value
        _check_status(
            library.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, dynamic_bytes)
        )
    return function


def allocate_host_integers(device: torch.device, count: int) -> "ctypes.Array[c_int]":
    """Allocate `count` zeros in mapped host memory, which kernels can write. Never freed."""
    address = c_void_p()
    with _enter_context(device) as library:
        size = ctypes.c_size_t(count * ctypes.sizeof(c_int))
        _check_status(library.cuMemHostAlloc(byref(address), size, _PORTABLE_AND_MAPPED))
    ctypes.memset(address, 0, size.value)
    return (c_int * count).from_address(address.value or 0)


_loaded_kernel_types: set[str] = set()


class KernelSequence:
    """Kernels that run in order, and all take one struct: a call's addresses, then `fields`.

    Creating it compiles and loads them. That and `launch_kernels` raise RouteError.
    """

    def __init__(self, device: torch.device, launches: Sequence[Launch], fields: bytes) -> None:
        def load_launch(launch: Launch) -> list[int]:
            function = load_kernel(device, launch.header, launch.kernel_type).value or 0
            block_count = min(launch.block_count, _MAX_BLOCK_COUNT)
            return [function, block_count, launch.thread_count, launch.shared_bytes]

        # Compile in parallel, but start no threads if only the batch size is new.
        kernel_types = {launch.kernel_type for launch in launches}
        with ThreadPoolExecutor() as pool:
            map_launches = map if kernel_types <= _loaded_kernel_types else pool.map
            loaded_launches = list(map_launches(load_launch, launches))
        _loaded_kernel_types.update(kernel_types)
        names = "cuLaunchKernel", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"
        functions = [ctypes.cast(load_library()[name], c_void_p).value for name in names]
        context, self._device_index = _get_context(device.index).value or 0, device.index
        native = import_module("lagkernels._native")  # lazy: Triton routes do not require it
        self._launch_kernels = native.KernelSequence(
            functions, context, loaded_launches, fields
        ).launch_kernels

    def launch_kernels(self, addresses: Sequence[int]) -> None:
        """Enqueue the kernels on the current stream. It never blocks, so a graph can capture it."""
        if status := self._launch_kernels(get_current_stream(self._device_index), addresses):
            _check_status(status)
