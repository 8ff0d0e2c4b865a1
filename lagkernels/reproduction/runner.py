"""Evaluation of the cells that have no up-to-date record."""

import dataclasses
import functools
import logging
import platform
import re
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from lagkernels import data, training
from lagkernels.reproduction.provenance import describe_inputs
from lagkernels.reproduction.recipes import Cell
from lagkernels.reproduction.result_store import ResultStore
from lagkernels.training.progress import report_progress
from lagkernels.utils.runtime import select_device

_log = logging.getLogger(__name__)


def run_cells(
    cells: Sequence[Cell],
    data_directory: Path,
    store: ResultStore,
    seeds: Sequence[int] = (0,),
    *,
    device: str | None = None,
    progress: bool = False,
    force: bool = False,
) -> list[Cell]:
    """Evaluate each cell that has a data file and no up-to-date record, and record the result.

    Args:
        cells: The cells to evaluate.
        data_directory: Has files named after the data sets. Their rows are read in file order.
        store: Receives each record as soon as its run ends.
        seeds: Each cell has one run and one record per seed.
        device: None selects a GPU if there is one.
        progress: Whether to report progress on standard error.
        force: Whether to evaluate cells with an up-to-date record too.

    Returns:
        The cells whose evaluation failed for a seed. The causes are logged.

    Raises:
        ValueError: A setting is invalid, no data set has a file, or one has several.
        OSError: The results file cannot be written.
    """
    selected_device = select_device(device)
    files = _find_data_files(data_directory, list(dict.fromkeys(cell.data for cell in cells)))
    store.inputs = {name: describe_inputs(path, selected_device) for name, path in files.items()}

    def is_pending(cell: Cell, seed: int) -> bool:
        return (
            force or not (record := store.find_record(cell, seed)) or store.is_stale(cell, record)
        )

    pending_cells = [
        cell
        for cell in cells
        if cell.data in files and any(is_pending(cell, seed) for seed in seeds)
    ]
    # Validate the settings and the results file before the first, possibly long, run.
    configs = [
        training.parse_fit_config(cell.model, cell.horizon, cell.settings, progress=progress)
        for cell in pending_cells
    ]
    store.path.parent.mkdir(parents=True, exist_ok=True)
    store.path.open("a").close()

    read_table = functools.lru_cache(1)(lambda name: data.read_table(files[name], as_is=True))
    runs = [
        (cell, seed, config)
        for cell, config in zip(pending_cells, configs, strict=True)
        for seed in seeds
        if is_pending(cell, seed)
    ]
    failed_cells = []
    for position, (cell, seed, config) in enumerate(runs, 1):
        label = f"{cell}, seed {seed}" if len(seeds) > 1 else str(cell)
        if progress:
            is_stale = store.find_record(cell, seed) and not force
            note = " (its stored result is stale)" if is_stale else ""
            report_progress(f"{position}/{len(runs)}: {label}{note}")
        try:
            table, start_time = read_table(cell.data), time.process_time()
            result, _ = training.evaluate_model(
                dataclasses.replace(config, seed=seed),
                table,
                split=cell.split,
                device=selected_device,
            )
        except (ValueError, ArithmeticError) as error:
            # Continue, so that a diverging cell does not block the later ones on every rerun.
            _log.warning("%s failed: %s", label, error)
            if cell not in failed_cells:
                failed_cells.append(cell)
            continue
        machine = {
            "cpu_seconds": time.process_time() - start_time,
            "threads": torch.get_num_threads(),
            "hardware": _get_hardware_name(selected_device),
            "torch": torch.__version__,
        }
        store.append_record(cell, seed, dataclasses.asdict(result) | machine)
        if progress:
            report_progress(f"test MSE {result.mse:.4f}, published {cell.published:.3f}")
    return failed_cells


def _find_data_files(data_directory: Path, names: list[str]) -> dict[str, Path]:
    """Return the path of each data set in `names` that has a file."""
    paths, files = sorted(path for path in data_directory.iterdir() if path.is_file()), {}
    for name in names:
        matches = [path for path in paths if path.name.split(".")[0].lower() == name.lower()]
        if len(matches) > 1:
            raise ValueError(f"both {matches[0]} and {matches[1]} match {name}; keep only one")
        if matches:
            files[name] = matches[0]
    missing_names = ", ".join(name for name in names if name not in files)
    if not files:
        raise ValueError(
            f"{data_directory} has no file named after a data set ({missing_names}), "
            "such as NAME.csv"
        )
    if missing_names:
        _log.warning("%s has no file for %s", data_directory, missing_names)
    return files


def _get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    # On Linux, `platform.processor` gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return name[1] if name else platform.processor() or platform.machine()
