"""`finetune export`: one folder that predicts with no network, no model cache and none of the user's rows."""

import base64
import hashlib
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from finetune import __version__
from finetune.commands import SHIPPED
from finetune.config.export import ExportConfig
from finetune.console import say, size
from finetune.errors import UserError, user_path
from finetune.launcher import is_main_process
from finetune.runs.dependents import needed_runs
from finetune.runs.files import atomic_folder, is_run, write_json, write_text, write_yaml
from finetune.runs.formats import FORMAT
from finetune.runs.identity import safe_name
from finetune.runs.lineage import write_sample
from finetune.runs.run import Run

_INSTRUCTIONS = """\
import subprocess, sys

bundle = {bundle!r}
wheel = f"{{bundle}}/{wheel}"
subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", wheel], check=True)

import finetune

finetune.predict(bundle, "test.csv", output="submission.csv"{options})
"""

_PACKAGE = Path(__file__).resolve().parent
_INFO = f"finetune-{__version__}.dist-info"

WHEEL_NAME = f"finetune-{__version__}-py3-none-any.whl"


def export(config: ExportConfig) -> Path:
    assert config.run is not None and config.out is not None
    run, out = Run(config.run), user_path(config.out)
    run.require_weights()
    runs = needed_runs(run)
    for each in runs:
        each.require_weights()
    if not is_main_process() or _already_there(run, out, config.half):
        say(f"{out} already holds this export.")
        return out
    with atomic_folder(out.resolve()) as folder:
        bundle = _Bundle(folder, runs, config.half)
        for each in runs:
            bundle.add(each)
        write_wheel(folder)
        lines = _INSTRUCTIONS.format(bundle=str(out), wheel=WHEEL_NAME, options=bundle.options)
        about = f"Set `bundle` to this folder. It needs {', '.join(sorted(bundle.libraries))}."
        write_text(folder / "README.md", f"# Predicting offline\n\n{about}\n\n```python\n{lines}```\n")
    total = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    say(f"Exported {run} to {out} ({size(total)}). To predict offline, paste this, also in README.md there:\n")
    say(lines)
    return out


def _already_there(run: Run, out: Path, half: bool) -> bool:
    if is_run(out) and (there := Run(out)).exported:
        if (there.fingerprint, there.manifest["exported"]["half"]) == (run.fingerprint, half):
            return True
        raise UserError(
            f"{out} holds another export. Nothing was changed. Choose another `out`, or delete that folder."
        )
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Nothing was changed. Choose another `out`.")
    if out.resolve() == Path.cwd() or out.is_mount():  # An export appears whole by taking the folder's place.
        raise UserError(f"{out} is the working folder or a mount point. Name a new one in it: out={out / 'bundle'}")
    return False


class _Bundle:
    def __init__(self, folder: Path, runs: list[Run], half: bool) -> None:
        self.root, self.half = folder, half
        places = [folder / "members" / f"{place}-{safe_name(run.path.name)}" for place, run in enumerate(runs[1:])]
        self.folders = {run.path.resolve(): place for run, place in zip(runs, [folder, *places], strict=True)}
        self.bases: dict[str, Path] = {}
        self.libraries = {"torch", "transformers", "pandas 3", "pyarrow", "psutil", "threadpoolctl"}
        self.options = ", join='second_table.csv'" if runs[0].data.join_on else ""

    def add(self, run: Run) -> None:
        folder = self.folders[run.path.resolve()]
        folder.mkdir(parents=True, exist_ok=True)
        exported: dict[str, Any] = {"fingerprint": run.fingerprint, "half": self.half}
        config = run.config | {"data": run.config["data"] | dict.fromkeys(("train", "test", "join"))}
        for model in run.predicting_models if run.traits.parts else ():
            self._copy_model(run, model, folder)
        bases = zip(run.bases(), run.base_fingerprints, strict=False)
        exported["bases"] = [os.path.relpath(self._base(*each), folder) for each in bases]
        if run.kind == "train":
            adapter = config["adapter"]["kind"]
            self.libraries |= {*["peft"] * (adapter != "none"), *["bitsandbytes"] * (adapter == "qlora")}
            if target := self._copy_code(config["pooling"]["_target_"], folder):
                exported["code"], config["pooling"] = True, config["pooling"] | {"_target_": target}
        sources = {
            role: [each | {"path": None} for each in records] for role, records in run.manifest["sources"].items()
        }
        for role, index in run.needs():
            sources[role][index]["path"] = os.path.relpath(self.folders[run.source(role, index).path.resolve()], folder)
        changes: dict[str, Any] = {
            "format": FORMAT,
            "task": run.task.stored(),
            "sources": sources,
            "exported": exported,
        }
        changes["second_tables"] = {}
        write_yaml(folder / "config.yaml", config)
        write_json(folder / "metrics.json", run.metrics)
        write_json(folder / "run.json", run.manifest | changes)

    def _copy_model(self, run: Run, model: str, folder: Path) -> None:
        whole = (each for each in run.traits.parts if all((run.path / model / part).exists() for part in each))
        if (parts := next(whole, None)) is None:
            raise UserError(f"{run} has lost some weights of {model}. Restore them, or make the run again.")
        for part in (run.path / model / name for name in parts):
            if part.name == "backbone" and self.half:
                self._save_backbone(part, folder / model / part.name)
                continue
            for file in (each for each in (part, *part.rglob("*")) if each.is_file()):
                _copy(file, folder / file.relative_to(run.path))
            if part.name in ("backbone", "adapter"):
                write_sample(part, folder / model / part.name)

    def _base(self, name: str, fingerprint: str) -> Path:
        """Runs on the same backbone share one copy."""
        if fingerprint not in self.bases:
            self.bases[fingerprint] = self.root / f"base-{len(self.bases)}"
            self._save_backbone(name, self.bases[fingerprint])
        return self.bases[fingerprint]

    def _save_backbone(self, name: str | Path, folder: Path) -> None:
        from finetune.model.backbones.source import BackboneSource, save_copy

        save_copy(BackboneSource(name), folder, self.half)
        write_sample(name, folder)

    def _copy_code(self, target: str, folder: Path) -> str | None:
        """Bring the file of a user's pooling class along, without running it. Returns its new `_target_`."""
        if target.startswith("finetune.model."):
            return None
        if "trust_code" not in self.options:
            self.options += ", trust_code=True"
        module, _, name = target.rpartition(":" if ":" in target else ".")
        file = user_path(module) if module.endswith(".py") else _module_file(module)
        if file is None or not file.is_file():
            raise UserError(f'The pooling class "{target}" is not found from here. Export from where it was trained.')
        if not module.endswith(".py") and {"site-packages", "dist-packages"} & set(file.parts):
            self.libraries.add(module.partition(".")[0])
            return None
        _copy(file, folder / "code" / file.name)
        say(f"Copied the pooling code {file}. Files that it imports are not copied.")
        return f"code/{file.name}:{name}"


def _module_file(module: str) -> Path | None:
    """Where `import module` would read, found without importing its packages."""
    places, spec = [str(Path.cwd()), *sys.path], None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return None
        places = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.origin else None


def _copy(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, to)


def write_wheel(folder: Path) -> Path:
    files = {**dict(_files(_PACKAGE, "finetune")), **dict(_files(SHIPPED, "finetune/conf")), **_metadata()}
    # Other packages' plug-ins share that folder.
    plugins = _files(_PACKAGE.parent / "hydra_plugins", "hydra_plugins")
    files |= {name: content for name, content in plugins if name.startswith("hydra_plugins/finetune")}
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(folder / WHEEL_NAME, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return folder / WHEEL_NAME


def _files(folder: Path, prefix: str) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in inside.parts):
            yield f"{prefix}/{inside.as_posix()}", path.read_bytes()


def _metadata() -> dict[str, bytes]:
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: finetune\nVersion: {__version__}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: finetune\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    # An installed copy also knows its dependencies and its command. A bare checkout does not.
    for installed in metadata.distributions(name="finetune"):
        if installed.version == __version__:
            texts |= {name: text for name in ("METADATA", "entry_points.txt") if (text := installed.read_text(name))}
            break
    return {f"{_INFO}/{name}": text.encode() for name, text in texts.items()}


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
