"""LagNet (Yu et al., equations 5 and 6)."""

from itertools import pairwise

from torch import nn

from lagkernels.models.base import RevINModel
from lagkernels.models.options import reject_unused_options
from lagkernels.nn import LagMaps
from lagkernels.ops.common.activations import validate_activation
from lagkernels.utils.validation import validate_sizes


class LagNet(RevINModel):
    """`depth` lag layers through 1 → maps → … → maps → 1 feature maps, under RevIN.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.
        depth: The number of layers, the paper's R.
        maps: The number of hidden feature maps, the paper's M.
        hidden: The length of a hidden map. None means `horizon`.
        activation: "gelu" or "relu", applied after every layer but the last.
        per_variable: Whether each variable has its own operator.
        horizon_scale: Whether to learn `alpha`.
        history_scale: Whether to learn `beta`.
        backend: The back end of the ops. None selects the fastest.

    Raises:
        ValueError: If a size or `activation` is invalid, or if `depth` is 1 and `maps`, `hidden`
            or `activation` is not at its default.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        depth: int = 2,
        maps: int = 4,
        hidden: int | None = None,
        activation: str = "gelu",
        per_variable: bool = False,
        horizon_scale: bool = True,
        history_scale: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels)
        validate_sizes(depth=depth, maps=maps, hidden=hidden)
        validate_activation(activation)
        if depth == 1:
            reject_unused_options(
                LagNet, "depth is 1", maps=maps, hidden=hidden, activation=activation
            )
        shapes = [(1, lookback), *[(maps, hidden or horizon)] * (depth - 1), (1, horizon)]
        layer_shapes = enumerate(pairwise(shapes), 1)
        layers = [
            LagMaps(
                in_length,
                out_length,
                in_maps,
                out_maps,
                activation=activation if layer_number < depth else None,
                horizon_scale=horizon_scale,
                history_scale=history_scale,
                channels=channels if per_variable else None,
                backend=backend,
            )
            for layer_number, ((in_maps, in_length), (out_maps, out_length)) in layer_shapes
        ]
        self.net = nn.Sequential(nn.Unflatten(-1, (1, lookback)), *layers, nn.Flatten(-2))
