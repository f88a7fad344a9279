"""A wheel of the running version of finetune, made with no build tool and no network."""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from finetune import __version__
from finetune.commands import SHIPPED

_PACKAGE = Path(__file__).resolve().parents[1]
_INFO = f"finetune-{__version__}.dist-info"

WHEEL_NAME = f"finetune-{__version__}-py3-none-any.whl"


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
