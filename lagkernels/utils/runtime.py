"""Device selection, allocator tuning and seeding."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def select_device(name: torch.device | str | None = None) -> torch.device:
    """Return the requested device.

    Args:
        name: "cpu", "cuda" or "cuda:N". None is a GPU if one is available, else the CPU. Under
            torchrun, "cuda" is the GPU of the local rank.

    Raises:
        ValueError: If `name` is malformed, or the GPU does not exist.
    """
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    requested_device = ("cuda" if gpu_count else "cpu") if name is None else str(name).lower()
    if requested_device == "cuda" and "LOCAL_RANK" in os.environ:
        requested_device = f"cuda:{os.environ['LOCAL_RANK']}"
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", requested_device)
    if match is None:
        raise ValueError(f"device is {requested_device!r}; expected cpu, cuda or cuda:N")
    if requested_device != "cpu" and int(match[1] or 0) >= gpu_count:
        raise ValueError(f"device is {requested_device!r}, but torch sees {gpu_count} GPUs")
    return torch.device(requested_device)


def keep_freed_memory() -> None:
    """Raise glibc's trim threshold, so that each training step does not page-fault its tensors.

    The threshold is twice the largest freed block of at most 32 MB. This block is never written,
    so it uses no physical memory.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed the random generators in the block, and restore their states on exit.

    Args:
        seed: From 0 to 2**64 - 1.
        device: A GPU whose generator is seeded as well as that of the CPU.

    Raises:
        ValueError: If `seed` is out of range.
    """
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed is {seed}; expected 0 to 2**64 - 1")
    gpus = [device] if torch.device(device).type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        # Not `torch.manual_seed`, which also seeds the GPUs that are not restored.
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
