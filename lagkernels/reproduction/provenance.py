"""The inputs other than the cell and the seed that a result depends on."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import torch

from lagkernels import training
from lagkernels.reproduction.recipes import Cell


def describe_code(cell: Cell) -> dict[str, str]:
    """Return the package version, and a checksum of the settings of `cell` with all defaults."""
    settings = training.parse_fit_config(cell.model, cell.horizon, cell.settings).resolve_settings()
    checksum = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return {"version": version("lagkernels"), "settings_sha256": checksum}


def describe_inputs(data_path: Path, device: torch.device) -> dict[str, str]:
    """Return the checksum of the file at `data_path`, and the type of `device`."""
    with data_path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"data_sha256": checksum, "device_type": device.type}
