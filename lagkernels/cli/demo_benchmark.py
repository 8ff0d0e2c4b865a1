"""The demo's timing of the lag kernel and its peers: `nn.Linear`, oneDNN and `torch.fft`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.benchmark import Timer

from lagkernels.nn import LagLayer, LagMaps
from lagkernels.ops.lag.baselines import compute_lag_maps_by_fft, create_onednn_linear
from lagkernels.training import fork_seeded_rng

# Rows, maps, and the length of both lookback and horizon.
SHAPES = ((224, 1, 96), (1792, 1, 96), (1792, 1, 720), (224, 4, 336), (224, 12, 720))

_LAG_KERNEL = "the lag kernel"
_MAX_RELATIVE_ERROR = 1e-4
_ROUND_COUNT = 3
_MIN_ROUND_SECONDS = 0.02


@torch.no_grad()
def time_forward(
    row_count: int, map_count: int, length: int, device: torch.device
) -> tuple[float, dict[str, float]]:
    """Time the forward pass of a lag module, and of each peer that computes the same values.

    Args:
        row_count: The batch size.
        map_count: The number of both input and output maps.
        length: Both the lookback and the horizon.
        device: Where to run. oneDNN is a peer only on a CPU.

    Returns:
        The seconds per call of the lag module, and those of each peer by name.

    Raises:
        RuntimeError: If a result differs from that of `nn.Linear`.
    """
    calls = _create_calls(row_count, map_count, length, device)
    expected = calls["nn.Linear"]()
    for name, call in calls.items():
        error = float((call().flatten(1) - expected).norm() / expected.norm())
        if not error < _MAX_RELATIVE_ERROR:
            raise RuntimeError(
                f"{name} differs from nn.Linear by a relative error of {error:.1e} "
                f"(rows={row_count}, maps={map_count}, length={length})"
            )

    lag_call = calls.pop(_LAG_KERNEL)
    lag_seconds = _time_call(lag_call)
    peer_seconds = {name: _time_call(call) for name, call in calls.items()}
    # Rounds alternate, so that a load spike does not affect only one side.
    for _ in range(_ROUND_COUNT - 1):
        lag_seconds = min(lag_seconds, _time_call(lag_call))
        for name, call in calls.items():
            if peer_seconds[name] < 2 * min(peer_seconds.values()):  # it could be the fastest
                peer_seconds[name] = min(peer_seconds[name], _time_call(call))
    return lag_seconds, peer_seconds


def _create_calls(
    row_count: int, map_count: int, length: int, device: torch.device
) -> dict[str, Callable[[], Tensor]]:
    pair_shape, feature_count = (map_count, map_count), map_count * length
    with fork_seeded_rng(0):
        lag = LagLayer(length, length) if map_count == 1 else LagMaps(length, length, *pair_shape)
        x = torch.randn(row_count, map_count, length).to(device)
    lag.to(device)
    parameters = dict(lag.named_parameters())
    k, alpha, beta = (parameters[name].view(*pair_shape, -1) for name in ("k", "alpha", "beta"))
    bias = parameters["bias"].view(map_count, length)

    flat_x, flat_bias = x.flatten(1), bias.flatten()
    weight = lag.weight.view(*pair_shape, length, length).transpose(1, 2).reshape(feature_count, -1)
    linear = nn.Linear(feature_count, feature_count, device="meta")
    linear.load_state_dict({"weight": weight, "bias": flat_bias}, assign=True)
    calls = {
        _LAG_KERNEL: lambda: lag(x),
        "nn.Linear": lambda: linear(flat_x),
        "torch.fft": lambda: compute_lag_maps_by_fft(x, k, alpha, beta, bias),
    }
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        calls["oneDNN"] = create_onednn_linear(flat_x, weight, flat_bias)
    return calls


def _time_call(call: Callable[[], Tensor]) -> float:
    """Return the seconds per call in the fastest block of one round."""
    # Timer would otherwise use one thread.
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return min(timer.blocked_autorange(min_run_time=_MIN_ROUND_SECONDS).times)
