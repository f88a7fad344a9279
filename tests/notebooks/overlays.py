"""Folders of notebooks' older libraries and a server's newer ones, to go before this environment's on a PYTHONPATH.

Run as a module, it fetches them all. A test fetches whatever is still missing.
"""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

HERE = Path(__file__).parent
STORE = HERE.parents[1] / ".pytest_cache/notebooks"
NOTEBOOKS = ["kaggle", "colab"]
# numpy 2.0 and pandas 2.2.2 have no wheels for later ones.
AVAILABLE = sys.version_info < (3, 13)


def pins(name):
    lines = (HERE / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def overlay(name):
    key = hashlib.sha256(repr([sys.implementation.cache_tag, pins(name)]).encode()).hexdigest()[:12]
    folder = STORE / f"{name}-{key}"
    STORE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with TemporaryDirectory(dir=STORE) as scratch:
                options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={scratch}/site"]
                subprocess.run([sys.executable, "-m", "pip", "install", *options, *pins(name)], check=True)
                Path(scratch, "site").rename(folder)
    return folder


if __name__ == "__main__" and AVAILABLE:
    with ThreadPoolExecutor() as threads:
        list(threads.map(overlay, ["both", *NOTEBOOKS, "serving"]))
