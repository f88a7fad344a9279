"""What is timed, and what comes back."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from finetune.api import compose
from finetune.config.training import TrainConfig

Job = Literal["train", "predict"]
TARGETS = [f"score{number}" for number in range(6)]  # The columns of generated essays, beside "text".


@dataclass(frozen=True)
class Case:
    """`config` names the backbone and the table. Where they are generated, the first worker to need them does so."""

    job: Job
    config: TrainConfig
    scratch: Path
    steps: int = 8
    repeats: int = 3
    shape: str | None = None
    tokenizer: str | None = None
    generated: int = 0  # How many essays to generate.
    full_length: bool = False

    @property
    def max_length(self) -> int:
        return self.config.train.max_length if self.job == "train" else self.config.infer_length

    @property
    def title(self) -> str:
        config = self.config
        texts = "essays" if self.generated else str(config.data.train)
        texts = f"texts of {self.max_length:,} tokens" if self.full_length else f"{texts} cut at {self.max_length:,}"
        adapter = "" if config.adapter.kind == "none" else f", {config.adapter.kind}"
        return f"{self.shape or config.model.backbone}{adapter}, {texts}, batch {config.train.batch_size}"


def make_case(
    job: Job,
    overrides: Sequence[str],
    scratch: Path,
    *,
    shape: str | None,
    tokenizer: str | None = None,
    steps: int = 8,
    repeats: int = 3,
    texts: int = 1800,
    full_length: bool = False,
) -> Case:
    """Check the overrides as `finetune train` does. Without `data.train`, the table is `texts` generated essays."""
    generated = not gives(overrides, "data.train")
    values: dict[str, object] = {"model.backbone": str(scratch / shape)} if shape else {}
    if generated:
        values |= {"train": "essays.parquet", "text": "text", "targets": TARGETS}
    config = compose("train", overrides, config_dir=None, **values)
    case = Case(job, config, scratch, steps, repeats, shape, tokenizer, texts * generated, full_length)
    if generated:
        config.data.train = str(scratch / f"{shape}-{texts}-{case.max_length * full_length}.parquet")
    return case


def gives(overrides: Sequence[str], *keys: str) -> bool:
    return any(override.lstrip("+").partition("=")[0] in keys for override in overrides)


@dataclass
class Result:
    """One contender on one case. Without `seconds` it did not finish, and `note` says why."""

    tokens: int = 0  # Real tokens in a repeat.
    seconds: list[float] = field(default_factory=list)
    flops: float | None = None  # In a repeat.
    memory: int | None = None
    reserved: int | None = None
    out_of_memory: bool = False  # If so, `memory` is a lower bound.
    note: str = ""
    profile: str = ""
    wall: float = 0.0  # Loading and warm-up included.

    @property
    def speed(self) -> float:
        """Real tokens a second in the median repeat, or 0."""
        return self.tokens / statistics.median(self.seconds) if self.seconds else 0.0
