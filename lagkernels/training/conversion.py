"""Conversion of a setting from text, TOML or JSON to its annotated type."""

from collections.abc import Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False)
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "text"}


def convert_setting(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` in the type `annotation`.

    Args:
        name: The setting's name, for the error message.
        value: A value of that type, or its text.
        annotation: bool, int, float, str, a `Literal`, or a `Sequence` or union of those.

    Raises:
        ValueError: If `value` has no exact equivalent in that type.
    """
    try:
        return _convert_value(value, annotation)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; expected {_describe_type(annotation)}") from None


def _convert_value(value: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    with suppress(ValueError, TypeError, KeyError, OverflowError):
        if origin in (Union, UnionType):
            for member in arguments:
                with suppress(ValueError):
                    return _convert_value(value, member)
        elif origin is Literal:
            return arguments[arguments.index(value)]
        elif origin is Sequence:
            if isinstance(value, Sequence) and not isinstance(value, str | bytes):
                items = [_convert_value(item, arguments[0]) for item in value]
                return items if isinstance(value, list) else tuple(items)
        elif annotation is bool:
            return _BOOLEANS[str(value).lower()]
        elif annotation is float:
            return float(value)
        elif annotation is int:
            if float(value).is_integer():
                return int(float(value))
        elif isinstance(value, annotation):
            return value
    raise ValueError


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return ", or ".join(
            _describe_type(member) for member in arguments if member is not NoneType
        )
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    return "a list of those" if origin is Sequence else _TYPE_DESCRIPTIONS[annotation]
