"""Back end availability, and the routes that a call may take.

A route is a back end's name followed by its variants, such as "cuda:direct". A `_probe_*` function
returns why a back end is unavailable, or None.
"""

import functools
import os
import warnings
from importlib import import_module
from typing import Any

import torch

from lagkernels.utils.torch_compat import assume_constant_result

REFERENCE = "reference"
_DEVICE_TYPES = {"cpu": "cpu", "triton": "cuda", "cuda": "cuda"}
BACKEND_NAMES = (*_DEVICE_TYPES, REFERENCE)

route_recorders: list[set[str]] = []
_warning_keys: set[Any] = set()


@assume_constant_result
def warn_once(message: str, key: Any = None) -> None:
    """Issue a RuntimeWarning the first time that `key`, by default the message, is seen."""
    if (key := key or message) not in _warning_keys:
        _warning_keys.add(key)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@assume_constant_result
def record_route(route: str) -> None:
    """Add `route` to the set of each active `dispatch.record_routes` block."""
    for routes in route_recorders:
        routes.add(route)


def get_backend_name(route: str) -> str:
    """Return the back end of `route`: "cuda" for "cuda:direct"."""
    return route.partition(":")[0]


def validate_backend(backend: str | None) -> None:
    """Raise ValueError unless `backend` is None or starts with the name of a back end."""
    if backend not in (None, REFERENCE) and get_backend_name(str(backend)) not in _DEVICE_TYPES:
        raise ValueError(f"backend is {backend!r}; expected None or one of {list(BACKEND_NAMES)}")


def _is_triton_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _probe_cpu() -> str | None:
    try:
        import_module("lagkernels._native")
    except ImportError as error:
        return f"the compiled module does not load ({error}); install lagkernels again with pip"
    return None


def _probe_gpu() -> str | None:
    return None if torch.cuda.is_available() and torch.version.cuda else "torch sees no NVIDIA GPU"


def _probe_cuda() -> str | None:
    if reason := _probe_gpu() or _probe_cpu():
        return reason
    from lagkernels.ops.common import cuda_driver, nvrtc

    try:
        nvrtc.load_library()
        cuda_driver.load_library()
    except OSError as error:
        return f"a CUDA library does not load ({error})"
    return None


def _probe_triton() -> str | None:
    if not _is_triton_interpreted() and (reason := _probe_gpu()):
        return reason
    try:
        triton = import_module("triton")
        if not _is_triton_interpreted():
            # This builds Triton's driver module, so it fails wherever a launcher would.
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton does not start ({type(error).__name__}: {error})"
    return None


_AVAILABILITY_PROBES = {"cpu": _probe_cpu, "triton": _probe_triton, "cuda": _probe_cuda}


@functools.cache
def get_unavailable_reason(name: str) -> str | None:
    """Return why back end `name` cannot run on this machine, or None if it can."""
    return None if name == REFERENCE else _AVAILABILITY_PROBES[name]()


def _get_unsupported_reason(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why back end `name` does not support `device` and `dtype`, or None if it does."""
    is_interpreted = name == "triton" and _is_triton_interpreted()
    if _DEVICE_TYPES[name] != device.type and not is_interpreted:
        return f"the tensors are on {device}"
    if name == "triton" and dtype == torch.float64:
        return "it has no float64 kernel"
    if name != "cpu" and not is_interpreted and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{device} is older than compute capability 8.0"
    return None


def get_unusable_reason(route: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the back end of `route` cannot run on `device` in `dtype`, or None if it can."""
    name = get_backend_name(route)
    return get_unavailable_reason(name) or _get_unsupported_reason(name, device, dtype)


def get_device_routes(routes: tuple[str, ...], device: torch.device) -> list[str]:
    """Return the `routes` that run on the type of `device`."""
    return [route for route in routes if _DEVICE_TYPES[get_backend_name(route)] == device.type]


@assume_constant_result
def find_routes(
    op_name: str,
    op_routes: tuple[str, ...],
    backend: str | None,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[str, ...]:
    """Find the routes that support a device and a dtype, and warn once of each fallback.

    Args:
        op_name: The op's name, for warnings.
        op_routes: All routes of the op, in order of preference.
        backend: The route that the caller named, or None.
        device: The device of the op's tensors.
        dtype: The dtype of the first tensor.

    Returns:
        The usable routes, or only `backend`. Empty if the reference must run.

    Raises:
        ValueError: If `backend` is unknown.
        RuntimeError: If `backend` cannot run.
    """
    if backend is None:
        reasons = {
            r: get_unusable_reason(r, device, dtype) for r in get_device_routes(op_routes, device)
        }
        routes = tuple(route for route, reason in reasons.items() if not reason)
        for name in dict.fromkeys(map(get_backend_name, reasons)):
            if routes and get_unavailable_reason(name):
                warn_once(
                    f"lagkernels uses back end {get_backend_name(routes[0])!r}, because back end "
                    f"{name!r} cannot run: {get_unavailable_reason(name)}"
                )
        if not routes and device.type != "meta":
            causes = {
                f"back end {get_backend_name(route)!r} cannot run: {reason}": None
                for route, reason in reasons.items()
            }
            warn_of_reference(op_name, "; ".join(causes) or f"it has no kernel for {device.type}")
        return routes

    validate_backend(backend)
    name = get_backend_name(backend)
    if name == REFERENCE or device.type == "meta":
        return ()
    names = list(dict.fromkeys(map(get_backend_name, op_routes)))
    if name not in names:
        raise RuntimeError(f"back end {name!r} cannot run: this op has only {[*names, REFERENCE]}")
    if reason := get_unusable_reason(name, device, dtype):
        raise RuntimeError(f"back end {name!r} cannot run: {reason}")
    return (backend,)


@assume_constant_result
def warn_of_reference(op_name: str, reason: str, key: Any = None) -> None:
    """Warn of a fallback to the reference, once per op and `key` (by default, `reason`)."""
    warn_once(
        f"lagkernels uses its slower PyTorch reference for the {op_name} op, because {reason}",
        key and (op_name, key),
    )
