"""Training from a CUDA graph: through a fake on the CPU, and for real where there is a GPU."""

import pytest
import torch
from torch.testing import assert_close

from lagkernels import models
from lagkernels.data import Windows, generated, standardised
from lagkernels.training import Recipe, fork_seeded_rng, recipe_for, train
from lagkernels.training.solvers.gradient import cuda_graph
from lagkernels.training.solvers.gradient.step import TrainingStep
from python_tests.support import fake_cuda_graph

DEVICES = [
    "cpu",
    *["cuda"] * torch.cuda.is_available(),
    *["cuda:1"] * (torch.cuda.device_count() > 1),
]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        fake_cuda_graph.install_fake_graphs(monkeypatch)
    return torch.device(request.param)


def create_windows(device, has_missing_values=False):
    """37 windows: four batches of 8, and one of 5."""
    series, _ = standardised(generated(96, 2), 96, device)
    if has_missing_values:
        series[::3, 0] = series[:55, 1] = torch.nan
    return Windows(series, 48, 12)


def build_model(name, device):
    with fork_seeded_rng(0):
        return models.build(name, 48, 12, 2).to(device)


@pytest.mark.parametrize(
    ("name", "has_missing_values"),
    [
        *(
            (name, False)
            for name in ("linear", "dlinear", "timemixer", "timekan", "lagnet", "tstruct")
        ),
        ("lagnet", True),
        ("tstruct", True),
    ],
)
def test_replayed_training_equals_eager_training(device, name, has_missing_values, monkeypatch):
    """With dropout in TStruct and TimeMixer, a changing rate, and a short last batch."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    windows = create_windows(device, has_missing_values)
    recipe = recipe_for(
        name,
        epochs=2,
        batch_size=8,
        learning_rate=1e-3,
        schedule="warm-then-decay",
        mixed_precision=False,
    )
    eager, replayed = build_model(name, device), build_model(name, device)
    expected = train(eager, windows, windows, recipe, cuda_graph=False)
    assert not replays
    actual = train(replayed, windows, windows, recipe)
    assert len(replays) == 8 - cuda_graph.WARM_UP_STEPS
    # A GPU may take another route through the lag op in a capture, and round differently.
    is_exact = device.type == "cpu"
    assert_close(actual, expected, rtol=0 if is_exact else 1e-4, atol=0)
    assert_close(replayed.state_dict(), eager.state_dict(), rtol=0, atol=0 if is_exact else 5e-4)


def test_each_replay_draws_fresh_masks(device):
    step = TrainingStep(
        build_model("tstruct", device), create_windows(device), recipe_for("tstruct")
    )
    step.learning_rate.zero_()
    replayed, batch_indices = (
        cuda_graph.CudaGraphStep(step, 8, device),
        torch.arange(8, device=device),
    )
    assert len(torch.stack([replayed(batch_indices) for _ in range(7)]).unique()) == 7


def test_fake_graph_rejects_a_step_that_synchronizes(monkeypatch):
    fake_cuda_graph.install_fake_graphs(monkeypatch)
    model, windows = build_model("linear", "cpu"), create_windows("cpu")
    model.register_forward_hook(lambda module, x, y: y / y.abs().max().item())
    with pytest.raises(RuntimeError, match="not permitted in a capture"):
        train(model, windows, windows, Recipe(epochs=1, batch_size=8))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["linear", "lagnet", "tstruct"])
def test_cuda_mixed_precision_steps_match_eager_without_synchronizing(name):
    device = torch.device("cuda")
    windows, batches = create_windows(device, True), torch.randint(37, (12, 8), device=device)
    recipe, losses = recipe_for(name, mixed_precision=True), []
    for use_graph in False, True:
        step = TrainingStep(build_model(name, device), windows, recipe)
        run_step = cuda_graph.CudaGraphStep(step, 8, device) if use_graph else step
        with fork_seeded_rng(0, device), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            warm_up_losses = [run_step(batch_indices) for batch_indices in batches[:4]]
            torch.cuda.set_sync_debug_mode("error")
            try:
                losses.append(
                    torch.stack(
                        warm_up_losses + [run_step(batch_indices) for batch_indices in batches[4:]]
                    )
                )
            finally:
                torch.cuda.set_sync_debug_mode("default")
                torch.cuda.synchronize()
    assert_close(*losses, rtol=1.5e-2, atol=0)
