"""The sizes of one lag call, validated from its arguments."""

import math
from typing import Any, NamedTuple

import torch

from lagkernels.ops.common import cuda_driver
from lagkernels.ops.common.activations import validate_activation
from lagkernels.ops.common.interfaces import Options, Tensors
from lagkernels.ops.common.sizes import ALIGNMENT, round_up
from lagkernels.utils.torch_compat import assume_constant_result

# These bound the rounding error and the range of a float16 sum over maps.
_MAX_TENSOR_CORE_MAPS = {torch.float16: 32, torch.bfloat16: 256}


class LagProblem(NamedTuple):
    """The sizes of one lag call.

    Kernels view x as [rows, channels, maps_in, lookback] and y as [rows, channels, maps_out,
    horizon], and give each parameter a leading `channels` axis. A shared operator has 1 channel.
    """

    row_count: int
    channel_count: int
    maps_in: int
    maps_out: int
    lookback: int
    horizon: int
    activation: str | None
    dtype: torch.dtype
    """The dtype of x and y. Under autocast the parameters are float32."""
    shape: tuple[int, ...]
    """The shape of y, with its original batch axes."""
    device: torch.device

    @property
    def saved_shape(self) -> tuple[int, ...] | None:
        """Forward saves the activation's slope at each output, so backward needs no product."""
        return None if self.activation is None else self.shape

    @property
    def pair_count(self) -> int:
        """The number of Toeplitz operators."""
        return self.channel_count * self.maps_out * self.maps_in

    @property
    def length_class(self) -> int:
        """0 up to 1,024 values, 1 up to 2,048 and 2 above: a tensor-core row takes 2ⁿ warps."""
        length = max(self.lookback, self.horizon)
        return (length > 1024) + (length > 2048)

    def get_matrix_dtype(self) -> torch.dtype:
        """Return the dtype of the dense route's matrix.

        Weights can exceed float16's range, and rounding them flips ReLU's slopes.
        """
        uses_bfloat16 = self.dtype == torch.bfloat16 and self.activation != "relu"
        return torch.bfloat16 if uses_bfloat16 else torch.float32

    def get_matrix_bytes(self) -> int:
        """Return the size of the dense route's matrix or its gradient, which never coexist."""
        element_count = round_up(self.horizon, ALIGNMENT) * round_up(self.lookback, ALIGNMENT)
        return self.pair_count * element_count * self.get_matrix_dtype().itemsize

    def get_unsupported_reason(self, route: str) -> str | None:
        lag_count = self.lookback + self.horizon - 1
        # Offsets within a pair are 32-bit.
        if route.startswith(("triton", "cuda")) and lag_count > 2**27:
            return f"k has {lag_count} lags, and its kernels take at most 2^27"
        if route == "cuda" and lag_count > (max_lag_count := _get_max_fft_lags(self.device)):
            return (
                f"k has {lag_count} lags, and the shared memory of {self.device} holds "
                f"{max_lag_count}"
            )
        if route == "cuda:tensor_core":
            if self.dtype not in _MAX_TENSOR_CORE_MAPS:
                return f"x has dtype {self.dtype}, and its kernels take float16 and bfloat16"
            max_length = _get_max_tensor_core_length(self.device) if self.maps_out > 1 else 4096
            if max(self.lookback, self.horizon) > max_length:
                return (
                    f"L is {self.lookback} and H is {self.horizon}, and its kernels take at most "
                    f"{max_length}"
                )
            max_map_count = _MAX_TENSOR_CORE_MAPS[self.dtype]
            if max(self.maps_in, self.maps_out) > max_map_count:
                return (
                    f"N is {self.maps_in} and M is {self.maps_out}, and its kernels take at most "
                    f"{max_map_count} maps in {self.dtype}"
                )
        return None


@assume_constant_result
def _get_max_fft_lags(device: torch.device) -> int:
    """Backward holds two transforms in shared memory, with 16 bytes for every two lags."""
    return cuda_driver.get_max_shared_bytes(device) // 2**15 * 2048


@assume_constant_result
def _get_max_tensor_core_length(device: torch.device) -> int:
    """Return the limit with several output maps. It takes no size, which could be symbolic.

    At length 4,096, backward uses 96 KB of shared memory, and 8 KB more to sum dx over the maps.
    """
    return 2048 if cuda_driver.get_max_shared_bytes(device) < 105 << 10 else 4096


def find_batch_axes(tensors: Any, mapped: bool, _: str | None) -> tuple[tuple[int, ...], int]:
    """Return the indices of the batched tensors, and the number of batch axes."""
    x, k = tensors[:2]
    return (0,), x.dim() - k.dim() + mapped


def create_sample(
    problem: LagProblem | None, generator: torch.Generator
) -> tuple[Tensors, Options]:
    """Return self-check arguments that resemble `problem`: 24 rows, at most 2 maps."""
    template = problem or LagProblem(
        0, 1, 2, 2, 96, 96, "gelu", torch.float32, (), torch.device("cpu")
    )
    lookback, horizon = (min(max(n, 16), 1024) for n in (template.lookback, template.horizon))
    if template.length_class:
        lookback, horizon = 1024 * template.length_class + 1, min(horizon, 256)
    maps_out, maps_in = min(template.maps_out, 2), min(template.maps_in, 2)
    x = torch.randn(24, maps_in, lookback, generator=generator)
    k = torch.randn(maps_out, maps_in, lookback + horizon - 1, generator=generator) / lookback**0.5
    alpha, beta = (
        torch.rand(maps_out, maps_in, n, generator=generator) + 0.5 for n in (horizon, lookback)
    )
    bias = torch.randn(maps_out, horizon, generator=generator)
    # GELU replaces ReLU: a single ReLU slope flipped by rounding would fail the check.
    return (x, k, alpha, beta, bias), (True, template.activation and "gelu")


def build_problem(tensors: Tensors, mapped: bool, activation: str | None) -> LagProblem:
    """Return the problem of the tensors (x, k, alpha, beta, bias).

    `mapped` is true for `lag_maps`, whose tensors have axes for the maps.

    Raises:
        ValueError: If a shape or an option is invalid.
    """
    x, k, alpha, beta, bias = tensors
    assert x is not None
    assert k is not None
    validate_activation(activation)

    pair_axis_count, map_axis = (2, "N, ") if mapped else (0, "")
    if k.dim() not in (pair_axis_count + 1, pair_axis_count + 2):
        axis_names = "M, N, L+H-1" if mapped else "L+H-1"
        raise ValueError(
            f"k has shape {list(k.shape)}; expected [{axis_names}] or [C, {axis_names}]"
        )
    channel_shape = tuple(k.shape[: k.dim() - pair_axis_count - 1])
    maps_out = tuple(k.shape[-3:-2]) if mapped else ()
    maps_in = tuple(k.shape[-2:-1]) if mapped else ()
    if any(size == 0 for size in k.shape):
        raise ValueError(f"k has shape {list(k.shape)}; expected no empty axis")

    batch_axis_count = x.dim() - len(channel_shape) - len(maps_in) - 1
    if batch_axis_count < 0 or tuple(x.shape[batch_axis_count:-1]) != channel_shape + maps_in:
        axis_names = f"{'C, ' if channel_shape else ''}{map_axis}L"
        sizes = "".join(f"{size}, " for size in channel_shape + maps_in)
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [..., {axis_names}], "
            f"which is [..., {sizes}L] for k of shape {list(k.shape)}"
        )
    lookback, horizon = x.shape[-1], k.shape[-1] - x.shape[-1] + 1
    if lookback < 1:
        raise ValueError(f"x has shape {list(x.shape)}; expected a length L of at least 1")
    if horizon < 1:
        raise ValueError(
            f"k has {k.shape[-1]} lags; expected L+H-1, at least {lookback} for x of length "
            f"L = {lookback}"
        )

    for name, tensor, expected_shape in (
        ("alpha", alpha, (*k.shape[:-1], horizon)),
        ("beta", beta, (*k.shape[:-1], lookback)),
        ("bias", bias, (*channel_shape, *maps_out, horizon)),
    ):
        if tensor is not None and tuple(tensor.shape) != expected_shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected {list(expected_shape)}, "
                f"as x of length L = {lookback} and k of shape {list(k.shape)} "
                f"give H = {horizon}"
            )

    batch_shape = tuple(x.shape[:batch_axis_count])
    return LagProblem(
        row_count=math.prod(batch_shape),
        channel_count=math.prod(channel_shape),
        maps_in=math.prod(maps_in),
        maps_out=math.prod(maps_out),
        lookback=lookback,
        horizon=horizon,
        activation=activation,
        dtype=x.dtype,
        shape=(*batch_shape, *channel_shape, *maps_out, horizon),
        device=x.device,
    )
