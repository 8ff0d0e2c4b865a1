"""A model of RevIN and lag layers as one CPU pass, if skipping its submodules changes nothing."""

from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lagkernels.nn import LagLayer, LagMaps, RevIN
from lagkernels.nn.fusion import is_fusable
from lagkernels.ops.common import backends
from lagkernels.utils.torch_compat import is_any_autocast_enabled, is_tracing_or_transforming

if TYPE_CHECKING:
    from lagkernels.models.base import RevINModel
    from lagkernels.ops.lag.network import FusedNetwork


class FusedPass(NamedTuple):
    """The fused form of a model. It is valid until the model's modules or parameters change."""

    network: "FusedNetwork"
    parameters: list[Any]
    """k, alpha, beta and bias of each layer, with None for an absent one."""
    revin: RevIN

    def compute_forecast(self, x: Tensor) -> Tensor | None:
        """Return the forecast of x [..., lookback, channels], or None for the layered path."""
        channel_count, lookback, horizon = self.network.window_shape
        if x.shape[-2:] != (lookback, channel_count):
            return None
        history = x.reshape(-1, lookback, channel_count).mT
        forecast = x.new_empty(*x.shape[:-2], channel_count, horizon)
        options = self.revin.eps, self.revin.unbiased
        result = self.network.run_pass(self.parameters, history, *options, forecast=forecast)
        return None if result is None else forecast.mT

    def compute_mse_gradients(
        self, histories: Tensor, targets: Tensor, indices: Tensor
    ) -> float | None:
        """Set each trainable parameter's `grad` for the MSE of the windows `indices`.

        Args:
            histories: [windows, channels, lookback].
            targets: [windows, channels, horizon].
            indices: [batch].

        Returns:
            The MSE, or None if nothing was set because the FFT would be inaccurate.

        Raises:
            IndexError: If an index is out of range.
        """
        min_index, max_index = indices.aminmax()
        if min_index < 0 or max_index >= len(histories):
            raise IndexError(
                f"indices span {min_index} to {max_index}; expected 0 to {len(histories) - 1}"
            )
        gradients = [
            torch.empty_like(t) if t is not None and t.requires_grad else None
            for t in self.parameters
        ]
        squared_error = self.network.run_pass(
            self.parameters,
            histories,
            self.revin.eps,
            self.revin.unbiased,
            target=targets,
            indices=indices.long().contiguous(),
            gradients=gradients,
        )
        if squared_error is None:
            return None
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient
        return squared_error / (len(indices) * targets[0].numel())


def _find_layers(net: nn.Module) -> list[Any]:
    """Return the lag layers of a LagLayer or LagNet, or [] if any module must be called."""
    if is_fusable(net, LagLayer):
        return [net]
    if not is_fusable(net, nn.Sequential) or len(modules := list(net.children())) < 3:
        return []
    classes = nn.Unflatten, *[LagMaps] * (len(modules) - 2), nn.Flatten
    # `children` omits a repeated module.
    if len(modules) != len(net._modules) or not all(map(is_fusable, modules, classes)):
        return []
    first, *layers, last = cast(list[Any], modules)
    reshapes = first.dim, tuple(first.unflattened_size), last.start_dim, last.end_dim
    return layers if reshapes == (-1, (1, layers[0].in_features), -2, -1) else []


def find_fused_pass(model: "RevINModel", x: Tensor) -> FusedPass | None:
    """Return the fused pass of `model` for inputs like `x`, or None if it has none."""
    if (
        is_tracing_or_transforming()
        or not (layers := _find_layers(model.net))
        or is_any_autocast_enabled()
        or type(x) is not Tensor
        or not (x.is_cpu and is_fusable(model.revin, RevIN) and "restore" not in vars(model.revin))
        or backends.get_unavailable_reason("cpu")
    ):
        return None
    from lagkernels.ops.lag import network  # which needs the native module

    shapes = tuple(
        network.LayerShape(
            layer.channels or 1,
            *((layer.in_maps, layer.out_maps) if type(layer) is LagMaps else (1, 1)),
            layer.in_features,
            layer.out_features,
            layer.activation if type(layer) is LagMaps else None,
            layer.backend,
        )
        for layer in layers
    )
    fused = network.create_network(shapes, model.lookback, model.horizon, model.channels)
    parameters = [t for layer in layers for t in (layer.k, layer.alpha, layer.beta, layer.bias)]
    if (
        fused
        and network.is_strided_cpu_float32(x)
        and x.numel()
        and fused.accepts_parameters(parameters)
    ):
        return FusedPass(fused, parameters, model.revin)
    return None
