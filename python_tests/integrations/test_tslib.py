"""The files in models/, built and called by the conventions of Time-Series-Library."""

import runpy
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lagkernels import models

MODELS_DIRECTORY = Path(__file__).parents[2] / "models"
# Flags that every version of that library has.
FLAGS = {
    "task_name": "long_term_forecast",
    "seq_len": 96,
    "label_len": 48,
    "pred_len": 24,
    "enc_in": 7,
    "d_model": 8,
    "d_ff": 12,
    "e_layers": 3,
    "dropout": 0.2,
    "activation": "relu",
    "moving_avg": 13,
    "down_sampling_layers": 0,
    "down_sampling_window": 1,
}
SHARED_OPTIONS = {"width": 8, "depth": 3, "dropout": 0.2}
DOWNSAMPLING_FLAGS = {"down_sampling_layers": 1, "down_sampling_window": 2}
CASES = [
    ("LagLayer", {}, "laglayer", {}),
    ("LagLayer", {"individual": True}, "laglayer", {"per_variable": True}),
    ("LagNet", {"lag_maps": 2}, "lagnet", {"depth": 3, "maps": 2, "activation": "relu"}),
    ("TStruct", {"lag_rank": None}, "tstruct", SHARED_OPTIONS | {"hidden": 12}),
    ("TStruct", {"patch_len": 16}, "tstruct", SHARED_OPTIONS | {"hidden": 12, "patch": 16}),
    ("DLagLayer", {}, "dlaglayer", {"window": 13}),
    ("LagTimeMixer", {}, "lag-timemixer", SHARED_OPTIONS | {"hidden": 12, "window": 13}),
    (
        "LagTimeKAN",
        DOWNSAMPLING_FLAGS | {"begin_order": 1},
        "lag-timekan",
        SHARED_OPTIONS | {"scales": 2, "order": 1},
    ),
]


def build_from_file(file_stem, **flags):
    model_class = runpy.run_path(str(MODELS_DIRECTORY / f"{file_stem}.py"))["Model"]
    return model_class(Namespace(**FLAGS | flags)).float()


def test_cases_cover_every_model_file():
    assert {path.stem for path in MODELS_DIRECTORY.glob("*.py")} == {case[0] for case in CASES}


@pytest.mark.parametrize(("file_stem", "flags", "name", "options"), CASES)
def test_model_file_translates_flags_to_options(file_stem, flags, name, options):
    x, decoder_inputs = torch.randn(2, 96, 7), (torch.zeros(2, 72, 7), torch.randn(2, 72, 4))
    torch.manual_seed(1)
    y = build_from_file(file_stem, **flags)(x, torch.ones(2, 96, 4), *decoder_inputs)
    torch.manual_seed(1)
    assert_close(y, models.build(name, 96, 24, 7, **options)(x))


def test_model_file_rejects_unsupported_flags():
    with pytest.raises(ValueError, match="'imputation'; lagnet only forecasts"):
        build_from_file("LagNet", task_name="imputation")
    with pytest.raises(ValueError, match="down_sampling_window is 3; expected 2"):
        build_from_file("LagTimeMixer", down_sampling_layers=2, down_sampling_window=3)


@pytest.mark.parametrize("file_stem", sorted({case[0] for case in CASES}))
def test_univariate_features_override_enc_in(file_stem):
    x = torch.randn(2, 96, 1)
    assert build_from_file(file_stem, features="S")(x).shape == (2, 24, 1)
    with pytest.raises(ValueError, match="built for 7; pass --enc_in 1"):
        build_from_file(file_stem, features="M")(x)
