"""The dtype and device rules that all ops share."""

from typing import Any

import torch
from torch import Tensor

from lagkernels.ops.common.interfaces import Tensors
from lagkernels.utils.torch_compat import get_fp32_precision, is_zero_tensor

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_FLOAT_DTYPES = (torch.float32, torch.float64, *_HALF_DTYPES)


def apply_autocast(tensors: Tensors, upcasts_half: bool = False) -> tuple[Tensors, bool]:
    """Cast an op's tensors to their autocast dtypes.

    The first tensor takes the autocast dtype. The others are small parameters, which kernels read
    in float32: that avoids their casts and preserves the precision of a scale near 1.

    Args:
        tensors: The op's tensor arguments.
        upcasts_half: Whether the first tensor takes float32 too.

    Returns:
        The tensors, and whether autocast is enabled on their device.
    """
    first = tensors[0]
    if not isinstance(first, Tensor) or first.is_meta:
        return tensors, False
    if not torch.is_autocast_enabled(first.device.type):
        return tensors, False
    first_dtype = torch.float32 if upcasts_half else torch.get_autocast_dtype(first.device.type)
    dtypes = [first_dtype] + [torch.float32] * (len(tensors) - 1)
    return [
        t.to(dtype) if isinstance(t, Tensor) and t.dtype in (torch.float32, *_HALF_DTYPES) else t
        for t, dtype in zip(tensors, dtypes, strict=True)
    ], True


def get_dot_precision(dtype: torch.dtype) -> str | None:
    """Return `input_precision` for `tl.dot` under torch's TF32 setting; None unless float32."""
    if dtype != torch.float32:
        return None
    # `torch.backends.cuda.matmul.fp32_precision` without its slow lookup. It also reflects the
    # legacy `allow_tf32` flags, whose getters raise once `fp32_precision` has been set.
    return "tf32" if get_fp32_precision("cuda", "matmul") == "tf32" else "tf32x3"


def check_null_address(tensor: Tensor) -> int:
    """Return 0 for an empty tensor, as in `tensor.data_ptr() or check_null_address(tensor)`.

    Raises:
        RuntimeError: If the storage has been freed, as by sharding or offloading. A kernel would
            treat its null address as an omitted argument.
    """
    if tensor.numel() and not tensor.is_meta:
        raise RuntimeError(
            f"an argument of shape {list(tensor.shape)} has no values: its storage has been freed"
        )
    return 0


def materialize_tensors(tensors: Tensors) -> list[Any]:
    """Return `tensors` with torch's lazy zeros and lazy negations written to memory.

    Raises:
        RuntimeError: If a tensor's storage has been freed.
    """
    materialized = list(tensors)
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if is_zero_tensor(tensor):
            tensor = tensor.clone()
        elif not tensor.data_ptr():
            check_null_address(tensor)
        materialized[index] = tensor.resolve_neg()
    return materialized


def validate_tensors(
    tensor_types: dict[str, str], tensors: Tensors, allows_float32_parameters: bool
) -> Tensor:
    """Validate that all tensors are dense, floating point, and of one dtype and device.

    Args:
        tensor_types: "Tensor" or "Tensor?" by argument name. "seed" comes from
            `dropout.draw_seed`, and is not validated.
        tensors: The arguments, in the same order.
        allows_float32_parameters: Whether float32 may follow a half-precision first tensor.

    Returns:
        The first tensor.

    Raises:
        TypeError: For a wrong type, layout or dtype.
        ValueError: For a wrong device.
    """
    first_name, first = next(iter(tensor_types)), tensors[0]
    for (name, type_name), t in zip(tensor_types.items(), tensors, strict=True):
        if name == "seed" or (t is None and type_name == "Tensor?"):
            continue
        if not isinstance(t, Tensor):
            raise TypeError(f"{name} is of type {type(t).__name__}; expected a torch.Tensor")
        assert first is not None
        if t.layout != torch.strided or t.is_nested:
            raise TypeError(f"{name} is sparse or nested ({t.layout}); expected a dense tensor")
        if t.dtype not in _FLOAT_DTYPES:
            raise TypeError(
                f"{name} has dtype {t.dtype}; expected float16, bfloat16, float32 or float64"
            )
        if t.device != first.device:
            raise ValueError(f"{name} is on {t.device}; expected {first.device}, like {first_name}")
        is_upcast = (
            allows_float32_parameters and first.dtype in _HALF_DTYPES and t.dtype == torch.float32
        )
        if t.dtype != first.dtype and not is_upcast:
            raise TypeError(
                f"{name} has dtype {t.dtype}; expected {first.dtype}, like {first_name}"
            )
    assert first is not None
    return first
