"""The sizes of one ridge call, validated from its arguments."""

import math
from typing import Any, NamedTuple

import torch

from lagkernels.ops.common.interfaces import Options, Tensors

MAX_CUDA_FEATURES = {torch.float32: 192, torch.float64: 128}
"""The largest F whose factor, with 24 right-hand sides, fits the shared memory of every GPU."""


class RidgeProblem(NamedTuple):
    """Kernels view gram as [grams, F, F], and solve grams × penalties systems."""

    gram_count: int
    penalty_count: int
    feature_count: int
    target_count: int
    has_batched_alphas: bool
    """Whether each gram has its own penalties."""
    check: bool
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def saved_shape(self) -> tuple[int]:
        """Forward saves the solutions, then the triangle of each system's Cholesky factor."""
        system_size = (
            self.feature_count * self.target_count
            + self.feature_count * (self.feature_count + 1) // 2
        )
        return (self.gram_count * self.penalty_count * system_size if self.target_count else 0,)

    def get_unsupported_reason(self, route: str) -> str | None:
        # A half dtype arrives only through the registered op, and the kernel rejects it.
        max_feature_count = MAX_CUDA_FEATURES.get(self.dtype, MAX_CUDA_FEATURES[torch.float32])
        if route.startswith("cuda") and self.feature_count > max_feature_count:
            return (
                f"F is {self.feature_count}, and its kernel takes at most {max_feature_count} "
                f"in {self.dtype}"
            )
        return None


def find_batch_axes(tensors: Any, _: bool) -> tuple[tuple[int, ...], int]:
    """Return the indices of the batched tensors, and the number of batch axes."""
    gram, _, alphas = tensors
    return (0, 1, 2) if alphas.dim() > 1 else (0, 1), gram.dim() - 2


def create_sample(
    problem: RidgeProblem | None, generator: torch.Generator
) -> tuple[Tensors, Options]:
    """Return self-check arguments with condition numbers near 3. One kernel handles all sizes."""
    design = torch.randn(6, 21, 42, generator=generator) / 84**0.5
    gram = design @ design.mT + torch.eye(21) / 2
    rhs, alphas = torch.randn(6, 21, 9, generator=generator), torch.rand(6, 4, generator=generator)
    return (gram, rhs, alphas), (False,)


def build_problem(tensors: Any, check: bool) -> RidgeProblem:
    """Return the problem of the tensors (gram, rhs, alphas).

    Raises:
        ValueError: If a shape or an option is invalid.
    """
    gram, rhs, alphas = tensors
    if gram.dim() < 2 or gram.shape[-1] != gram.shape[-2]:
        raise ValueError(f"gram has shape {list(gram.shape)}; expected [..., F, F]")
    *batch_shape, features = gram.shape[:-1]
    if list(rhs.shape[:-1]) != [*batch_shape, features]:
        raise _create_shape_error("rhs", rhs, [[*batch_shape, features, "H"]], gram)
    if alphas.dim() != 1 and (alphas.dim() == 0 or list(alphas.shape[:-1]) != batch_shape):
        raise _create_shape_error(
            "alphas", alphas, [["A"], [*batch_shape, "A"]] if batch_shape else [["A"]], gram
        )
    return RidgeProblem(
        gram_count=math.prod(batch_shape),
        penalty_count=alphas.shape[-1],
        feature_count=features,
        target_count=rhs.shape[-1],
        has_batched_alphas=alphas.dim() > 1,
        check=check,
        dtype=gram.dtype,
        shape=(*batch_shape, alphas.shape[-1], features, rhs.shape[-1]),
    )


def _create_shape_error(
    name: str, tensor: torch.Tensor, expected_shapes: list[Any], gram: torch.Tensor
) -> ValueError:
    expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in expected_shapes)
    return ValueError(
        f"{name} has shape {list(tensor.shape)}; expected {expected}, "
        f"for gram of shape {list(gram.shape)}"
    )
