"""Makes Triton's interpreter (3.6 to 3.9) behave like a GPU.

Unpatched, it computes on the bits of bfloat16 as if they were integers, truncates when it converts
to that type, ignores TF32, accepts dots that the compiler rejects and lets any address be read.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_address_ranges = []  # the first and the past-the-end address of each tensor of the running launch


def _patch_attribute(owner, name):
    """Replace `owner.name` by the decorated function, which gets the original first."""

    def install_patch(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return install_patch


def _to_float32(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(np.left_shift(handle.data, 16, dtype=np.uint32).view("f4"), tl.float32)


def _to_bfloat16(values):
    rounded = torch.tensor(np.asarray(values, np.float32)).to(torch.bfloat16)
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _to_tf32(handle):
    """Tensor cores ignore the low 13 bits."""
    return TensorHandle((handle.data.view(np.uint32) >> 13 << 13).view("f4"), tl.float32)


def _patch_arithmetic():
    @_patch_attribute(InterpreterBuilder, "cast_impl")
    def _(original, builder, source, target_type):
        if target_type.scalar == tl.bfloat16:
            return _to_bfloat16(_to_float32(source).data)
        return original(builder, _to_float32(source), target_type)

    @_patch_attribute(InterpreterBuilder, "binary_op")
    def _(original, builder, left, right, operation):
        result = original(builder, _to_float32(left), _to_float32(right), operation)
        is_bfloat16 = left.dtype.scalar == tl.bfloat16 and result.data.dtype != np.bool_
        return _to_bfloat16(result.data) if is_bfloat16 else result

    @_patch_attribute(InterpreterBuilder, "create_dot")
    def _(original, builder, left, right, accumulator, precision, *rest):
        if left.data.shape[-1] < 16:
            raise ValueError(f"a dot over {left.data.shape[-1]} terms; tensor cores need 16")
        convert = (
            _to_tf32
            if left.dtype.scalar == tl.float32 and precision.name == "TF32"
            else _to_float32
        )
        return original(builder, convert(left), convert(right), accumulator, precision, *rest)

    @_patch_attribute(interpreter, "_patch_lang_tensor")
    def _(original, tensor, scope):
        original(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which numpy 2.4 rejects.
        scope.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())


def _get_address_range(tensor):
    last_offset = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last_offset + 1) * tensor.element_size()


def _check_access(original, builder, pointers, mask, *args):
    mask.data = mask.data.astype(bool)  # 3.9 rejects the integers of a broadcast condition
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if addresses.size:
        # All in one tensor: an access that extends into an adjacent tensor is out of bounds too.
        low, high = addresses.min(), addresses.max()
        if not any(start <= low and high < end for start, end in _address_ranges):
            raise IndexError("a load or store is out of bounds")
    return original(builder, pointers, *args)


def _patch_bounds_check():
    @_patch_attribute(GridExecutor, "_init_args_hst")
    def _(original, *launch):
        args, kwargs = original(*launch)
        tensors = [t for t in (*args, *kwargs.values()) if torch.is_tensor(t) and t.numel()]
        _address_ranges[:] = map(_get_address_range, tensors)
        return args, kwargs

    @_patch_attribute(InterpreterBuilder, "create_masked_load")
    def _(original, builder, pointers, mask, *rest):
        return _check_access(original, builder, pointers, mask, mask, *rest)

    @_patch_attribute(InterpreterBuilder, "create_masked_store")
    def _(original, builder, pointers, value, mask, *rest):
        return _check_access(original, builder, pointers, mask, value, mask, *rest)


def _skip_redundant_work():
    """Halve the interpreter's time, with the same results."""
    # It computes overflow conditions in int64, but asserts them only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` for a launch, and again on each call of a device function.
    patch_language = interpreter._patch_lang
    scopes_by_module = {}

    def patch_language_once(function):
        if function.__module__ not in scopes_by_module:
            scopes_by_module[function.__module__] = patch_language(function)
        return scopes_by_module[function.__module__]

    interpreter._patch_lang = patch_language_once

    @_patch_attribute(GridExecutor, "__call__")
    def _(original, /, *args, **kwargs):
        scopes_by_module.clear()
        return original(*args, **kwargs)


@functools.cache
def patch_interpreter():
    """Patch the interpreter's arithmetic and add bounds checks, for the rest of this process."""
    _patch_arithmetic()
    _patch_bounds_check()
    _skip_redundant_work()
