"""Argument conversion for the native kernels of all ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common.arguments import check_null_address
from lagkernels.ops.common.interfaces import Tensors

_INSTRUCTION_SETS = ("avx512", "avx2", "portable")


def parse_variants(variants: list[str], routes: tuple[str, ...] = ()) -> tuple[str, str | None]:
    """Parse the words of a `backend` string that follow "cpu".

    Args:
        variants: Instruction set and route names, in any order.
        routes: The route names of this op.

    Returns:
        The instruction set, by default the fastest supported, and the route or None.

    Raises:
        ValueError: If a variant is neither.
    """
    instruction_set, route = _native.get_instruction_sets()[0], None
    for variant in variants:
        if variant in _INSTRUCTION_SETS:
            instruction_set = variant
        elif variant in routes:
            route = variant
        else:
            known_variants = [*_INSTRUCTION_SETS, *routes]
            raise ValueError(
                f"back end 'cpu' has no variant {variant!r}; expected one of {known_variants}"
            )
    return instruction_set, route


def get_native_dtype(dtype: torch.dtype) -> _native.Dtype:
    """Return the C++ enumerator for a floating-point `dtype`."""
    return _native.Dtype.__members__[str(dtype).removeprefix("torch.")]


def get_native_activation(name: str | None) -> _native.Activation:
    """Return the C++ enumerator for "gelu", "relu" or None."""
    return _native.Activation.__members__[name or "none"]


class KernelLayout:
    """Maps tensors of one shape to the `sizes` of a kernel's axes."""

    def __init__(self, *sizes: int) -> None:
        self._sizes = sizes
        # Caches the last input's strides and their result: `reshape` costs half of a small call.
        self._cached_strides: tuple[Any, Any] = None, None

    def resolve_strides(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...] | None]:
        """Return `tensor` and its strides for the kernel's axes, or None if it is contiguous.

        The result is a copy only if no view with those axes exists.
        """
        if tensor.is_contiguous():
            return tensor, None
        tensor, (input_strides, kernel_strides) = tensor.resolve_neg(), self._cached_strides
        if tensor.stride() == input_strides:
            return tensor, kernel_strides
        reshaped = tensor.reshape(self._sizes)
        if reshaped.data_ptr() == tensor.data_ptr():
            self._cached_strides = tensor.stride(), reshaped.stride()
        return reshaped, reshaped.stride()


def has_half_parameters(first: Tensor, *others: Tensor | None) -> bool:
    """Return whether the parameters of a half-precision call are half precision, not float32.

    Raises:
        TypeError: If their dtypes differ.
    """
    for t in others:
        if t is not None and t.dtype is not first.dtype:
            raise TypeError(f"the parameters are {first.dtype} and {t.dtype}; expected one dtype")
    return first.dtype is not torch.float32


def make_contiguous(*tensors: Tensor | None) -> list[Any]:
    """Return contiguous tensors. Keep the result while a kernel runs: it may own the copies."""
    return [t if t is None else t.contiguous() for t in tensors]


def allocate_gradients(
    tensors: Any, needs: Sequence[bool]
) -> tuple[list[Tensor | None], list[int]]:
    """Return a contiguous gradient for each tensor that `needs` one, and their addresses."""
    gradients: list[Tensor | None] = [None] * len(needs)
    gradient_addresses = [0] * len(needs)
    for i, t in enumerate(tensors):
        if needs[i]:
            gradients[i] = gradient = (
                torch.empty_like(t) if t.is_contiguous() else t.new_empty(t.shape)
            )
            gradient_addresses[i] = gradient.data_ptr()
    return gradients, gradient_addresses


def get_addresses(tensors: Tensors) -> list[int]:
    """Return the address of each tensor's data, and 0 for None."""
    return [0 if t is None else t.data_ptr() or check_null_address(t) for t in tensors]
