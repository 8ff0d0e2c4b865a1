"""On a GPU, or on a fake one, the default model gives the forecast that it gives on a CPU."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import torch

from lagkernels import Forecaster, data
from lagkernels.ops.common import backends
from python_tests.support.cases import HAS_GPU
from python_tests.support.fake_device import DEVICE, FakeDeviceMode


@pytest.fixture
def use_device(monkeypatch):
    if HAS_GPU:
        return contextlib.nullcontext
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(backends, "find_routes", lambda *_: ())
    return FakeDeviceMode


def test_fake_device_rejects_mixed_devices_and_numpy():
    with FakeDeviceMode():
        x = torch.ones(2, device=DEVICE)
        assert (x[torch.tensor([0])] + torch.tensor(1)).device == DEVICE
        assert x.cpu().numpy().sum() == 2
        for call in x.numpy, lambda: x + torch.ones(2), lambda: torch.ones(2)[x.long()]:
            with pytest.raises(AssertionError):
                call()


@pytest.mark.parametrize(
    ("model", "row_count", "horizon"),
    [("auto", 400, 12), ("auto", 12, 3), ("auto", 1100, 64), ("theta", 100, 6)],
)
def test_forecast_equals_that_on_a_cpu(use_device, tmp_path, model, row_count, horizon):
    table = data.generated(row_count, 3) + 10
    table.iloc[: row_count // 3, 0] = table.iloc[-5, 1] = np.nan
    table["counts"] = np.random.default_rng(0).poisson(0.5, row_count)
    renamed = table.add_prefix("new ")

    def run_forecaster(device):
        forecaster = Forecaster(model, horizon=horizon, lookback=96, device=device).fit(table)
        forecaster.save(tmp_path / "saved")
        loaded = Forecaster.load(tmp_path / "saved", device=device)
        assert loaded.model.weights.device.type == device
        return pd.concat([forecaster.predict(level=90), loaded.predict(renamed, 90)], axis=1)

    expected = run_forecaster("cpu")
    with use_device():
        pd.testing.assert_frame_equal(run_forecaster("cuda"), expected, atol=0.02)
