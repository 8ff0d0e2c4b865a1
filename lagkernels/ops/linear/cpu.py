"""The fused linear layer on the C++ kernels of csrc/linear."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common import cpu_utils, dropout
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.linear.problem import LinearProblem


class CpuKernel:
    """The `Kernel` of the fused linear layer on a CPU."""

    def __init__(self, problem: LinearProblem, instruction_set: str) -> None:
        row_count, input_size, output_size, activation, dropout_rate, dtype, self._shape = problem
        self._plan = _native.CpuLinear(
            row_count,
            input_size,
            output_size,
            cpu_utils.get_native_activation(activation),
            cpu_utils.get_native_dtype(dtype),
            dropout.compute_keep_threshold(dropout_rate),
            dropout.compute_keep_scale(dropout_rate),
            instruction_set,
        )
        self._has_activation = activation is not None

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, Tensor | None]:
        inputs = cpu_utils.make_contiguous(*tensors)
        y = inputs[0].new_empty(self._shape)
        slope = torch.empty_like(y) if save and self._has_activation else None
        self._plan.forward(torch.get_num_threads(), *cpu_utils.get_addresses([*inputs, y, slope]))
        return y, slope

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        x, weight, _, _, seed = tensors
        inputs = cpu_utils.make_contiguous(x, weight, seed, saved, grad)
        gradients, addresses = cpu_utils.allocate_gradients(tensors[:3], needs[:3])
        self._plan.backward(torch.get_num_threads(), *cpu_utils.get_addresses(inputs), *addresses)
        return [*gradients, inputs[-1] if needs[3] else None, None]


def create_kernel(problem: LinearProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: an optional instruction set.

    Raises:
        ValueError: If a variant is unknown.
    """
    return CpuKernel(problem, cpu_utils.parse_variants(variants)[0])
