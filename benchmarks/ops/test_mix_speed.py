"""Times the mixer, plain PyTorch and a copy of the values. Backward is timed with dropout."""

import functools

import pytest
import torch

from benchmarks.baselines import tstruct as tstruct_baselines
from benchmarks.harness import REPETITIONS, create_autograd_call, parametrize_implementations
from lagkernels import basis_mix, reference
from python_tests.support.cases import HAS_GPU, create_mix_case
from python_tests.support.oracle import assert_close

# (rows, N, D)
CPU_SHAPES = [(448, 15, 128), (4096, 15, 512), (2048, 30, 512), (1001, 10, 100), (7, 15, 128)]
GPU_SHAPES = [(13792, 30, 512), (20544, 15, 512), (448, 15, 128)]
SHAPES, DTYPE = (GPU_SHAPES, torch.bfloat16) if HAS_GPU else (CPU_SHAPES, torch.float32)
MODES = ["forward", "with dropout and backward"]


@functools.lru_cache(maxsize=4)
def create_verified_call(shape, mode, implementation):
    torch.manual_seed(0)
    case = create_mix_case(4, *shape[1:], rows=shape[0])
    with torch.device("cuda" if HAS_GPU else "cpu"):
        tensors = case.create_arguments(DTYPE, torch.get_default_device(), grad=False)
    if implementation == "clone":
        return tensors["values"].clone
    tensors = {name: tensors[name] for name in ("logits", "bases", "values")}
    function = basis_mix if implementation == "lagkernels" else tstruct_baselines.basis_mix
    if implementation == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    grad = None if mode == "forward" else torch.randn_like(tensors["values"])

    def create_seeded_call(function, tensors, grad, dropout_p):
        torch.manual_seed(1)
        return create_autograd_call(functools.partial(function, dropout_p=dropout_p), tensors, grad)

    # Only the kernel has the reference's mask, so the peers are checked without one.
    dropout_p = 0.0 if grad is None else 0.3
    checked_dropout_p = dropout_p if implementation == "lagkernels" else 0.0
    float64_tensors = {name: t.double() for name, t in tensors.items()}
    expected = create_seeded_call(
        reference.basis_mix,
        float64_tensors,
        grad if grad is None else grad.double(),
        checked_dropout_p,
    )()
    for name, value in create_seeded_call(function, tensors, grad, checked_dropout_p)().items():
        if implementation == "lagkernels" or name in ("output", "values"):
            assert_close(value, expected[name], label=name)
    timed_call = create_seeded_call(function, tensors, grad, dropout_p)
    timed_call()  # compiles
    return timed_call


@parametrize_implementations(["lagkernels", "eager", "compiled", "clone"])
@pytest.mark.parametrize("repetition", REPETITIONS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mix_speed(measure_call, shape, mode, repetition, implementation):
    measure_call(
        create_verified_call(shape, mode, implementation),
        table=f"Mixer, {mode}",
        case=" × ".join(map(str, shape)),
        contender=implementation,
    )
