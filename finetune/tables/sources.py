"""Any source as pieces of a table: a file, a Hub or saved data set, a DataFrame or a `datasets.Dataset`."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from finetune.config.data import Quoting
from finetune.errors import UserError, suggest, user_path
from finetune.tables.cells import Piece
from finetune.tables.columnar import read_dataset, read_frame, read_parquet
from finetune.tables.delimited import find_layout, read_delimited
from finetune.tables.header import Wanted
from finetune.tables.json_records import read_json
from finetune.tables.textfile import TableFile
from finetune.tables.workbook import read_workbook

WORKBOOKS = (".xlsx", ".xlsm")
UNREAD = (
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".zip",
    ".gz",
    ".tar",
    ".tgz",
    ".7z",
    ".pkl",
    ".pickle",
    ".feather",
    ".arrow",
)

_HUB_FILE = re.compile(
    r"hf://datasets/(?P<name>[^/@:]+(?:/[^/@:]+)?)(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?/(?P<file>[^:]+)"
)


@dataclass(frozen=True)
class EncodedFile:
    """A file that has its own encoding and quoting, whatever the other tables' are."""

    path: str
    encoding: str
    quoting: Quoting = "auto"

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


def read_pieces(source: Any, wanted: Wanted, size: int) -> Iterator[Piece]:
    """The source's wanted columns, `size` rows at a time."""
    if isinstance(source, EncodedFile):
        yield from read_pieces(source.path, replace(wanted, encoding=source.encoding, quoting=source.quoting), size)
    elif isinstance(source, pd.DataFrame):
        yield from read_frame(source, wanted, size)
    elif isinstance(source, str) and (found := _HUB_FILE.fullmatch(source)):
        yield from read_pieces(_hub_file(found), wanted, size)
    elif isinstance(source, str) and source.startswith("hf://"):
        yield from read_dataset(_hub_dataset(source), source, wanted, size)
    elif isinstance(source, str | os.PathLike):
        try:
            yield from _read_path(source, wanted, size)
        except OSError as error:
            raise UserError(f"{source} cannot be read: {error.strerror or error}.") from None
    elif hasattr(source, "with_format"):
        yield from read_dataset(source, "The data set", wanted, size)
    else:
        raise UserError(
            f"A table must be a path, a DataFrame or a datasets.Dataset, but this is of type {type(source).__name__}."
        )


def source_name(source: Any) -> str:
    if isinstance(source, list):
        return ", ".join(map(source_name, source))
    return str(source) if isinstance(source, str | os.PathLike) else "The table"


def column_names(path: str | Path, known: Iterable[str] = ("fold",)) -> list[str]:
    """The header of a CSV file, picked out by the names that it is `known` to have."""
    header = find_layout(TableFile(Path(path)), Wanted((), list(known))).header
    return [name.strip() for name in header if name.strip()]


def _read_path(source: Any, wanted: Wanted, size: int) -> Iterator[Piece]:
    path, inside = _split_at_hash(user_path(source))
    if not path.exists():
        nearby = sorted(each.name for each in path.parent.iterdir()) if path.parent.is_dir() else []
        raise UserError(f"{path} does not exist. {suggest(path.name, nearby) if nearby else 'Check the path.'}")
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return read_dataset(_datasets().load_from_disk(str(path)), str(path), wanted, size)
    if not path.is_file():
        raise UserError(f"{path} is a folder or a pipe. Name a file, or a folder that datasets saved.")
    file = TableFile.in_zip(path, inside) if path.suffix.lower() == ".zip" else TableFile(path)
    if file.member and file.kind in (*UNREAD, *WORKBOOKS):
        raise UserError(f"{file}: {file.kind} files are not read inside a zip. Unzip it first.")
    if file.kind in UNREAD:
        raise UserError(f"{file}: {file.kind} files are not read. Use CSV, TSV, JSON Lines, Parquet or .xlsx.")
    if file.kind in WORKBOOKS:
        return read_workbook(path, inside, wanted, size)
    if file.kind in (".parquet", ".pq"):
        return read_parquet(file, wanted, size)
    return (read_json if file.kind in (".jsonl", ".ndjson", ".json") else read_delimited)(file, wanted, size)


def _split_at_hash(path: Path) -> tuple[Path, str | None]:
    """A workbook and the sheet that follows its name, or a zip and the file in it."""
    outer, _, inner = str(path).rpartition("#")
    return (Path(outer), inner) if not path.exists() and outer.lower().endswith((*WORKBOOKS, ".zip")) else (path, None)


def _datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError("Reading this data set needs the datasets library: pip install datasets") from None
    return datasets


def _hub_dataset(source: str) -> Any:
    name, *rest = re.split(r":(?![^\[]*\])", source.removeprefix("hf://"))  # Not at the colon of train[:10%].
    if len(rest) not in (1, 2):
        raise UserError(
            f"{source}: name a data set as hf://name:split or hf://name:config:split, or one of its files as "
            "hf://datasets/name/file.csv."
        )
    try:
        return _datasets().load_dataset(name, *rest[:-1], split=rest[-1])
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{source} cannot be loaded: {error}") from None


def _hub_file(found: re.Match[str]) -> str:
    """Its path in the Hub's cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    file, inside = _split_at_hash(Path(found["file"]))
    revision = found["revision"] and unquote(found["revision"]).replace("~parquet", "refs/convert/parquet")
    try:
        path = hf_hub_download(found["name"], file.as_posix(), repo_type="dataset", revision=revision)
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise UserError(f"{found[0]} cannot be loaded: {error}") from None
    return f"{path}#{inside}" if inside else str(path)
