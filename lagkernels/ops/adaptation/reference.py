"""The channel adaptation in plain PyTorch: equations 9 to 11 of the TStruct paper."""

from torch import Tensor


def adapt_channels(projected: Tensor, weights: Tensor, up: Tensor) -> Tensor:
    """Add each channel's low-rank term to the output of the shared map.

    Args:
        projected: The shared output, then the low-rank features of each basis:
            [..., channels, outputs + bases · rank].
        weights: Each channel's weights of the bases, [channels, bases].
        up: [bases, rank, outputs].

    Returns:
        [..., channels, outputs].
    """
    basis_count, rank, output_size = up.shape
    shared, low_rank = projected.split([output_size, basis_count * rank], -1)
    weights = weights[..., None]
    low_rank = (low_rank.unflatten(-1, (basis_count, rank)) * weights).sum(-2, keepdim=True)
    adapted: Tensor = shared + (low_rank * weights).flatten(-2) @ up.flatten(0, 1)
    return adapted
