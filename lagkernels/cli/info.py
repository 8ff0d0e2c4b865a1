"""`lagkernels info`."""

import platform
from importlib import import_module
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    import torch


def info() -> None:
    """Show the versions, the hardware and which back ends can run, and check each GPU route."""
    import torch

    from lagkernels.ops.common import backends

    fields = {"python": platform.python_version()}
    fields |= {package: _get_version(package) for package in ("lagkernels", "torch", "triton")}
    fields["threads"] = str(torch.get_num_threads())
    if backends.get_unavailable_reason("cpu") is None:
        native = import_module("lagkernels._native")
        best_set, *other_sets = native.get_instruction_sets()
        fields["instruction set"] = best_set + (
            f" (also {', '.join(other_sets)})" if other_sets else ""
        )
        fields["OpenMP"] = "yes" if native.openmp else "no, so the CPU kernels use one thread"
    if backends.get_unavailable_reason("cuda") is None:
        fields["NVRTC"] = import_module("lagkernels.ops.common.nvrtc").get_version()
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    fields["GPU"] = ", ".join(map(torch.cuda.get_device_name, gpu_indices)) or "none"
    for name in backends.BACKEND_NAMES:
        reason = backends.get_unavailable_reason(name)
        if gpu_indices and name in ("triton", "cuda"):
            devices = [torch.device("cuda", index) for index in gpu_indices]
            reasons = [backends.get_unusable_reason(name, d, torch.float32) for d in devices]
            reason = reasons[0] if all(reasons) else None
        fields[f"back end {name}"] = _format_status(reason)
    for label, value in fields.items():
        typer.echo(f"{label:<20}{value}")
    for index in gpu_indices:
        print_self_checks(torch.device("cuda", index))


def _format_status(reason: str | None) -> str:
    return "ready" if reason is None else f"cannot run: {reason}"


def print_self_checks(device: "torch.device") -> None:
    """Print the self-check of each op, route and dtype on `device`.

    Each line is printed when its check ends, since a first check compiles kernels.
    """
    import torch

    from lagkernels.ops.common import backends, routing
    from lagkernels.ops.lag import LAG_OP
    from lagkernels.ops.mix import MIX_OP
    from lagkernels.ops.ridge import RIDGE_OP

    typer.echo(f"\nSelf-checks on {device}")
    for op in LAG_OP, MIX_OP, RIDGE_OP:
        for route in backends.get_device_routes(op.routes, device):
            for dtype in torch.float32, torch.float64 if op.upcasts_half else torch.bfloat16:
                reason = routing.check_default_sample(op, route, device, dtype)
                label = f"{op.name:<7}{route:<18}{str(dtype).removeprefix('torch.'):<10}"
                typer.echo(label + _format_status(reason))


def _get_version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
