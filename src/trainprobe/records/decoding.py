"""Rebuilds dataclasses from JSON by their type hints, naming the key of anything that is wrong.

Keys that a dataclass lacks are ignored and missing ones take their defaults, so results keep
opening as fields are added.
"""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, Union

_hints = functools.cache(typing.get_type_hints)
_LARGEST = 1e300  # NaN and infinity fail this too
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Malformed(ValueError):
    pass


def decode(kind: Any, value: Any, key: str = "") -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind, _expect(value, dict, key, "an object"), key)
    if origin in (Union, types.UnionType):
        return _either(arguments, value, key)
    if origin is Literal:
        if value not in arguments:
            raise Malformed(f"{key} is {value!r}, not one of {', '.join(map(str, arguments))}")
        return value
    if origin is dict:
        items = _expect(value, dict, key, "an object").items()
        return {name: decode(arguments[1], item, f"{key}.{name}") for name, item in items}
    if origin in (list, tuple):
        return origin(_items(origin, arguments, _expect(value, list, key, "a list"), key))
    return _scalar(kind, value, key)


def _dataclass(kind: Any, value: dict[str, Any], key: str) -> Any:
    found = {}
    for field in dataclasses.fields(kind):
        path = f"{key}.{field.name}".lstrip(".")
        if field.name in value:
            found[field.name] = decode(_hints(kind)[field.name], value[field.name], path)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise Malformed(f"{path} is missing")
    return kind(**found)


def _either(kinds: tuple[Any, ...], value: Any, key: str) -> Any:
    if value is None and type(None) in kinds:
        return None
    *others, last = (kind for kind in kinds if kind is not type(None))
    for kind in others:
        try:
            return decode(kind, value, key)
        except Malformed:
            continue
    return decode(last, value, key)


def _items(origin: type, kinds: tuple[Any, ...], values: list[Any], key: str) -> list[Any]:
    if origin is list or kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(values)
    if len(kinds) != len(values):
        raise Malformed(f"{key} must have {len(kinds)} items")
    return [decode(kinds[i], item, f"{key}[{i}]") for i, item in enumerate(values)]


def _scalar(kind: Any, value: Any, key: str) -> Any:
    allowed = (int, float) if kind is float else (kind,)
    if type(value) not in allowed or (kind in (int, float) and not abs(value) < _LARGEST):
        raise Malformed(f"{key} must be {_WORDS[kind]}")
    return value


def _expect(value: Any, kind: type, key: str, what: str) -> Any:
    if not isinstance(value, kind):
        raise Malformed(f"{key} must be {what}")
    return value
