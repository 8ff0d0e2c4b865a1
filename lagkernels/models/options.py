"""Introspection of model options, and the check that each option takes effect."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_unused_allowed = ContextVar("unused_allowed", default=False)


def get_keyword_parameters(owner: type) -> list[inspect.Parameter]:
    """Return the keyword-only parameters of the constructor of the class `owner`."""
    return [p for p in inspect.signature(owner).parameters.values() if p.kind is p.KEYWORD_ONLY]


def get_option_defaults(owner: type) -> dict[str, Any]:
    """Return the default of each keyword-only constructor parameter of the class `owner`."""
    return {p.name: p.default for p in get_keyword_parameters(owner)}


def reject_unused_options(owner: type, cause: str, **options: object) -> None:
    """Raise ValueError if one of `options`, which `cause` leaves unused, is not at its default."""
    defaults = get_option_defaults(owner)
    for name, value in options.items():
        if value != defaults[name]:
            reject_unused_setting(name, cause)


def reject_unused_setting(name: str, cause: str) -> None:
    """Raise ValueError for the setting `name`, except inside `allow_unused_options`."""
    if not _unused_allowed.get():
        raise ValueError(f"{name} has no effect, as {cause}; leave {name} out")


@contextmanager
def allow_unused_options() -> Iterator[None]:
    """Accept options that have no effect: a checkpoint must load with those that it stores."""
    token = _unused_allowed.set(True)
    try:
        yield
    finally:
        _unused_allowed.reset(token)
