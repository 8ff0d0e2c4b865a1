import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch

from lagkernels import Forecaster, data, models

FIXTURES = Path(__file__).parents[1] / "saved"
VERSION_1_MODELS = [name for name, spec in models.MODELS.items() if spec.solver_name != "ensemble"]


@pytest.fixture(scope="module")
def content():
    forecaster = Forecaster("laglayer", horizon=2, lookback=4, backend="reference")
    return forecaster.fit(data.generated(60, 1)).to_bytes()


@pytest.mark.parametrize("model", VERSION_1_MODELS)
def test_version_1_checkpoint_gives_the_stored_forecasts(model):
    stored = pd.read_csv(FIXTURES / "forecasts.csv", parse_dates=["date"])
    forecaster = Forecaster.load(FIXTURES / f"{model}.safetensors")
    for rows, source in ("fitted", None), ("new", FIXTURES / "series.csv"):
        forecast = forecaster.predict(source, 90)
        expected = stored[(stored.model == model) & (stored.rows == rows)].iloc[:, 2:]
        expected = expected.reset_index(drop=True)
        pd.testing.assert_frame_equal(forecast, expected, check_dtype=False, atol=1e-4)


def create_frames():
    values = data.generated(40, 2).to_numpy()
    hours = pd.date_range("2024-10-25 08:00", periods=40, freq="h", tz="Europe/Berlin")
    days = pd.date_range("2024-09-16", periods=40, tz="dateutil/Europe/London", name="day")
    long = pd.DataFrame({"unique_id": [7] * 40 + [3] * 40, "y": values.T.flatten()})
    long["ds"] = [*pd.date_range("2020-01-31", periods=40, freq="ME")] * 2
    return {
        "array": values,
        "clock change": pd.DataFrame(values, hours, [2024, "b"]),
        "local days": pd.DataFrame(values, days, pd.MultiIndex.from_product([["a"], ["x", "y"]])),
        "offset": pd.DataFrame(values, hours.tz_convert("+05:30")),
        "weekdays": pd.DataFrame(values, pd.bdate_range("2024-01-01", periods=40)),
        "periods": pd.Series(values[:, 0], pd.period_range("2015Q1", periods=40, freq="Q")),
        "long": long[:-9],
        "indexed": long.astype({"unique_id": "category"}).set_index(["unique_id", "ds"]),
    }


@pytest.mark.parametrize("layout", create_frames())
def test_load_restores_calendar_and_layout(layout, tmp_path):
    frame = create_frames()[layout]
    forecaster = Forecaster("laglayer", horizon=6).fit(frame)
    forecaster.save(tmp_path / "saved")
    loaded, expected = Forecaster.load(tmp_path / "saved"), forecaster.predict(frame, [80, 95])
    assert data.to_csv(loaded.predict(level=[80, 95])) == data.to_csv(expected)
    assert list(loaded.predict(level=[80, 95])) == list(expected)
    assert list(loaded.predict().index) == list(expected.index)
    pd.testing.assert_frame_equal(loaded.predict(frame, [80, 95]), expected, check_exact=True)
    assert loaded.to_bytes() == forecaster.to_bytes()


def test_checkpoint_stores_every_option_except_backend(content, tmp_path):
    (path := tmp_path / "saved").write_bytes(content)
    with safetensors.safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["lagkernels"])
    assert metadata["version"] == 2
    assert metadata["options"].keys() == models.get_option_types("laglayer").keys() - {"backend"}
    state = torch.get_rng_state()
    assert Forecaster.load(path).settings == {"lookback": 4}
    assert torch.equal(torch.get_rng_state(), state)


def test_checkpoint_size_is_independent_of_row_count():
    forecaster = Forecaster("laglayer", horizon=2, lookback=4)
    small, large = (len(forecaster.fit(data.generated(n, 1)).to_bytes()) for n in (400, 20_000))
    assert large < small + 50


def test_load_rejects_a_damaged_file(content, tmp_path):
    flipped = np.frombuffer(content, np.uint8) ^ np.eye(len(content), dtype=np.uint8)[::5]
    others = b"", content[:-1], content[:200], content + b" ", b"date,y\n2024-01-01,1\n"
    for damaged in (*map(bytes, flipped), *others, safetensors.torch.save({"a": torch.ones(1)})):
        (tmp_path / "saved").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot load .*saved: it is damaged"):
            Forecaster.load(tmp_path / "saved")


def test_load_rejects_a_newer_version(content, tmp_path):
    (tmp_path / "saved").write_bytes(content.replace(b'version\\": 2', b'version\\": 3'))
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        Forecaster.load(tmp_path / "saved")


def test_save_and_plot_reject_the_fitted_file(tmp_path):
    data.generated(40, 1).to_csv(path := tmp_path / "series.csv")
    forecaster = Forecaster("laglayer", horizon=2).fit(path)
    for write in forecaster.save, forecaster.plot:
        with pytest.raises(ValueError, match="is an input"):
            write(path)
    forecaster.plot(tmp_path / "plot.png", level=90)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["auto", "searchcast", "lagnet"])
def test_gpu_checkpoint_loads_on_a_cpu(model, tmp_path):
    forecaster = Forecaster(model, horizon=6, device="cuda").fit(data.generated(300, 2))
    forecaster.save(tmp_path / "saved")
    loaded = Forecaster.load(tmp_path / "saved", device="cpu")
    pd.testing.assert_frame_equal(loaded.predict(level=90), forecaster.predict(level=90), atol=1e-4)
