"""A `_target_` of the form `path/to/file.py:Class`. This needs no torch."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from finetune.errors import UserError
from finetune.paths import user_path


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
