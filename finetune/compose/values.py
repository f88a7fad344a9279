"""Reading `key=value` arguments.

The syntax is Hydra's, but the setting's type decides how a value is read. Hydra's own parser needs a second layer of
quotes around commas, brackets, `=` and non-ASCII letters, and turns a folder named `1e5` into a number.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from finetune.config.parse import alternatives, is_section, other_keys, setting_types, unknown_key
from finetune.errors import UserError, is_path

Key = tuple[str, ...]

UNTYPED = object
"""The type of an argument of a pooling or loss class. `Any` is the type of a data source, which is text."""

_QUOTED = re.compile(r"""\s*(?:'(?:\\'|[^'])*'|"(?:\\"|[^"])*")\s*(?=[,:\]})]|$)""")
_CONSTANTS = {"true": True, "false": False, "null": None}


def split_argument(argument: str) -> tuple[str, str | None]:
    """(key, value as typed). The value is None for `~key`, which puts a setting back to its default."""
    key, equals, raw = argument.partition("=")
    if key.startswith("~"):
        return key[1:], None
    if not equals:
        raise UserError(
            f'"{argument}" is not key=value. If it belongs to the value before it, put that whole argument in quotes.'
        )
    if not raw:
        raise UserError(f"{key} has no value after its =. Give one, or leave the setting out.")
    return key.lstrip("+"), raw


def locate(cls: type, dotted: str) -> tuple[Key, Any]:
    """The path to a setting, and its type. A name inside a mapping of plain values may itself hold dots."""
    path: list[str] = []
    kind: Any = cls
    names = dotted.split(".")
    while names:
        entries = _item_type(kind, dict)
        if is_section(kind) and names[0] in setting_types(kind):
            kind = setting_types(kind)[names[0]]
        elif kind is UNTYPED or (is_section(kind) and other_keys(kind)):
            kind = UNTYPED
        elif entries is not None:
            kind, names = entries, names if is_section(entries) else [".".join(names)]
        else:
            raise unknown_key(cls, dotted)
        path.append(names.pop(0))
    return tuple(path), kind


def leaves(cls: type, dotted: str, value: Any) -> Iterator[tuple[Key, Any]]:
    """The settings that a value sets: itself or, for a section given as a mapping, each of its keys."""
    path, kind = locate(cls, dotted)
    if is_section(kind) and isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(cls, f"{dotted}.{name}", item)
    else:
        yield path, value


def is_text(kind: Any) -> bool:
    """Whether a bare value of this type is a name or a path, to be taken letter for letter."""
    item = _item_type(kind, list)
    return kind is Any or str in alternatives(kind) or (item is not None and is_text(item))


def read_value(raw: str, kind: Any) -> Any:
    if _QUOTED.fullmatch(raw):
        quoted = raw.strip()
        return quoted[1:-1].replace("\\" + quoted[0], quoted[0])
    if raw == "null" and (kind is Any or type(None) in alternatives(kind)):
        return None
    ends, item, entry = raw[:1] + raw[-1:], _item_type(kind, list), _item_type(kind, dict)
    if ends == "[]" and (item or kind in (Any, UNTYPED)) and not (is_text(kind) and is_path(raw)):
        return [read_value(each, item or kind) for each in split_items(raw[1:-1])]
    if ends == "{}" and (entry or kind is UNTYPED or is_section(kind)):
        pairs = [split_items(each, ":", limit=2) for each in split_items(raw[1:-1])]
        if all(len(pair) == 2 for pair in pairs):
            named = {read_value(name, str): text for name, text in pairs}
            types = setting_types(kind) if is_section(kind) else {}
            return {name: read_value(text, types.get(name, entry or UNTYPED)) for name, text in named.items()}
    if is_text(kind):
        return raw
    for number in (int, float):
        try:
            return number(raw)
        except ValueError:
            continue
    return _CONSTANTS.get(raw.lower(), raw)


def split_items(raw: str, separator: str = ",", limit: int | None = None) -> list[str]:
    """Split at the separators that are outside brackets and quotes, into at most `limit` items."""
    items: list[str] = []
    start = position = depth = 0
    while position < len(raw):
        opens_item = position == 0 or raw[position - 1] in ",:[{("
        if opens_item and (quoted := _QUOTED.match(raw, position)):
            position = quoted.end()
            continue
        depth = max(0, depth + (raw[position] in "[{(") - (raw[position] in "]})"))
        if raw[position] == separator and depth == 0 and len(items) + 1 != limit:
            items.append(raw[start:position].strip())
            start = position + 1
        position += 1
    last = raw[start:].strip()
    return [*items, last] if last else items


def _item_type(kind: Any, container: type) -> Any:
    return next((get_args(each)[-1] for each in alternatives(kind) if get_origin(each) is container), None)
