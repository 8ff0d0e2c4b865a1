"""The mixer on the C++ kernels of csrc/mix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common import cpu_utils, dropout
from lagkernels.ops.common.arguments import check_null_address
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.mix.problem import MixProblem


class CpuKernel:
    """The `Kernel` of the mixer on a CPU."""

    def __init__(self, problem: MixProblem, instruction_set: str) -> None:
        row_count, basis_count, patch_count, width, dropout_rate, dtype, _ = problem
        self._plan = _native.CpuMix(
            row_count,
            basis_count,
            patch_count,
            width,
            cpu_utils.get_native_dtype(dtype),
            dropout.compute_keep_threshold(dropout_rate),
            dropout.compute_keep_scale(dropout_rate),
            instruction_set,
        )
        self._values_layout = cpu_utils.KernelLayout(row_count, patch_count, width)
        self._grad_layout = cpu_utils.KernelLayout(row_count, patch_count, width)
        self._is_half = dtype.itemsize == 2

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, None]:
        # The fast path has no loops or helper calls, whose overhead exceeds a small call's time.
        # `:=` keeps a copy alive until the kernel returns.
        values, logits, bases, seed = tensors
        if values.is_contiguous():
            out, strides = torch.empty_like(values), None
        else:
            out = values.new_empty(values.shape)
            values, strides = self._values_layout.resolve_strides(values)
        self._plan.forward(
            torch.get_num_threads(),
            self._is_half and cpu_utils.has_half_parameters(logits, bases),
            values.data_ptr() or check_null_address(values),
            strides,
            (logits := logits.contiguous()).data_ptr() or check_null_address(logits),
            (bases := bases.contiguous()).data_ptr() or check_null_address(bases),
            0 if seed is None else seed.data_ptr(),
            out.data_ptr(),
        )
        return out, None

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        values, logits, bases, seed = tensors
        values, strides = self._values_layout.resolve_strides(values)
        grad, grad_strides = self._grad_layout.resolve_strides(grad)
        gradients, addresses = cpu_utils.allocate_gradients(tensors, needs)
        self._plan.backward(
            torch.get_num_threads(),
            self._is_half and cpu_utils.has_half_parameters(logits, bases),
            values.data_ptr() or check_null_address(values),
            strides,
            grad.data_ptr(),
            grad_strides,
            (logits := logits.contiguous()).data_ptr() or check_null_address(logits),
            (bases := bases.contiguous()).data_ptr() or check_null_address(bases),
            0 if seed is None else seed.data_ptr(),
            *addresses[:3],
        )
        return gradients


def create_kernel(problem: MixProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: an optional instruction set.

    Raises:
        ValueError: If a variant is unknown.
    """
    return CpuKernel(problem, cpu_utils.parse_variants(variants)[0])
