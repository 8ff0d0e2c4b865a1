"""The output paths of the commands that write a forecast."""

import re
from collections.abc import Iterable
from pathlib import Path

from lagkernels.utils import files, plotting

_NON_CSV_SUFFIX_PATTERN = r"\.(parquet|pq|xlsx?|ods|json|tsv|gz|bz2|xz|zip|png|svg|pdf)"


def is_standard_output(path: Path | None) -> bool:
    """Return whether `path` names standard output."""
    return str(path) in ("-", "/dev/stdout")


def parse_output_paths(
    csv_path: Path | None,
    plot_path: Path | None,
    *other_paths: Path | None,
    input_paths: Iterable[Path | None],
) -> list[Path | None]:
    """Return the output paths with ~ expanded, and None for a `csv_path` of standard output.

    Raises:
        ValueError: A suffix names the wrong format, or `files.check_outputs` rejects a path.
    """
    csv_path = None if is_standard_output(csv_path) else csv_path
    if csv_path and re.fullmatch(_NON_CSV_SUFFIX_PATTERN, csv_path.suffix.lower()):
        raise ValueError(f"cannot write {csv_path}: the forecast is plain CSV; name a .csv file")
    plotting.check_image_format(plot_path)
    # A shell does not expand the ~ in `--save=~/model`.
    output_paths = [path and path.expanduser() for path in (csv_path, plot_path, *other_paths)]
    files.check_outputs(output_paths, [path and path.expanduser() for path in input_paths])
    return output_paths
