"""Settings for `finetune report`."""

from dataclasses import dataclass, field

from finetune.config.data import Metric
from finetune.config.fields import limits
from finetune.errors import UserError


@dataclass
class ReportConfig:
    # Run folders or globs.
    runs: list[str] = field(default_factory=list)
    output: str = "report.html"
    # By default, the runs' own.
    metric: Metric | None = None
    # The column whose groups are resampled and scored, or `fold`. By default, the runs' cv.group.
    group: str | None = None
    # How many of the worst-predicted texts to show. With 0, the page holds none of the texts.
    worst: int = field(default=20, metadata=limits(0, 1000))

    def check(self, given: set[str]) -> None:
        if not self.runs:
            raise UserError("Name the runs to report on, as in 'runs=[runs/base,runs/blend]' or 'runs=runs/*'.")
        if not self.output.lower().endswith((".html", ".htm")):
            raise UserError(f'output is "{self.output}", but the report is a web page. End its name with .html.')
