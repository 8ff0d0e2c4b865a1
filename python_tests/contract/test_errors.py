"""Every op reports the invalid argument, its actual value and the expected value."""

import re
import subprocess
import sys

import pytest
import torch

from lagkernels import causal_conv
from python_tests.support.cases import BACKEND_TARGETS, TYPICAL_CASES, parametrize_cases

parametrize_typical_cases = pytest.mark.parametrize(
    "case", TYPICAL_CASES, ids=lambda case: case.name
)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize(
    ("invalidate", "error", "message"),
    [
        (lambda t: t.double(), TypeError, "has dtype torch.float64; expected {dtype}"),
        (lambda t: t.half(), TypeError, "has dtype torch.float16; expected {dtype}"),
        (lambda t: t.long(), TypeError, "has dtype torch.int64; expected float16, bfloat16"),
        (lambda t: t.to("meta"), ValueError, r"is on meta; expected (cpu|cuda)"),
        (lambda t: t.tolist(), TypeError, "is of type list; expected a torch.Tensor"),
        (lambda t: t[None, None], ValueError, r"has shape \[1, 1, .*; expected \["),
    ],
    ids=["double", "half", "integer", "device", "list", "axes"],
)
def test_error_names_the_invalid_argument(case, target, invalidate, error, message):
    tensors = case.create_arguments(target.dtype, target.device, rows=2, grad=False)
    target.bind_op(case)(**tensors)  # a cached valid call must not skip validation
    for name in list(tensors)[1:]:
        with pytest.raises(error, match=f"^{name} {message.format(dtype=target.dtype)}"):
            target.bind_op(case)(**{**tensors, name: invalidate(tensors[name])})


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
def test_op_accepts_mixed_dtypes_only_under_autocast(case, target):
    tensors = case.create_arguments(device=target.device, rows=2)
    tensors[case.batched_names[0]] = tensors[case.batched_names[0]].bfloat16()
    with torch.autocast(target.device, torch.bfloat16):
        target.bind_op(case)(**tensors)
    with pytest.raises(TypeError, match=re.escape("torch.float32; expected torch.bfloat16")):
        target.bind_op(case)(**tensors)


@parametrize_typical_cases
@pytest.mark.parametrize(
    ("backend", "error", "message"),
    [
        ("fast", ValueError, "backend is 'fast'; expected None or one of"),
        ("cpu:neon", ValueError, "no variant 'neon'"),
    ],
)
def test_op_rejects_unknown_backend_or_variant(case, backend, error, message):
    with pytest.raises(error, match=message):
        case.op(**case.create_arguments(), backend=backend)


@parametrize_typical_cases
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_gpu_backend_reports_why_it_cannot_run(case, backend):
    reason = (
        "torch sees no|the tensors are on cpu"
        if backend in case.gpu_target_ids or case.op is causal_conv
        else "this op has only"
    )
    with pytest.raises(RuntimeError, match=f"'{backend}' cannot run: ({reason})"):
        case.op(**case.create_arguments(), backend=backend)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_missing_backend_warns_once_and_uses_the_reference():
    process = run_python("""
import sys, warnings
sys.modules["lagkernels._native"] = sys.modules["triton"] = None
warnings.simplefilter("always")
import torch, lagkernels
k = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
for length in 2, 3:
    print(lagkernels.lag_linear(k[:length], k).tolist())
""")
    assert process.stdout.splitlines() == ["[2.0, 2.0]", "[3.0]"]
    assert process.stderr.count("uses its slower PyTorch reference") == 1


def test_op_does_not_import_slow_modules():
    process = run_python("""
import sys, torch, lagkernels
lagkernels.lag_linear(torch.ones(2), torch.ones(3, requires_grad=True)).sum().backward()
print({"pandas", "matplotlib", "triton", "torch._dynamo", "sympy"} & set(sys.modules))
""")
    assert process.stdout.strip() == "set()"
