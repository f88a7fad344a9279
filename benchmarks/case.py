"""What is timed, and what comes back."""

import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Literal

from finetune.api import compose
from finetune.config.training import TrainConfig

Job = Literal["train", "predict"]
Card = Literal["h100", "t4"]
TARGETS = [f"score{number}" for number in range(6)]  # The columns of generated essays, beside "text".


@dataclass(frozen=True)
class Texts:
    """A table to generate."""

    count: int = 1800
    full_length: bool = False  # Each text has exactly the maximum length.
    short: bool = False  # As long as sentence pairs, not essays.
    prefix: int = 0  # Every text opens with the same tokens, this many.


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
    generated: Texts | None = None
    card: Card = "h100"  # With "t4", ours takes the code paths of that card, whichever one runs it.

    @property
    def max_length(self) -> int:
        return self.config.train.max_length if self.job == "train" else self.config.infer_length

    @property
    def title(self) -> str:
        config, made = self.config, self.generated
        texts = ("short texts" if made.short else "essays") if made else str(config.data.train)
        texts += f" after {made.prefix:,} shared tokens," if made and made.prefix else ""
        texts += f" cut at {self.max_length:,}"
        if made and made.full_length:
            texts = f"texts of {self.max_length:,} tokens"
        card = ", a T4's code path" if self.card == "t4" else ""
        adapter = "" if config.adapter.kind == "none" else f", {config.adapter.kind}"
        return f"{self.shape or config.model.backbone}{adapter}, {texts}, batch {config.train.batch_size}{card}"


def make_case(
    job: Job,
    overrides: Sequence[str],
    scratch: Path,
    *,
    shape: str | None,
    tokenizer: str | None = None,
    steps: int = 8,
    repeats: int = 3,
    texts: Texts,
    card: Card = "h100",
) -> Case:
    """Check the overrides as `finetune train` does. Without `data.train`, the table is generated from `texts`."""
    generated = not gives(overrides, "data.train")
    values: dict[str, object] = {"model.backbone": str(scratch / shape)} if shape else {}
    if generated:
        values |= {"train": "essays.parquet", "text": "text", "targets": TARGETS}
    config = compose("train", overrides, config_dir=None, **values)
    case = Case(job, config, scratch, steps, repeats, shape, tokenizer, texts if generated else None, card)
    if generated:
        name = "-".join(map(str, (shape, *astuple(texts), case.max_length * texts.full_length)))
        config.data.train = str(scratch / f"{name}.parquet")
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
