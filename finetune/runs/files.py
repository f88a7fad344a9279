"""A run's files: their names and locks, writes that appear whole or not at all, and fingerprints."""

import errno
import hashlib
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from finetune.errors import UserError, user_path

_SECONDS_TO_START = 600
_STAGE = ".finetune-partial-"
# safetensors and tokenizers raise their own error types, which carry only the system's wording.
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


ENDED_EARLY = "ended-early.txt"
"""In a trial that its sweep pruned, or that failed."""

FINAL = "full-0"
"""A blend's or a stack's model that was fitted on every fold. It combines each member's own prediction of new text."""

RECORDS = "finetune-records"
"""In a transformers or ONNX export: the folder with what a run has at its top, by which the commands can open it."""

PREDICTIONS, SUMMARY, CHECKPOINTS = "predictions.safetensors", "summary.json", "checkpoints"


@contextmanager
def atomic_file(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, with the same file name, that replaces `path` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    with _stage(path) as stage:
        yield stage / path.name
        _settle(stage)
        with writing(path):
            (stage / path.name).replace(path)


@contextmanager
def atomic_folder(path: str | Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block succeeds.

    A folder already at `path` is moved away first, so for an instant there is neither. Where one of the two must
    survive a kill, give each version its own name.
    """
    path = Path(path)
    with _stage(path) as stage:
        (stage / "new").mkdir()
        yield stage / "new"
        _settle(stage)
        with writing(path):
            if path.exists():
                path.rename(stage / "old")
            (stage / "new").rename(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to create something at `path` into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Fix that, or choose another place.") from error


@contextmanager
def _stage(path: Path) -> Iterator[Path]:
    """A private folder beside `path`. Its lock tells a living writer from a killed one."""
    holder = None
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_leftovers(path.parent)
            holder = Path(tempfile.mkdtemp(prefix=_STAGE, dir=path.parent))
        with FileLock(holder / "lock"):
            (holder / "stage").mkdir()
            yield holder / "stage"
            _sync(path.parent)
    except Exception as error:
        if not isinstance(error, UserError) and (cause := next((each for each in _NO_ROOM if each in str(error)), "")):
            raise UserError(
                f"The disk is full: {path} could not be written ({cause}). Nothing that was saved before is lost. "
                "Free some space and run the same command again."
            ) from error
        raise
    finally:
        if holder:
            shutil.rmtree(holder, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """Remove what killed writers left in `folder`."""
    for holder in list(folder.glob(f"{_STAGE}*")):
        with suppress(OSError):  # filelock's Timeout is an OSError.
            # A writer makes `stage` only once it holds its lock. Without one, it may be just starting.
            if (holder / "stage").exists() or time.time() - holder.stat().st_mtime > _SECONDS_TO_START:
                with FileLock(holder / "lock", blocking=False):
                    shutil.rmtree(holder, ignore_errors=True)


def _settle(stage: Path) -> None:
    """Put what was staged on the disk, with the umask's permissions: safetensors makes files that only we can read."""
    mode = stage.stat().st_mode & 0o666
    for entry in stage.rglob("*"):
        if entry.is_file():
            with suppress(OSError):  # Some file systems have no permissions.
                entry.chmod(mode)
        _sync(entry)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: str | Path, text: str) -> None:
    with atomic_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: str | Path, value: Any) -> None:
    """Write strict JSON: numpy values become plain ones, and NaN and infinity become null."""
    write_text(path, json.dumps(_plain(value), indent=2, ensure_ascii=False) + "\n")


def read_json(path: str | Path) -> Any:
    with reading(path):
        return json.loads(Path(path).read_bytes())


def write_yaml(path: str | Path, value: Any) -> None:
    write_text(path, yaml.safe_dump(value, sort_keys=False, allow_unicode=True))


def read_yaml(path: str | Path) -> Any:
    with reading(path):
        return yaml.safe_load(Path(path).read_bytes())


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn a missing or damaged file of a run into a message."""
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise UserError(f"Cannot read {path}: {cause}. Restore the file, or make the run again.") from error


def with_keys(content: Any, keys: Iterable[str], path: Path) -> dict[str, Any]:
    """`content`, which was read from `path`, unless it has lost one of `keys`."""
    with reading(path):
        for key in keys:
            if not isinstance(content, dict) or key not in content:
                raise ValueError(f'it has no "{key}"')
    return content


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def digest(value: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def pinned_backbone(name: str) -> str:
    """A Hub name as it is, or a folder by its absolute path, since prediction may run elsewhere."""
    return str(folder.absolute()) if (folder := user_path(name)).is_dir() else name


def backbone_fingerprint(name: str) -> str:
    """What stands for a backbone in an identity: a Hub name itself, or the contents of a folder's files."""
    folder = user_path(name)
    if not folder.is_dir():
        return name
    files = sorted(each for each in folder.iterdir() if each.is_file() and not each.name.startswith("."))
    return digest({each.name: file_fingerprint(each) for each in files})


def fold_of(model: str) -> int:
    """The fold that a model is scored on, or -1 for one that was fitted on all rows."""
    return int(model.removeprefix("fold-")) if model.startswith("fold-") else -1


class Busy(UserError):
    """Another process holds a lock."""

    def __init__(self, message: str, file: Path | None = None) -> None:
        super().__init__(message)
        self.file = file

    def wait(self) -> None:
        with FileLock(str(self.file)):
            pass


@contextmanager
def lock(folder: Path, name: str, *, wait: bool) -> Iterator[None]:
    held = FileLock(folder / ".locks" / name, blocking=wait)
    with writing(folder):
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        try:
            held.acquire()
        except Timeout:
            raise Busy(
                f"Another process is working on {name} of {shown(folder)}. Wait for it, or choose other folds with "
                "cv.only.",
                Path(held.lock_file),
            ) from None
    try:
        yield
    finally:
        held.release()


def is_run(path: Path) -> bool:
    # Path.is_file raises in a folder that may not be read, such as lost+found.
    return any(os.path.isfile(path / name) for name in ("run.json", "oof.csv"))  # noqa: PTH113


def shown(path: Path) -> str:
    """A path as the user would type it here."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def why_not_a_run(path: Path, typed: str) -> str:
    if path.is_file():
        return f"{typed} is a file. A run is a folder that holds run.json or oof.csv."
    if not path.is_dir():
        beside = [shown(each) for each in path.parent.glob("*") if is_run(each)]
        nearest = get_close_matches(shown(path), beside, n=1)
        return f"There is no run at {typed}. " + (f'Did you mean "{nearest[0]}"?' if nearest else "Check the path.")
    if (path / "export.json").is_file():
        return f"{typed} is an export with no folder {RECORDS}, so finetune cannot open it. Export the run again."
    if inside := sorted(shown(each) for each in path.iterdir() if is_run(each)):
        return (
            f'{typed} is not a run, but it holds some. Name one, such as "{inside[0]}", or, for a blend, a stack or a '
            f'report, all with "{typed.rstrip("/")}/*".'
        )
    if whole := next((each for each in path.parents[:2] if is_run(each)), None):
        return f'{typed} is only a part of a run. Name the whole: "{shown(whole)}".'
    return f"{typed} is not a run: it holds neither run.json nor oof.csv."
