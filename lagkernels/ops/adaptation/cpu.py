"""The channel adaptation on the C++ kernels of csrc/adaptation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.adaptation.problem import AdaptationProblem
from lagkernels.ops.common import cpu_utils
from lagkernels.ops.common.interfaces import Tensors


class CpuKernel:
    """The `Kernel` of the channel adaptation on a CPU."""

    def __init__(self, problem: AdaptationProblem, instruction_set: str) -> None:
        dtype, self._shape = cpu_utils.get_native_dtype(problem.dtype), problem.shape
        self._plan = _native.CpuAdaptation(*problem[:5], dtype, instruction_set)

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, None]:
        inputs = cpu_utils.make_contiguous(*tensors)
        y = inputs[0].new_empty(self._shape)
        self._plan.forward(torch.get_num_threads(), *cpu_utils.get_addresses([*inputs, y]))
        return y, None

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        inputs = cpu_utils.make_contiguous(*tensors, grad)
        gradients, addresses = cpu_utils.allocate_gradients(tensors, needs)
        self._plan.backward(torch.get_num_threads(), *cpu_utils.get_addresses(inputs), *addresses)
        return gradients


def create_kernel(problem: AdaptationProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes of a call.
        variants: The rest of the `backend` string: an optional instruction set.

    Raises:
        ValueError: If a variant is unknown.
    """
    return CpuKernel(problem, cpu_utils.parse_variants(variants)[0])
