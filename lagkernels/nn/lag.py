"""Modules that hold the parameters of the lag op."""

import math

import torch
from torch import Tensor, nn
from torch.types import Device

from lagkernels.nn.computed_weight import ComputedWeight
from lagkernels.ops.common.activations import validate_activation
from lagkernels.ops.lag import lag_linear, lag_maps
from lagkernels.ops.lag.reference import lag_matrix
from lagkernels.utils.torch_compat import is_tracing_or_transforming
from lagkernels.utils.validation import validate_shape, validate_sizes

torch.fx.wrap("lag_linear")
torch.fx.wrap("lag_maps")
torch.fx.wrap("lag_matrix")


class LagModule(nn.Module):
    """Base class of `LagLayer` and `LagMaps`, which document the arguments.

    `map_shape` is () for `LagLayer` and (out_maps, in_maps) for `LagMaps`.
    """

    k: nn.Parameter
    alpha: nn.Parameter | None
    beta: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        map_shape: tuple[int, ...],
        *,
        bias: bool,
        horizon_scale: bool,
        history_scale: bool,
        channels: int | None,
        backend: str | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        validate_sizes(in_features=in_features, out_features=out_features, channels=channels)
        self.in_features, self.out_features = in_features, out_features
        self.channels, self.backend = channels, backend
        channel_shape = () if channels is None else (channels,)
        self._fan_in = math.prod((*map_shape[1:], in_features))
        # The op infers the horizon from the lengths of x and k, so it cannot detect a wrong x.
        self._input_shape = (*channel_shape, *map_shape[1:], in_features)
        leading_names = "channels, " * len(channel_shape) + "in_maps, " * bool(map_shape)
        self._axis_names = f"{leading_names}in_features"
        for name, is_enabled, shape in (
            ("k", True, (*map_shape, in_features + out_features - 1)),
            ("alpha", horizon_scale, (*map_shape, out_features)),
            ("beta", history_scale, (*map_shape, in_features)),
            ("bias", bias, (*map_shape[:1], out_features)),
        ):
            values = torch.empty(*channel_shape, *shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if is_enabled else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the scales to 1, and sample `k` and `bias` uniformly in ±1/√fan_in."""
        bound = self._fan_in**-0.5
        for parameter in (self.k, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)
        for scale in (self.alpha, self.beta):
            if scale is not None:
                nn.init.ones_(scale)

    @property
    def weight(self) -> Tensor:
        """The dense matrices [..., out_features, in_features], built on each read. Read-only."""
        matrix = lag_matrix(self.k, self.in_features, self.alpha, self.beta)
        # Tracers and transforms do not support the tensor subclass.
        if is_tracing_or_transforming() or isinstance(matrix, torch.fx.Proxy):
            return matrix
        return matrix.as_subclass(ComputedWeight)

    def extra_repr(self) -> str:
        fields = {
            "in_features": self.in_features,
            "out_features": self.out_features,
            "bias": self.bias is not None,
            "horizon_scale": False if self.alpha is None else None,
            "history_scale": False if self.beta is None else None,
            "channels": self.channels,
            "backend": self.backend,
        }
        return ", ".join(f"{name}={value!r}" for name, value in fields.items() if value is not None)


class LagLayer(LagModule):
    """A replacement for `nn.Linear` whose matrix is diag(alpha) · Toeplitz(k) · diag(beta).

    Args:
        in_features: The input length L.
        out_features: The output length H.
        bias: Whether to add a learned bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        horizon_scale: Whether to learn `alpha`.
        history_scale: Whether to learn `beta`.
        channels: The number of variables, if each has its own operator. Every parameter then has
            a leading axis of this size, and x is [..., channels, in_features].
        backend: "cpu", "triton", "cuda" or "reference". None selects the fastest.

    Attributes:
        k: [L + H - 1], one weight per lag.
        alpha: [H], or None.
        beta: [L], or None.
        bias: [H], or None.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        horizon_scale: bool = True,
        history_scale: bool = True,
        channels: int | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            map_shape=(),
            bias=bias,
            horizon_scale=horizon_scale,
            history_scale=history_scale,
            channels=channels,
            backend=backend,
            device=device,
            dtype=dtype,
        )

    def forward(self, x: Tensor) -> Tensor:
        """Apply the operator.

        Args:
            x: [..., in_features].

        Returns:
            [..., out_features].

        Raises:
            ValueError: If x has another shape.
        """
        validate_shape(x, self._input_shape, self._axis_names)
        return lag_linear(x, self.k, self.alpha, self.beta, self.bias, backend=self.backend)


class LagMaps(LagModule):
    """A lag operator from every input map to every output map, summed, then an activation.

    Args:
        in_features: The input length L.
        out_features: The output length H.
        in_maps: The number of input maps N.
        out_maps: The number of output maps M.
        bias: Whether to add a learned bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        activation: None, "gelu" or "relu".
        horizon_scale: Whether to learn `alpha`.
        history_scale: Whether to learn `beta`.
        channels: The number of variables, if each has its own operator. Every parameter then has
            a leading axis of this size, and x is [..., channels, in_maps, in_features].
        backend: "cpu", "triton", "cuda" or "reference". None selects the fastest.

    Attributes:
        k: [M, N, L + H - 1], one weight per pair of maps and lag.
        alpha: [M, N, H], or None.
        beta: [M, N, L], or None.
        bias: [M, H], or None.

    Raises:
        ValueError: If a size is not a positive integer, or `activation` is unknown.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        in_maps: int,
        out_maps: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        horizon_scale: bool = True,
        history_scale: bool = True,
        channels: int | None = None,
        backend: str | None = None,
    ) -> None:
        validate_sizes(in_maps=in_maps, out_maps=out_maps)
        validate_activation(activation)
        super().__init__(
            in_features,
            out_features,
            map_shape=(out_maps, in_maps),
            bias=bias,
            horizon_scale=horizon_scale,
            history_scale=history_scale,
            channels=channels,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        self.in_maps, self.out_maps, self.activation = in_maps, out_maps, activation

    def forward(self, x: Tensor) -> Tensor:
        """Apply the operators and the activation.

        Args:
            x: [..., in_maps, in_features].

        Returns:
            [..., out_maps, out_features].

        Raises:
            ValueError: If x has another shape.
        """
        validate_shape(x, self._input_shape, self._axis_names)
        parameters = self.k, self.alpha, self.beta, self.bias
        return lag_maps(x, *parameters, activation=self.activation, backend=self.backend)

    def extra_repr(self) -> str:
        map_fields = f"in_maps={self.in_maps}, out_maps={self.out_maps}"
        return f"{super().extra_repr()}, {map_fields}, activation={self.activation!r}"
