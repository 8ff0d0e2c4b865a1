"""Training losses of a forecast and its target, both [batch, horizon, channels]."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.nn.fusion import supports_cpu_fusion

_HUBER_DELTA = 0.1


def mask_missing_targets(forecast: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Set both to 0 where `target` is NaN, so that those elements add no loss or gradient."""
    missing_mask = target.isnan()
    return torch.where(missing_mask, 0, forecast), torch.where(missing_mask, 0, target)


def compute_mse_loss(forecast: Tensor, target: Tensor) -> Tensor:
    """Return the mean squared error."""
    # Transposed, so that the gradient is contiguous over time, as the kernels read it.
    return F.mse_loss(forecast.mT, target.mT)


def compute_huber_fft_loss(forecast: Tensor, target: Tensor, weight: float = 0.8) -> Tensor:
    """Return TStruct's weight · Huber(δ = 0.1) + (1 - weight) · mean |rFFT(error) over time|."""
    # Torch's FFT does not support bfloat16.
    error = (forecast.mT - target.mT).to(torch.promote_types(target.dtype, torch.float32))
    if (
        0 < weight < 1
        and error.requires_grad
        and supports_cpu_fusion(error, None)
        and error.numel()
    ):
        return cast(Tensor, _HuberFftLoss.apply(error, weight))  # type: ignore[no-untyped-call]
    return _compute_huber_fft_reference(error, weight)


def _compute_huber_fft_reference(error: Tensor, weight: float) -> Tensor:
    huber = F.huber_loss(error, torch.zeros_like(error), delta=_HUBER_DELTA)
    if weight == 1:
        return huber
    spectrum: Tensor = torch.fft.rfft(error)
    return weight * huber + (1 - weight) * spectrum.abs().mean()


class _HuberFftLoss(torch.autograd.Function):
    """The loss with its gradient in closed form. On a CPU, complex `abs` and `sgn` are slow."""

    @staticmethod
    def forward(ctx: Any, error: Tensor, weight: float) -> Tensor:
        horizon = error.shape[-1]
        spectrum = torch.fft.rfft(error)
        real, imaginary = spectrum.real, spectrum.imag
        magnitude = real.contiguous().hypot(imaginary.contiguous())  # vectorized if contiguous
        huber_factor, spectrum_factor = weight / error.numel(), (1 - weight) / magnitude.numel()
        clamped = error.clamp(-_HUBER_DELTA, _HUBER_DELTA)
        huber_sum = error.add(clamped, alpha=-0.5).mul_(clamped).sum()
        loss = huber_sum.mul_(huber_factor).add_(magnitude.sum(), alpha=spectrum_factor)

        # The gradient is the inverse transform of the phases, in which each bin but the first and
        # the Nyquist bin counts twice.
        magnitude.clamp_(min=torch.finfo(error.dtype).tiny)
        magnitude[..., 1 : (horizon + 1) // 2].mul_(2)
        real.div_(magnitude)
        imaginary.div_(magnitude)
        phase_sum = torch.fft.irfft(spectrum, horizon, norm="forward")
        ctx.save_for_backward(error, clamped.add_(phase_sum, alpha=spectrum_factor / huber_factor))
        ctx.weight, ctx.factor = weight, huber_factor
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        error, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # double backward
            loss = _compute_huber_fft_reference(error, ctx.weight)
            return torch.autograd.grad(loss, error, grad, create_graph=True)[0], None
        return gradient * (grad * ctx.factor), None
