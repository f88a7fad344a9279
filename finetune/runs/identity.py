"""Starting a run: its identity, the files that it pins, its folder and its first files."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from finetune.config.data import Data, listed
from finetune.config.deciding import deciding_settings
from finetune.config.parse import to_dict
from finetune.config.training import TrainConfig
from finetune.errors import UserError, is_path, user_path
from finetune.runs.dependents import note_needs
from finetune.runs.files import (
    atomic_file,
    backbone_fingerprint,
    digest,
    file_fingerprint,
    lock,
    pinned_backbone,
    read_json,
    read_yaml,
    remove_leftovers,
    shown,
    write_json,
    write_yaml,
)
from finetune.runs.formats import FORMAT, SHARED_SETTINGS, as_in_format_1, is_format_1, read_manifest
from finetune.runs.inheritance import Predecessor, predecessor_of
from finetune.runs.run import Run
from finetune.tables.copies import fingerprint
from finetune.tasks import Task

_Tables = TypeVar("_Tables", bound=Any)
_IN_ROWS = {"training rows": "contents, order or folds", "test rows": "contents or order"}


def start_run(
    kind: str,
    config: Any,
    rows: pd.DataFrame,
    test: pd.DataFrame | None,
    *,
    name: str,
    task: Task | None = None,
    sources: Mapping[str, Sequence[Run]] = {},
    inputs: Mapping[str, str] = {},
    inherited: Mapping[str, Any] | None = None,
    revisions: Mapping[str, str | None] = {},
) -> Run:
    """Open the run that these settings and rows make, creating its folder if it is new.

    name: starts the default folder's name. Of a Hub name or a path, the last part is used.
    inputs: further fingerprints. One that is named after a setting, such as "model.backbone", stands in for it.
    inherited: for a run built on others, its `data`, `cv`, `metric` and any settings that `config` lacks. By default,
        the first source's three.
    revisions: the commit of each Hub backbone. The first that a run records is the one that it keeps.
    """
    settings = _settings_to_store(config, sources, inherited)
    made_from = describe(config, rows, test, sources=sources, inputs=inputs)
    identity = digest([kind, made_from])
    folder = run_folder(config.out, name, identity)
    manifest = {
        "format": FORMAT,
        "kind": kind,
        "identity": identity,
        "task": (task or Task.of(rows, Data(targets=settings["data"]["targets"]))).stored(),
        "models": model_names(rows, settings["cv"].get("full_fits", 0)),
        "sources": {role: [_reference(run, folder) for run in runs] for role, runs in sources.items() if runs},
        "made_from": made_from,
        "revisions": {name: commit for name, commit in revisions.items() if commit},
        "second_tables": _second_tables(settings["data"]["join"], [] if hasattr(config, "cv") else sources.values()),
    }
    _check_free(folder, manifest)  # Before the lock, whose file would be a change to a folder that is not ours.
    with lock(folder, "start", wait=True):
        found = _check_free(folder, manifest)
        _write_manifest(folder / "run.json", manifest, found)
        remove_leftovers(folder)
        _write_settings(folder / "config.yaml", settings, inputs)
        for file, frame in (("rows.parquet", rows), ("test.parquet", test)):
            if frame is not None and not (folder / file).exists():
                with atomic_file(folder / file) as temporary:
                    frame.to_parquet(temporary, index=False)
        if not (folder / "metrics.json").exists():
            about = {
                "format": FORMAT,
                "kind": kind,
                "identity": (found or manifest)["identity"],
                "metric": settings["metric"],
            }
            write_json(folder / "metrics.json", about | _first_scores(folder, rows, sources, predecessor_of(config)))
    run = Run(folder)
    if not run.combined:  # What a blend needs is known only once its models are written.
        note_needs(run)
    return run


def _settings_to_store(
    config: Any, sources: Mapping[str, Sequence[Run]], inherited: Mapping[str, Any] | None
) -> dict[str, Any]:
    settings = to_dict(config)
    if inherited is None and "data" not in settings:
        first = next(run for runs in sources.values() for run in runs)
        inherited = {key: first.config[key] for key in SHARED_SETTINGS}
    if inherited:
        settings = {**inherited, **settings} | {key: inherited[key] for key in SHARED_SETTINGS}
    if join := settings["data"]["join"]:  # Prediction may run elsewhere.
        paths = [str(Path(each).absolute()) if is_path(each) else each for each in listed(join)]
        settings["data"] = settings["data"] | {"join": paths if isinstance(join, list) else paths[0]}
    return settings


def _write_manifest(path: Path, manifest: dict[str, Any], found: dict[str, Any] | None) -> None:
    """Write run.json once. Later, only follow sources that have moved, or a second table saved again with its rows."""
    if found is None:
        write_json(path, manifest)
    elif moved := {key: manifest[key] for key in ("sources", "second_tables") if found.get(key, {}) != manifest[key]}:
        write_json(path, read_json(path) | moved)  # Not `found`, which was brought up to date as it was read.


def _first_scores(
    folder: Path, rows: pd.DataFrame, sources: Mapping[str, Sequence[Run]], earlier: Predecessor | None
) -> dict[str, Any]:
    """What metrics.json holds before any model is in: no scores, but for those that a refit inherits."""
    selected = any(run.selected_on_validation for runs in sources.values() for run in runs)
    scores: dict[str, Any] = {"cv": None, "folds": {}, "targets": {}, "test": None}
    scores |= {"complete": False, "selected_on_validation": selected}
    if earlier:
        scores |= earlier.hand_down(folder, rows)
    for source in sources.get("source", ()):  # A refit that is scored again has no folds to cut grades by.
        scores |= {key: value for key, value in source.metrics.items() if key == "thresholds"}
    return scores


def _second_tables(join: Any, sources: Iterable[Sequence[Run]]) -> dict[str, str]:
    """The fingerprint of each file that is joined, as it was when `sources` read it."""
    known = {
        path: each for runs in sources for run in runs for path, each in run.manifest.get("second_tables", {}).items()
    }
    return {
        path: known.get(path) or file_fingerprint(Path(path))
        for path in listed(join)
        if is_path(path) and Path(path).is_file()
    }


def carried_on(kind: str, config: Any, name: str, read: Callable[[Any], _Tables]) -> _Tables:
    """`read(config)`, or the same under the rules of format 1 where that is the run which the command began."""
    if config.out:
        return read(as_in_format_1(config) if is_format_1(user_path(config.out)) else config)
    if stored := [each for each in sorted(Path("runs").glob(f"{safe_name(name)}-*")) if is_format_1(each)]:
        with suppress(UserError):  # It will be raised again below, if it is still a mistake there.
            made_from = read(as_in_format_1(config)).made_from
            for folder in stored:
                if [read_manifest(folder)[key] for key in ("kind", "made_from")] == [kind, made_from]:
                    return read(replace(as_in_format_1(config), out=str(folder)))
    return read(config)


def stored_run(kind: str, config: Any, name: str, made_from: dict[str, Any]) -> Run | None:
    """The run that `start_run` will open, if it has been begun."""
    folder = run_folder(config.out, name, digest([kind, made_from]))
    if not (folder / "run.json").exists():
        return None
    run = Run(folder)
    return run if run.manifest["made_from"] == made_from else None


def describe(
    config: Any,
    rows: pd.DataFrame,
    test: pd.DataFrame | None,
    *,
    sources: Mapping[str, Sequence[Run]] = {},
    inputs: Mapping[str, str] = {},
) -> dict[str, Any]:
    """All that an identity is made from, by the names under which a difference is shown."""
    settings = flatten(deciding_settings(config))
    if template := getattr(getattr(config, "data", None), "template", None):
        settings["data.template"] = list(template)  # The order of the parts matters; that of other keys does not.
    data = {"training rows": fingerprint(rows), "test rows": None if test is None else fingerprint(test)}
    runs = {role: [run.fingerprint for run in each] for role, each in sources.items() if each}
    if earlier := predecessor_of(config):
        data |= earlier.inputs
    return json.loads(json.dumps({**settings, **inputs, **data, **runs}, sort_keys=True))


def run_folder(out: str | None, name: str, identity: str) -> Path:
    return (user_path(out) if out else Path("runs", f"{safe_name(name)}-{identity[:8]}")).absolute()


def safe_name(name: str) -> str:
    """The last part of a path or a Hub name, in characters that need no quoting."""
    return re.sub(r"[^\w.-]+", "-", Path(name).name).strip(".-") or "run"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def model_names(rows: pd.DataFrame, full_fits: int) -> list[str]:
    folds = [f"fold-{fold}" for fold in sorted(rows["fold"].unique()) if fold >= 0]
    return folds + [f"full-{index}" for index in range(full_fits if folds else max(full_fits, 1))]


def _reference(source: Run, folder: Path) -> dict[str, str]:
    return {"path": os.path.relpath(source.path.resolve(), folder.resolve()), "fingerprint": source.fingerprint}


def _check_free(folder: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The manifest already in `folder`, if any. Refuses a folder that holds anything but this very run."""
    fix = "Nothing was changed. Choose another `out`"
    if folder.is_file():
        raise UserError(f"{shown(folder)} is a file, not a folder. {fix}.")
    # Listed first: run.json is a run's first file, so whatever a process beside us has written comes with it.
    names = sorted(each.name for each in folder.glob("[!.]*") if each.name != "lost+found")
    if not (folder / "run.json").exists():
        if names:
            raise UserError(f"{shown(folder)} holds other files, such as {names[0]}. {fix}, or empty that folder.")
        return None
    found = read_manifest(folder)
    if "exported" in found:
        raise UserError(f"{shown(folder)} holds an export. {fix}.")
    if found["kind"] != manifest["kind"]:
        raise UserError(f"{shown(folder)} holds a {found['kind']} run. {fix}, or delete that folder.")
    if found["made_from"] != manifest["made_from"]:
        lines = differences(found["made_from"], manifest["made_from"])
        raise UserError(f"{shown(folder)} holds another run:\n{lines}{fix}, or delete that folder.")
    return found


def differences(there: dict[str, Any], here: dict[str, Any]) -> str:
    """An indented line for each key that differs."""

    def show(key: str) -> str:
        old, new = there.get(key), here.get(key)
        if key in _IN_ROWS and old and new:  # Two hashes would say nothing.
            return f"their {_IN_ROWS[key]} differ"
        old, new = (json.dumps(each[key], ensure_ascii=False) if key in each else "not set" for each in (there, here))
        return f"{old} there, {new} now"

    changed = [key for key in there | here if there.get(key) != here.get(key) or (key in there) != (key in here)]
    return "".join(f"  {key}: {show(key)}\n" for key in changed)


def _write_settings(path: Path, settings: dict[str, Any], inputs: Mapping[str, str]) -> None:
    """Write config.yaml once. Later, only follow a path that has moved while its fingerprint stayed."""
    if not path.exists():
        write_yaml(path, settings)
        return
    stored, moved = read_yaml(path), False
    for key in inputs.keys() & flatten(settings).keys():
        *sections, last = key.split(".")
        old, new = stored, settings
        for section in sections:
            old, new = old[section], new[section]
        moved |= old[last] != new[last]
        old[last] = new[last]
    if moved:
        write_yaml(path, stored)


class OwnFile(NamedTuple):
    path: Path
    name: str
    source: bytes

    @property
    def target(self) -> str:
        """The same class, named so that it is found from any working folder."""
        return f"{self.path}:{self.name}"

    @property
    def fingerprint(self) -> str:
        """Changes with the code, and not with where it is."""
        return f"{self.name} in code {hashlib.sha256(self.source).hexdigest()[:16]}"


def own_file(key: str, target: str) -> OwnFile | None:
    """The file that the setting `key` names, read but not run. None for a dotted name."""
    file, _, name = target.rpartition(":")
    if not file.endswith(".py"):
        return None
    path = user_path(file).absolute()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {path}. A relative path starts at the working folder.")
    return OwnFile(path, name, path.read_bytes())


def pin_files(config: TrainConfig) -> tuple[TrainConfig, dict[str, str]]:
    """The settings with absolute paths to their files, and the fingerprints that stand for those in the identity."""
    config = replace(config, model=replace(config.model, backbone=pinned_backbone(config.model.backbone)))
    inputs = {"model.backbone": backbone_fingerprint(config.model.backbone)}
    for name in ("pooling", "loss"):
        section, key = getattr(config, name), f"{name}._target_"
        if file := own_file(key, section._target_):
            config = replace(config, **{name: replace(section, _target_=file.target)})
            inputs[key] = file.fingerprint
    return config, inputs
