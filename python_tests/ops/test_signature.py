"""The dispatcher's cache key, and the arguments that the lag op's CPU kernel unpacks in C++."""

import pytest
import torch

from lagkernels._native import build_signature
from lagkernels.ops.lag import LAG_OP


def test_signature_identifies_shapes_dtypes_and_omitted_tensors():
    x = torch.ones(2, 3)
    calls = [(x,), (x.T,), (x[None],), (x, None), (None, x), (x[0, 0],), (None,), (x[:0],)]
    calls += [(x.to(dtype),) for dtype in (torch.float16, torch.bfloat16, torch.int32)]
    signatures = {build_signature(*tensors) for tensors in calls}
    assert len(signatures - {None}) == len(calls)
    assert build_signature(torch.nn.Parameter(torch.zeros(3, 2).T)) == build_signature(x)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        lambda x: x.to_sparse(),
        lambda x: x.to("meta"),
        lambda x: x.as_subclass(Subclass),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.view([1] * 200),
    ],
    ids=["list", "sparse", "meta", "subclass", "negated", "200 axes"],
)
def test_signature_is_none_for_an_argument_that_needs_validation(convert):
    assert build_signature(torch.ones(2), convert(torch.ones(1))) is None


def test_cpu_kernel_rejects_parameters_of_two_dtypes():
    x, k, alpha = torch.ones(2).half(), torch.ones(3), torch.ones(2).half()
    tensors = x, k, alpha, None, None
    kernel, _ = LAG_OP.get_cache_entry(tensors, (False, None), None)
    with pytest.raises(TypeError, match=r"torch\.float32 and torch\.float16; expected one dtype"):
        kernel.forward(tensors, False)
