"""The run folder's format, and the one place where a run in an earlier one is brought up to date, as it is opened.

Nothing is rewritten on disk.
"""

from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.runs.files import read_json, shown, with_keys

FORMAT = 2

_MANIFEST_KEYS = ("kind", "identity", "models", "sources", "made_from")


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
    if manifest["format"] == 1 and (exported := manifest.get("exported")):
        count = len(manifest["made_from"]["model.backbone"].split()) if manifest["kind"] == "probe" else 0
        exported["bases"] = [exported.pop("base")] if "base" in exported else [f"base-{each}" for each in range(count)]
    return manifest
