"""One command's settings: the defaults, then config groups, then the user's own values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from finetune.commands import SHIPPED, Command
from finetune.compose.values import Key, is_text, leaves, locate, read_value, split_argument, split_items
from finetune.config.data import TASK_DEFAULTS, Data
from finetune.config.parse import is_section, parse, setting_types, to_dict
from finetune.config.rules import check_rules
from finetune.config.training import TrainConfig
from finetune.data.template import input_parts, part_number
from finetune.errors import UserError

SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")


def compose(
    command: Command,
    arguments: Sequence[str] = (),
    values: Mapping[str, Any] | None = None,
    config_dirs: Sequence[str] = (),
    *,
    sweeping: bool = False,
) -> Any:
    """Checked, typed settings from `key=value` arguments, and from `values` by dotted key, which win over them."""
    cls = command.settings
    choices, settings, resets, references = _read(command, arguments, values or {}, config_dirs)
    defaults = to_dict(cls())
    tree = to_dict(cls())
    given = {".".join(key) for key in settings} | choices.keys()
    if command.groups or choices:  # The other commands work where Hydra is not installed.
        from finetune.compose.groups import load_layers

        layers = load_layers(command, choices, config_dirs)
        tasks = [layer.values["task"] for layer in layers if "task" in layer.values]
        task = settings.get(("task",), tasks[-1] if tasks else "")
        for name, value in TASK_DEFAULTS.get(str(task), {}).items():
            if name in tree:
                _merge(tree, {name: value}, cls)
                _merge(defaults, {name: value}, cls)
        for layer in layers:
            try:
                keys = {".".join(key) for name, item in layer.values.items() for key, _ in leaves(cls, str(name), item)}
            except UserError as error:
                raise UserError(f"{layer.name}.yaml: {error}") from None
            if layer.own:
                given |= keys
            _merge(tree, layer.values, cls)
    # The user's classes go in first, so that the arguments of those that they replace are dropped.
    _merge(tree, {key[0]: {key[1]: value} for key, value in settings.items() if key[1:] == ("_target_",)}, cls)
    for key in resets:
        _reset(tree, defaults, key)
        given = {each for each in given if not f"{each}.".startswith(".".join(key) + ".")}
    if references or "${" in repr(tree):
        tree = _interpolate(tree, settings, references)
    for key, value in settings.items():
        if key not in references:
            _put(tree, key, value)
    config: Any = parse(cls, tree)
    _check_input(config)
    check_rules(config, given, sweeping=sweeping)
    return config


def is_group(command: Command, key: str, config_dirs: Sequence[str]) -> bool:
    """Whether `key=` chooses a file: a shipped group, one of Hydra's, or a folder in the user's config folder."""
    if key in command.groups or key.startswith("hydra/"):
        return True
    own = key.partition(".")[0] not in setting_types(command.settings)
    return own and key != "" and any((Path(folder) / key).is_dir() for folder in config_dirs)


def group_options(group: str, config_dirs: Sequence[str]) -> list[str]:
    return sorted({file.stem for folder in (str(SHIPPED), *config_dirs) for file in Path(folder, group).glob("*.yaml")})


def _check_input(config: Any) -> None:
    """A bad template or part name is found here, long before the tokenizer would load."""
    data = getattr(config, "data", None)
    if isinstance(data, Data) and (data.text or data.template):
        names = [part.name for part in input_parts(data)]
        if isinstance(config, TrainConfig) and config.pooling.part is not None:
            part_number(config.pooling.part, names, "pooling.part")


def _read(
    command: Command, arguments: Sequence[str], values: Mapping[str, Any], config_dirs: Sequence[str]
) -> tuple[dict[str, str | None], dict[Key, Any], list[Key], set[Key]]:
    """Group choices, values, keys to reset, and the keys whose value refers to another setting."""
    for folder in config_dirs:
        if not Path(folder).is_dir():
            raise UserError(f"The config folder {folder} does not exist. Check the path.")
    cls = command.settings
    choices: dict[str, str | None] = {}
    settings: dict[Key, Any] = {}
    resets: list[Key] = []
    references: set[Key] = set()
    for argument in arguments:
        name, raw = split_argument(argument)
        if name.startswith(("hydra.", "hydra/")):
            raise UserError(f"{argument} does nothing without -m. Add -m to run a sweep, or remove it.")
        if is_group(command, name, config_dirs) and not (raw or "").startswith("{"):
            _refuse_sweep(argument, raw or "")
            choices[name] = None if raw is None else read_value(raw, str | None)
            continue
        key, kind = locate(cls, name)
        if raw is None:
            resets.append(key)
            settings = {each: value for each, value in settings.items() if each[: len(key)] != key}
            continue
        if not is_text(kind):
            _refuse_sweep(argument, raw)
            if raw.startswith("${"):
                references.add(key)
        _set(settings, leaves(cls, name, read_value(raw, kind)))
    for name, value in values.items():
        if is_group(command, name, config_dirs) and isinstance(value, str):
            choices[name] = value
        else:
            _set(settings, leaves(cls, name, value))
    return choices, settings, resets, references


def _set(settings: dict[Key, Any], pairs: Iterator[tuple[Key, Any]]) -> None:
    for key, value in pairs:
        settings.pop(key, None)  # Values are applied in order, so the latest must come last.
        settings[key] = value


def _refuse_sweep(argument: str, raw: str) -> None:
    if len(split_items(raw)) > 1 or SWEEP_FUNCTION.fullmatch(raw):
        raise UserError(f"{argument} gives several values. Add -m to try each, or put them in [brackets] for a list.")


def _merge(tree: dict[str, Any], values: Mapping[str, Any], cls: Any) -> None:
    """Merge mappings key by key. A class's arguments are dropped when another class replaces it."""
    for name, value in values.items():
        old = tree.get(name)
        kind = setting_types(cls).get(name) if is_section(cls) else None
        if not (isinstance(value, dict) and isinstance(old, dict)):
            tree[name] = value
            continue
        if is_section(kind) and value.get("_target_", old.get("_target_")) != old.get("_target_"):
            tree[name] = {key: old[key] for key in setting_types(kind)}
        _merge(tree[name], value, kind)


def _put(tree: dict[str, Any], key: Key, value: Any) -> None:
    for name in key[:-1]:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    tree[key[-1]] = value


def _reset(tree: Any, defaults: Any, key: Key) -> None:
    for name in key[:-1]:
        tree, defaults = tree.get(name), defaults.get(name) or {}
        if not isinstance(tree, dict):
            return
    if key[-1] in defaults:
        tree[key[-1]] = defaults[key[-1]]
    else:
        tree.pop(key[-1], None)


def _interpolate(tree: dict[str, Any], settings: dict[Key, Any], references: set[Key]) -> Any:
    """Resolve `${key}` in YAML files and in numbers. They see the user's values, whose own text stays as typed."""
    from omegaconf import OmegaConf

    from finetune.compose.groups import hydra_errors

    def literal(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [literal(each) for each in value]
        if isinstance(value, dict):
            return {name: literal(each) for name, each in value.items()}
        if value is None or type(value) in (bool, int, float):
            return value
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))

    for key, value in settings.items():
        _put(tree, key, value if key in references else literal(value))
    with hydra_errors():
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
