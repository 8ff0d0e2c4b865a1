"""The plans of the direct route, which also ends the plans of both FFT routes."""

from collections.abc import Sequence

from lagkernels.ops.common.sizes import ceil_div
from lagkernels.ops.lag.cuda.launcher import CallPlan

_TILE_SIZE = 64


def _add_kernel(plan: CallPlan, name: str, task_count: int) -> None:
    # After an FFT route the kernel usually has no work, so it gets a small grid.
    blocks_per_multiprocessor = 1 if plan.workspace_bytes else 64
    block_count = min(task_count, blocks_per_multiprocessor * plan.multiprocessor_count)
    types = f"{plan.compute_type}, {plan.element_type}, {plan.parameter_type}"
    plan.add_kernel("direct.h", f"{name}<{types}>", block_count)


def _count_tiles(plan: CallPlan, map_count: int, length: int) -> int:
    p = plan.problem
    return (
        p.channel_count
        * map_count
        * ceil_div(p.row_count, _TILE_SIZE)
        * ceil_div(length, _TILE_SIZE)
    )


def plan_forward(plan: CallPlan, saves_slope: bool) -> None:
    """Add the forward kernels and buffers to `plan`."""
    p = plan.problem
    _add_kernel(plan, "DirectForward", _count_tiles(plan, p.maps_out, p.horizon))


def plan_backward(plan: CallPlan, needs: Sequence[bool]) -> None:
    """Add the backward kernels to `plan`. `needs` flags x, k, alpha, beta and bias."""
    p = plan.problem
    lengths = p.lookback + p.horizon - 1, p.horizon, p.lookback, p.horizon
    gradient_tasks = p.pair_count * sum(ceil_div(length, _TILE_SIZE) for length in lengths)
    _add_kernel(plan, "DirectBackward", gradient_tasks + _count_tiles(plan, p.maps_in, p.lookback))


def add_span_sums(plan: CallPlan, needs: Sequence[bool]) -> None:
    """Add the kernel that sums the partial gradients of an FFT route, if there are several."""
    fields = plan.fields
    pair_tasks = ceil_div(fields.pair_sums_size, 32) if fields.span_count > 1 else 0
    bias_tasks = ceil_div(fields.bias_sums_size, 32) if needs[4] else 0
    if pair_tasks or (bias_tasks and fields.grad_span_count > 1):
        plan.add_kernel("direct.h", f"SumSpans<{plan.compute_type}>", pair_tasks + bias_tasks)
