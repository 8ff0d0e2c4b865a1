"""The sizes of one mixer call, validated from its arguments."""

import math
from typing import Any, NamedTuple

import torch

from lagkernels.ops.common.interfaces import Options, Tensors

MAX_TRITON_PATCHES = 64
"""The largest N whose matrix a Triton program holds in registers."""


class MixProblem(NamedTuple):
    """Kernels view values as [rows, patches, width] and logits as [rows, bases]."""

    row_count: int
    basis_count: int
    patch_count: int
    width: int
    dropout_p: float
    dtype: torch.dtype
    """The dtype of the values and the output. Under autocast the logits and bases are float32."""
    shape: tuple[int, ...]

    @property
    def saved_shape(self) -> None:
        """Nothing is saved: backward recomputes the mixing matrices and the mask."""

    def get_unsupported_reason(self, route: str) -> str | None:
        if route == "triton" and self.patch_count > MAX_TRITON_PATCHES:
            return f"N is {self.patch_count}, and its kernel takes at most {MAX_TRITON_PATCHES}"
        return None


def find_batch_axes(tensors: Any, _: float) -> tuple[tuple[int, ...], int]:
    """Return the indices of the batched tensors, and the number of batch axes."""
    return (0, 1), tensors[0].dim() - 2


def create_sample(
    problem: MixProblem | None, generator: torch.Generator
) -> tuple[Tensors, Options]:
    """Return self-check arguments that resemble `problem`: 24 rows of width 64 to 127."""
    template = problem or MixProblem(0, 4, 15, 64, 0.1, torch.float32, ())
    basis_count, patches = min(max(template.basis_count, 2), 8), max(template.patch_count, 4)
    shapes = (
        (24, patches, 64 + template.width % 64),
        (24, basis_count),
        (basis_count, patches, patches),
    )
    values, logits, bases = (torch.randn(shape, generator=generator) for shape in shapes)
    seed = torch.tensor(7) if template.dropout_p else None
    return (values, logits, bases, seed), (0.25 if template.dropout_p else 0.0,)


def build_problem(tensors: Tensors, dropout_p: float) -> MixProblem:
    """Return the problem of the tensors (values, logits, bases, seed).

    Raises:
        ValueError: If a shape or an option is invalid.
    """
    values, logits, bases, _ = tensors
    assert values is not None
    assert logits is not None
    assert bases is not None
    if bases.dim() != 3 or bases.shape[1] != bases.shape[2] or bases.numel() == 0:
        raise ValueError(
            f"bases has shape {list(bases.shape)}; expected [K, N, N] with K and N at least 1"
        )
    basis_count, patches, _ = bases.shape
    if values.dim() < 2 or values.shape[-2] != patches:
        raise ValueError(
            f"values has shape {list(values.shape)}; expected [..., N, D], "
            f"which is [..., {patches}, D] for bases of shape {list(bases.shape)}"
        )
    batch_shape = tuple(values.shape[:-2])
    if tuple(logits.shape) != (*batch_shape, basis_count):
        raise ValueError(
            f"logits has shape {list(logits.shape)}; expected {[*batch_shape, basis_count]}, "
            f"for values of shape {list(values.shape)} and K = {basis_count} bases"
        )
    return MixProblem(
        row_count=math.prod(batch_shape),
        basis_count=basis_count,
        patch_count=patches,
        width=values.shape[-1],
        dropout_p=dropout_p,
        dtype=values.dtype,
        shape=tuple(values.shape),
    )
