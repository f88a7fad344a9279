"""Settings for the commands that read a finished run: `predict` and `report`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.config.data import MetricName, Quoting
from finetune.config.parse import AS_TYPED, limits
from finetune.config.rules import Conflicts, Idle, idle_file_settings, missing
from finetune.config.training import Fast
from finetune.errors import user_path


@dataclass
class PredictConfig:
    run: str | None = None
    # A table, a list of them, a folder or a glob.
    input: Any = None
    # A .csv, .jsonl or .parquet file, or a folder that gets one file for each input file.
    output: str | None = None
    # A sample submission, whose columns and row order the output follows.
    sample: Any = None
    # The input's id column, if it is not the run's. An input that has none is numbered from 0.
    id: str | None = field(default=None, metadata=AS_TYPED)
    # The input's text columns, where they are named otherwise than in training.
    text: list[str] | None = field(default=None, metadata=AS_TYPED)
    # Input columns to copy to the output.
    keep: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # Which of the run's models predict, such as [fold-0].
    models: list[str] | None = None
    # Unrounded numbers from a run of grades, and grades from a regression run with metric=qwk.
    raw: bool = False
    grades: bool = False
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
    def into_folder(self) -> bool:
        output = self.output or ""
        return output.endswith("/") or not Path(output).suffix or user_path(output).is_dir()

    def conflicts(self) -> Conflicts:
        yield from missing(self, "predict", run="runs/base", input="new.csv", output="scores.csv")
        yield (
            self.sample is not None and self.into_folder,
            f"sample lays out one file, but output={self.output} is a folder. Name a file, such as submission.csv.",
        )

    def idle(self) -> Idle:
        yield from idle_file_settings("", [self.input], [self.sample, self.join])
        yield "keep", self.sample is not None, "with sample, which decides the output's columns. Remove one of them."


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
