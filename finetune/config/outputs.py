"""Settings for the commands that read a finished run: `predict`, `evaluate`, `explain` and `report`."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from finetune.config.data import MetricName, Quoting
from finetune.config.parse import AS_TYPED, limits
from finetune.config.rules import Conflicts, Idle, idle_file_settings, missing
from finetune.config.training import Fast
from finetune.errors import user_path

Unit = Literal["sentence", "word", "paragraph"]

_PAGES = (".html", ".htm")


@dataclass
class NewRows:
    """A run, and the rows that it is to score."""

    run: str | None = None
    # A table, a list of them, a folder or a glob.
    input: Any = None
    output: str | None = None
    # The input's id column, if it is not the run's. An input that has none is numbered from 0.
    id: str | None = field(default=None, metadata=AS_TYPED)
    # The input's text columns, where they are named otherwise than in training.
    text: list[str] | None = field(default=None, metadata=AS_TYPED)
    # Which of the run's models predict, such as [fold-0].
    models: list[str] | None = None
    # These describe `input`, so they are not taken over from the training file.
    encoding: str = "utf-8"
    columns: list[str] | None = field(default=None, metadata=AS_TYPED)
    quoting: Quoting = "auto"
    # The second table, if it is not the one that the run was trained with.
    join: Any = None
    fast: Fast = "auto"
    # Lets the run import a pooling class from outside finetune.
    trust_code: bool = False

    @property
    def is_page(self) -> bool:
        return (self.output or "").lower().endswith(_PAGES)

    def predicting(self, **more: Any) -> "PredictConfig":
        return PredictConfig(**{each.name: getattr(self, each.name) for each in fields(NewRows)}, **more)


@dataclass
class PredictConfig(NewRows):
    """`output` is a .csv, .jsonl or .parquet file, or a folder that gets one file for each input file."""

    # A sample submission, whose columns and row order the output follows.
    sample: Any = None
    # Input columns to copy to the output.
    keep: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # Unrounded numbers from a run of grades, and grades from a regression run with metric=qwk.
    raw: bool = False
    grades: bool = False
    # The share of labels that each prediction's interval, or set of classes, is to hold.
    interval: float | None = None
    novelty: bool = False

    @property
    def into_folder(self) -> bool:
        output = self.output or ""
        return output.endswith("/") or not Path(output).suffix or user_path(output).is_dir()

    def conflicts(self) -> Conflicts:
        yield from missing(self, "predict", run="runs/base", input="new.csv", output="scores.csv")
        yield from level_conflicts(self.interval)
        yield (
            self.sample is not None and self.into_folder,
            f"sample lays out one file, but output={self.output} is a folder. Name a file, such as submission.csv.",
        )

    def idle(self) -> Idle:
        yield from idle_file_settings("", [self.input], [self.sample, self.join])
        for key in ("keep", "interval", "novelty"):
            yield key, self.sample is not None, "with sample, which decides the output's columns. Remove one of them."


@dataclass
class ExplainConfig(NewRows):
    """`output` is a page, or a .csv, .jsonl or .parquet file."""

    keep: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # What is removed, one at a time.
    unit: Unit = "sentence"
    # The text columns whose sentences are explained. By default, all.
    only: list[str] | None = field(default=None, metadata=AS_TYPED)

    def conflicts(self) -> Conflicts:
        yield from missing(self, "explain", run="runs/base", input="new.csv", output="reasons.html")
        yield (
            self.output is not None and not self.output.lower().endswith((*_PAGES, ".csv", ".jsonl", ".parquet")),
            f'output is "{self.output}". End its name with .html for a page, or with .csv, .jsonl or .parquet.',
        )

    def idle(self) -> Idle:
        yield from idle_file_settings("", [self.input], [self.join])


@dataclass
class Checks:
    """What `evaluate` and `report` show beside the score."""

    # By default, the run's own.
    metric: MetricName | None = None
    # Columns whose values are slices, each scored by itself.
    by: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # Columns that each hold one person's labels.
    raters: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # A table that has those columns, and the rows' ids.
    data: Any = None
    # These describe it and, in `evaluate`, the input too.
    id: str | None = field(default=None, metadata=AS_TYPED)
    encoding: str = "utf-8"
    quoting: Quoting = "auto"
    # The column whose groups are resampled whole. By default, the run's cv.group.
    group: str | None = field(default=None, metadata=AS_TYPED)
    # The level of the intervals whose coverage is measured. By default 0.9, where the run has enough rows for it.
    interval: float | None = None
    # How many of the worst-predicted texts to show. With 0, the page holds none of the texts.
    worst: int = field(default=20, metadata=limits(0, 1000))

    def conflicts(self) -> Conflicts:
        yield from level_conflicts(self.interval)
        yield len(self.raters) == 1, "raters needs two columns or more, so that people can be compared with each other."
        yield len(set(self.raters)) < len(self.raters), "raters names a column twice. List each once."

    def idle(self) -> Idle:
        yield (
            "data",
            not (self.by or self.raters),
            "without by or raters, which name its columns. Add one, or remove it.",
        )


@dataclass
class EvaluateConfig(Checks, NewRows):
    """`output` is a page or a .json file. With none, the figures are only printed."""

    # The input's label columns, where they are named otherwise than in training.
    targets: list[str] | None = field(default=None, metadata=AS_TYPED)

    def conflicts(self) -> Conflicts:
        yield from missing(self, "evaluate", run="runs/base", input="holdout.csv")
        yield from super().conflicts()
        yield (
            self.output is not None and not self.output.lower().endswith((*_PAGES, ".json")),
            f'output is "{self.output}". End its name with .html for a page, or with .json for the figures. '
            "For each row's prediction, use `finetune predict`.",
        )

    def idle(self) -> Idle:
        yield from super().idle()
        yield from idle_file_settings("", [self.input], [self.join, self.data])
        yield "worst", not self.is_page, "without a page. Add output=evaluation.html, or remove it."


@dataclass
class _Compared:
    # Run folders or globs.
    runs: list[str] = field(default_factory=list)
    output: str = "report.html"


@dataclass
class ReportConfig(Checks, _Compared):
    def conflicts(self) -> Conflicts:
        yield not self.runs, "Name the runs to report on, as in 'runs=[runs/base,runs/blend]' or 'runs=runs/*'."
        yield (
            not self.output.lower().endswith(_PAGES),
            f'output is "{self.output}", but the report is a web page. End its name with .html.',
        )
        yield from super().conflicts()

    def idle(self) -> Idle:
        yield from super().idle()
        yield from idle_file_settings("", [], [self.data])
        yield "id", self.data is None, "without data, whose id column it names. Remove it."


def level_conflicts(level: float | None) -> Conflicts:
    yield (
        level is not None and not 0 < level < 1,
        f"interval is {level or 0:g}, but it must lie between 0 and 1. For 90%, write interval=0.9.",
    )
