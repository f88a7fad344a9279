"""Whether a run's models are whole enough to export, and whether an earlier export still is."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from finetune.errors import UserError
from finetune.runs.dependents import needed_runs
from finetune.runs.files import is_run, read_json, reading, with_keys, write_json
from finetune.runs.run import Run

RECEIPT = "export.json"
"""In every export: what it was made from, and each file's size."""


def model_parts(run: Run, model: str) -> list[Path]:
    """The files and folders of one model that prediction reads."""
    for names in run.traits.parts:
        if all((run.path / model / name).exists() for name in names):
            return [run.path / model / name for name in names]
    raise UserError(f"{run} has lost some weights of {model}. Restore them, or make the run again.")


def require_whole(run: Run, models: Iterable[str]) -> None:
    """Refuse a missing or truncated file, which would otherwise come to light only where the export is used."""
    run.require_weights()
    for model in models if run.traits.parts else ():
        for part in model_parts(run, model):
            _check_part(part, part.name)
    for base in run.bases() if run.exported else ():
        _check_part(Path(base), "backbone")


def _check_part(part: Path, kind: str) -> None:
    files = [part, *part.rglob("*")]
    if kind == "adapter":
        files += [part / "adapter_config.json", part / "adapter_model.safetensors"]
    if kind == "backbone":
        index = part / "model.safetensors.index.json"
        shards = read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
        files += [part / name for name in ("config.json", *shards)]
    if kind in ("backbone", "tokenizer"):
        # A tokenizer written in Python has vocabulary files of its own naming in place of tokenizer.json.
        own = any(each.is_file() and each.suffix not in (".json", ".safetensors", ".jinja") for each in files)
        files += [part / "tokenizer_config.json", *[part / "tokenizer.json"] * (not own)]
    for file in dict.fromkeys(files):
        if file.suffix == ".json":
            read_json(file)
        elif file.suffix == ".safetensors":
            # Opening it compares the header with the file's length.
            with reading(file), safe_open(file, "numpy"):
                pass


def write_receipt(folder: Path, made_from: Mapping[str, Any]) -> None:
    # The README is the user's to edit.
    files = (each for each in sorted(folder.rglob("*")) if each.is_file() and each != folder / "README.md")
    sizes = {each.relative_to(folder).as_posix(): each.stat().st_size for each in files}
    write_json(folder / RECEIPT, {"made_from": made_from, "files": sizes})


def holds_export(out: Path, made_from: Mapping[str, Any]) -> bool:
    """Whether `out` is this very export. Refuses another one, or one that has been damaged since."""
    bundle = there if is_run(out) and (there := Run(out)).exported else None
    if (out / RECEIPT).is_file():
        receipt = with_keys(read_json(out / RECEIPT), ("made_from", "files"), out / RECEIPT)
    elif bundle:
        same = {"run": bundle.fingerprint, "format": "bundle"} | (
            {"half": True} if bundle.manifest["exported"]["half"] else {}
        )
        receipt = {"made_from": same, "files": {}}
    else:
        return False
    if receipt["made_from"] != made_from:
        raise UserError(
            f"{out} holds another export. Nothing was changed. Choose another `out`, or delete that folder."
        )
    fix = "Nothing was changed. Delete that folder, or choose another `out`, and export again."
    _require_sizes(out, receipt["files"], fix)
    try:
        for each in needed_runs(bundle) if bundle else ():
            require_whole(each, each.predicting_models)
    except UserError as error:
        raise UserError(f"The export in {out} is not whole. {str(error).partition(' Restore ')[0]} {fix}") from error
    return True


def require_files(folder: Path) -> None:
    """Refuse a standard export whose model has lost a file or a part of one, on which its library would fail."""
    sizes = (
        with_keys(read_json(folder / RECEIPT), ["files"], folder / RECEIPT)["files"]
        if (folder / RECEIPT).exists()
        else {}
    )
    # The user may have edited the small files, or deleted the records of the training texts.
    needed = {name: size for name, size in sizes.items() if "/" not in name and not name.endswith((".json", ".py"))}
    _require_sizes(folder, needed, "Copy it again, or export the run again.")


def _require_sizes(folder: Path, sizes: Mapping[str, int], fix: str) -> None:
    for name, size in sizes.items():
        if not (file := folder / name).is_file() or file.stat().st_size != size:
            state = f"has {file.stat().st_size:,} bytes, not {size:,}" if file.is_file() else "is missing"
            raise UserError(f"The export in {folder} is not whole: {name} {state}. {fix}")
