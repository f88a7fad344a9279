"""The command line: `finetune COMMAND key=value ...`."""

import argparse
import atexit
import errno
import gc
import io
import json
import os
import shutil
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from finetune import __version__
from finetune.commands import COMMANDS, Command, find_command
from finetune.console import printable, say
from finetune.errors import UserError
from finetune.launcher import is_main_process, rank
from finetune.runtime.detached import run_detached, under_hasty_launcher
from finetune.runtime.libraries import require_libraries

# Even asking whether a path exists raises these.
_BAD_PATH = (errno.EACCES, errno.ENAMETOOLONG)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:  # The process is ours. Python's last collection would spend a second on torch's objects.
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot spell must not stop the work.
            sys.stdout.reconfigure(errors="backslashreplace")
        if _resumes(words) and under_hasty_launcher():
            return run_detached(lambda: main(words))
    try:
        _run(words)
    except UserError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        if is_main_process():
            more = " The same command carries on from what was saved." * _resumes(words)
            print(f"\nInterrupted.{more}", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `finetune train --help | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.errno not in _BAD_PATH or error.filename is None:
            raise
        return _fail(f"{error.filename}: {error.strerror}. Fix that, or choose another path.")
    return 0


def _resumes(words: list[str]) -> bool:
    return words[:1] in (["train"], ["refit"]) or "-m" in words or "--multirun" in words


def _fail(message: str) -> int:
    # Under a launcher, the rank that fails first ends the others, so each must speak for itself.
    where = "" if is_main_process() else f" in process {rank()}"
    print(printable(f"Error{where}: {message}"), file=sys.stderr)
    return 1


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if not arguments or arguments[0] in ("-h", "--help"):
        return say(_overview())
    if arguments[0] == "--version":
        return say(f"finetune {__version__}")
    command = find_command(arguments[0])
    options = _parser(command).parse_intermixed_args(arguments[1:])
    if options.help:
        return say(_command_help(command, options.config_dir))
    if options.settings and "=" not in (first := options.settings[0]) and not first.startswith("~"):
        raise UserError(f'"{first}" is not key=value. For example: finetune {command.name} {command.examples[0]}')
    require_libraries()
    if options.multirun:
        from finetune.compose.multirun import multirun

        return multirun(command, options.settings, options.config_dir)

    from finetune.compose.arguments import compose

    config = compose(command, options.settings, config_dirs=options.config_dir)
    if options.show_config:
        import yaml

        from finetune.config.parse import to_dict

        return say(yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True).rstrip())
    command.function(config)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise UserError(f"{message}. Settings are written key=value, with no dashes: see `{self.prog} --help`.")


def _parser(command: Command) -> argparse.ArgumentParser:
    parser = _Parser(f"finetune {command.name}", description=f"{command.summary}.", add_help=False, allow_abbrev=False)
    parser.set_defaults(multirun=False, config_dir=[])
    parser.add_argument("settings", nargs="*", metavar="key=value", help="a setting, or a config group's choice")
    parser.add_argument("-h", "--help", action="store_true", help="show this page")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--show-config", action="store_true", help="print the resolved settings, and do nothing else")
    if command.sweeps:
        either.add_argument("-m", "--multirun", action="store_true", help="try every combination of key=a,b values")
    parser.add_argument("--config-dir", action="append", metavar="DIR", help="a folder of your own config groups")
    return parser


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: finetune COMMAND [key=value ...]\n\n"
        "Turn a table of texts and scores into cross-validated predictions.\n\n"
        f"commands:\n{commands}\n\n"
        f"Start with:\n  finetune train {COMMANDS['train'].examples[0]}\n\n"
        "`finetune COMMAND --help` lists a command's settings."
    )


def _command_help(command: Command, config_dirs: Sequence[str]) -> str:
    from finetune.compose.arguments import group_options
    from finetune.config.parse import describe_settings

    def wrapped(start: str, text: str) -> str:
        width = max(60, shutil.get_terminal_size((120, 0)).columns)
        indents: dict[str, Any] = {"initial_indent": start, "subsequent_indent": " " * len(start)}
        return textwrap.fill(text, width, break_on_hyphens=False, **indents)

    lines = [_parser(command).format_help(), "examples:"]
    lines += [f"  finetune {command.name} {example}" for example in command.examples]
    if command.groups:
        lines += ["", "config groups:"]
        for key, folder in command.groups.items():
            lines.append(wrapped(f"  {key + '=':<11}", ", ".join(group_options(folder, config_dirs)) or "-"))
    lines += ["", "settings, with their defaults" + (" (a config group may change them):" if command.groups else ":")]
    for key, default, accepts in describe_settings(command.settings):
        shown = default if isinstance(default, str) else json.dumps(default, separators=(",", ":")).replace('"', "")
        lines.append(f"  {key + '=' + shown:<38}  {accepts}")
    return "\n".join(lines)
