"""Checkpoints of each format version keep their settings, forecasts and read options."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest
import safetensors

from lagkernels import Forecaster

FIXTURES = Path(__file__).parents[1] / "saved" / "version_1"
INPUT_NAMES = [
    *("monthly.csv", "weekday.csv", "zoned.parquet", "long.csv", "counts.csv"),
    *("every_setting.csv", "every_search_setting.csv"),
    *("duplicates.csv", "gaps.csv", "markers.csv", "grouped.csv", "decimal_comma.csv"),
    *("durations.parquet", "third_fridays.csv"),
    *("../version_2/orders.parquet", "../version_2/campaigns.parquet"),
]


def assert_stored_forecasts(forecaster, input_path):
    forecasts = pd.concat([forecaster.predict(source, 90) for source in (None, input_path)])
    actual = pd.read_csv(io.StringIO(forecasts.to_csv(index=False)))
    expected = pd.read_csv(input_path.with_suffix(".forecast.csv"))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


@pytest.mark.parametrize("input_name", INPUT_NAMES)
def test_checkpoint_gives_stored_forecasts_before_and_after_resaving(input_name, tmp_path):
    input_path = FIXTURES / input_name
    forecaster = Forecaster.load(input_path.with_suffix(".safetensors"))
    assert_stored_forecasts(forecaster, input_path)
    forecaster.save(tmp_path / "resaved")
    assert_stored_forecasts(Forecaster.load(tmp_path / "resaved"), input_path)


@pytest.mark.parametrize("name", ["every_setting", "every_search_setting"])
def test_checkpoint_restores_every_stored_setting(name):
    path = FIXTURES / f"{name}.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["lagkernels"])
    loaded = Forecaster.load(path)
    arguments = {"model": loaded.name, "horizon": loaded.horizon, "seed": loaded.config.seed}
    arguments = json.loads(json.dumps(arguments | vars(loaded.read_options) | loaded.settings))
    if "usual_batch_size" in stored["forecaster"]:
        stored["forecaster"]["max_batch_size"] = stored["forecaster"].pop("usual_batch_size")
    assert {key: arguments[key] for key in stored["forecaster"]} == stored["forecaster"]
    assert json.loads(json.dumps(loaded.options)) == stored["options"]


def test_resaving_migrates_usual_batch_size():
    content = Forecaster.load(FIXTURES / "every_setting.safetensors").to_bytes()
    assert rb'"max_batch_size\": 16' in content
    assert b"usual_batch_size" not in content


@pytest.mark.parametrize("name", ["dictionary_id", "decimal_id", "named_offset"])
def test_checkpoint_with_unparsable_dtype_or_zone_loads(name, caplog):
    forecast = Forecaster.load(FIXTURES / f"{name}.safetensors").predict()
    actual = pd.read_csv(io.StringIO(forecast.to_csv(index=False)))
    expected = pd.read_csv(FIXTURES / f"{name}.forecast.csv")
    expected["ds"] = expected.ds.str.removesuffix(" 00:00:00-03:00")  # The file has no offset.
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    assert ("'BRST' has no known offset" in caplog.text) == (name == "named_offset")


def test_new_options_and_a_new_fit_override_version_1_defaults(run_cli):
    model, path = FIXTURES / "duplicates.safetensors", FIXTURES / "duplicates.csv"
    default, averaged, summed = (
        run_cli("forecast", path, "--load", model, *flags)[:2]
        for flags in ([], ["--duplicates=mean"], ["--duplicates=sum"])
    )
    assert default == averaged != summed
    assert (default[0], summed[0]) == (0, 0)
    with pytest.raises(ValueError, match="--duplicates"):
        Forecaster.load(model).fit(path)
