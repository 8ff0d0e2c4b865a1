"""RevIN and a chain of lag layers as one CPU pass; see csrc/lag/cpu/fft/network.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common import backends, cpu_utils
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.lag.cpu import create_plan

# The pass always takes the FFT route, which a matrix product beats below this length.
_MIN_LENGTH = 24
# Of a thread's gradient sums. Larger ones outgrow the cache, where layer by layer is faster.
_MAX_SUM_VECTORS = 1 << 16


class LayerShape(NamedTuple):
    """The sizes and options of one layer. `channel_count` is 1 for a shared operator."""

    channel_count: int
    maps_in: int
    maps_out: int
    lookback: int
    horizon: int
    activation: str | None
    backend: str | None


class FusedNetwork:
    """Runs the layers `shapes` under RevIN, in float32. `create_network` validates them."""

    def __init__(
        self, shapes: Sequence[LayerShape], channel_count: int, instruction_set: str
    ) -> None:
        self.window_shape = channel_count, shapes[0].lookback, shapes[-1].horizon
        self._route = shapes[0].backend or "cpu"
        self._plans = [
            create_plan(
                *shape[:5],
                cpu_utils.get_native_activation(shape.activation),
                _native.Dtype.float32,
                instruction_set,
                None,
            )
            for shape in shapes
        ]
        self._parameter_sizes = [
            size * c
            for c, n, m, length, horizon, *_ in shapes
            for size in (
                m * n * (length + horizon - 1),
                m * n * horizon,
                m * n * length,
                m * horizon,
            )
        ]
        self.supports_training = (
            sum(self._parameter_sizes) <= _MAX_SUM_VECTORS * shapes[0].channel_count
        )
        """Whether the fused backward pass is the faster one."""

    def accepts_parameters(self, parameters: Tensors) -> bool:
        """Return whether the kernel can read k, alpha, beta and bias of each layer in place."""
        return all(
            i % 4
            if t is None
            else is_strided_cpu_float32(t) and t.is_contiguous() and t.numel() == size
            for i, (t, size) in enumerate(zip(parameters, self._parameter_sizes, strict=True))
        )

    def run_pass(
        self,
        parameters: Tensors,
        history: Tensor,
        eps: float,
        unbiased: bool,
        *,
        forecast: Tensor | None = None,
        target: Tensor | None = None,
        indices: Tensor | None = None,
        gradients: Tensors | None = None,
    ) -> float | None:
        """Write `forecast`, or the `gradients` of the mean squared error against `target`.

        Args:
            parameters: Accepted by `accepts_parameters`.
            history: [windows, channels, lookback], with any strides and at least one window.
            eps: RevIN's.
            unbiased: RevIN's.
            forecast: The contiguous output [windows, channels, horizon].
            target: [windows, channels, horizon], with any strides.
            indices: The windows to use, as contiguous int64 within range. None means all.
            gradients: A contiguous output or None for each parameter.

        Returns:
            The sum of the squared errors, or None if nothing was written because the FFT would be
            inaccurate for these parameters.
        """
        inputs = cpu_utils.get_addresses(parameters)
        outputs = cpu_utils.get_addresses(gradients) if gradients else [0] * len(inputs)
        window_count, channel_count, lookback = history.shape
        squared_error = _native.CpuLag.run_network(
            self._plans,
            inputs + outputs,
            window_count if indices is None else len(indices),
            channel_count,
            torch.get_num_threads(),
            1 / (lookback - unbiased),
            eps,
            0 if indices is None else indices.data_ptr(),
            history.data_ptr(),
            history.stride(),
            0 if target is None else target.data_ptr(),
            (0, 0, 0) if target is None else target.stride(),
            0 if forecast is None else forecast.data_ptr(),
        )
        if squared_error is not None:
            backends.record_route(self._route)
        return squared_error


def is_strided_cpu_float32(tensor: Tensor) -> bool:
    """Return whether `tensor` is ordinary, non-empty float32 data in CPU memory."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


@functools.lru_cache(maxsize=64)
def create_network(
    shapes: tuple[LayerShape, ...], lookback: int, horizon: int, channel_count: int
) -> FusedNetwork | None:
    """Return the fused pass of these layers, or None if they must run one by one."""
    inputs = [(shape.maps_in, shape.lookback) for shape in shapes]
    outputs = [(shape.maps_out, shape.horizon) for shape in shapes]
    name, *variants = (shapes[0].backend or "cpu").split(":")
    is_supported = (
        [*inputs, (1, horizon)] == [(1, lookback), *outputs]
        and len({(shape.channel_count, shape.backend) for shape in shapes}) == 1
        and shapes[0].channel_count in (1, channel_count)
        and min(length for _, length in inputs + outputs) >= _MIN_LENGTH
        and name == "cpu"
        and set(variants) <= set(_native.get_instruction_sets())
    )
    return (
        FusedNetwork(shapes, channel_count, cpu_utils.parse_variants(variants)[0])
        if is_supported
        else None
    )
