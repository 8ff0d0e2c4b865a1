"""The depthwise causal convolution."""

from typing import Any

from torch import Tensor

from lagkernels.ops.common.dispatch import Op
from lagkernels.ops.conv import gpu, reference
from lagkernels.ops.conv.problem import TENSOR_TYPES, build_problem, find_batch_axes


def _run_reference(tensors: Any) -> Tensor:
    return reference.causal_conv(*tensors)


CONV_OP = Op(
    "conv",
    tensor_types=TENSOR_TYPES,
    option_types={},
    route_modules={"cpu": "lagkernels.ops.conv.cpu"},
    build_problem=build_problem,
    reference=_run_reference,
    find_batch_axes=find_batch_axes,
)


def causal_conv(
    x: Tensor, k: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """Convolve each channel with its own causal filter, which may be as long as the input.

        y[c, t] = Σ_s k[c, s] * x[c, t - s] + bias[c], for s <= t

    Args:
        x: The input, [..., C, L], oldest value first.
        k: The filters, [C, K] with K <= L. `k[c, 0]` weighs the current step, which is the
            reverse of `nn.Conv1d`'s order.
        bias: [C]. None means zeros.
        backend: As for `lag_linear`. The CPU routes are "cpu:fft" and "cpu:direct".

    Returns:
        y, with the shape, dtype and device of `x`.

    Raises:
        ValueError: For a wrong shape or device, or an unknown `backend`.
        TypeError: For a wrong type or dtype.
        RuntimeError: If the named back end cannot run.
    """
    if backend is None and isinstance(k, Tensor) and k.is_cuda:
        if k.dim() == 2 and k.shape[1] > gpu.MAX_SHORT_TAP_COUNT:
            return gpu.convolve_long_filter(x, k, bias, None)
        backend = "reference"  # torch's own depthwise kernel
    elif isinstance(backend, str) and backend.startswith(("cuda", "triton")):
        return gpu.convolve_long_filter(x, k, bias, backend)
    return CONV_OP((x, k, bias), (), backend)
