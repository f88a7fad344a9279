"""What the two commands share."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from finetune.console import printable
from finetune.errors import UserError, suggest


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(f"scripts/{name}", description=description, formatter_class=formatter)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="settings, as for `finetune train`")
    add("--contenders", type=names, metavar="A,B", help="families or variants, such as ours, plain, stock, tuned")
    add("--repeats", type=positive, default=3, help="timed repeats, of which the median counts (default: 3)")
    add("--limit", type=positive, metavar="SECONDS", help="a peer's time for its start-up, and for each case")
    add("--profile", action="store_true", help="print our costliest kernels, and how busy the device is")
    add("--out", type=Path, default=Path("runs", name), help=f"the folder for results (default: runs/{name})")
    add("--no-setup", action="store_true", help="use $PYTHON or python3 as it is, and not the project's .venv")
    return parser


def names(text: str) -> list[str]:
    return text.split(",")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def check_names(option: str, given: list[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise UserError(f'{option} has no "{name}". {suggest(name, known)}')


def has_gpu() -> bool:
    """Call it before any worker starts. It leaves one card visible, or the Trainer would spread over them all."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import torch

    return torch.cuda.is_available()


def run_command(command: Callable[[argparse.Namespace, Path], bool], parser: argparse.ArgumentParser) -> int:
    """The exit status of `command`, which gets the options and a scratch folder, and says whether all went well."""
    options = parser.parse_intermixed_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended too.
    try:
        with tempfile.TemporaryDirectory(prefix="finetune-bench-", ignore_cleanup_errors=True) as scratch:
            return 0 if command(options, Path(scratch)) else 1
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
