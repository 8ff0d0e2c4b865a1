"""TimeKAN (Huang et al., 2025), and Lag-TimeKAN."""

from functools import partial
from itertools import pairwise
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lagkernels.models.multiscale import FixedFilter, MultiscaleModel
from lagkernels.ops.linear import fused_linear
from lagkernels.utils.validation import validate_sizes

torch.fx.wrap("fused_linear")
torch.fx.wrap("_convolve_over_time")


class TimeKAN(MultiscaleModel):
    """A Chebyshev KAN per frequency band, and one predictor on the finest scale.

    The defaults are the paper's for ETTh1 at a horizon of 96.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.
        scales: The number of resolutions; each halves the length of the previous one.
        depth: The number of blocks.
        width: The number of features per step.
        order: The polynomial degree at the coarsest scale. Each finer scale adds 1.
        dropout: The dropout probability of the embedding, in training mode.
        backend: The back end of the ops. None selects the fastest.

    Raises:
        ValueError: If an argument is out of range, or `lookback` is below 2 ** (scales - 1).
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        scales: int = 3,
        depth: int = 2,
        width: int = 16,
        order: int = 0,
        dropout: float = 0.1,
        backend: str | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels, scales, width, dropout, backend)
        validate_sizes(depth=depth)
        if not (isinstance(order, Integral) and order >= 0):
            raise ValueError(f"order is {order!r}; expected a whole number, 0 or more")
        self.blocks.extend(
            FrequencyBlock(self.lengths, width, order, backend) for _ in range(depth)
        )
        self.predictors.append(self.create_predictor(lookback))


class LagTimeKAN(TimeKAN):
    """`TimeKAN` with its predictor as a `LagLayer`, and the same arguments."""

    uses_lag_predictors = True


class FrequencyBlock(nn.Module):
    """Splits the scales into frequency bands, transforms each band, and sums the bands."""

    def __init__(self, lengths: list[int], width: int, order: int, backend: str | None) -> None:
        super().__init__()
        self.up = nn.ModuleList(
            FixedFilter(partial(_upsample_spectrally, length=fine), coarse)
            for fine, coarse in pairwise(lengths)
        )
        degrees = reversed(range(order, order + len(lengths)))
        self.bands = nn.ModuleList(ChebyshevBand(width, degree, backend) for degree in degrees)

    def forward(self, scales: list[Tensor]) -> list[Tensor]:
        """Map tensors [length, series, width], finest first, to tensors of the same shapes."""
        mixed = [self.bands[-1](scales[-1])]
        for i, upsample in reversed(list(enumerate(self.up))):
            band = scales[i] - upsample(scales[i + 1])
            mixed.insert(0, self.bands[i](band) + upsample(mixed[0]))
        return mixed


class ChebyshevBand(nn.Module):
    """A Chebyshev KAN over features, plus a depthwise convolution of 3 taps over time."""

    def __init__(self, width: int, degree: int, backend: str | None) -> None:
        super().__init__()
        self.degree, self.backend = degree, backend
        # [degree + 1, out_features, in_features]
        self.coefficients = nn.Parameter(torch.empty(degree + 1, width, width))
        self.taps = nn.Parameter(torch.empty(width, 3))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Sample `coefficients` from a normal and `taps` from a uniform distribution."""
        term_count, width, _ = self.coefficients.shape
        self.coefficients.normal_().div_(width * term_count)
        self.taps.uniform_(-(3**-0.5), 3**-0.5)

    def forward(self, z: Tensor) -> Tensor:
        """Map z [length, series, width] to a tensor of the same shape."""
        matrices = self.coefficients.unbind()
        y = _convolve_over_time(z, self.taps, matrices[0].sum(1))  # the polynomial of degree 0 is 1
        if self.degree:
            bounded = z.tanh().tanh()
            polynomials = [bounded.new_ones(()), bounded]
            for _ in range(self.degree - 1):
                previous, last = polynomials[-2:]
                polynomials.append(torch.addcmul(-previous, bounded, last, value=2))
            for i in range(1, self.degree + 1):
                y = fused_linear(polynomials[i], matrices[i], None, y, backend=self.backend)
        return y


def _convolve_over_time(z: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    """Convolve each feature of z [length, series, width] with its row of taps [width, 3]."""
    if z.shape[1] == 0:  # conv2d rejects an empty batch
        return z
    # In memory, z is a channels-last image of time × series.
    image, kernel = z[None].permute(0, 3, 1, 2), taps[:, None, :, None]
    y = F.conv2d(image, kernel, bias, padding=(1, 0), groups=len(kernel))
    return y.permute(0, 2, 3, 1).squeeze(0)


def _upsample_spectrally(x: Tensor, length: int) -> Tensor:
    """Zero-pad the spectrum to `length` steps, and scale down as the authors' code does."""
    upsampled: Tensor = torch.fft.irfft(torch.fft.rfft(x), length)
    return upsampled * (x.shape[-1] / length)
