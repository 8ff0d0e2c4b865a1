"""A weight matrix that is computed from parameters, and is therefore read-only."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lagkernels.utils.torch_compat import (
    disabled_torch_function,
    make_subclass,
    tree_leaves,
    tree_map_only,
)

_WRITE_ERROR = (
    "the weight of a lag layer is computed from k, alpha and beta, so a write to it would be lost; "
    "write to those parameters, or to weight.clone()"
)


class ComputedWeight(Tensor):
    """A tensor that raises RuntimeError on a write to itself or to a view of it."""

    # With `__torch_function__`, torch's attention modules would disable their fast paths.
    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(op._schema.arguments):
            if argument.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                    raise RuntimeError(_WRITE_ERROR)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op.is_view:
            return tree_map_only(Tensor, lambda view: make_subclass(cls, view), result)
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_WRITE_ERROR)

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        """`nn.Parameter(weight)` sets this on a detached alias, which becomes a writable copy."""
        torch.utils.swap_tensors(self, nn.Parameter(self.detach().clone(), self.requires_grad))

    # torch implements the following methods only for `torch.Tensor` itself.

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __format__(self, format_spec: str) -> str:
        return format(self.clone(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)
