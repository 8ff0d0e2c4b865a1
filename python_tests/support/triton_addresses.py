"""Checks the access widths of a compiled kernel against the addresses of a real launch.

The PTX gives the bytes per access for each source line. Triton's interpreter, in a subprocess, runs
a few programs and loop iterations of the same launch, with no allocated memory.
"""

import collections
import functools
import importlib
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch

_INTERPRETER_MODULES = ("triton.", f"{__package__}.triton_interpreter")
_safe_widths = {}  # by file and line, the widest access that all recorded addresses allow


def get_compiled_widths(kernel):
    """Return the widest global access in bytes, by file name and line number."""
    ptx, widths, location = kernel.asm["ptx"], collections.defaultdict(int), None
    files = dict(re.findall(r'\.file\s+(\d+) "(.+?)"', ptx))
    is_inline_assembly = False  # there, Triton 3.8 emits wrong line numbers
    for line in ptx.splitlines():
        if "inline asm" in line:
            is_inline_assembly = "begin" in line
        elif not is_inline_assembly and (match := re.match(r"\s*\.loc\s+(\d+) (\d+)", line)):
            location = Path(files[match[1]]).name, int(match[2])
        elif match := re.search(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", line):
            widths[location] = max(widths[location], int(match[1] or 1) * int(match[2]) // 8)
        elif match := re.search(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)[,;]", line):
            widths[location] = max(widths[location], int(match[1], 0))
    return widths


def _allows_width(addresses, mask, itemsize, width):
    """Return whether the addresses form aligned, unmasked `width`-byte vectors on some axis."""
    vector_size = width // itemsize
    for axis in range(addresses.ndim):
        if addresses.shape[axis] % vector_size == 0:
            vectors, masks = (
                np.moveaxis(a, axis, -1).reshape(-1, vector_size) for a in (addresses, mask)
            )
            vectors, masks = vectors[masks.any(1)], masks[masks.any(1)]
            if (
                masks.all()
                and (np.diff(vectors) == itemsize).all()
                and not (vectors[:, 0] % width).any()
            ):
                return True
    return False


def _record_access(pointers, mask):
    frame = sys._getframe()
    while "tl" not in frame.f_globals or frame.f_globals["__name__"].startswith(
        _INTERPRETER_MODULES
    ):
        frame = frame.f_back
    location = Path(frame.f_code.co_filename).name, frame.f_lineno
    itemsize = pointers.get_element_ty().primitive_bitwidth // 8
    mask = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    width = _safe_widths.get(location, 16)
    while width > itemsize and not _allows_width(pointers.data, mask, itemsize, width):
        width //= 2
    _safe_widths[location] = width


def _sample_range(*bounds):
    full_range = range(*bounds)
    return full_range if len(full_range) <= 4 else [full_range[0], full_range[1], full_range[-1]]


def _initialize_worker():
    from triton.runtime import interpreter

    from python_tests.support import triton_interpreter

    def load_ones(builder, pointers, mask, *_):
        _record_access(pointers, mask)
        element_type = pointers.get_element_ty()
        ones = np.ones(pointers.data.shape, interpreter._get_np_dtype(element_type))
        return interpreter.TensorHandle(ones, element_type)

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    builder.create_masked_load = load_ones
    builder.create_masked_store = lambda _, pointers, value, mask, *rest: _record_access(
        pointers, mask
    )
    executor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    interpreter.range = _sample_range  # samples programs and, through shared globals, loops
    np.seterr(all="ignore")
    triton_interpreter.patch_interpreter()  # adds the bounds check


def _interpret_launch(module, name, grid, args, kwargs):
    for index, arg in enumerate((*args, *kwargs.values())):
        if torch.is_tensor(arg):
            arg.data_ptr = functools.partial(int, (index + 1 << 44) + arg.data_ptr())
    _safe_widths.clear()
    kernel = getattr(importlib.import_module(module), name)
    getattr(kernel, "function", kernel)[grid](*args, **kwargs)
    return _safe_widths


@functools.cache
def _get_interpreter_pool():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_worker)
        pool.submit(int).result()  # starts the process
    return pool


def find_misaligned_accesses(launch):
    """Return the (file name, line number) of each access wider than its addresses allow.

    `launch` is a `Launch` on meta tensors. An out-of-bounds access raises.
    """
    function = launch.function.fn
    call = function.__module__, function.__name__, launch.grid, launch.args, launch.kwargs
    safe_widths = _get_interpreter_pool().submit(_interpret_launch, *call).result()
    widths = get_compiled_widths(launch.kernel)
    assert widths.keys() & safe_widths.keys(), (
        "the compiler and the interpreter disagree on line numbers"
    )
    return sorted(
        location for location, width in widths.items() if width > safe_widths.get(location, 16)
    )
