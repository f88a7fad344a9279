"""Nested records of arrays as one safetensors file, which holds nothing that could be executed."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from finetune.runs.files import reading

T = TypeVar("T")


def pack(record: Any, folder: Path) -> None:
    """`record` is a dataclass that names its `FILE`."""
    arrays: dict[str, np.ndarray] = {}
    layout = json.dumps(_layout(record, arrays))
    save_file(arrays, folder / record.FILE, {"layout": layout})


def unpack(kind: type[T], file: Path) -> T:
    with reading(file), safe_open(file, "numpy") as stored:
        return _restored(kind, json.loads(stored.metadata()["layout"]), stored.get_tensor)


def _layout(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """As JSON, with each array put in `arrays` and named in its place."""
    if is_dataclass(value):
        return {each.name: _layout(getattr(value, each.name), arrays) for each in fields(value)}
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return name
    return [_layout(each, arrays) for each in value] if isinstance(value, list) else value


def _restored(kind: Any, value: Any, array: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, dict):
        return kind(**{name: _restored(each, value[name], array) for name, each in get_type_hints(kind).items()})
    if isinstance(value, list):
        return [_restored(get_args(kind)[0], each, array) for each in value]
    return array(value) if kind is np.ndarray else value
