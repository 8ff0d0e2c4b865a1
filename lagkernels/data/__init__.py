"""Reading of files and frames as regular series; their scaling, splits and windows."""

from importlib import import_module
from typing import TYPE_CHECKING

from lagkernels.data.dataset import Dataset
from lagkernels.data.io.csv_writer import to_csv
from lagkernels.data.io.loader import read_series, read_table
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.scaling import Scaler
from lagkernels.data.splits import SPLIT_NAMES, SplitBoundaries, compute_split_boundaries
from lagkernels.data.synthetic import generated

if TYPE_CHECKING:
    from lagkernels.data.windows import Windows, fill_forward, split_windows, standardised

__all__ = [
    "SPLIT_NAMES",
    "Dataset",
    "ReadOptions",
    "Scaler",
    "SplitBoundaries",
    "Windows",
    "compute_split_boundaries",
    "fill_forward",
    "generated",
    "read_series",
    "read_table",
    "split_windows",
    "standardised",
    "to_csv",
]


def __getattr__(name: str) -> object:
    # `windows` imports torch, which reading a file does not need, so it loads on first use.
    if name in __all__:
        return getattr(import_module(f"{__name__}.windows"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
