"""The run folder's format, and the one place where a run in an earlier one is brought up to date, as it is opened.

Nothing is rewritten on disk.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.runs.files import read_json, read_yaml, shown, with_keys

FORMAT = 2

_MANIFEST_KEYS = ("kind", "identity", "models", "sources", "made_from")
# The settings that format 1 did not have, with the values that its runs were made under.
_AS_IN_FORMAT_1: dict[str, dict[str, Any]] = {"data": {"normalize": False, "rules": 1}}
SHARED_SETTINGS = ("data", "cv", "metric")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / "run.json")
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise UserError(f"{shown(folder)}/run.json was not written by finetune. Rename it, or choose another folder.")
    if manifest["format"] > FORMAT:
        raise UserError(
            f"{shown(folder)} is in run format {manifest['format']}, and this version of finetune reads format "
            f"{FORMAT}. Upgrade finetune."
        )
    with_keys(manifest, _MANIFEST_KEYS, folder / "run.json")
    if manifest["format"] == 1:
        _update_format_1(manifest)
    return manifest


def _update_format_1(manifest: dict[str, Any]) -> None:
    made_from = manifest["made_from"]
    if exported := manifest.get("exported"):
        count = len(made_from["model.backbone"].split()) if manifest["kind"] == "probe" else 0
        exported["bases"] = [exported.pop("base")] if "base" in exported else [f"base-{each}" for each in range(count)]
    if "data.text" in made_from:
        for section, values in _AS_IN_FORMAT_1.items():
            made_from.update({f"{section}.{key}": value for key, value in values.items()})


def read_config(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    file = folder / "config.yaml"
    config = with_keys(read_yaml(file), SHARED_SETTINGS, file)
    if manifest["format"] == 1:
        for section, values in _AS_IN_FORMAT_1.items():
            config[section] = config[section] | values
    return config


def is_format_1(folder: Path) -> bool:
    try:
        return bool(read_manifest(folder)["format"] == 1)
    except UserError:
        return False


def as_in_format_1(config: Any) -> Any:
    """The settings under which a command carries on with a run or a sweep that was begun in format 1."""
    if not hasattr(config, "cv"):
        return config
    return replace(config, **{name: replace(getattr(config, name), **each) for name, each in _AS_IN_FORMAT_1.items()})
