"""Adam with gradient clipping, on torch's fused kernel.

`torch.optim.Adam` imports Dynamo, which takes longer than training a small model. The functional
form does not, but regroups the tensors on each call, which makes the update 25% to 55% slower.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lagkernels.utils.torch_compat import add_to_each, compute_norms, run_fused_adam

_NO_DECAY_NAMES = ("alpha", "beta", "bias")


class _ParameterState(NamedTuple):
    parameter: Tensor
    mean: Tensor
    mean_square: Tensor
    step_count: Tensor


class Adam:
    """Equals `clip_grad_norm_`, then `torch.optim.Adam` with no decay on scales and biases.

    Args:
        parameters: As from `named_parameters()`. `_NO_DECAY_NAMES` get no weight decay.
        weight_decay: The L2 coefficient.
        max_norm: The limit on the total gradient norm; `math.inf` disables clipping.
    """

    def __init__(
        self, parameters: Iterable[tuple[str, nn.Parameter]], weight_decay: float, max_norm: float
    ) -> None:
        self._max_norm = max_norm
        # One kernel call takes one weight decay and one dtype.
        self._groups: dict[tuple[float, torch.dtype], list[_ParameterState]] = {}
        for name, parameter in parameters:
            decay = 0.0 if name.rpartition(".")[2] in _NO_DECAY_NAMES else weight_decay
            step_count = torch.zeros((), dtype=torch.float32, device=parameter.device)
            mean = torch.zeros_like(_convert_to_kernel_layout(parameter))
            state = _ParameterState(parameter, mean, mean.clone(), step_count)
            self._groups.setdefault((decay, parameter.dtype), []).append(state)

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        """Update the parameters that have a gradient, and clear those gradients."""
        active_groups = {
            key: [(grad, *state) for state in states if (grad := state.parameter.grad) is not None]
            for key, states in self._groups.items()
        }
        clip_divisor = None
        if self._max_norm < math.inf:
            norms = compute_norms(
                [entry[0] for entries in active_groups.values() for entry in entries]
            )
            # The kernel divides gradients by this as it reads them, so clipping needs no pass.
            clip_divisor = (torch.stack(norms).norm().float() / self._max_norm).clamp_(min=1)
        for (decay, dtype), entries in active_groups.items():
            if not entries:
                continue
            gradients, parameters, means, mean_squares, step_counts = zip(*entries, strict=True)
            values = parameters
            if dtype.is_complex or not all(map(Tensor.is_contiguous, parameters + gradients)):
                values = tuple(map(_convert_to_kernel_layout, parameters))
                gradients = tuple(map(_convert_to_kernel_layout, gradients))
            add_to_each(step_counts, 1)
            run_fused_adam(
                values,
                gradients,
                means,
                mean_squares,
                (),
                step_counts,
                lr=learning_rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                grad_scale=clip_divisor,
            )
            if values is not parameters:
                for parameter, value in zip(parameters, values, strict=True):
                    parameter.copy_(torch.view_as_complex(value) if dtype.is_complex else value)
            for parameter in parameters:
                parameter.grad = None


def _convert_to_kernel_layout(tensor: Tensor) -> Tensor:
    """Return a real, contiguous tensor: on a CPU the fused kernel ignores strides."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.contiguous()
