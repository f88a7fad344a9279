"""The values that a sweep gives each swept key, its trials, and what can be checked before the first one starts."""

import itertools
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.deciding import deciding_settings
from finetune.config.rules import IdleSetting
from finetune.config.training import TrainConfig
from finetune.console import say, size
from finetune.errors import UserError
from finetune.runs.files import digest

MOST_TRIALS = 10_000

Point = dict[str, str]
"""One trial's swept keys, with their values as they would be typed."""

Compose = Callable[[Sequence[str]], Any]


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]


@dataclass(frozen=True)
class Numbers:
    """From `low` to `high`, both included. Without a step, any number between them."""

    low: float
    high: float
    step: float | None = None
    log: bool = False
    whole: bool = False

    def typed(self, number: float) -> str:
        """A sampled number, with no more digits than it takes to tell it from its neighbours."""
        if self.whole:
            return str(round(number))
        if self.step or number in (self.low, self.high):
            return f"{number:.12g}"
        digits = 3 + math.ceil(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low)))
        rounded = float(f"{number:.{max(digits, 4)}g}")
        return f"{min(max(rounded, self.low), self.high):.12g}"


Space = Mapping[str, Choices | Numbers]


def grid(space: Space) -> list[Point]:
    """Every combination, with the last key changing fastest."""
    sizes = {key: _size(key, each) for key, each in space.items()}
    if (count := math.prod(sizes.values())) > MOST_TRIALS:
        raise UserError(
            f"This grid has {count:,} trials, and the limit is {MOST_TRIALS:,}. Give fewer values, or search them "
            "with hydra/sweeper=optuna."
        )
    columns = [
        each.values
        if isinstance(each, Choices)
        else [each.typed(each.low + index * (each.step or 0)) for index in range(sizes[key])]
        for key, each in space.items()
    ]
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*columns)]


def corners(space: Space) -> list[Point]:
    """A few points in which every choice and both ends of every range meet every value of each other key."""
    ends = {
        key: each.values if isinstance(each, Choices) else (each.typed(each.low), each.typed(each.high))
        for key, each in space.items()
    }
    first = {key: values[0] for key, values in ends.items()}
    points = [
        first | dict(zip(keys, values, strict=True))
        for keys in itertools.combinations(ends, min(2, len(ends)))
        for values in itertools.product(*(ends[key] for key in keys))
    ]
    return list({tuple(point.values()): point for point in points}.values())


def _size(key: str, values: Choices | Numbers) -> int:
    if isinstance(values, Choices):
        return len(values.values)
    if values.step is None:
        raise UserError(f"{key} is an interval, which a grid cannot list. Add hydra/sweeper=optuna, or use range().")
    return round((values.high - values.low) / values.step) + 1


@dataclass
class Trial:
    """`config` is None, and `error` says why, where the swept values cannot work together."""

    point: Point
    # Every argument that acts in this trial.
    arguments: list[str]
    config: Any = None
    error: UserError | None = None

    @property
    def name(self) -> str:
        """Readable, safe to type in a list, and different for settings that give different results."""
        words = "_".join(f"{key.rpartition('.')[2]}-{Path(value).name}" for key, value in self.point.items())
        readable = re.sub(r"[^\w.-]+", "-", words)[:60].strip("._-") or "trial"
        settings = self.arguments if self.config is None else deciding_settings(self.config)
        return f"{readable}-{digest([sorted(self.point.items()), settings])[:6]}"


def key_of(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def plan_trial(compose: Compose, fixed: Sequence[str], point: Point) -> tuple[Trial, dict[str, IdleSetting]]:
    """The trial at `point`, and the arguments that were left out because they would do nothing in it."""
    arguments = [*fixed, *(f"{key}={value}" for key, value in point.items())]
    idle: dict[str, IdleSetting] = {}
    while True:
        acting = {key: value for key, value in point.items() if key not in idle}
        try:
            return Trial(acting, arguments, compose(arguments)), idle
        except IdleSetting as error:
            if not error.key or f"~{error.key}" in arguments:
                return Trial(acting, arguments, error=error), idle
            idle[error.key] = error
            others = [each for each in arguments if key_of(each) != error.key]
            # A key that was not typed comes from the user's own recipe.
            arguments = others if others != arguments else [*arguments, f"~{error.key}"]
        except UserError as error:
            return Trial(acting, arguments, error=error), idle


def check_points(compose: Compose, fixed: Sequence[str], points: Sequence[Point]) -> list[Trial]:
    """The distinct trials. A value that works in none of them, or acts in none, is a mistake and stops the sweep."""
    planned = [plan_trial(compose, fixed, point) for point in points]
    sound = [(point, idle) for point, (trial, idle) in zip(points, planned, strict=True) if trial.error is None]
    working = {item for point, _ in sound for item in point.items()}
    for point, (trial, _) in zip(points, planned, strict=True):
        if trial.error is not None and (not sound or not working.issuperset(point.items())):
            raise trial.error
    _, idle_in_first = sound[0]
    for key, error in idle_in_first.items():
        if all(key in idle for _, idle in sound):
            raise error
    trials = list({trial.name: trial for trial, _ in planned}.values())
    if any(getattr(trial.config, "dry_run", False) for trial in trials):
        raise UserError("dry_run=true has no score to rank. Run it without -m, on the largest trial's settings.")
    for config in (trial.config for trial in trials if isinstance(trial.config, TrainConfig)):
        if config.sweep.keep_best and config.cv.folds == 0:
            raise UserError("sweep.keep_best needs a CV score to choose by, and cv.folds=0 gives none. Use folds.")
    return trials


def state_disk_space(trials: Sequence[Trial], count: int, folder: Path) -> None:
    """Say how much the weights of `count` trials like these will take, and whether that is free."""
    from finetune.training.estimate import disk_needed

    configs = [trial.config for trial in trials if isinstance(trial.config, TrainConfig)]
    sizes = []
    for config in configs:
        with suppress(UserError):  # A backbone that cannot be read fails its own trial.
            sizes.append(disk_needed(config))
    if not sizes:
        return
    sizes = sorted(sizes, reverse=True) if count == len(trials) else [max(sizes)] * count
    keep = configs[0].sweep.keep_best
    needed = sum(sizes[: keep + 1] if keep else sizes)
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    which = f"the best {keep} and the one in training" if keep else "all trials"
    say(f"Disk: up to {size(needed)} for the weights of {which}, plus one checkpoint. {size(free)} is free.")
    if needed > free:
        say("That may not fit. Free some space, or keep fewer trials' weights with sweep.keep_best.")
