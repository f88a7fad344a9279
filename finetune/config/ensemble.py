"""Settings for `finetune blend` and `finetune stack`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from finetune.config.data import MetricName, Quoting
from finetune.config.parse import OUTSIDE_IDENTITY, limits
from finetune.config.rules import Conflicts, Idle, idle_file_settings

_NAME_RUNS = "Name the runs to {}: 'runs=[runs/a,runs/b]', or a glob such as 'runs=runs/sweep/*'."


@dataclass
class BlendConfig:
    runs: list[str] = field(default_factory=list, metadata=OUTSIDE_IDENTITY)
    # `auto` takes the simplest method that the nested score supports. `equal` and `climb` are hill climbing.
    method: Literal["auto", "best", "mean", "equal", "climb", "rank"] = "auto"
    negative: bool = False
    per_target: bool = False
    # By default, the members' own.
    metric: MetricName | None = None
    out: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)

    def conflicts(self) -> Conflicts:
        yield not self.runs, _NAME_RUNS.format("blend")

    def idle(self) -> Idle:
        yield "negative", self.negative and self.method != "climb", f"with method={self.method}. Add method=climb."
        yield (
            "per_target",
            self.per_target and self.method in ("auto", "mean", "rank"),
            f"with method={self.method}. Use best, equal or climb.",
        )


@dataclass
class FeatureTables:
    """Tables, matched by id, for feature columns that the members' own rows lack."""

    train: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    test: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    # By default, the members' id column.
    id: str | None = None
    encoding: str = field(default="utf-8", metadata=OUTSIDE_IDENTITY)
    quoting: Quoting = field(default="auto", metadata=OUTSIDE_IDENTITY)
    columns: list[str] | None = field(default=None, metadata=OUTSIDE_IDENTITY)
    join: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    join_on: str | None = None


@dataclass
class Features:
    # Text columns whose words and characters are counted. By default, all that the members read.
    lengths: list[str] | None = None
    # Two text columns: their length ratio, and the share of the first's 1- to 3-grams that the second has.
    overlap: list[str] = field(default_factory=list)
    # Numeric columns.
    columns: list[str] = field(default_factory=list)

    @property
    def text_columns(self) -> list[str]:
        return list(dict.fromkeys([*(self.lengths or ()), *self.overlap]))


@dataclass
class Ridge:
    # Per row, on standardised inputs. One is chosen for each target inside each fold's training rows.
    penalty: list[float] = field(default_factory=lambda: [1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0], metadata=limits(above=0))


@dataclass
class LightGBM:
    # At most. The number is chosen for each target inside each fold's training rows.
    trees: int = field(default=500, metadata=limits(1))
    lr: float = field(default=0.05, metadata=limits(high=1, above=0))
    leaves: int = field(default=7, metadata=limits(2, 4096))
    leaf_rows: int = field(default=20, metadata=limits(1))


@dataclass
class StackConfig:
    runs: list[str] = field(default_factory=list, metadata=OUTSIDE_IDENTITY)
    method: Literal["ridge", "lightgbm"] = "ridge"
    features: Features = field(default_factory=Features)
    data: FeatureTables = field(default_factory=FeatureTables)
    ridge: Ridge = field(default_factory=Ridge)
    lightgbm: LightGBM = field(default_factory=LightGBM)
    # By default, the members' own.
    metric: MetricName | None = None
    out: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)

    def conflicts(self) -> Conflicts:
        overlap = self.features.overlap
        yield not self.runs, _NAME_RUNS.format("stack")
        yield (
            bool(overlap) and not len(overlap) == len(set(overlap)) == 2,
            "features.overlap takes two different text columns, such as [summary,source].",
        )
        yield not self.ridge.penalty, "ridge.penalty is empty. Give at least one value."

    def idle(self) -> Idle:
        data, features = self.data, self.features
        for section in ("ridge", "lightgbm"):
            yield section, section != self.method, f"with method={self.method}. Remove it, or set method={section}."
        yield "data", data.train is None, "without data.train, the table of feature columns. Name it."
        yield (
            "data.train",
            not (features.text_columns or features.columns),
            "without features.lengths, features.overlap or features.columns.",
        )
        yield from idle_file_settings("data.", [data.train, data.test], [data.join])
        yield "data.join_on", data.join is None, "without data.join, the second table. Name it."
