"""The causal convolution on the C++ kernels of csrc/conv."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common import backends, cpu_utils
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.conv.problem import ConvProblem

# A plan holds the FFT's tables, and is independent of the row count.
_create_plan = functools.lru_cache(maxsize=64)(_native.CpuConv)


class CpuKernel:
    """The `Kernel` of the convolution on a CPU. With `route` None, each call takes the cheapest."""

    def __init__(self, problem: ConvProblem, instruction_set: str, route: str | None) -> None:
        row_count, channel_count, length, tap_count, dtype, _ = problem
        self._plan = _create_plan(
            channel_count,
            length,
            tap_count,
            cpu_utils.get_native_dtype(dtype),
            instruction_set,
            getattr(_native.ConvRoute, route) if route else None,
        )
        self._row_count, self._is_half = row_count, dtype.itemsize == 2
        self._x_layout = cpu_utils.KernelLayout(row_count, channel_count, length)
        self._grad_layout = cpu_utils.KernelLayout(row_count, channel_count, length)

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, None]:
        x, k, bias = tensors
        y = torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)
        if self._is_half:
            k, bias = k.float(), bias if bias is None else bias.float()
        self._run_pass(x, None, k, bias if bias is None else bias.contiguous(), y, None, None)
        return y, None

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        x, k, bias = tensors
        if self._is_half:
            k, bias = k.float(), bias if bias is None else bias.float()
        gradients, _ = cpu_utils.allocate_gradients((x, k, bias), needs)
        self._run_pass(x, grad, k, None, *gradients)
        return [g if g is None else g.to(t.dtype) for g, t in zip(gradients, tensors, strict=True)]

    def _run_pass(self, x: Tensor, grad: Tensor | None, k: Tensor, *others: Tensor | None) -> None:
        """`others` are the bias, y or dx, dk and dbias, all contiguous."""
        x, x_strides = self._x_layout.resolve_strides(x)
        grad, grad_strides = (
            (None, None) if grad is None else self._grad_layout.resolve_strides(grad)
        )
        tensors = x, grad, k.contiguous(), *others
        if self._plan.run_pass(
            self._row_count,
            torch.get_num_threads(),
            grad is not None,
            x_strides,
            grad_strides,
            *cpu_utils.get_addresses(tensors),
        ):
            backends.warn_once(
                "lagkernels uses slower direct sums for a causal_conv, because the range of k "
                "would take the FFT past the op's error bound"
            )


def create_kernel(problem: ConvProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes of a call.
        variants: The rest of the `backend` string: an optional instruction set and route.

    Raises:
        ValueError: If a variant is unknown.
    """
    routes = tuple(_native.ConvRoute.__members__)
    return CpuKernel(problem, *cpu_utils.parse_variants(variants, routes))
