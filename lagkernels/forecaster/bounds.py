"""The limits of a forecast."""

import math
from numbers import Real
from typing import Any

Bounds = tuple[float | None, float | None]
"""(minimum, maximum); None is no limit on that side."""


def parse_bounds(bounds: Any) -> Bounds | None:
    """Validate a pair of limits, and convert an infinite one to None.

    Args:
        bounds: None for the default rule, or (minimum, maximum), each a number or None.

    Returns:
        None, or the pair as floats.

    Raises:
        ValueError: If `bounds` is no such pair, or the minimum is not below the maximum.
    """
    if bounds is None:
        return None
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (is_pair and all(side is None or isinstance(side, Real) for side in bounds)):
        raise ValueError(
            f"bounds is {bounds!r}; expected (minimum, maximum), each a number or None"
        )
    lower, upper = get_limits(bounds)
    if not lower < upper:
        raise ValueError(f"bounds is {tuple(bounds)!r}; expected a minimum below the maximum")
    return (lower if math.isfinite(lower) else None, upper if math.isfinite(upper) else None)


def get_limits(bounds: Bounds) -> tuple[float, float]:
    """Return `bounds` with infinities in place of None."""
    lower, upper = bounds
    return -math.inf if lower is None else float(lower), math.inf if upper is None else float(upper)
