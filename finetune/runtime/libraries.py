"""Living with the libraries that a notebook already has: a bundle's wheel is installed without pip's checks."""

import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from finetune.errors import UserError

# The floors in pyproject.toml, for the libraries that prediction runs on.
OLDEST = {"torch": "2.10", "transformers": "5.0", "pandas": "2.2", "numpy": "2.0", "pyarrow": "18.0", "peft": "0.19"}


def require_libraries(names: Iterable[str] = ("torch", "transformers", "pandas", "numpy", "pyarrow")) -> None:
    """Refuse, in one message, all of `names` that are too old. It imports none of them."""
    old = {name: found for name in names if (found := _installed(name)) and _release(found) < _release(OLDEST[name])}
    if old:
        needs = "; ".join(f"{name} {OLDEST[name]} or later, not {found}" for name, found in old.items())
        wanted = " ".join(f'"{name}>={OLDEST[name]}"' for name in old)
        raise UserError(
            f"finetune needs {needs}. Run `pip install {wanted}`, then restart Python. "
            "In a notebook with no network, choose its latest environment."
        )


def prepare_peft() -> None:
    """peft 0.19 and 0.20 raise beside an old torchao, such as Colab's, even for a model that makes no use of it."""
    require_libraries(["peft"])
    from peft.import_utils import is_torchao_available

    try:
        is_torchao_available()
    except ImportError:
        # peft keeps its first answer, so torchao is hidden for one question only.
        imported = sys.modules.get("torchao")
        sys.modules["torchao"] = None  # type: ignore[assignment]
        try:
            is_torchao_available()
        finally:
            del sys.modules["torchao"]
            if imported:
                sys.modules["torchao"] = imported


@cache
def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    """Major and minor only, so that a vendor's build such as 2.10.0a0+nv counts as 2.10."""
    return [int(each) for each in re.findall(r"\d+", version)[:2]]
