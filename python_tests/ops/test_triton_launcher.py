"""`TritonKernel`'s argument checks and launch cache, with a fake compiler and driver."""

from types import SimpleNamespace

import pytest
import torch
import triton.language as tl

from lagkernels.ops.common import cuda_driver
from lagkernels.ops.common.interfaces import RouteError
from lagkernels.ops.common.triton_utils import jit_kernel


def copy_kernel(source, target, pitch, N, block_size: tl.constexpr):
    pass


def test_jit_kernel_rejects_unknown_aligned_name():
    with pytest.raises(ValueError, match=r"copy_kernel has no parameters named \['stride'\]"):
        jit_kernel(aligned=("pitch", "stride"))(copy_kernel)


def test_jit_kernel_specializes_only_aligned_and_constexpr_parameters():
    parameters = jit_kernel(aligned=("source", "pitch"))(copy_kernel).function.params
    assert [p.name for p in parameters if p.do_not_specialize] == ["target", "N"]


def test_cached_launch_passes_arguments_in_signature_order(monkeypatch):
    compilations, cached_launches = [], []

    def compile_kernel(**arguments):
        compilations.append(arguments)
        return SimpleNamespace(
            run=lambda *values: cached_launches.append(values), function=0, packed_metadata=()
        )

    monkeypatch.setattr(cuda_driver, "get_current_stream", lambda _: 0)
    kernel = jit_kernel()(copy_kernel)
    kernel.function = {(3,): compile_kernel}
    source, scalars = torch.ones(4), {"block_size": 64, "num_warps": 2, "N": 5, "pitch": 16}
    for _ in range(2):
        kernel.launch_grid(3, scalars, source=source, target=None)
    (launch,) = cached_launches
    assert launch[:3] == (3, 1, 1)
    assert launch[-5:] == (source.data_ptr(), None, 16, 5, 64)

    kernel.launch_grid(3, scalars | {"N": 6}, source=source, target=None)
    kernel.launch_grid(3, scalars, source=source.half(), target=None)
    assert len(compilations) == 3
    with pytest.raises(RouteError, match=r"expected \['source', 'target'\]"):
        kernel.launch_grid(3, scalars, target=source, source=None)
