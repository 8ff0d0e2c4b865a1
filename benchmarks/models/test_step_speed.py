"""Times a training step, from batch indices to updated weights, beside plain PyTorch.

The peers get every optimisation that takes one line of PyTorch: series on the device, fused Adam,
the recipe's precision, and no synchronisation on the loss.
"""

import copy
import functools

import pytest
import torch

from benchmarks.baselines import lagnet as lagnet_baselines
from benchmarks.baselines import tstruct as tstruct_baselines
from benchmarks.harness import REPETITIONS, create_baseline_step, parametrize_implementations
from benchmarks.models import test_tstruct_speed as tstruct
from benchmarks.models.test_tstruct_speed import DEVICE, select_implementation
from lagkernels.data import Windows
from lagkernels.models import LagNet
from lagkernels.training import recipe_for
from lagkernels.training.solvers.gradient import cuda_graph
from lagkernels.training.solvers.gradient.step import TrainingStep
from python_tests.support.cases import HAS_GPU
from python_tests.support.oracle import assert_close

BATCH_SIZES = {
    ("LagNet", "ETTh1"): 256,
    **{("TStruct", size): batch_size for size, (batch_size, *_) in tstruct.SIZES.items()},
}
# The forward pass and the loss in plain PyTorch.
BASELINES = {
    "LagNet": (lagnet_baselines.forecast_lagnet, lagnet_baselines.compute_loss),
    "TStruct": (tstruct_baselines.forecast_tstruct, tstruct_baselines.compute_loss),
}


def assert_matches_baseline(name, model, x, y):
    """Compare the loss and the gradients with the baseline's, without dropout."""
    run_baseline, compute_loss = BASELINES[name]
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "dropout"):
            module.dropout = 0.0
    baseline_model = copy.deepcopy(model).double()
    actual, expected = model(x), run_baseline(baseline_model, x.double())
    assert_close(recipe_for(name).compute_loss(actual, y), compute_loss(expected, y.double()))
    for forecast in actual, expected:
        (forecast - y).square().mean().backward()
    assert_close(
        *(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, baseline_model))
    )


@functools.lru_cache(maxsize=3)
def create_verified_call(name, size, implementation):
    torch.manual_seed(0)
    model = (
        LagNet(96, 96, 7).to(DEVICE) if name == "LagNet" else tstruct.build_tstruct(size)
    ).train()
    windows = Windows(torch.randn(8640, model.channels, device=DEVICE), model.lookback, 96)
    batch_indices = torch.randint(len(windows), (BATCH_SIZES[name, size],), device=DEVICE)
    recipe = recipe_for(name, learning_rate=1e-4)
    if implementation == "lagkernels":
        assert_matches_baseline(name, model, *windows.gather_batch(batch_indices[:1]))
        step = TrainingStep(model, windows, recipe)
        step = cuda_graph.CudaGraphStep(step, len(batch_indices), DEVICE) if HAS_GPU else step
    else:
        run_baseline, compute_loss = BASELINES[name]
        is_graphed = implementation == "graphed"
        forecast = select_implementation(
            "eager" if is_graphed else implementation, model, run_baseline
        )
        step = create_baseline_step(forecast, compute_loss, model, windows, recipe, is_graphed)
        step = cuda_graph.CudaGraphStep(step, len(batch_indices), DEVICE) if is_graphed else step
    # These compile, allocate the optimiser's state, and capture the graph.
    for _ in range(1 + cuda_graph.WARM_UP_STEPS * HAS_GPU):
        assert step(batch_indices).isfinite()
    return functools.partial(step, batch_indices)


@parametrize_implementations(["lagkernels", "eager", "compiled", *["graphed"] * HAS_GPU])
@pytest.mark.parametrize("repetition", REPETITIONS)
@pytest.mark.parametrize(
    ("name", "size"),
    [pytest.param(name, size, marks=tstruct.SIZE_MARKS[size]) for name, size in BATCH_SIZES],
)
def test_training_step_speed(measure_call, name, size, repetition, implementation):
    measure_call(
        create_verified_call(name, size, implementation),
        graph_call=None,
        table="Training step",
        case=f"{name}, {size}, batch {BATCH_SIZES[name, size]}",
        contender=implementation,
    )
