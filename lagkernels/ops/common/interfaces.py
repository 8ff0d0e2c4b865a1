"""The interfaces between the dispatcher, an op and its back ends."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

Tensors = Sequence[Tensor | None]
"""An op's tensor arguments in order, with None for each omitted one."""

Options = tuple[Any, ...]
"""An op's non-tensor arguments in order."""


class RouteError(RuntimeError):
    """A GPU kernel failed to compile, load or launch. Another route may still succeed."""


class Problem(Protocol):
    """The validated sizes of one call. Each op adds the fields that its kernels need."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the output, which has the dtype and device of the first argument."""

    @property
    def saved_shape(self) -> tuple[int, ...] | None:
        """The shape of the tensor that forward saves, in the output's dtype, or None."""

    def get_unsupported_reason(self, route: str) -> str | None:
        """Return the limit of `route` that this problem exceeds, or None if it is supported."""


class Kernel(Protocol):
    """One back end's implementation of one problem.

    It is reused for every call with the same shapes, dtypes and device, from any thread. Arguments
    may have any strides and may be empty. Results are newly allocated and contiguous.
    """

    def forward(self, tensors: Tensors, save: bool) -> tuple[Tensor, Tensor | None]:
        """Return the output and, if `save`, the tensor of `Problem.saved_shape`."""

    def backward(
        self, grad: Tensor, tensors: Tensors, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        """Compute the gradients.

        Args:
            grad: The gradient of the output, of `Problem.shape`.
            tensors: The arguments of `forward`.
            saved: The second result of `forward`.
            needs: For each argument, whether its gradient is required.

        Returns:
            For each argument, a gradient of its shape and dtype, or None if it is not required.
        """
