"""Argument validation that modules, models and training share."""

from numbers import Integral

from torch import Tensor
from torch.fx import Proxy


def validate_sizes(**sizes: int | None) -> None:
    """Validate size arguments.

    Args:
        **sizes: Values by parameter name. None is accepted.

    Raises:
        ValueError: If a value is not an integer in [1, 2**31).
    """
    for name, size in sizes.items():
        if size is not None and not (isinstance(size, Integral) and size >= 1):
            raise ValueError(f"{name} is {size!r}; expected a whole number of at least 1")
        if size is not None and size >= 2**31:
            raise ValueError(f"{name} is {size}; expected less than 2**31")


def validate_shape(x: Tensor, trailing_shape: tuple[int, ...], axis_names: str) -> None:
    """Validate the last axes of a module's input.

    Args:
        x: The input. A `torch.fx.Proxy` has no shape, and is accepted.
        trailing_shape: The expected sizes of the last axes of x.
        axis_names: The names of those axes in the error message, separated by commas.

    Raises:
        TypeError: If x is not a tensor.
        ValueError: If the shape of x does not end with `trailing_shape`.
    """
    if not isinstance(x, Tensor):
        if isinstance(x, Proxy):
            return
        raise TypeError(f"x is of type {type(x).__name__}; expected a torch.Tensor")
    if x.shape[-len(trailing_shape) :] != trailing_shape:
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [..., {axis_names}], "
            f"which is [..., {', '.join(map(str, trailing_shape))}]"
        )
