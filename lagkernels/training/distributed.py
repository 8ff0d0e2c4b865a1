"""Collectives over a `torch.distributed` process group. Without one, the world size is 1."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lagkernels.utils.batching import split_into_batches
from lagkernels.utils.runtime import select_device

T = TypeVar("T")
# True inside `joined`, False inside `ignore_group`, and None outside both.
_group_enabled: ContextVar[bool | None] = ContextVar("group_enabled", default=None)
_forecasts_shared = ContextVar("forecasts_shared", default=False)


@contextmanager
def _set_variable(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def joined(device: torch.device | str | None = None) -> Iterator[None]:
    """Distribute each fit in the block over the processes of a group.

    Uses the caller's process group if one is initialized. Otherwise it initializes that of
    torchrun and destroys it on exit, or does nothing if torchrun did not start this process.

    Args:
        device: Selects the back end: NCCL for a GPU, gloo for the CPU. None is a GPU if available.

    Raises:
        ValueError: If a group has to be initialized and `device` is not available.
    """
    with _set_variable(_group_enabled, True):
        is_torchrun = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        if is_distributed() or not is_torchrun:
            yield
            return
        device = select_device(device)
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            dist.destroy_process_group()


def ignore_group() -> AbstractContextManager[None]:
    """Return a context in which each call runs in this process only, with no collective."""
    return _set_variable(_group_enabled, False)


@contextmanager
def ignore_group_unless_joined() -> Iterator[None]:
    """Act as `ignore_group`, unless the caller is inside `joined`."""
    with _set_variable(_group_enabled, bool(_group_enabled.get())):
        yield


def share_forecasts() -> AbstractContextManager[None]:
    """Return a context in which every rank must call `predict`, and they divide its series."""
    return _set_variable(_forecasts_shared, True)


def ignore_group_unless_forecasts_shared() -> AbstractContextManager[None]:
    """Act as `ignore_group`, unless the caller is inside `share_forecasts`."""
    return _set_variable(_group_enabled, _forecasts_shared.get() and is_distributed())


def is_distributed() -> bool:
    """Return whether a process group is initialized and not ignored."""
    return _group_enabled.get() is not False and dist.is_available() and dist.is_initialized()


def check_ranks_agree(series: Tensor, **settings: object) -> None:
    """Raise ValueError on every rank unless all have the same `series` and `settings`."""
    if get_world_size() == 1:
        return
    checksum, rows = hashlib.sha256(), torch.atleast_1d(series.detach())
    for batch in split_into_batches(len(rows), rows.shape[1:].numel()):
        values = rows[batch].cpu().contiguous().nan_to_num(torch.inf)  # NaN has many bit patterns.
        checksum.update(values.flatten().view(torch.uint8).numpy().data)
    local_arguments = {"series": (series.shape, checksum.hexdigest())} | settings
    gathered: list[dict[str, object]] = [{} for _ in range(get_world_size())]
    dist.all_gather_object(gathered, local_arguments)
    expected = gathered[0]
    for rank, actual in enumerate(gathered):
        if names := [name for name in expected | actual if actual.get(name) != expected.get(name)]:
            raise ValueError(
                f"ranks 0 and {rank} of the process group differ in {', '.join(sorted(names))}, "
                "but share this call; pass the same arguments on every rank, or make the call "
                "inside training.distributed.ignore_group()"
            )


def get_rank() -> int:
    """Return the rank of this process, or 0 without a group."""
    return dist.get_rank() if is_distributed() else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 without a group."""
    return dist.get_world_size() if is_distributed() else 1


def is_first() -> bool:
    """Return whether this is rank 0, which reports progress and writes output."""
    return get_rank() == 0


def shard_tensor(items: Tensor) -> Tensor:
    """Return this rank's contiguous slice of `items` [n, ...], which may be empty."""
    return items.tensor_split(get_world_size())[get_rank()]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with its sum over the ranks, and return it."""
    if is_distributed():
        dist.all_reduce(tensor)
    return tensor


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with that of rank 0, and return it."""
    if is_distributed():
        dist.broadcast(tensor, 0)
    return tensor


def shard_items(items: Sequence[T]) -> list[T]:
    """Return this rank's items, assigned round-robin."""
    return list(items[get_rank() :: get_world_size()])


def gather_results(results: list[T]) -> list[T]:
    """Merge every rank's `results` for its `shard_items`, in the order of the items."""
    if not is_distributed():
        return results
    world_size = get_world_size()
    gathered: list[list[T]] = [[] for _ in range(world_size)]
    dist.all_gather_object(gathered, results)
    return [gathered[i % world_size][i // world_size] for i in range(sum(map(len, gathered)))]
