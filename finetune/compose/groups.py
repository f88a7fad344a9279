"""Config groups. Hydra finds the files and follows their defaults lists; this module puts them in order.

Hydra merges files in the order of the defaults list, and lets a file override only the groups before it. A model
preset must be able to choose the pooling and yet lose to it, so the two orders differ here.
"""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import GroupDefault
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from finetune.commands import SHIPPED, Command
from finetune.config.parse import other_keys, setting_types
from finetune.errors import UserError, suggest

# The key that says which of a group's choices is in use.
_SELECTORS = {"model": "backbone", "adapter": "kind", "pooling": "_target_", "loss": "_target_", "tracking": "kind"}


@dataclass
class Layer:
    """One YAML file's settings."""

    group: str
    name: str
    values: dict[str, Any]
    # The options that its defaults list picks for other groups.
    choices: dict[str, Any]
    # Whether it comes from the user's config folder.
    own: bool


def search_path(config_dirs: Sequence[str]) -> ConfigSearchPathImpl:
    Plugins.instance()  # Registers the readers of these schemes, and the installed launchers and sweepers.
    path = ConfigSearchPathImpl()
    path.append("hydra", "pkg://hydra.conf")
    for folder in config_dirs:  # Before ours, so that a user's file is never hidden by a shipped one.
        path.append("user", f"file://{Path(folder).resolve()}")
    path.append("main", f"file://{SHIPPED}")
    path.append("schema", "structured://")
    return path


def primary_config(command: Command) -> str:
    return f"finetune_{command.name}" if command.groups else "finetune_base"


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Report a fault in a YAML file or an override as the user's, without Hydra's list of search paths."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        parts = (str(each).partition("\nConfig search path:")[0].strip() for each in (error, error.__cause__) if each)
        raise UserError("\n".join(filter(None, parts))) from error


def load_layers(command: Command, choices: Mapping[str, str | None], config_dirs: Sequence[str]) -> list[Layer]:
    """The files behind the user's `choices` (key -> option, or None for none), from weakest to strongest."""
    repository = CachingConfigRepository(ConfigLoaderImpl(search_path(config_dirs)).repository)
    for key, option in choices.items():
        options = repository.get_group_options(command.groups.get(key, key))
        if option is not None and not repository.config_exists(f"{command.groups.get(key, key)}/{option}"):
            other = f" Any other backbone is model.backbone={option}." if key == "model" else ""
            raise UserError(f"There is no {key}={option}. {suggest(option, options)}{other}")
    with hydra_errors():
        layers, final = _files(repository, command, choices)
    for group in command.groups.keys() & _SELECTORS.keys():
        _drop_replaced(layers, setting_types(command.settings)[group], group, final.get(group), group in choices)
    for preset in [layer for layer in layers if layer.group == "model" and "with_adapter" in layer.values]:
        values = preset.values.pop("with_adapter")
        if not isinstance(values, dict):
            raise UserError(f"{preset.name}.yaml: with_adapter must hold settings, such as train: {{lr: 1.0e-4}}.")
        if final.get("adapter") not in (None, "none"):  # These outrank the adapter's own rate, and lose to a recipe.
            layers.insert(sum(layer.group in _SELECTORS for layer in layers), replace(preset, values=values))
    if command.name == "probe":  # Of a model preset, only the backbone means anything without training.
        layers = [layer for layer in layers if layer.group == "model" or layer.group not in _SELECTORS]
        for layer in layers:
            if layer.group == "model":
                model = layer.values.get("model", {})
                layer.values = {"model": {name: model[name] for name in model.keys() & {"backbone"}}}
    return layers


def group_overrides(command: Command, choices: Mapping[str, str | None]) -> list[Override]:
    """Choices in Hydra's terms. A group of the user's own is appended to the defaults list."""
    overrides = []
    for key, option in choices.items():
        if key in command.groups or key.startswith("hydra/"):
            action = OverrideType.DEL if option is None else OverrideType.CHANGE
        elif option is not None:
            action = OverrideType.ADD
        else:
            continue
        overrides.append(Override(action, command.groups.get(key, key), ValueType.ELEMENT, option))
    return overrides


def _files(
    repository: CachingConfigRepository, command: Command, choices: Mapping[str, str | None]
) -> tuple[list[Layer], dict[str, str | None]]:
    overrides = group_overrides(command, choices)
    found = create_defaults_list(repository, primary_config(command), overrides, prepend_hydra=True, skip_missing=False)
    layers = []
    for default in found.defaults:
        name, package = default.config_path or "", default.package or ""
        file = repository.load_config(name)
        if file is None or name.startswith("hydra/") or default.primary:
            continue
        group = name.partition("/")[0]
        if package == group and group not in (*_SELECTORS, *setting_types(command.settings)):
            raise UserError(f"{name}.yaml must start with this line: # @package _global_")
        values: Any = OmegaConf.to_container(file.config)
        if not isinstance(values, dict):
            raise UserError(f"{name}.yaml must hold keys and their values, not a list.")
        for section in reversed(package.split(".") if package else []):
            values = {section: values}
        values.pop("hydra", None)
        groups = [each for each in file.defaults_list or () if isinstance(each, GroupDefault)]
        picks = {str(each.group).strip("/"): each.value for each in groups}
        layers.append(Layer(group, name, values, picks, file.provider == "user"))
    order = [group for group in command.groups.values() if group in _SELECTORS]
    layers.sort(key=lambda layer: order.index(layer.group) if layer.group in order else len(order))
    return layers, found.overrides.known_choices


def _drop_replaced(layers: list[Layer], section: type, group: str, final: str | None, typed: bool) -> None:
    """Take out of each recipe what it says about a choice of `group` that has since been replaced.

    `typed` is true where the command line made the `final` choice.
    """
    selector = _SELECTORS[group]
    chosen: dict[str, Any] = {}
    meant = None  # The choice that the recipes so far were written for.
    for layer in layers:
        values = layer.values.get(group)
        if layer.group == group and isinstance(values, dict):
            chosen |= values
        if layer.group in _SELECTORS:
            continue
        meant = layer.choices.get(group, meant)
        if not isinstance(values, dict):
            continue
        if typed and values.get(selector) not in (None, chosen.get(selector)):
            meant = values[selector]
        if meant not in (None, final):
            arguments = values.keys() - setting_types(section).keys() if other_keys(section) else ()
            stale = values.keys() if chosen.get(selector) == "none" else {selector, *chosen, *arguments}
            layer.values[group] = {name: value for name, value in values.items() if name not in stale}


class SweepLoader(ConfigLoaderImpl):
    """Hands each job its point as it is. Hydra would parse the values again, by rules that mangle paths."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        with open_dict(config):
            config.point = json.dumps(sweep_overrides).encode()  # OmegaConf reads `${` in a string, not in bytes.
        return config


def sweep_context(loader: SweepLoader, config: DictConfig) -> HydraContext:
    return HydraContext(config_loader=loader, callbacks=Callbacks(config))
