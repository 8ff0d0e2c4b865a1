"""Times TStruct's inference and the same model in plain PyTorch, on generated windows."""

import copy
import functools

import pytest
import torch

from benchmarks.baselines import tstruct as tstruct_baselines
from benchmarks.harness import REPETITIONS, parametrize_implementations
from lagkernels.models import TStruct
from python_tests.support.cases import HAS_GPU
from python_tests.support.oracle import assert_close

# Batch size, channels and options. At its own batch size of 64, Electricity in plain PyTorch takes
# about 20 GB.
SIZES = {
    "ETTh1": (64, 7, {}),
    "Weather": (64, 21, {"width": 256, "depth": 3}),
    "Electricity": (
        64 if HAS_GPU else 4,
        321,
        {"width": 512, "depth": 3, "rank": 32, "dropout": 0.1, "mixer_dropout": 0.05},
    ),
}
SIZE_MARKS = {size: [] if size == "ETTh1" else [pytest.mark.large_model] for size in SIZES}
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


def build_tstruct(size):
    """Return a TStruct in eval mode, with a nonzero low-rank head."""
    torch.manual_seed(0)
    _, channels, settings = SIZES[size]
    model = TStruct(720, 96, channels, **settings).to(DEVICE).eval()
    torch.nn.init.normal_(model.head.up, std=0.1)
    return model


def select_implementation(implementation, model, baseline):
    """Return `model`, or `baseline(model, x)` in eager or compiled form."""
    if implementation == "lagkernels":
        return model
    if implementation == "eager":
        return functools.partial(baseline, model)
    torch.compiler.reset()
    return torch.compile(functools.partial(baseline, model), fullgraph=True, dynamic=False)


@functools.lru_cache(maxsize=3)
def create_verified_call(size, implementation):
    model = build_tstruct(size)
    x = torch.randn(*SIZES[size][:2], 720, device=DEVICE).mT
    forecast = select_implementation(implementation, model, tstruct_baselines.forecast_tstruct)
    run_inference = torch.no_grad()(lambda: forecast(x))
    with torch.no_grad():
        expected = tstruct_baselines.forecast_tstruct(copy.deepcopy(model).double(), x[:2].double())
    assert_close(run_inference()[:2], expected)
    return run_inference


@parametrize_implementations(["lagkernels", "eager", "compiled"])
@pytest.mark.parametrize("repetition", REPETITIONS)
@pytest.mark.parametrize("size", [pytest.param(size, marks=SIZE_MARKS[size]) for size in SIZES])
def test_tstruct_inference_speed(measure_call, size, repetition, implementation):
    batch_size = SIZES[size][0]
    measure_call(
        create_verified_call(size, implementation),
        table="TStruct, inference",
        case=f"{size}, batch {batch_size}",
        contender=implementation,
    )
