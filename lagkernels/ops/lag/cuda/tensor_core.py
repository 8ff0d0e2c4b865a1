"""The plans of the FFT on tensor cores. csrc/lag/cuda/tensor_core defines the buffer layouts."""

from collections.abc import Sequence

from lagkernels.ops.common import cuda_driver
from lagkernels.ops.common.sizes import ceil_div
from lagkernels.ops.lag.cuda import direct
from lagkernels.ops.lag.cuda.launcher import SCALING_BYTES, CallPlan

_TILE_BYTES = 512
_BLOCK_WARPS = 8
_MAX_CHUNK_ROWS = 16  # bounds the range and the rounding error of a float16 sum
_STATIC_SHARED_BYTES = 256
_MAX_PARTIAL_BYTES = 1 << 28


class _Geometry:
    """The sizes of one plan. `warp_count` warps hold a row, in `tile_count` tiles each."""

    def __init__(self, plan: CallPlan) -> None:
        self._plan, p = plan, plan.problem
        length = max(p.lookback, p.horizon)
        self.warp_count = 1 << p.length_class
        self.tile_count = min(ceil_div(length, 256), 4)
        self.size = 256 * self.tile_count * self.warp_count
        self.group_count = _BLOCK_WARPS // self.warp_count
        self.table_bytes = 4 * self.tile_count * self.warp_count * _TILE_BYTES
        self.base_type = (
            f"TensorCoreKernel<{plan.element_type}, {plan.parameter_type}, "
            f"{self.tile_count}, {self.warp_count}>"
        )

    def add_packed_rows(self, name: str, map_count: int) -> int:
        """Add the buffers of "x" or "grad". Returns the number of blocks that fill them."""
        plan, p = self._plan, self._plan.problem
        series_count = p.channel_count * map_count
        plan.add_buffer(f"packed_{name}", p.row_count * series_count * self.size * 2)
        plan.add_buffer(f"{name}_exponents", p.row_count * series_count * 4)
        span_count = min(
            ceil_div(4 * plan.multiprocessor_count, series_count),
            ceil_div(p.row_count, 4 * self.group_count),
        )
        setattr(plan.fields, f"{name}_span_count", span_count)
        return series_count * span_count

    def add_preparation(self, packed_maps: dict[str, int]) -> None:
        """Add the tables, the packed rows of these tensors, and the kernel that fills them."""
        plan, p = self._plan, self._plan.problem
        plan.add_buffer("scalings", p.pair_count * SCALING_BYTES)
        plan.add_buffer("tables", p.pair_count * self.table_bytes)
        plan.add_buffer("bias_tables", p.channel_count * p.maps_out * self.size * 4)
        block_count = p.pair_count + sum(
            self.add_packed_rows(*item) for item in packed_maps.items()
        )
        shared_bytes = _BLOCK_WARPS * self.tile_count * 2 * _TILE_BYTES
        kernel = f"TensorCorePrepare<{self.base_type}>"
        plan.add_kernel("tensor_core/pairs.h", kernel, block_count, 256, shared_bytes)


def _choose_span_count(
    plan: CallPlan, span_tasks: int, group_count: int, max_span_count: int = 2**30
) -> int:
    """The number of spans of rows that finishes first, with one block on each multiprocessor."""
    row_count, wave_blocks = plan.problem.row_count, plan.multiprocessor_count

    def estimate_time(span_count: int) -> int:
        # A task's start and end cost about as much as two rows.
        waves = ceil_div(span_count * span_tasks, wave_blocks)
        return waves * (ceil_div(row_count, span_count * group_count) + 2)

    limit = min(ceil_div(row_count, group_count), max_span_count)
    counts = (max(min(waves * wave_blocks // span_tasks, limit), 1) for waves in range(1, 9))
    return min(counts, key=estimate_time)


def plan_forward(plan: CallPlan, saves_slope: bool) -> None:
    """Add the forward kernels and buffers to `plan`. `saves_slope` is True if backward follows."""
    p, geometry = plan.problem, _Geometry(plan)
    is_packed = p.maps_out > 1
    geometry.add_preparation({"x": p.maps_in} if is_packed else {})
    span_tasks = p.channel_count * p.maps_out
    plan.fields.span_count = _choose_span_count(plan, span_tasks, geometry.group_count)
    options = f"Activation::{p.activation or 'none'}, {str(is_packed).lower()}"
    plan.add_kernel(
        "tensor_core/forward.h",
        f"TensorCoreForward<{geometry.base_type}, {options}>",
        min(plan.fields.span_count * span_tasks, plan.multiprocessor_count),
        32 * _BLOCK_WARPS,
        (1 + (geometry.warp_count > 1) * geometry.group_count) * geometry.table_bytes,
    )
    if saves_slope and p.activation == "relu":
        kernel = f"RefineSlopes<{plan.element_type}, {plan.parameter_type}>"
        block_count = ceil_div(p.row_count * span_tasks * p.horizon, 2048)
        plan.add_kernel("tensor_core/forward.h", kernel, block_count)
    direct.plan_forward(plan, saves_slope)


def _fit_shared_memory(plan: CallPlan, geometry: _Geometry, holds_dx: bool) -> tuple[int, int, int]:
    """The groups in a backward block, the rows of a chunk for each, and the shared bytes."""
    available_bytes = cuda_driver.get_max_shared_bytes(plan.problem.device) - _STATIC_SHARED_BYTES
    row_bytes = holds_dx * geometry.size * 2
    group_count = geometry.group_count
    while True:
        fixed_bytes = (2 + group_count) * geometry.table_bytes
        chunk_rows = (available_bytes - fixed_bytes) // max(group_count * row_bytes, 1)
        chunk_rows = min(chunk_rows, _MAX_CHUNK_ROWS)
        if chunk_rows >= 4 or group_count == 1:
            return group_count, chunk_rows, fixed_bytes + group_count * chunk_rows * row_bytes
        group_count //= 2


def plan_backward(plan: CallPlan, needs: Sequence[bool]) -> None:
    """Add the backward kernels to `plan`. `needs` flags x, k, alpha, beta and bias."""
    p, fields, geometry = plan.problem, plan.fields, _Geometry(plan)
    geometry.add_preparation({"x": p.maps_in, "grad": p.maps_out})
    group_count, fields.chunk_row_count, shared_bytes = _fit_shared_memory(
        plan, geometry, needs[0] and p.maps_out > 1
    )
    span_tasks = p.channel_count * p.maps_in
    fields.pair_sums_size = p.pair_count * 4 * geometry.size
    max_span_count = _MAX_PARTIAL_BYTES // (4 * fields.pair_sums_size)
    fields.span_count = _choose_span_count(plan, span_tasks, group_count, max_span_count)
    plan.add_buffer("pair_sums", fields.span_count * fields.pair_sums_size * 4)
    if needs[4]:
        fields.bias_sums_size = p.channel_count * p.maps_out * geometry.size
        plan.add_buffer("bias_sums", fields.grad_span_count * fields.bias_sums_size * 4)
    plan.add_kernel(
        "tensor_core/backward.h",
        f"TensorCoreBackward<{geometry.base_type}>",
        min(fields.span_count * span_tasks, plan.multiprocessor_count),
        32 * geometry.warp_count * group_count,
        shared_bytes,
    )
    if any(needs[1:]):
        direct.add_span_sums(plan, needs)
        kernel, thread_count = f"TensorCoreFinish<{geometry.base_type}>", 64 * geometry.warp_count
        plan.add_kernel(
            "tensor_core/pairs.h", kernel, p.pair_count, thread_count, geometry.table_bytes
        )
    direct.plan_backward(plan, needs)
