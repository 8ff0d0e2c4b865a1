"""The adapters, run with the installed neuralforecast package."""

import numpy as np
import pandas as pd
import pytest
import torch

from lagkernels.models.options import allow_unused_options

pytest.importorskip("neuralforecast", reason="the neuralforecast extra is not installed")

from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE, DistributionLoss, MQLoss

from lagkernels.integrations.neuralforecast import LagNet, TStruct

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

HORIZON, NOISE_STD = 6, 0.2
STEPS = np.arange(300 + HORIZON)
CLEAN_FRAME = pd.concat(
    pd.DataFrame({"unique_id": name, "ds": STEPS, "y": level + np.sin(STEPS * np.pi / 6 + level)})
    for name, level in (("a", 0), ("b", 50), ("c", -20))
).reset_index(drop=True)
NOISY_FRAME = CLEAN_FRAME.assign(
    y=CLEAN_FRAME.y + np.random.default_rng(0).normal(0, NOISE_STD, len(CLEAN_FRAME))
)
HISTORY, EXPECTED_FORECAST = (
    NOISY_FRAME[NOISY_FRAME.ds < 300],
    CLEAN_FRAME[CLEAN_FRAME.ds >= 300].y.to_numpy(),
)
OPTIONS = {LagNet: {"maps": 3}, TStruct: {"patch": 12, "width": 16, "dropout": 0}}

parametrize_adapters = pytest.mark.parametrize(
    ("model_class", "n_series"), [(model_class, n) for model_class in OPTIONS for n in (None, 3)]
)


def create_forecaster(model_class, n_series=None, max_steps=60, **settings):
    output_settings = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer_settings = {
        "max_steps": max_steps,
        "val_check_steps": max_steps,
        "learning_rate": 0.02,
        "accelerator": "cpu",
        "devices": 1,
    }
    settings = OPTIONS[model_class] | output_settings | trainer_settings | settings
    return NeuralForecast([model_class(HORIZON, 24, n_series, **settings)], freq=1)


@parametrize_adapters
def test_adapter_fits_predicts_and_reloads(model_class, n_series, tmp_path, recwarn):
    nf = create_forecaster(model_class, n_series, loss=MSE())
    nf.fit(HISTORY, val_size=2 * HORIZON)
    forecast = nf.predict()
    assert np.abs(forecast[model_class.__name__] - EXPECTED_FORECAST).mean() < NOISE_STD
    nf.save(str(tmp_path / "saved"))
    loaded = NeuralForecast.load(str(tmp_path / "saved"))
    assert loaded.models[0].hparams.options == OPTIONS[model_class]
    pd.testing.assert_frame_equal(loaded.predict(), forecast)
    assert not [w for w in recwarn if "Ignoring" in str(w.message) or "Dropping" in str(w.message)]


@parametrize_adapters
def test_cross_validation_yields_calibrated_quantiles(model_class, n_series):
    nf = create_forecaster(model_class, n_series, max_steps=100, loss=MQLoss(level=[80]))
    result = nf.cross_validation(NOISY_FRAME, n_windows=12, step_size=HORIZON)
    suffixes = "lo-80", "median", "hi-80"
    low, median, high = (result[f"{model_class.__name__}-{suffix}"] for suffix in suffixes)
    assert len(result) == 3 * 12 * HORIZON
    assert (median - result.y).abs().mean() < 1.25 * NOISE_STD
    assert 0.65 < result.y.between(low, high).mean() < 0.92


def test_adapter_preserves_mean_of_padded_series():
    nf = create_forecaster(LagNet)
    nf.fit(HISTORY)
    short_history = HISTORY[(HISTORY.unique_id == "b") & (HISTORY.ds >= 285)].assign(
        unique_id="new"
    )
    assert (
        np.abs(nf.predict(short_history).LagNet - EXPECTED_FORECAST[HORIZON : 2 * HORIZON]).mean()
        < 0.6
    )


def test_adapter_loads_checkpoint_with_unused_option(tmp_path):
    with allow_unused_options():
        LagNet(HORIZON, 24, depth=1, maps=2).save(tmp_path / "model.ckpt")
    assert LagNet.load(tmp_path / "model.ckpt").hparams["options"] == {"depth": 1, "maps": 2}


def test_adapter_passes_options_to_model():
    model = LagNet(HORIZON, 24, 3, per_variable=True, maps=2, options={"hidden": 5})
    assert model.nets[0].net[1].k.shape == torch.Size([3, 2, 1, 24 + 5 - 1])


@pytest.mark.parametrize(
    ("model_class", "settings", "message"),
    [
        (LagNet, {"loss": DistributionLoss("Normal")}, "LagNet does not support DistributionLoss"),
        (LagNet, {"futr_exog_list": ["x"]}, "LagNet does not support future exogenous"),
        (LagNet, {"per_variable": True}, "per_variable needs n_series"),
        (LagNet, {"depth": 1, "maps": 2}, "maps has no effect"),
        (TStruct, {"patch": 7}, "the patch of 7 does not divide"),
    ],
)
def test_adapter_rejects_unsupported_settings(model_class, settings, message):
    with pytest.raises(Exception, match=message):
        model_class(HORIZON, 24, **settings)
