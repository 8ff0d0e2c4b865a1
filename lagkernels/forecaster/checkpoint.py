"""The checkpoint format, as specified in docs/checkpoint-format.md.

Stored keys are string literals in this file, so renaming a Python attribute cannot change them.
"""

import hashlib
import json
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch

from lagkernels import data, models, training
from lagkernels.data import serialization
from lagkernels.forecaster.bounds import Bounds, parse_bounds
from lagkernels.forecaster.effects.storage import deserialize_effects, serialize_effects
from lagkernels.forecaster.error_model import ErrorModel
from lagkernels.forecaster.intervals import SymmetricIntervals
from lagkernels.forecaster.pipeline import Pipeline
from lagkernels.models.options import allow_unused_options

FORMAT_VERSION = 2

_METADATA_KEY = "lagkernels"
_MODEL_PREFIX = "model."
_CHECKSUM_PLACEHOLDER = "0" * 64
# The tensor keys of `Scaler`, in field order.
_SCALER_KEYS = ("mean", "deviation")
# {tensor key: attribute}
_PIPELINE_KEYS = {
    "constant": "constant_mask",
    "floored": "nonnegative_mask",
    "usual_change": "mean_absolute_change",
}
_INTERVAL_KEYS: dict[type, dict[str, str]] = {
    ErrorModel: {
        "probabilities": "probabilities",
        "error_shapes": "shapes",
        "error_factors": "factors",
        "origins": "origin_counts",
    },
    SymmetricIntervals: {"levels": "levels", "widths": "half_widths", "origins": "origin_counts"},
}


class Checkpoint(NamedTuple):
    """The state of a fitted `Forecaster`. `dataset` has only the trailing rows."""

    config: training.FitConfig
    read_options: data.ReadOptions
    pipeline: Pipeline
    dataset: data.Dataset
    bounds: Bounds | None


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Return the content of the safetensors file, in the current format version."""
    config, read_options, pipeline, dataset, bounds = checkpoint
    arguments = {"model": config.model_name, "horizon": config.horizon, "seed": config.seed}
    metadata = {
        "sha256": _CHECKSUM_PLACEHOLDER,
        "version": FORMAT_VERSION,
        "forecaster": arguments | asdict(read_options) | _omit_backend(config.get_settings()),
        "lookback": pipeline.model.lookback,
        "options": _omit_backend(pipeline.options),
        "window": pipeline.volatility_window,
        "periods": pipeline.periods,
        "bounds": bounds,
    }
    arrays = {
        "tail": dataset.table.to_numpy(),
        "dataset": _encode_json(serialization.serialize_metadata(dataset)),
    }
    arrays |= zip(_SCALER_KEYS, pipeline.scaler, strict=True)
    arrays |= {key: getattr(pipeline, name) for key, name in _PIPELINE_KEYS.items()}
    if pipeline.intervals:
        keys = _INTERVAL_KEYS[type(pipeline.intervals)]
        arrays |= {key: getattr(pipeline.intervals, name) for key, name in keys.items()}
    if pipeline.effects:
        effects_metadata, effects_arrays = serialize_effects(pipeline.effects, dataset.covariates)
        arrays |= effects_arrays | {"effects": _encode_json(effects_metadata)}
    tensors = {key: torch.tensor(array) for key, array in arrays.items()}
    for name, tensor in pipeline.model.state_dict().items():
        tensors[_MODEL_PREFIX + name] = tensor.cpu().clone()
    content = safetensors.torch.save(
        {key: tensor.contiguous() for key, tensor in tensors.items()},
        {_METADATA_KEY: json.dumps(metadata)},
    )
    checksum = hashlib.sha256(content).hexdigest()
    return content.replace(_CHECKSUM_PLACEHOLDER.encode(), checksum.encode(), 1)


@allow_unused_options()
def load_checkpoint(path: Path) -> Checkpoint:
    """Load a file of any format version up to the current one, with the model on the CPU.

    Raises:
        ValueError: If the file is damaged, is no checkpoint, or has a newer format version.
    """
    metadata, arrays = _read_verified_file(path)
    if metadata["version"] == 1:
        _migrate_version_1(metadata, arrays)
    dataset = serialization.deserialize_dataset(
        json.loads(arrays["dataset"].tobytes()), arrays["tail"]
    )
    settings, options = metadata["forecaster"], metadata["options"]
    model_name, horizon, seed = (settings.pop(key) for key in ("model", "horizon", "seed"))
    option_names = settings.keys() & {field.name for field in fields(data.ReadOptions)}
    read_options = data.ReadOptions(**{name: settings.pop(name) for name in option_names})
    config = training.parse_fit_config(model_name, horizon, settings, seed=seed)

    with training.fork_seeded_rng(0):  # preserves the caller's random state
        model = models.build(
            model_name, metadata["lookback"], horizon, len(dataset.names), **options
        )
    model.float().eval().load_state_dict(
        {
            key.removeprefix(_MODEL_PREFIX): torch.from_numpy(array)
            for key, array in arrays.items()
            if key.startswith(_MODEL_PREFIX)
        }
    )
    intervals = None
    for interval_type, keys in _INTERVAL_KEYS.items():
        if arrays.keys() & keys.keys() - {"origins"}:
            intervals = interval_type(**{name: arrays[key] for key, name in keys.items()})
    periods = metadata.get("periods")
    pipeline = Pipeline(
        series_names=dataset.names,
        model=model,
        options=options,
        scaler=data.Scaler(*(arrays[key] for key in _SCALER_KEYS)),
        volatility_window=metadata["window"],
        intervals=intervals,
        periods=None if periods is None else tuple(periods),
        **{name: arrays[key] for key, name in _PIPELINE_KEYS.items()},
    )
    if "effects" in arrays:
        effects, covariates = deserialize_effects(json.loads(arrays["effects"].tobytes()), arrays)
        pipeline = pipeline._replace(effects=effects)
        dataset = replace(dataset, covariates=covariates)
    return Checkpoint(config, read_options, pipeline, dataset, parse_bounds(metadata.get("bounds")))


def _migrate_version_1(metadata: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Convert the content of a version 1 file to version 2, in place."""
    arguments = metadata["forecaster"]
    arguments["legacy_defaults"] = True
    if "usual_batch_size" in arguments:
        arguments["max_batch_size"] = arguments.pop("usual_batch_size")
    arrays["dataset"] = _encode_json(serialization.migrate_version_1(metadata.pop("dataset")))
    arrays.setdefault("floored", np.zeros_like(arrays["constant"]))


def _encode_json(value: Any) -> np.ndarray:
    """As a tensor, because safetensors limits the header to 100 MB."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _omit_backend(settings: dict[str, Any]) -> dict[str, Any]:
    """`backend` depends on the machine and changes no result."""
    return {name: value for name, value in settings.items() if name != "backend"}


def _read_verified_file(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metadata and the arrays, after checking the version and the checksum."""
    damaged_error = ValueError(f"cannot load {path}: it is damaged, or is not a saved forecaster")
    content = path.read_bytes()
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()[_METADATA_KEY])
        is_newer, checksum = metadata["version"] > FORMAT_VERSION, str(metadata["sha256"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged_error from error
    hashed_content = content.replace(checksum.encode(), _CHECKSUM_PLACEHOLDER.encode(), 1)
    is_intact = hashlib.sha256(hashed_content).hexdigest() == checksum
    if is_newer:
        raise ValueError(
            f"cannot load {path}: it {'has' if is_intact else 'is damaged, or has'} format version "
            f"{metadata['version']}, and this lagkernels reads up to {FORMAT_VERSION}; upgrade "
            "lagkernels"
        )
    if not is_intact:
        raise damaged_error
    return metadata, {
        key: tensor.numpy() for key, tensor in safetensors.torch.load(content).items()
    }
