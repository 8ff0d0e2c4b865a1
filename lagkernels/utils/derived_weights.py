"""Reuse of weights that are computed from parameters, while the parameters are unchanged.

Version counters cannot detect a change: fused Adam and writes to `.data` do not increment them. So
a result is reused only inside `reuse_derived_weights`, or after its sources have been compared with
a copy, byte by byte.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lagkernels.utils.torch_compat import is_any_autocast_enabled, is_tracing_or_transforming

T = TypeVar("T")
_block_cache: ContextVar[dict[tuple[nn.Module, str], Any] | None] = ContextVar(
    "derived_weights", default=None
)
# By owner and name: the sources' shapes and dtypes, their bytes, and the result.
_verified_cache: WeakKeyDictionary[nn.Module, dict[str, tuple[Any, list[bytearray], Any]]] = (
    WeakKeyDictionary()
)


@contextmanager
def reuse_derived_weights() -> Iterator[None]:
    """Promise that no parameter changes and no gradient is recorded inside the block."""
    token = _block_cache.set({})
    try:
        yield
    finally:
        _block_cache.reset(token)


def get_derived_weights(
    owner: nn.Module, name: str, compute: Callable[[], T], sources: Sequence[Tensor] = ()
) -> T:
    """Return `compute()`, or its previous result if that is known to be valid.

    Args:
        owner: The module that uses the result, which is freed with it.
        name: Distinguishes the results of one `owner`.
        compute: Runs once inside `reuse_derived_weights`.
        sources: Every tensor that `compute` reads. If given, the result is also reused outside
            that block while they are unchanged, on a CPU and without gradients or autocast.
    """
    if is_tracing_or_transforming():
        return compute()
    if (cache := _block_cache.get()) is not None:
        if (owner, name) not in cache:
            cache[owner, name] = compute()
        return cast(T, cache[owner, name])
    if (
        not sources
        or torch.is_grad_enabled()
        or is_any_autocast_enabled()
        or not all(map(_is_comparable, sources))
    ):
        return compute()
    # `Tensor.numpy` would make the storage unresizable, which breaks FSDP.
    arrays = [np.from_dlpack(source.detach()) for source in sources]
    layouts = [(array.shape, array.dtype) for array in arrays]
    entries = _verified_cache.setdefault(owner, {})
    entry = entries.get(name)
    # Comparing a bytearray with a buffer is a memcmp, several times as fast as `torch.equal`.
    buffers = [array.data for array in arrays]
    if entry is None or entry[0] != layouts or entry[1] != buffers:
        entry = entries[name] = layouts, list(map(bytearray, buffers)), compute()
    return cast(T, entry[2])


def _is_comparable(tensor: Tensor) -> bool:
    """Return whether `tensor` is contiguous float32 or float64 data in CPU memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
    )
