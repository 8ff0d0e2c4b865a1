"""The plans of the FFT in shared memory. csrc/lag/cuda/fft defines the buffer layouts."""

from collections.abc import Sequence
from math import prod

from lagkernels import _native
from lagkernels.ops.common import cuda_driver
from lagkernels.ops.common.sizes import ceil_div
from lagkernels.ops.lag.cuda import direct
from lagkernels.ops.lag.cuda.launcher import SCALING_BYTES, CallPlan

_POINT_BYTES = 16
_MAX_PARTIAL_BYTES = 1 << 28


class _Geometry:
    """The sizes of one plan. Creating it adds the tables and the kernel that fills them."""

    def __init__(self, plan: CallPlan) -> None:
        p, self.value_bytes = plan.problem, plan.compute_dtype.itemsize
        self.max_shared_bytes = cuda_driver.get_max_shared_bytes(p.device)
        radices = _native.choose_block_fft(
            ceil_div(p.lookback + p.horizon - 1, 2), self.max_shared_bytes // (2 * _POINT_BYTES) - 8
        )
        size = prod(radices)
        self.base_type = f"FftKernel<{', '.join(map(str, [plan.compute_type, *radices[1:]]))}>"
        self.thread_count = min(ceil_div(size, 8 * 32) * 32, 256)
        self.point_count = 8 * (size // 8 | 1)
        self.bins_bytes = self.point_count * 2 * self.value_bytes
        self.tile_count = ceil_div(p.row_count, 8 // self.value_bytes)
        input_size, self.output_size = (size << (n > size) for n in (p.lookback, p.horizon))
        table_size = 2 * size + input_size + self.output_size
        self.sums_size = table_size + self.output_size

        plan.add_buffer("scalings", p.pair_count * SCALING_BYTES)
        plan.add_buffer("twiddles", 4 * size * self.value_bytes)
        plan.add_buffer("tables", p.pair_count * (table_size + 4) * self.value_bytes)
        block_count = min(p.pair_count, 8 * plan.multiprocessor_count)
        kernel = f"FftPrepare<{self.base_type}, {plan.parameter_type}>"
        plan.add_kernel("fft/pairs.h", kernel, block_count, 256, self.bins_bytes)


def plan_forward(plan: CallPlan, saves_slope: bool) -> None:
    """Add the forward kernels and buffers to `plan`."""
    p, geometry = plan.problem, _Geometry(plan)
    plan.add_kernel(
        "fft/forward.h",
        f"FftForward<{geometry.base_type}, {plan.element_type}, {plan.parameter_type}>",
        geometry.tile_count * p.channel_count * p.maps_out,
        geometry.thread_count,
        geometry.point_count * _POINT_BYTES + (p.maps_in > 1) * geometry.output_size * 8,
    )
    direct.plan_forward(plan, saves_slope)


def _choose_span_count(plan: CallPlan, geometry: _Geometry, shared_bytes: int) -> int:
    """One full wave of blocks or, if whole spans would leave much of it empty, several."""
    p = plan.problem
    resident_blocks = min(
        (384 if geometry.value_bytes == 4 else 256) // geometry.thread_count,
        (geometry.max_shared_bytes + 1024) // (shared_bytes + 1024),
    )
    wave_blocks, span_tasks = (
        plan.multiprocessor_count * resident_blocks,
        p.channel_count * p.maps_in,
    )
    if 8 * span_tasks <= wave_blocks:
        span_count = wave_blocks // span_tasks
    else:
        span_count = ceil_div(4 * wave_blocks, span_tasks)
    max_span_count = _MAX_PARTIAL_BYTES // (plan.fields.pair_sums_size * geometry.value_bytes)
    return max(min(span_count, max_span_count, geometry.tile_count), 1)


def plan_backward(plan: CallPlan, needs: Sequence[bool]) -> None:
    """Add the backward kernels to `plan`. `needs` flags x, k, alpha, beta and bias."""
    p, fields, geometry = plan.problem, plan.fields, _Geometry(plan)
    sums_bytes = geometry.sums_size * geometry.value_bytes
    shared_bytes = 2 * geometry.point_count * _POINT_BYTES
    sums_fit = shared_bytes + sums_bytes <= geometry.max_shared_bytes
    shared_bytes += sums_fit * sums_bytes
    fields.pair_sums_size = p.pair_count * geometry.sums_size
    fields.span_count = _choose_span_count(plan, geometry, shared_bytes)
    task_count = fields.span_count * p.channel_count * p.maps_in
    plan.add_buffer("pair_sums", fields.span_count * p.pair_count * sums_bytes)
    if not sums_fit:
        plan.add_buffer("running_sums", task_count * sums_bytes)
    if needs[0] and p.maps_out > 1 and p.dtype.itemsize == 2:
        plan.add_buffer("dx_sums", p.row_count * p.channel_count * p.maps_in * p.lookback * 4)

    kernel = f"FftBackward<{geometry.base_type}, {plan.element_type}>"
    plan.add_kernel("fft/backward.h", kernel, task_count, geometry.thread_count, shared_bytes)
    if any(needs[1:]):
        direct.add_span_sums(plan, needs)
        kernel = f"FftFinish<{geometry.base_type}, {plan.parameter_type}>"
        plan.add_kernel("fft/pairs.h", kernel, p.pair_count, 256, geometry.bins_bytes)
    direct.plan_backward(plan, needs)
