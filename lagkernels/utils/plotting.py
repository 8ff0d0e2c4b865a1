"""Headless rendering of Matplotlib figures, with labels as plain text."""

import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MAX_LABEL_LENGTH = 60


def check_image_format(path: Path | None) -> None:
    """Validate the suffix of an output path. None is accepted.

    Raises:
        ValueError: The suffix of `path` is not a supported image format.
    """
    if path and path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise ValueError(
            f"cannot plot to {path}; expected a name ending in {', '.join(_IMAGE_SUFFIXES)}"
        )


def format_label(name: object) -> str:
    """Return `name` as one printable line, with the middle elided beyond 60 characters."""
    text = " ".join("".join(char if char.isprintable() else " " for char in str(name)).split())
    half_length = _MAX_LABEL_LENGTH // 2
    return (
        text
        if len(text) <= _MAX_LABEL_LENGTH
        else f"{text[: half_length - 1]}…{text[-half_length:]}"
    )


def render_figure(draw: Callable[["Figure"], object], path: Path) -> bytes:
    """Render a figure in memory, and log Matplotlib's warnings.

    Args:
        draw: Draws on a new, empty figure.
        path: Its suffix selects the image format. Nothing is written to it.

    Returns:
        The encoded image.

    Raises:
        ValueError: The suffix of `path` is not a supported image format.
    """
    import matplotlib
    from matplotlib.figure import Figure

    check_image_format(path)
    content = io.BytesIO()
    # Otherwise a label with two dollar signs is parsed as mathtext.
    plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with plain_text, warnings.catch_warnings(record=True, action="always") as caught_warnings:
        figure = Figure(layout="constrained", dpi=120)
        draw(figure)
        figure.savefig(content, format=path.suffix[1:].lower())
    # Matplotlib warns once per missing glyph.
    glyph_message = (
        "the plot's font lacks some letters of the names; set font.family in matplotlibrc"
    )
    messages = (str(warning.message) for warning in caught_warnings)
    for message in dict.fromkeys(glyph_message if "Glyph" in text else text for text in messages):
        _log.warning("%s", message)
    return content.getvalue()
