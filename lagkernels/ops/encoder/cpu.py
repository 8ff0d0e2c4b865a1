"""The fused encoder layer on the C++ kernels of csrc/encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common import cpu_utils, dropout
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.encoder.problem import EncoderProblem


class CpuKernel:
    """The `Kernel` of the fused encoder layer on a CPU."""

    def __init__(self, problem: EncoderProblem, instruction_set: str) -> None:
        self._plan = _native.CpuEncoder(
            [*problem[:4], *problem.layer_sizes, *problem.saved_strides],
            problem.has_mixer_residual,
            cpu_utils.get_native_dtype(problem.dtype),
            [
                (dropout.compute_keep_threshold(p), dropout.compute_keep_scale(p)) if p else None
                for p in problem.dropout_ps
            ],
            instruction_set,
        )
        self._shape, self._saved_shape = problem.shape, problem.saved_shape

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, Tensor | None]:
        inputs = cpu_utils.make_contiguous(*tensors)
        y = inputs[0].new_empty(self._shape)
        saved = y.new_empty(self._saved_shape) if save else None
        self._plan.forward(
            torch.get_num_threads(),
            cpu_utils.get_addresses(inputs),
            *cpu_utils.get_addresses([saved, y]),
        )
        return y, saved

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        saved, grad, *inputs = cpu_utils.make_contiguous(saved, grad, *tensors)
        gradients, gradient_addresses = cpu_utils.allocate_gradients(tensors, needs)
        self._plan.backward(
            torch.get_num_threads(),
            cpu_utils.get_addresses(inputs),
            *cpu_utils.get_addresses([saved, grad]),
            gradient_addresses,
        )
        return gradients


def create_kernel(problem: EncoderProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: an optional instruction set.

    Raises:
        ValueError: If a variant is unknown.
    """
    return CpuKernel(problem, cpu_utils.parse_variants(variants)[0])
