"""Settings for `finetune predict`."""

from dataclasses import dataclass
from typing import Any

from finetune.config.rules import check_file_settings
from finetune.config.train import Fast
from finetune.errors import UserError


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

    def check(self, given: set[str]) -> None:
        for key, example in (("run", "runs/base"), ("input", "new.csv"), ("output", "scores.csv")):
            if getattr(self, key) is None:
                raise UserError(f"predict needs {key}, such as {key}={example}.")
        check_file_settings("", [self.input], [self.sample, self.join], given)
