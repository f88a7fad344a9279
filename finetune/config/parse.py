"""Plain mappings to typed settings, and back. Types, limits and defaults all come from the dataclasses."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from finetune.errors import UserError, suggest, user_path

Config = TypeVar("Config")

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def parse(cls: type[Config], mapping: Mapping[str, Any]) -> Config:
    """Build `cls` from nested values. Keys that are left out keep their defaults."""
    return _section(cls, mapping, "", cls)


def to_dict(config: Any) -> dict[str, Any]:
    """Nested values that YAML and JSON can hold, and that `parse` reads back. A table in memory is only named."""
    result: dict[str, Any] = {}
    for each in fields(config):
        value = plain(getattr(config, each.name))
        result |= value if each.metadata.get("other_keys") else {each.name: value}
    return result


@cache
def setting_types(cls: type) -> dict[str, Any]:
    """The type of each named setting and section of `cls`."""
    hints = get_type_hints(cls)
    return {each.name: hints[each.name] for each in fields(cls) if not each.metadata.get("other_keys")}


def other_keys(cls: type) -> str | None:
    """The field that collects this section's remaining keys, if it has one."""
    return next((each.name for each in fields(cls) if each.metadata.get("other_keys")), None)


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and is_dataclass(kind)


def dotted_keys(cls: type, prefix: str = "") -> Iterator[str]:
    for name, kind in setting_types(cls).items():
        yield from dotted_keys(kind, f"{prefix}{name}.") if is_section(kind) else [prefix + name]


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def describe(kind: Any) -> str:
    """What a type accepts, as a phrase."""
    phrases = []
    for each in alternatives(kind):
        if get_origin(each) is Literal:
            phrases += [str(choice) for choice in get_args(each)]
        else:
            phrases.append(_NAMES.get(each, "a list" if get_origin(each) is list else "a mapping"))
    return " or ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def describe_settings(cls: type, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Each setting's dotted key, its default and what it accepts."""
    defaults = cls()
    for name, kind in setting_types(cls).items():
        if is_section(kind):
            yield from describe_settings(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, getattr(defaults, name), "a file or data set" if kind is Any else describe(kind)


def unknown_key(cls: type, key: str) -> UserError:
    """The error for a key that `cls` lacks. The right name in the wrong section is the likeliest slip."""
    known = list(dotted_keys(cls))
    section, _, name = key.rpartition(".")

    def named(names: list[str], within: str = "") -> list[str]:
        return [each for each in known if each.startswith(within) and each.rpartition(".")[2] in names]

    nearest = (
        named([name])
        or ([] if section else get_close_matches(name, list(setting_types(cls)), 1, 0.8))
        or named(get_close_matches(name, [each.rpartition(".")[2] for each in known], 1, 0.7), section)
        or get_close_matches(key, known, 1, 0.8)
    )
    if nearest:
        hint = "Did you mean " + " or ".join(f'"{each}"' for each in nearest) + "?"
    else:
        siblings = [each for each in known if section and each.startswith(f"{section}.")]
        hint = suggest("" if siblings else key, siblings or setting_types(cls))
    return UserError(f'There is no setting "{key}". {hint}')


def _section(cls: type, mapping: Any, prefix: str, root: type) -> Any:
    types, collector = setting_types(cls), other_keys(cls)
    if not isinstance(mapping, Mapping):
        example = f"{prefix}{next(dotted_keys(cls))}"
        raise UserError(f"{prefix[:-1]} is a section, so it cannot be {mapping!r}. Set its keys, such as {example}.")
    others = {str(name): plain(value) for name, value in mapping.items() if name not in types}
    if others and not collector:
        raise unknown_key(root, prefix + next(iter(others)))
    values: dict[str, Any] = {collector: others} if collector else {}
    for each in fields(cls):
        if each.name in types and each.name in mapping:
            value = mapping[each.name] if each.metadata.get("as_typed") else _from_home(mapping[each.name])
            values[each.name] = _convert(value, types[each.name], prefix + each.name, root)
            _check_limits(values[each.name], each, prefix + each.name)
    return cls(**values)


def _from_home(value: Any) -> Any:
    """Paths with `~/` expanded, which only some shells do after `=`."""
    if isinstance(value, list | tuple):
        return [_from_home(each) for each in value]
    is_home = isinstance(value, str | os.PathLike) and str(os.fspath(value)).startswith("~/")
    return str(user_path(value)) if is_home else value


def _convert(value: Any, kind: Any, key: str, root: type) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is Any:
        return [_convert(each, Any, key, root) for each in value] if isinstance(value, list | tuple) else value
    if is_section(kind):
        return _section(kind, value, f"{key}.", root)
    if hasattr(value, "tolist"):  # numpy's numbers and arrays, or a pandas index of column names.
        value = value.tolist()
    # A list comes last, since it also takes a lone item.
    for each in sorted(alternatives(kind), key=lambda each: get_origin(each) is list):
        origin, arguments = get_origin(each), get_args(each)
        if origin is Literal:
            choice = {True: "on", False: "off"}[value] if isinstance(value, bool) else value  # As YAML reads them.
            if isinstance(choice, str | int) and choice in arguments:
                return choice
        elif origin is dict and isinstance(value, Mapping):
            return {str(name): _convert(item, arguments[1], f"{key}.{name}", root) for name, item in value.items()}
        elif origin is list and isinstance(value, list | tuple):
            return [_convert(item, arguments[0], f"{key}[{index}]", root) for index, item in enumerate(value)]
        elif origin is list and (_fits(value, arguments[0]) or (arguments[0] is Any and value is not None)):
            return [_convert(value, arguments[0], key, root)]
        elif is_section(each) and isinstance(value, Mapping):
            return _section(each, value, f"{key}.", root)
        elif origin is None and _fits(value, each):
            return None if value is None else each(value)
    shown = "null" if value is None else "empty" if isinstance(value, str) and not value else repr(value)[:80]
    raise UserError(f"{key} is {shown}, but it must be {describe(kind)}.")


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:  # A wrong choice is reported by the item's own conversion.
        return isinstance(value, str)
    if isinstance(value, bool) or value is None:
        return kind is type(value)
    if kind is str:  # YAML reads a column named 2024 as a number.
        return isinstance(value, str | Integral)
    if isinstance(value, Real) and math.isfinite(value):
        return kind is float or (kind is int and value % 1 == 0)
    return False


def _check_limits(value: Any, setting: Field[Any], key: str) -> None:
    low, high, above = (setting.metadata.get(name) for name in ("low", "high", "above"))
    for number in value if isinstance(value, list) else [value]:
        if not isinstance(number, int | float):
            continue
        if low is not None and number < low:
            raise UserError(f"{key} is {number}, but it must be at least {low}.")
        if above is not None and number <= above:
            raise UserError(f"{key} is {number}, but it must be above {above}.")
        if high is not None and number > high:
            raise UserError(f"{key} is {number}, but it must be at most {high}.")


def plain(value: Any) -> Any:
    """One setting's value, as `to_dict` gives it."""
    if is_dataclass(value):
        return to_dict(value)
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, str) else f"<{type(value).__name__} in memory>"


def limits(low: float | None = None, high: float | None = None, *, above: float | None = None) -> dict[str, Any]:
    """Field metadata for a number: `low` and `high` are allowed values, `above` is not."""
    return {"low": low, "high": high, "above": above}


OUTSIDE_IDENTITY = {"identity": False}
"""Field metadata for a setting that does not change results, so that a run resumes under another value."""

AS_TYPED = {"as_typed": True}
"""Field metadata for text that is never a path, so that `~/` in it stays."""

OTHER_KEYS = {"other_keys": True}
"""Field metadata for the mapping that collects a section's remaining keys: the arguments of its `_target_`."""
