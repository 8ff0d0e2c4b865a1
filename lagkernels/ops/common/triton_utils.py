"""Launch support and device functions for all Triton back ends."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from lagkernels.ops.common import cuda_driver, dropout
from lagkernels.ops.common.arguments import check_null_address
from lagkernels.ops.common.interfaces import RouteError
from lagkernels.utils.torch_compat import CudaDeviceGuard

H100_SM_COUNT = 132
"""A constant, so that reductions are split in the same way on every GPU."""

_MAX_CACHED_LAUNCHES = 1024
_NO_CONTEXT = contextlib.nullcontext()
_COMPILER_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that 3.10 will not default to it


class TritonKernel:
    """A `triton.jit` function with a cache of launches. `jit_kernel` creates it.

    Triton's launcher takes longer to specialise the arguments than a small kernel runs. So only
    the first launch with given dtypes and scalars uses it; later ones call the compiled kernel.
    """

    def __init__(self, function: Callable[..., None], aligned_names: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        if unknown_names := set(aligned_names) - set(parameters):
            raise ValueError(f"{function.__name__} has no parameters named {sorted(unknown_names)}")
        dynamic_names = [
            name
            for name, parameter in parameters.items()
            if name not in aligned_names and parameter.annotation is not tl.constexpr
        ]
        self.function = triton.jit(function, do_not_specialize=dynamic_names)
        self._parameter_names = list(parameters)
        self._launches: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def launch_grid(self, program_count: int, scalars: dict[str, Any], /, **tensors: Any) -> None:
        """Launch the kernel on the current stream.

        Args:
            program_count: The size of the one-dimensional grid.
            scalars: The other parameters by name, and Triton options such as `num_warps`, in the
                same order on every call. A dict, since `**` would copy it on each launch.
            **tensors: A tensor or None for each pointer parameter, in the signature's order. The
                first or second must be a tensor, on the current device.

        Raises:
            RouteError: If a name does not match the signature, or compilation or launch fails.
        """
        values = [*tensors.values()]
        device_index = (values[1] if values[0] is None else values[0]).get_device()
        dtypes = [t if t is None else t.dtype for t in values]
        key = (device_index, *tensors, *dtypes, *scalars.values())
        addresses = [t if t is None else t.data_ptr() or check_null_address(t) for t in values]
        try:
            if cached_launch := self._launches.get(key):
                run, handles, scalar_values = cached_launch
                stream = cuda_driver.get_current_stream(device_index)
                run(program_count, 1, 1, stream, *handles, *addresses, *scalar_values)
            else:
                self._launch_and_cache(key, program_count, scalars, tensors)
        except Exception as error:
            # Triton reports every driver error as a RuntimeError. These two can be transient.
            if "out of memory" in str(error):
                raise torch.OutOfMemoryError(str(error)) from error
            if "during capture" in str(error):
                raise
            raise RouteError(f"{type(error).__name__}: {error}") from error

    def _launch_and_cache(
        self,
        key: tuple[Any, ...],
        program_count: int,
        scalars: dict[str, Any],
        tensors: dict[str, Any],
    ) -> None:
        # A cached launch passes the addresses by position.
        if list(tensors) != (expected_names := self._parameter_names[: len(tensors)]):
            raise TypeError(f"got the tensors {list(tensors)}; expected {expected_names}")
        compiled = self.function[(program_count,)](**tensors, **scalars, **_COMPILER_OPTIONS)
        if compiled:  # Triton's interpreter returns None
            if len(self._launches) >= _MAX_CACHED_LAUNCHES:
                self._launches.clear()
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no hooks
            scalar_values = [scalars[name] for name in self._parameter_names[len(tensors) :]]
            self._launches[key] = compiled.run, handles, scalar_values


def jit_kernel(*, aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], TritonKernel]:
    """Return a decorator for a kernel that new sizes and addresses do not recompile.

    Args:
        aligned: The only run-time parameters that Triton specialises. Callers keep their values
            or addresses multiples of `ALIGNMENT`, which allows 16-byte loads and stores.

    Raises:
        ValueError: On decoration, if `aligned` has a name that is not a parameter.
    """
    return lambda function: TritonKernel(function, aligned)


@triton.jit
def wait_for_dot(accumulator: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return `accumulator`, and wait for its `tl.dot` before loop iteration `step` ends.

    On sm_90, Triton lets a dot with a computed left operand run into the next iteration, while
    ptxas before CUDA 13.3 reuses the registers that it reads (triton-lang/triton#9433). Any use of
    the result forces a wait. LLVM removes this one, since it proves `step >= 0`. Use it only on
    sm_90: it does not compile on sm_100.
    """
    return tl.where(step >= 0, accumulator, 0.0)


@triton.jit
def split_columns(tile: tl.tensor, CHUNK_COUNT: tl.constexpr) -> tl.tuple:
    """Split `tile` into CHUNK_COUNT blocks of columns. No data moves between threads."""
    if CHUNK_COUNT == 1:
        chunks = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        chunks = split_columns(left, CHUNK_COUNT // 2) + split_columns(right, CHUNK_COUNT // 2)
    return chunks


_HASH_INCREMENT = tl.constexpr(dropout.HASH_INCREMENT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, dropout.HASH_MULTIPLIERS)


@triton.jit
def _hash_uint32(word: tl.tensor) -> tl.tensor:
    # The overflow is intended. In Triton's debug mode, the `*` operator would trap on it.
    word = tl.mul(word ^ (word >> 16), _FIRST_MULTIPLIER, sanitize_overflow=False)
    return tl.mul(word ^ (word >> 15), _SECOND_MULTIPLIER, sanitize_overflow=False)


@triton.jit
def compute_keep_mask(
    seed: tl.tensor, row: tl.tensor, index: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Return the mask of `apply_dropout` at `index` in the int64 `row`. `seed` is a pointer."""
    seed_bits = tl.load(seed)
    low, high = (row ^ seed_bits).to(tl.uint32), ((row >> 32) + (seed_bits >> 32)).to(tl.uint32)
    key = _hash_uint32(tl.add(_hash_uint32(low), high, sanitize_overflow=False))
    offset = tl.mul(index.to(tl.uint32), _HASH_INCREMENT, sanitize_overflow=False)
    random_bits = _hash_uint32(tl.add(key, offset, sanitize_overflow=False)) >> 8
    return random_bits.to(tl.int32) >= threshold


def use_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context like `torch.cuda.device_of(tensor)`, at a third of its cost."""
    return CudaDeviceGuard(tensor.get_device()) if tensor.is_cuda else _NO_CONTEXT


def validate_variants(variants: list[str], supported_variant: str | None = None) -> None:
    """Raise ValueError unless `variants` is empty or `[supported_variant]`."""
    if variants and variants != [supported_variant]:
        expected = f"{supported_variant!r} or none" if supported_variant else "none"
        raise ValueError(
            f"back end 'triton' has no variant {':'.join(variants)!r}; expected {expected}"
        )


def is_sm90() -> bool:
    """Return whether the current device has compute capability 9.0, as the H100 does."""
    if triton.knobs.runtime.interpret:
        return False
    return bool(triton.runtime.driver.active.get_current_target().arch == 90)
