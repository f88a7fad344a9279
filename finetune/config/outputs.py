"""Settings for the commands that read a finished run: `predict` and `report`."""

from dataclasses import dataclass, field
from typing import Any

from finetune.config.data import MetricName
from finetune.config.parse import limits
from finetune.config.rules import Conflicts, Idle, idle_file_settings, missing
from finetune.config.training import Fast


@dataclass
class PredictConfig:
    run: str | None = None
    input: Any = None
    # A .csv, .jsonl or .parquet file.
    output: str | None = None
    # A sample submission, whose columns and row order the output follows.
    sample: Any = None
    # The input's id column, if it is not the run's. An input that has none is numbered from 0.
    id: str | None = None
    # These describe `input`, so they are not taken over from the training file.
    encoding: str = "utf-8"
    columns: list[str] | None = None
    # The second table, if it is not the one that the run was trained with.
    join: Any = None
    fast: Fast = "auto"
    # Lets the run import a pooling class from outside finetune.
    trust_code: bool = False

    def conflicts(self) -> Conflicts:
        return missing(self, "predict", run="runs/base", input="new.csv", output="scores.csv")

    def idle(self) -> Idle:
        return idle_file_settings("", [self.input], [self.sample, self.join])


@dataclass
class ReportConfig:
    # Run folders or globs.
    runs: list[str] = field(default_factory=list)
    output: str = "report.html"
    # By default, the runs' own.
    metric: MetricName | None = None
    # The column whose groups are resampled and scored, or `fold`. By default, the runs' cv.group.
    group: str | None = None
    # How many of the worst-predicted texts to show. With 0, the page holds none of the texts.
    worst: int = field(default=20, metadata=limits(0, 1000))

    def conflicts(self) -> Conflicts:
        yield not self.runs, "Name the runs to report on, as in 'runs=[runs/base,runs/blend]' or 'runs=runs/*'."
        yield (
            not self.output.lower().endswith((".html", ".htm")),
            f'output is "{self.output}", but the report is a web page. End its name with .html.',
        )
