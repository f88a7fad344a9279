"""The bundle: one folder that predicts with no network, no model cache and none of the user's rows."""

import os
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from finetune.console import say
from finetune.errors import UserError, user_path
from finetune.exporting.integrity import model_parts, require_whole
from finetune.exporting.wheel import WHEEL_NAME, write_wheel
from finetune.runs.dependents import needed_runs
from finetune.runs.files import write_json, write_text, write_yaml
from finetune.runs.formats import FORMAT
from finetune.runs.identity import safe_name
from finetune.runs.lineage import write_sample
from finetune.runs.run import Run
from finetune.trust.evidence import Evidence

_INSTRUCTIONS = """\
import subprocess, sys

bundle = {bundle!r}
wheel = f"{{bundle}}/{wheel}"
subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", wheel], check=True)

import finetune

finetune.predict(bundle, "test.csv", output="submission.csv"{options})
"""


def write_bundle(run: Run, folder: Path, out: Path, half: bool) -> str:
    """Fill `folder`, which is to become `out`. Returns the lines that use it."""
    runs = needed_runs(run)
    for each in runs:
        require_whole(each, each.predicting_models)
    bundle = _Bundle(folder, runs, half)
    for each in runs:
        bundle.add(each)
    Evidence(run).save(folder)
    write_wheel(folder)
    lines = _INSTRUCTIONS.format(bundle=str(out), wheel=WHEEL_NAME, options=bundle.options)
    about = f"Set `bundle` to this folder. It needs {', '.join(sorted(bundle.libraries))}."
    write_text(folder / "README.md", f"# Predicting offline\n\n{about}\n\n```python\n{lines}```\n")
    return lines


class _Bundle:
    def __init__(self, folder: Path, runs: list[Run], half: bool) -> None:
        self.root, self.half = folder, half
        places = [folder / "members" / f"{place}-{safe_name(run.path.name)}" for place, run in enumerate(runs[1:])]
        self.folders = {run.path.resolve(): place for run, place in zip(runs, [folder, *places], strict=True)}
        self.bases: dict[str, Path] = {}
        self.libraries = {"torch", "transformers", "pandas", "pyarrow", "psutil", "threadpoolctl"}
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
        for part in model_parts(run, model):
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
