"""Compiles real launches without a GPU, and inspects the compiler's output.

Inside `compile_for_architecture`, a launch on CPU or meta tensors is compiled exactly as on that
architecture, and recorded instead of run.
"""

import collections
import contextlib
import functools
import os
import re
import subprocess
import tempfile
import uuid
from typing import NamedTuple

import pytest
import triton
from triton.backends.compiler import GPUTarget

from lagkernels.ops.lag.triton import partial_gradients, toeplitz_matmul
from lagkernels.ops.mix.triton import backward, forward

# The maximum bytes per block, by architecture.
MAX_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}

needs_compiler = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"
)


TENSOR_CORE_KERNELS = {
    toeplitz_matmul.multiply_toeplitz_kernel.function.fn.__name__,
    partial_gradients.compute_partial_gradients_kernel.function.fn.__name__,
    forward.mix_forward_kernel.function.fn.__name__,
    backward.mix_backward_kernel.function.fn.__name__,
}
"""Read from the kernels, so that a rename fails here and does not skip the tensor-core checks."""


class Launch(NamedTuple):
    kernel: object
    grid: tuple
    function: object
    args: tuple
    kwargs: dict


class _FakeDriver:
    """The part of Triton's CUDA driver that a launch needs."""

    def __init__(self, architecture, device):
        self.architecture, self.device = architecture, device

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.device  # Triton's kernel cache is per device, so a real GPU's is unaffected

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compile_for_architecture(architecture, device=None):
    """Compile launches for `architecture`, such as 90. Yields the list of recorded `Launch`es."""
    launches, original_run = [], triton.JITFunction.run

    def record_launch(function, *args, grid, warmup, **kwargs):
        kernel = original_run(function, *args, grid=grid, warmup=True, **kwargs)
        launches.append(Launch(kernel, grid, function, args, kwargs))

    config = triton.runtime.driver
    driver = _FakeDriver(architecture, device or f"sm_{architecture}")
    original_driver, config._active, triton.JITFunction.run = config._active, driver, record_launch
    try:
        yield launches
    finally:
        config._active, triton.JITFunction.run = original_driver, original_run


@contextlib.contextmanager
def record_specializations():
    """Yield, by kernel name, the specialisations that a new process would compile."""
    specializations = collections.defaultdict(set)

    def skip_compilation(*, key, fn, **_):
        specializations[fn.name].add(key)
        return True

    with triton.knobs.runtime.scope(), compile_for_architecture(90, device=uuid.uuid4()):
        triton.knobs.runtime.jit_cache_hook = skip_compilation
        yield specializations


@contextlib.contextmanager
def record_grids():
    """Yield a list that, on exit, holds the grid of each launch. Compiles nothing."""
    grids = []
    with (
        record_specializations(),
        compile_for_architecture(90, device="never compiled") as launches,
    ):
        yield grids
    grids += [launch.grid for launch in launches]


class Report(NamedTuple):
    registers: int
    spilled_bytes: int  # bytes per thread
    shared: int  # bytes per block
    loops: list  # the instructions of each innermost loop that uses tensor cores


def _find_tensor_core_loops(sass):
    sass = re.sub(r" +[&?][^;\n]*;", ";", sass)  # scheduling notes, which CUDA 12 prints for sm_120
    instructions = [
        (int(address, 16), text) for address, text in re.findall(r"/\*(\w{4,})\*/\s+(.+?) ?;", sass)
    ]
    loops, last_end = [], -1
    for end, text in instructions:
        if jump := re.search(r"\bBRA\b.*(0x\w+)$", text):
            start = int(jump[1], 16)
            body = [
                re.sub(r"^@\S+ +", "", line)
                for address, line in instructions
                if start <= address <= end
            ]
            if start > last_end and any("MMA" in line for line in body):
                loops, last_end = [*loops, body], end
    return loops


def get_access_widths(kernel):
    """Return the widths in bytes of the global "load", "store" and pipelined "copy" accesses."""
    widths, ptx = collections.defaultdict(set), kernel.asm["ptx"]
    for kind, vector_size, bits in re.findall(
        r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx
    ):
        widths["load" if kind == "ld" else "store"].add(int(vector_size or 1) * int(bits) // 8)
    for size in re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)[,;]", ptx):
        widths["copy"].add(int(size, 0))
    return widths


def inspect_cubin(cubin, has_tensor_cores):
    """Return a `Report` with static shared memory. Only `has_tensor_cores` needs the slow SASS."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        flags = ["-res-usage", "-sass"] if has_tensor_cores else ["-res-usage"]
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    resources = map(int, re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", text).groups())
    return Report(*resources, _find_tensor_core_loops(text))


@functools.cache
def inspect_kernel(kernel):
    """Return the `Report` of a compiled Triton kernel, with its dynamic shared memory."""
    report = inspect_cubin(kernel.asm["cubin"], "mma" in kernel.asm["ptx"])
    return report._replace(shared=kernel.metadata.shared)


def find_overwritten_operands(loop):
    """Return the instructions of `loop` that write a register which a running HGMMA may read."""
    running_groups, open_group, overwriting_instructions = [], set(), []
    for line in loop * 2:  # twice, since an MMA can run into the next iteration
        opcode, _, operands = line.partition(" ")
        if opcode.startswith("HGMMA"):
            if left_operand := re.match(r"R\d+, R(\d+),", operands):
                open_group |= set(range(int(left_operand[1]), int(left_operand[1]) + 4))
            if "gsb0" in operands:  # closes a group
                running_groups, open_group = [*running_groups, open_group], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):  # waits until at most N groups run
            running_groups = running_groups[
                max(len(running_groups) - int(operands.split()[-1], 16), 0) :
            ]
        elif target := re.match(r"(?:P\w+, )?R(\d+),", operands):
            register_count = 2 if re.search(r"\.(64|WIDE|2)\b", opcode) else 1
            register_count = 4 if re.search(r"\.(128|4)\b", opcode) else register_count
            if open_group.union(*running_groups) & set(
                range(int(target[1]), int(target[1]) + register_count)
            ):
                overwriting_instructions.append(line)
    return overwriting_instructions


def find_faults(kernel, architecture, uses_tensor_cores):
    """Return the names of the performance and correctness checks that a compiled kernel fails."""
    report = inspect_kernel(kernel)
    checks = {
        "spills": report.spilled_bytes,
        "too much shared memory": report.shared > MAX_SHARED_BYTES[architecture],
        "no tensor cores": uses_tensor_cores and not report.loops,
        "no 16-byte copies": uses_tensor_cores and 16 not in get_access_widths(kernel)["copy"],
        "unpipelined loads": any(line.startswith("LDG.") for loop in report.loops for line in loop),
        "operand overwritten": any(map(find_overwritten_operands, report.loops)),
    }
    return {fault for fault, is_present in checks.items() if is_present}
