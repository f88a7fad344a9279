"""`-m`: which arguments a sweep varies, and running it through Hydra's launchers and our Optuna sweeper."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from finetune.commands import Command
from finetune.compose.arguments import SWEEP_FUNCTION, compose, group_options, is_group
from finetune.compose.groups import SweepLoader, hydra_errors, primary_config, search_path, sweep_context
from finetune.compose.values import is_path, is_text, locate, split_argument, split_items
from finetune.config.parse import alternatives
from finetune.console import say
from finetune.errors import UserError, suggest
from finetune.launcher import process_count
from finetune.sweep.space import Choices, Numbers, Point, Trial, check_points, corners, grid, state_disk_space

if TYPE_CHECKING:
    from finetune.sweep.ledger import Record
    from finetune.sweep.trials import Sweep

_PLUGINS = {"joblib": "hydra-joblib-launcher", "submitit": "hydra-submitit-launcher"}


@dataclass
class TrialCall:
    """What a launcher calls for each job, in this process or in another."""

    sweep: "Sweep"
    trials: list[Trial]

    def __call__(self, config: DictConfig) -> "Record":
        return self.sweep.run(dict(argument.split("=", 1) for argument in json.loads(config.point)))


def launch(launcher: Launcher, points: Sequence[Point], first: int = 0) -> "list[Record]":
    """The record of each point's trial."""
    lost = "The launcher lost a job. The same command carries on. The launcher said:"
    try:
        jobs = launcher.launch([[f"{key}={value}" for key, value in point.items()] for point in points], first)
    except Exception as error:
        # A trial's own error is in its record. This is a job that was killed, or that never started.
        raise UserError(f"{lost} {error}") from error
    for job in jobs:
        if job.status != JobStatus.COMPLETED:
            failure = job._return_value  # The public property would print the overrides first.
            # submitit raises its own error inside a job whose time is up.
            raise UserError(f"{lost} {failure}") if type(failure).__module__.startswith("submitit") else failure
    return [job.return_value for job in jobs]


def _run_grid(launcher: Launcher, sweep: "Sweep", points: Sequence[Point], batch_size: int) -> "list[Record]":
    """Trials that another command is training are left to the end, and then waited for. So copies share the work."""
    records: dict[int, Record] = {}
    left = list(range(len(points)))
    for waits in (False, True):
        sweep.waits = waits
        for batch in (left[at : at + batch_size] for at in range(0, len(left), batch_size)):
            records |= zip(batch, launch(launcher, [points[each] for each in batch], batch[0]), strict=True)
        left = [number for number, record in records.items() if record.status == "busy"]
    return list(records.values())


def multirun(command: Command, arguments: Sequence[str], config_dirs: Sequence[str]) -> None:
    config_dirs = [str(Path(folder).absolute()) for folder in config_dirs]
    for_hydra = [each for each in arguments if each.lstrip("+~").startswith(("hydra.", "hydra/"))]
    arguments = [each for each in arguments if each not in for_hydra]
    composer = partial(compose, command, config_dirs=config_dirs, sweeping=True)
    loader = SweepLoader(search_path(config_dirs))
    config = _hydra_config(loader, command, for_hydra, arguments, config_dirs)
    hydra = config.hydra
    stated = OmegaConf.to_container(hydra.sweeper).get("params") or {}  # type: ignore[union-attr]
    arguments = [*(f"{key}={values}" for key, values in stated.items()), *arguments]
    fixed, space = split_swept(command, arguments, config_dirs)
    searching = hydra.runtime.choices["hydra/sweeper"] == "optuna"
    trials = check_points(composer, fixed, corners(space) if searching else grid(space))

    # Everything above is quick, so that a mistyped setting is reported at once.
    from finetune.runs.files import shown
    from finetune.runtime.processes import on_main
    from finetune.sweep.summary import summarise
    from finetune.sweep.trials import open_sweep

    words = ["finetune", command.name, *(word for each in config_dirs for word in ("--config-dir", shown(Path(each))))]
    sweep = open_sweep(words, command.function, composer, fixed, space, trials, searching=searching)
    sweep.in_turn = hydra.runtime.choices["hydra/launcher"] == "basic"
    # Launchers keep their logs here. Hydra cannot hold a path with `${` in it.
    hydra.sweep.dir = next(str(each) for each in (sweep.folder, *sweep.folder.parents) if "${" not in str(each))
    context = sweep_context(loader, config)
    plugins = Plugins.instance()
    with hydra_errors():
        instantiate = plugins.instantiate_sweeper if searching else plugins.instantiate_launcher
        runner: Any = instantiate(hydra_context=context, task_function=TrialCall(sweep, trials), config=config)
    count = hydra.sweeper.n_trials if searching else len(trials)
    say(f"{count} trial{'s' * (count > 1)}, in {shown(sweep.folder)}.")
    on_main(lambda: state_disk_space(trials, count, sweep.folder))
    context.callbacks.on_multirun_start(config=config, config_name=primary_config(command))
    if searching:
        records = runner.sweep(arguments)
    else:
        points = on_main(lambda: [trial.point for trial in trials])  # shuffle() gives each process its own order.
        on_main(lambda: sweep.expect(trials))
        records = _run_grid(runner, sweep, points, hydra.sweeper.max_batch_size or count)
    context.callbacks.on_multirun_end(config=config, config_name=primary_config(command))
    on_main(lambda: summarise(sweep, records))


def _hydra_config(
    loader: SweepLoader,
    command: Command,
    for_hydra: Sequence[str],
    arguments: Sequence[str],
    config_dirs: Sequence[str],
) -> DictConfig:
    """Hydra's own settings, from the command line and from the recipe."""
    groups = []
    for key, raw in map(split_argument, [*arguments, *for_hydra]):
        if key.startswith(("hydra.sweep.", "hydra.run.")):
            raise UserError(f"{key} does nothing: `out` is the trials' parent folder. Set that.")
        if raw and is_group(command, key, config_dirs) and len(split_items(raw)) == 1:
            folder = command.groups.get(key, key)
            options = loader.get_group_options(folder)
            if key.startswith("hydra/"):
                if raw not in options:
                    package = _PLUGINS.get(raw.partition("_")[0])
                    hint = f"Install it with: pip install {package}" if package else suggest(raw, options)
                    raise UserError(f"There is no {key}={raw}. {hint}")
            elif raw in options:
                groups.append(f"{folder}='{raw}'" if key in command.groups else f"+{folder}='{raw}'")
    setup_globals()
    values = [each for each in for_hydra if each.startswith("hydra.")]
    with hydra_errors():
        groups += [each for each in for_hydra if each not in values]
        config = loader.load_configuration(primary_config(command), groups, RunMode.RUN)
        for key, _ in map(split_argument, values):
            _check_key(config, key)
        if values:
            config = loader.load_configuration(primary_config(command), [*groups, *values], RunMode.RUN)
    choices = config.hydra.runtime.choices
    if choices["hydra/sweeper"] not in ("basic", "optuna"):
        raise UserError(f"hydra/sweeper={choices['hydra/sweeper']} is not supported. Use basic or optuna.")
    if choices["hydra/launcher"] != "basic" and process_count() > 1:
        raise UserError(
            f"hydra/launcher={choices['hydra/launcher']} starts its own processes. Run it without accelerate."
        )
    config.hydra.mode = RunMode.MULTIRUN
    return OmegaConf.masked_copy(config, "hydra")


def _check_key(config: DictConfig, key: str) -> None:
    section, _, name = key.rpartition(".")
    known = OmegaConf.select(config, section)
    if isinstance(known, DictConfig) and name not in known.keys():  # noqa: SIM118 (`in` skips an unset value)
        group = {"hydra.sweeper": "hydra/sweeper", "hydra.launcher": "hydra/launcher"}.get(section)
        under = f" with {group}={config.hydra.runtime.choices[group]}" if group else ""
        raise UserError(f'There is no setting "{key}"{under}. {suggest(name, map(str, known.keys()))}')


def split_swept(
    command: Command, arguments: Sequence[str], config_dirs: Sequence[str]
) -> tuple[list[str], dict[str, Choices | Numbers]]:
    """The arguments that every trial shares, and the swept keys' values. A key's last argument counts."""
    fixed: list[str] = []
    space: dict[str, Choices | Numbers] = {}
    for argument in arguments:
        key, raw = split_argument(argument)
        space.pop(key, None)
        # `out` is the trials' parent folder, so its commas are its own.
        if raw is None or key == "out" or (values := _read_sweep(command, key, raw, config_dirs)) is None:
            fixed.append(argument)
        else:
            space[key] = values
    return fixed, space


def _read_sweep(command: Command, key: str, raw: str, config_dirs: Sequence[str]) -> Choices | Numbers | None:
    group = is_group(command, key, config_dirs)
    kind: Any = str if group else locate(command.settings, key)[1]
    if is_text(kind) and not group and is_path(raw):
        return None
    items = split_items(raw)
    if len(items) == 1 and raw.startswith("choice(") and raw.endswith(")"):
        items = split_items(raw.removeprefix("choice(")[:-1])
    elif len(items) == 1 and SWEEP_FUNCTION.fullmatch(raw) and (group or not is_text(kind)):
        options = group_options(command.groups.get(key, key), config_dirs) if group else []
        return _read_function(key, raw, options, whole=int in alternatives(kind))
    elif len(items) == 1:
        return None
    return _choices(key, raw, items)


def _read_function(key: str, raw: str, options: list[str], whole: bool) -> Choices | Numbers:
    try:
        with hydra_errors():
            override = OverridesParser.create().parse_override(f"value={raw}")
    except UserError as error:
        raise UserError(f"{key}={raw} cannot be read: {str(error).splitlines()[0]}") from None
    value: Any = override.value()
    if isinstance(value, Glob):
        return _choices(key, raw, value.filter(options))
    if isinstance(value, IntervalSweep):
        low, high, log = float(value.start or 0), float(value.end or 0), "log" in value.tags
        whole = whole or isinstance(value.start, int)
        if whole:
            low, high = math.ceil(low), math.floor(high)
        if not low < high or (log and low <= 0):
            raise UserError(f"{key}={raw} must run from a lower number to a higher one, and above 0 with the log tag.")
        return Numbers(low, high, log=log, whole=whole)
    if isinstance(value, RangeSweep) and not value.shuffle:
        start, stop, step = value.start or 0, value.stop or 0, value.step
        count = math.ceil(round((stop - start) / step, 9)) if step else 0
        if count < 1:
            return _choices(key, raw, [])
        low, high = sorted([start, start + (count - 1) * step])
        if "log" in value.tags and (low <= 0 or abs(step) != 1 or not isinstance(low, int)):
            raise UserError(f"{key}={raw}: a range with the log tag must start at 1 or more and step by 1.")
        return Numbers(low, high, abs(step), "log" in value.tags, whole=isinstance(high - low, int))
    items = override.sweep_string_iterator() if override.is_sweep_override() else [override.get_value_element_as_str()]
    return _choices(key, raw, list(items))


def _choices(key: str, raw: str, items: Sequence[str]) -> Choices:
    if not items or "" in items:
        raise UserError(f"{key}={raw} has a value missing. List the values to try, as in {key}=a,b.")
    return Choices(tuple(dict.fromkeys(items)))
