"""Formatting of names and counts in messages."""

from collections.abc import Iterable


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Return the reprs of the first `max_count` names, such as `'a', 'b' and 3 more`."""
    reprs = [repr(name) for name in names]
    suffix = f" and {len(reprs) - max_count:,} more" if len(reprs) > max_count else ""
    return ", ".join(reprs[:max_count]) + suffix


def format_count(count: float, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as `1 row` or `1,200 rows`."""
    return f"{count:,.12g} {noun}{'' if count == 1 else 's'}"
