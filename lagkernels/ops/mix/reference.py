"""The mixer in plain PyTorch: equations 4 to 7 of the TStruct paper."""

import torch
from torch import Tensor

from lagkernels.ops.common.dropout import apply_dropout, draw_seed


def mixing_matrix(logits: Tensor, bases: Tensor) -> Tensor:
    """Compute softmax_rows(Σ_k softmax(logits)[k] * bases[k]).

    Args:
        logits: [..., K].
        bases: [K, N, N].

    Returns:
        The mixing matrices, [..., N, N]. Each row sums to 1.
    """
    scores = torch.einsum("...k,kij->...ij", logits.softmax(-1), bases)
    return scores.softmax(-1)


def basis_mix(
    logits: Tensor,
    bases: Tensor,
    values: Tensor,
    *,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Compute dropout(mixing_matrix(logits, bases)) @ values.

    Args:
        logits, bases, values: As for `lagkernels.basis_mix`: [..., K], [K, N, N], [..., N, D].
        dropout_p: The dropout probability.
        seed: An int64 scalar that determines the mask. None draws it from torch's generator, as
            `lagkernels.basis_mix` does.

    Returns:
        A tensor of shape [..., N, D].
    """
    seed = draw_seed(dropout_p, values) if seed is None else seed
    return apply_dropout(mixing_matrix(logits, bases), dropout_p, seed, row_axis_count=2) @ values
