"""Which arguments a sweep varies, and over what, from Hydra's sweep syntax."""

import math
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, RangeSweep

from finetune.commands import Command
from finetune.compose.groups import hydra_errors
from finetune.compose.settings import SWEEP_FUNCTION, group_options, is_group
from finetune.compose.values import is_path, is_text, locate, split_argument, split_items
from finetune.config.parse import alternatives
from finetune.errors import UserError
from finetune.sweep.space import Choices, Numbers


def split_swept(
    command: Command, arguments: Sequence[str], config_dirs: Sequence[str]
) -> tuple[list[str], dict[str, Choices | Numbers]]:
    """The arguments that every trial shares, and the swept keys' values. A key's last argument counts."""
    fixed: list[str] = []
    space: dict[str, Choices | Numbers] = {}
    for argument in arguments:
        key, raw = split_argument(argument)
        space.pop(key, None)
        # `out` is the trials' parent folder, so its commas are its own.
        if raw is None or key == "out" or (values := _read_sweep(command, key, raw, config_dirs)) is None:
            fixed.append(argument)
        else:
            space[key] = values
    return fixed, space


def _read_sweep(command: Command, key: str, raw: str, config_dirs: Sequence[str]) -> Choices | Numbers | None:
    group = is_group(command, key, config_dirs)
    kind: Any = str if group else locate(command.settings, key)[1]
    if is_text(kind) and not group and is_path(raw):
        return None
    items = split_items(raw)
    if len(items) == 1 and raw.startswith("choice(") and raw.endswith(")"):
        items = split_items(raw.removeprefix("choice(")[:-1])
    elif len(items) == 1 and SWEEP_FUNCTION.fullmatch(raw) and (group or not is_text(kind)):
        options = group_options(command.groups.get(key, key), config_dirs) if group else []
        return _read_function(key, raw, options, whole=int in alternatives(kind))
    elif len(items) == 1:
        return None
    return _choices(key, raw, items)


def _read_function(key: str, raw: str, options: list[str], whole: bool) -> Choices | Numbers:
    try:
        with hydra_errors():
            override = OverridesParser.create().parse_override(f"value={raw}")
    except UserError as error:
        raise UserError(f"{key}={raw} cannot be read: {str(error).splitlines()[0]}") from None
    value: Any = override.value()
    if isinstance(value, Glob):
        return _choices(key, raw, value.filter(options))
    if isinstance(value, IntervalSweep):
        low, high, log = float(value.start or 0), float(value.end or 0), "log" in value.tags
        whole = whole or isinstance(value.start, int)
        if whole:
            low, high = math.ceil(low), math.floor(high)
        if not low < high or (log and low <= 0):
            raise UserError(f"{key}={raw} must run from a lower number to a higher one, and above 0 with the log tag.")
        return Numbers(low, high, log=log, whole=whole)
    if isinstance(value, RangeSweep) and not value.shuffle:
        start, stop, step = value.start or 0, value.stop or 0, value.step
        count = math.ceil(round((stop - start) / step, 9)) if step else 0
        if count < 1:
            return _choices(key, raw, [])
        low, high = sorted([start, start + (count - 1) * step])
        if "log" in value.tags and (low <= 0 or abs(step) != 1 or not isinstance(low, int)):
            raise UserError(f"{key}={raw}: a range with the log tag must start at 1 or more and step by 1.")
        return Numbers(low, high, abs(step), "log" in value.tags, whole=isinstance(high - low, int))
    items = override.sweep_string_iterator() if override.is_sweep_override() else [override.get_value_element_as_str()]
    return _choices(key, raw, list(items))


def _choices(key: str, raw: str, items: Sequence[str]) -> Choices:
    if not items or "" in items:
        raise UserError(f"{key}={raw} has a value missing. List the values to try, as in {key}=a,b.")
    return Choices(tuple(dict.fromkeys(items)))
