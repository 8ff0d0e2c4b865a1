"""Two gloo processes on loopback against one process. This file is also what each of them runs."""

import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from lagkernels import Forecaster, models
from lagkernels.data import Windows, generated, standardised
from lagkernels.training import distributed, fit, fork_seeded_rng, recipe_for, score, train
from lagkernels.utils.runtime import select_device
from python_tests.support.cases import TYPICAL_CASES, create_mix_case

NO_DROPOUT = {"patch": 8, "width": 8, "dropout": 0, "mixer_dropout": 0, "head_dropout": 0}
# 43 training windows, so that batches of 7 split unevenly and the last leaves a rank with none.
TRAINING_CASES = {
    "clean": ("lagnet", {}, {}),
    "missing values": ("lagnet", {}, {}),
    "one validation window": ("linear", {}, {"epochs": 20, "patience": 1, "learning_rate": 0.05}),
    "missing values in a spectral loss": ("tstruct", NO_DROPOUT, {"training_fraction": 0.5}),
    "dropout": ("tstruct", {"patch": 8, "width": 8}, {}),
}
# Series, and options. With one series or three, a rank has none or fewer.
MOMENT_CASES = {
    "one series": ("searchcast", 1, {}),
    "pooled or per series": ("searchcast", 3, {"scope": ("local", "global")}),
    "per series": ("searchcast", 3, {"pooled": False}),
    "groups": ("searchcast", 5, {"series_group": 2}),
    "laglayer": ("laglayer", 2, {}),
}
SHARDED_CASES = [*TYPICAL_CASES[:2], create_mix_case(3, 5, 4), *TYPICAL_CASES[3:]]
MODEL_NAMES = ["searchcast", "laglayer", "lagnet"]  # one for each solver


def run_moment_case(case_name):
    name, channels, options = MOMENT_CASES[case_name]
    series, _ = standardised(generated(200, channels), 160)
    series[:150, 2:3] = torch.nan
    model = fit(name, series, 160, 4, lookback=16, **options).model
    return model(series[None, -model.lookback :]).detach()


def run_training_case(case_name):
    name, options, changes = TRAINING_CASES[case_name]
    series, _ = standardised(generated(100, 2), 62)
    if "missing values" in case_name:
        series[::3, 0] = series[:30, 1] = torch.nan
    with fork_seeded_rng(distributed.get_rank()):  # the initial weights of rank 0 must be broadcast
        model = models.build(name, 16, 4, 2, **options)
    model.unused = torch.nn.Parameter(torch.ones(1))
    validation = Windows(series, 16, 4, 80 if case_name == "one validation window" else 46)
    recipe = recipe_for(name, **{"epochs": 2, "batch_size": 7} | changes)
    epochs = train(model, Windows(series[:62], 16, 4), validation, recipe, progress=True)
    return torch.tensor(epochs), model.state_dict()


def compute_forecast(model_name, data_seed):
    series = torch.randn(80, 2, generator=torch.Generator().manual_seed(data_seed)).cumsum(0)
    settings = {"epochs": 1, "batch_size": 16} if model_name == "lagnet" else {}
    forecaster = Forecaster(model_name, horizon=3, lookback=8, device="cpu", **settings)
    return torch.tensor(forecaster.fit(series.numpy()).forecast().values)


def compute_catalogue_forecast():
    """The forecast and its bands for five series in three batches, two of them with outliers."""
    series = 20 + torch.randn(80, 5, generator=torch.Generator().manual_seed(0)).cumsum(0)
    series[75, 2] = series[77, 4] = 1e4
    with mock.patch("lagkernels.utils.batching._BATCH_VALUE_COUNT", 160):
        forecaster = Forecaster(horizon=3, device="cpu").fit(series.numpy())
    with distributed.share_forecasts():
        return torch.tensor(forecaster.predict(level=90).to_numpy())


def collect_mismatch_errors(rank):
    """The message of each call that shares work although its arguments depend on `rank`."""
    shared_series, _ = standardised(generated(60, 2), 40)
    local_series = shared_series + rank
    model, windows = models.LinearModel(8, 2, 2), Windows(local_series, 8, 2)
    calls = {
        "fit": lambda: fit("searchcast", local_series, 40, 2),
        "options": lambda: fit("lagnet", shared_series, 40, 2, lookback=8, maps=1 + rank),
        "train": lambda: train(model, windows, Windows(shared_series, 8, 2)),
        "score": lambda: score(model, windows, sharded=True),
        "forecaster": lambda: compute_forecast("laglayer", rank),
    }
    messages = {}
    for name, call in calls.items():
        context = distributed.joined("cpu") if name == "forecaster" else nullcontext()
        with context, pytest.raises(ValueError, match="process group") as error:
            call()
        messages[name] = str(error.value)
    return messages


@torch.no_grad()
def compute_tstruct_output(sharded):
    with fork_seeded_rng(0):
        model, x = models.TStruct(16, 4, 2, patch=4, width=8).eval(), torch.randn(3, 16, 2)
    if sharded:
        from torch.distributed.fsdp import fully_shard  # slow to import

        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in *model.layers, model:
            fully_shard(module, mesh=mesh)
    return model(x)


def compute_op_results(case, backend=None, shard_axis=None):
    """The output and the gradients. With `shard_axis` the arguments are DTensors."""
    with fork_seeded_rng(0):
        tensors = case.create_arguments(rows=5, grad=False)
    if shard_axis is not None:
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for name, tensor in tensors.items():
            placement = Shard(shard_axis) if name in case.batched_names else Replicate()
            tensors[name] = distribute_tensor(tensor, mesh, [placement])
    output = case.op(**{name: t.requires_grad_() for name, t in tensors.items()}, backend=backend)
    results = [output, *torch.autograd.grad(output.square().sum(), list(tensors.values()))]
    return [(t if shard_axis is None else t.full_tensor()).detach() for t in results]


def run_in_callers_group(store_path, rank):
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    results = {f"local {name}": compute_forecast(name, rank) for name in MODEL_NAMES}
    results["errors"] = collect_mismatch_errors(rank)
    with distributed.joined("cpu"):
        results |= {f"shared {name}": compute_forecast(name, 0) for name in MODEL_NAMES}
        results["catalogue"] = compute_catalogue_forecast()
        forecaster = Forecaster("theta", horizon=3, device="cpu").fit(generated(40, 2))
        if rank == 1:  # outside `share_forecasts`, a forecast has no collective
            forecaster.predict()
    results["fsdp"] = compute_tstruct_output(sharded=True)
    results["dtensor"] = [
        [compute_op_results(case, *options) for options in ((None, 0), ("reference", 0), (None, 1))]
        for case in SHARDED_CASES
    ]
    if rank == 1:  # a collective would wait for rank 0
        with distributed.ignore_group():
            results["ignored group"] = run_moment_case("pooled or per series")
    torch.distributed.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def rank_outputs(tmp_path_factory):
    """Each rank's results, and what it wrote to standard error."""
    output_directory = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    group_environment = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, output_directory / rank],
            env=os.environ | group_environment | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        errors = [process.communicate(timeout=180)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    return [torch.load(output_directory / rank) for rank in "01"], errors


@pytest.mark.parametrize("case_name", TRAINING_CASES)
def test_train_gives_every_rank_the_single_process_weights(rank_outputs, case_name):
    (first, second), _ = rank_outputs
    assert_close(first[case_name], second[case_name], rtol=0, atol=0)
    if case_name != "dropout":  # whose masks depend on the shard
        assert_close(first[case_name], run_training_case(case_name), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case_name", MOMENT_CASES)
def test_moment_solvers_match_a_single_process(rank_outputs, case_name):
    (first, second), _ = rank_outputs
    assert_close(first[case_name], second[case_name], rtol=0, atol=0)
    assert_close(first[case_name], run_moment_case(case_name), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_forecaster_shares_a_fit_only_inside_joined(rank_outputs, model_name):
    expected = [compute_forecast(model_name, data_seed) for data_seed in range(2)]
    for rank, results in enumerate(rank_outputs[0]):
        assert_close(results[f"local {model_name}"], expected[rank], rtol=1e-4, atol=1e-4)
        assert_close(results[f"shared {model_name}"], expected[0], rtol=1e-4, atol=1e-4)


def test_auto_divides_series_among_ranks_with_the_single_process_result(rank_outputs):
    first, second = (results["catalogue"] for results in rank_outputs[0])
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, compute_catalogue_forecast(), rtol=1e-4, atol=1e-4)


def test_shared_calls_reject_arguments_that_differ_between_ranks(rank_outputs):
    first, second = (results["errors"] for results in rank_outputs[0])
    assert first == second
    for name, message in first.items():
        assert f"differ in {'options' if name == 'options' else 'series'}, but" in message


def test_ignore_group_fits_on_one_rank(rank_outputs):
    assert_close(
        rank_outputs[0][1]["ignored group"],
        run_moment_case("pooled or per series"),
        rtol=1e-4,
        atol=1e-4,
    )


def test_tstruct_with_sharded_layers_equals_the_unsharded_model(rank_outputs):
    for results in rank_outputs[0]:
        assert_close(results["fsdp"], compute_tstruct_output(sharded=False))


def test_ops_on_dtensors_equal_the_unsharded_ops(rank_outputs):
    for results in rank_outputs[0]:
        for case, variants in zip(SHARDED_CASES, results["dtensor"], strict=True):
            assert_close(variants, [compute_op_results(case)] * 3, rtol=1e-4, atol=1e-4)


def test_train_reports_only_on_rank_0_and_stops_early(rank_outputs):
    (results, _), errors = rank_outputs
    assert len(results["one validation window"][0]) < 20
    epochs = sum(len(results[case_name][0]) for case_name in TRAINING_CASES)
    assert [text.count("validation MSE") for text in errors] == [epochs, 0]


def test_select_device_uses_the_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    devices = [str(select_device(name)) for name in (None, "cuda", "cuda:0", "cpu")]
    assert devices == ["cuda:1", "cuda:1", "cuda:0", "cpu"]
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="'cuda:2', but torch sees 2 GPUs"):
        select_device()


if __name__ == "__main__":
    with distributed.joined("cpu"):
        results = {case_name: run_training_case(case_name) for case_name in TRAINING_CASES} | {
            case_name: run_moment_case(case_name) for case_name in MOMENT_CASES
        }
    assert not distributed.is_distributed()
    store_path = os.path.join(os.path.dirname(sys.argv[1]), "store")
    torch.save(results | run_in_callers_group(store_path, int(os.environ["RANK"])), sys.argv[1])
