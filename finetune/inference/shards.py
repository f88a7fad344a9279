"""The files that a glob or a folder stands for, and what each one's output is called."""

import glob
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.data import listed
from finetune.console import say
from finetune.errors import UserError, is_path, user_path
from finetune.tables.writers import SUFFIXES

_PACKED = (".gz", ".zst", ".bz2", ".xz")
_TABLES = (*SUFFIXES, ".tsv", ".ndjson", ".json", ".pq", ".xlsx", ".xlsm", ".zip")


class Input(NamedTuple):
    source: Any
    # A file's path below the folder, or below the fixed start of the glob. None for any other source.
    name: Path | None


def find_inputs(setting: Any, output: Path | None = None) -> list[Input]:
    """In order, and each file once. What lies at `output` is not input, even if a glob or a folder covers it."""
    found: dict[object, Input] = {}
    for entry in listed(setting) or [setting]:
        for each in _expand(entry, output):
            found.setdefault(each.source.resolve() if each.name else len(found), each)
    return list(found.values())


def _expand(entry: Any, output: Path | None) -> list[Input]:
    if not isinstance(entry, str | PathLike) or str(entry).startswith("hf://"):
        return [Input(entry, None)]
    root = user_path(entry)
    if is_path(str(root)) and root.is_file():
        return [Input(root, Path(root.name))]
    if is_path(str(root)):
        if not root.is_dir() or any((root / name).exists() for name in ("state.json", "dataset_dict.json")):
            return [Input(entry, None)]
        pattern = f"{glob.escape(str(root))}/**"
    elif glob.has_magic(pattern := str(root)) and not is_path(pattern.rpartition("#")[0]):
        root = Path(*takewhile(lambda part: not glob.has_magic(part), root.parts))
    else:
        return [Input(entry, None)]  # A workbook's sheet, or a slip that the reader will name.
    if output is not None and output.resolve() == root.resolve():
        raise UserError(f"output={output} is the folder of the input. Choose another, such as {output / 'scores'}/.")
    # Path.glob takes no absolute path, and would take in hidden files.
    files = [path for path in map(Path, sorted(glob.glob(pattern, recursive=True))) if path.is_file()]  # noqa: PTH207
    if output is not None:
        own = output.resolve()
        files = [path for path in files if not path.resolve().is_relative_to(own) or root.resolve().is_relative_to(own)]
    if is_path(str(user_path(entry))):
        files = _tables_among(files, root)
    if not files:
        raise UserError(f'input="{entry}" holds no table. Name a file, a folder of tables, or a glob such as in/*.csv.')
    return [Input(path, path.relative_to(root)) for path in files]


def _tables_among(files: list[Path], folder: Path) -> list[Path]:
    # Spark and its like keep their own records under names such as _SUCCESS and _temporary.
    files = [path for path in files if not any(part.startswith("_") for part in path.relative_to(folder).parts)]
    if others := [path for path in files if _unpacked(path).suffix.lower() not in _TABLES]:
        say(f"Leaving out what is not named like a table in {folder} ({len(others):,}), such as {others[0].name}.")
    return [path for path in files if _unpacked(path).suffix.lower() in _TABLES]


def _unpacked(name: Path) -> Path:
    return name.with_suffix("") if name.suffix.lower() in _PACKED else name


def output_paths(inputs: list[Input], folder: Path) -> list[Path]:
    """Each input's own name, less any .gz. A format that is only read gets .csv added."""
    taken: dict[Path, Any] = {}
    for source, name in inputs:
        if name is None:
            shown = f'"{source}"' if isinstance(source, str | PathLike) else "a table in memory"
            raise UserError(
                f"output={folder} is a folder, which gets a file for each input file, but {shown} is not a file. "
                f"Check the input's path, or end output in {', '.join(SUFFIXES)}."
            )
        name = _unpacked(name)
        path = folder / (name if name.suffix.lower() in SUFFIXES else f"{name}.csv")
        if taken.setdefault(path, source) != source:
            raise UserError(f"{taken[path]} and {source} would both be scored into {path}. Rename one.")
    return list(taken)
