"""An option that has no effect is an error, except in a saved model."""

import dataclasses
import pickle

import pandas as pd
import pytest

from lagkernels import Forecaster, data, models
from lagkernels.models.options import allow_unused_options
from lagkernels.training import Recipe, recipe_for

# The model, the option, the options that leave it unused, and those under which it is used.
UNUSED_OPTIONS = [
    ("lagnet", {"maps": 8}, {"depth": 1}, {}),
    ("lagnet", {"hidden": 8}, {"depth": 1}, {}),
    ("lagnet", {"activation": "relu"}, {"depth": 1}, {}),
    ("tstruct", {"rank": 2}, {"head": "linear"}, {"mixer": "linear"}),
    ("tstruct", {"head_dropout": 0.5}, {"head": "linear"}, {"mixer": "linear"}),
    ("tstruct", {"mixer_dropout": 0.5}, {"mixer": "linear"}, {"mixer": "attention"}),
    ("tstruct", {"bases": 2}, {"mixer": "attention", "head": "linear"}, {"head": "linear"}),
    ("lag-timemixer", {"window": 5}, {"scales": 1}, {"scales": 2}),
    ("searchcast", {"sigma": 0.1}, {"noise": "none"}, {"noise": ["none", "time"]}),
    ("searchcast", {"tail": 4}, {"scope": "global"}, {"scope": ["global", "local"]}),
    ("searchcast", {"pooled": False}, {"series_group": 1}, {"series_group": 2}),
]


@pytest.mark.parametrize(("name", "option", "disabling", "enabling"), UNUSED_OPTIONS)
def test_model_rejects_an_unused_option(name, option, disabling, enabling):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} has no effect, as "):
        models.build(name, 48, 4, 2, **option, **disabling)
    models.build(name, 48, 4, 2, **disabling)
    models.build(name, 48, 4, 2, **option, **enabling)


@pytest.mark.parametrize("name", ["dlinear", "dlaglayer", "timemixer", "timekan", "tstruct"])
def test_model_rejects_an_unknown_backend(name):
    with pytest.raises(ValueError, match="backend is 'abacus'; expected None or one of"):
        models.build(name, 48, 4, 2, backend="abacus")


def test_dlinear_rejects_any_backend():
    with pytest.raises(ValueError, match="backend has no effect, as dlinear calls no op"):
        models.DLinear(48, 4, 2, backend="cpu")
    assert models.DLagLayer(48, 4, 2, backend="cpu").trend.backend == "cpu"


@pytest.mark.parametrize(
    "settings", [{"subset": "earliest"}, {"max_batch_size": 32, "batch_size": 8}]
)
def test_recipe_rejects_an_unused_field(settings):
    for build_recipe in Recipe, lambda **changes: recipe_for("tstruct", **changes):
        with pytest.raises(ValueError, match=f"^{next(iter(settings))} has no effect, as "):
            build_recipe(**settings)


def test_batch_size_overrides_the_default_of_a_model():
    recipe = dataclasses.replace(recipe_for("tstruct"), batch_size=8)
    assert pickle.loads(pickle.dumps(recipe)) == recipe_for("tstruct", batch_size=8)


def test_checkpoint_with_unused_options_loads(tmp_path):
    settings = {"lookback": 8, "depth": 1, "maps": 8, "epochs": 1, "batch_size": 32}
    settings |= {"max_batch_size": 4, "subset": "earliest"}  # as 0.1.0 could save
    with allow_unused_options():
        forecaster = Forecaster("lagnet", horizon=2, **settings).fit(data.generated(60, 1))
    forecaster.save(tmp_path / "saved")
    loaded = Forecaster.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.predict(), forecaster.predict())
    assert loaded.settings == forecaster.settings == settings
    with allow_unused_options():
        pd.testing.assert_frame_equal(
            loaded.fit(data.generated(60, 1)).predict(), forecaster.predict()
        )
