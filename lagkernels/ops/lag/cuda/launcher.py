"""The plan, the arguments and the launch of a call, for all CUDA routes of the lag op."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels.ops.common import cpu_utils, cuda_driver
from lagkernels.ops.common.arguments import check_null_address
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.common.sizes import round_up
from lagkernels.ops.lag.fallbacks import get_fallback_flag, warn_of_amplification
from lagkernels.ops.lag.problem import LagProblem

CPP_TYPES = {
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
SCALING_BYTES = 16  # of a PairScaling
_NO_GRADIENTS = (0,) * 5

# LagArguments in csrc/lag/cuda/arguments.h: the addresses of one call, then these.
_LONG_FIELDS = (
    *("fallback_flag", "row_count", "channel_count"),
    *("scalings", "twiddles", "tables", "bias_tables", "running_sums", "pair_sums", "bias_sums"),
    *("dx_sums", "packed_x", "packed_grad", "x_exponents", "grad_exponents"),
    *("pair_sums_size", "bias_sums_size"),
)
_INT_FIELDS = (
    *("maps_in", "maps_out", "lookback", "horizon", "span_count", "x_span_count"),
    *("grad_span_count", "chunk_row_count", "activation", "padding"),
)


class _Fields(ctypes.Structure):
    __slots__ = ()  # so that a misspelt name raises
    _fields_ = (
        *((name, ctypes.c_int64) for name in _LONG_FIELDS),
        *((name, ctypes.c_int32) for name in _INT_FIELDS),
    )


class CallPlan:
    """The launches of one direction, and the layout of their workspace. A route fills it in."""

    def __init__(self, problem: LagProblem, parameter_dtype: torch.dtype) -> None:
        self.problem = p = problem
        self.compute_dtype = torch.promote_types(p.dtype, torch.float32)
        self.compute_type, self.element_type, self.parameter_type = (
            CPP_TYPES[dtype] for dtype in (self.compute_dtype, p.dtype, parameter_dtype)
        )
        self.multiprocessor_count = cuda_driver.get_multiprocessor_count(p.device)
        self.workspace_bytes = 0
        self.launches: list[cuda_driver.Launch] = []
        self.fields = _Fields(
            row_count=p.row_count,
            channel_count=p.channel_count,
            maps_in=p.maps_in,
            maps_out=p.maps_out,
            lookback=p.lookback,
            horizon=p.horizon,
            activation=cpu_utils.get_native_activation(p.activation).value,
        )

    def add_buffer(self, name: str, byte_count: int) -> None:
        """Reserve `byte_count` bytes of the workspace, and set the field `name` to their offset."""
        setattr(self.fields, name, self.workspace_bytes)
        self.workspace_bytes += round_up(byte_count, 256)

    def add_kernel(
        self,
        header: str,
        kernel_type: str,
        block_count: int,
        thread_count: int = 256,
        shared_bytes: int = 0,
    ) -> None:
        """Append a launch of the struct `kernel_type`, defined in csrc/lag/cuda/`header`."""
        self.launches.append(
            cuda_driver.Launch(
                f"lag/cuda/{header}", kernel_type, block_count, thread_count, shared_bytes
            )
        )


Planner = Callable[[CallPlan, Any], None]


class CudaKernel:
    """Runs the plans that `plan_forward(plan, saves_slope)` and `plan_backward(plan, needs)` make.

    `fallback_flag.value` turns 1 some time after a call has replaced its FFT by direct sums.
    """

    def __init__(
        self, problem: LagProblem, variant: str, plan_forward: Planner, plan_backward: Planner
    ) -> None:
        self._problem = problem
        self._plan_forward, self._plan_backward = plan_forward, plan_backward
        self._plans: dict[Any, tuple[cuda_driver.KernelSequence, int]] = {}
        self._is_half = problem.dtype.itemsize == 2
        self.fallback_flag = get_fallback_flag(problem, variant)

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, Tensor | None]:
        p = self._problem
        y = tensors[0].new_empty(p.shape)
        slope = torch.empty_like(y) if save and p.activation else None
        if p.row_count:
            self._launch_plan(
                self._plan_forward, slope is not None, (*tensors, y, slope), _NO_GRADIENTS
            )
        return y, slope

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        gradients, addresses = cpu_utils.allocate_gradients(tensors, needs)
        if not self._problem.row_count:
            return [g if g is None else g.zero_() for g in gradients]
        self._launch_plan(self._plan_backward, tuple(needs), (*tensors, grad, saved), addresses)
        return gradients

    def _launch_plan(
        self, planner: Planner, plan_options: Any, tensors: Any, gradients: Sequence[int]
    ) -> None:
        """`tensors` are x, the four parameters, y or its gradient, and the slope."""
        has_half_parameters = self._is_half and cpu_utils.has_half_parameters(*tensors[1:5])
        plan = self._plans.get((plan_options, has_half_parameters))
        if plan is None:
            plan = self._create_plan(planner, plan_options, tensors[1].dtype)
            self._plans[plan_options, has_half_parameters] = plan
        if self.fallback_flag.value:
            warn_of_amplification()
        kernels, workspace_bytes = plan
        # A copy or the workspace may be freed on return: the allocator reuses it in stream order.
        addresses, copies = [], []
        for t in tensors:
            if t is not None and not t.is_contiguous():
                copies.append(t := t.contiguous())
            addresses.append(0 if t is None else t.data_ptr() or check_null_address(t))
        workspace = (
            tensors[0].new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        )
        kernels.launch_kernels(
            [*addresses, *gradients, 0 if workspace is None else workspace.data_ptr()]
        )

    def _create_plan(
        self, planner: Planner, plan_options: Any, parameter_dtype: torch.dtype
    ) -> tuple[cuda_driver.KernelSequence, int]:
        plan = CallPlan(self._problem, parameter_dtype)
        planner(plan, plan_options)
        if plan.workspace_bytes:
            plan.fields.fallback_flag = ctypes.addressof(self.fallback_flag)
        kernels = cuda_driver.KernelSequence(
            self._problem.device, plan.launches, bytes(plan.fields)
        )
        return kernels, plan.workspace_bytes
