"""Settings for `finetune train` and `finetune rescore`."""

from dataclasses import InitVar, dataclass, field
from typing import Any, Literal

from finetune.config.data import CrossValidation, Data, MetricName, TaskName
from finetune.config.parse import OTHER_KEYS, OUTSIDE_IDENTITY, limits

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Fast = Literal["auto", "on", "off"]


@dataclass
class Model:
    backbone: str = "microsoft/deberta-v3-base"
    dropout: float = field(default=0.0, metadata=limits(0, 0.99))
    # By default, the same as `dropout`. With 0, attention keeps its fast paths.
    attention_dropout: float | None = field(default=None, metadata=limits(0, 0.99))
    reinit_layers: int = field(default=0, metadata=limits(0))
    # Freezing any layer freezes the embeddings too.
    freeze_layers: int = field(default=0, metadata=limits(0))
    freeze_embeddings: bool = False
    gradient_checkpointing: bool = field(default=False, metadata=OUTSIDE_IDENTITY)
    # A run whose fold-k weights start fold k.
    init_from: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)


@dataclass
class Pooling:
    _target_: str = "finetune.model.pooling.MeanPooling"
    # 0 is the embeddings' output and -1 the top layer's.
    layers: list[int] | Literal["all"] = field(default_factory=lambda: [-1])
    mix: Literal["concat", "learned"] = "concat"
    # Pool over this part of the template, or this text column, only.
    part: str | None = None
    options: dict[str, Any] = field(default_factory=dict, metadata=OTHER_KEYS)


@dataclass
class ArcFace:
    # The auxiliary loss's share of the whole. 0 turns it off.
    share: float = field(default=0.0, metadata=limits(0, 0.99))
    # The column of classes. Without it, the fold's training targets are clustered into `classes`.
    column: str | None = None
    classes: int = field(default=38, metadata=limits(2))
    scale: float = field(default=13.0, metadata=limits(above=0))
    margin: float = field(default=0.1, metadata=limits(0, 1.5))
    smoothing: float = field(default=0.05, metadata=limits(0, 1))


@dataclass
class Loss:
    _target_: str = "finetune.model.losses.MSE"
    weights: list[float] | dict[str, float] | None = None
    arcface: ArcFace = field(default_factory=ArcFace)
    options: dict[str, Any] = field(default_factory=dict, metadata=OTHER_KEYS)


@dataclass
class Adapter:
    kind: Literal["none", "lora", "qlora", "fp8"] = "none"
    rank: int = field(default=16, metadata=limits(1))
    alpha: float = field(default=32.0, metadata=limits(above=0))
    dropout: float = field(default=0.0, metadata=limits(0, 0.99))
    # Names of linear layers. By default, every one in the backbone's layers.
    modules: list[str] | None = None


@dataclass
class Perturbation:
    """Adversarial weight perturbation. A rate of 0 turns it off."""

    rate: float = field(default=0.0, metadata=limits(0))
    bound: float = field(default=1e-3, metadata=limits(above=0))
    from_epoch: int = field(default=2, metadata=limits(1))


@dataclass
class Train:
    epochs: int = field(default=3, metadata=limits(1))
    batch_size: int = field(default=8, metadata=limits(1))
    lr: float = field(default=2e-5, metadata=limits(above=0))
    head_lr: float = field(default=1e-3, metadata=limits(above=0))
    layer_decay: float = field(default=1.0, metadata=limits(high=1, above=0))
    weight_decay: float = field(default=0.01, metadata=limits(0))
    schedule: Literal["linear", "cosine", "polynomial"] = "linear"
    power: float = field(default=3.0, metadata=limits(above=0))
    warmup: float = field(default=0.1, metadata=limits(0, 1))
    clip_norm: float | None = field(default=1.0, metadata=limits(above=0))
    max_length: int = field(default=512, metadata=limits(4))
    token_budget: int | None = field(default=None, metadata=limits(1) | OUTSIDE_IDENTITY)
    precision: Precision = "auto"
    # Evaluations an epoch. With 0, each fold is evaluated once, at its end.
    evals_per_epoch: int = field(default=0, metadata=limits(0))
    keep: Literal["last", "best"] = "last"
    # Stop after this many evaluations with no gain.
    patience: int | None = field(default=None, metadata=limits(1))
    ema: float | None = field(default=None, metadata=limits(high=0.99999, above=0))
    awp: Perturbation = field(default_factory=Perturbation)
    # What several processes share out: each step's texts, or whole folds.
    parallel: Literal["steps", "folds"] = field(default="steps", metadata=OUTSIDE_IDENTITY)
    # With it, a dry run works out what fits a card of this size, and reads no weights.
    card_gb: float | None = field(default=None, metadata=limits(above=0) | OUTSIDE_IDENTITY)


@dataclass
class Infer:
    max_length: int | None = field(default=None, metadata=limits(4))


@dataclass
class Pseudo:
    pool: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    teachers: list[str] = field(default_factory=list, metadata=OUTSIDE_IDENTITY)
    # `mixed` adds the pool to every epoch at `weight`. `first` trains on it for `epochs` before the real labels.
    stage: Literal["mixed", "first"] = "mixed"
    weight: float = field(default=0.5, metadata=limits(above=0))
    epochs: int = field(default=1, metadata=limits(1))


@dataclass
class Checkpoint:
    every_minutes: float = field(default=15.0, metadata=limits(above=0))
    every_steps: int | None = field(default=None, metadata=limits(1))


@dataclass
class Tracking:
    kind: Literal["none", "wandb"] = "none"
    project: str = "finetune"
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None


@dataclass
class Sweep:
    # Under multirun, keep weights for only this many of the best trials.
    keep_best: int | None = field(default=None, metadata=limits(1))


@dataclass
class TrainConfig:
    data: Data = field(default_factory=Data)
    cv: CrossValidation = field(default_factory=CrossValidation)
    model: Model = field(default_factory=Model)
    pooling: Pooling = field(default_factory=Pooling)
    loss: Loss = field(default_factory=Loss)
    adapter: Adapter = field(default_factory=Adapter)
    train: Train = field(default_factory=Train)
    infer: Infer = field(default_factory=Infer)
    pseudo: Pseudo = field(default_factory=Pseudo)
    task: TaskName = "regression"
    metric: MetricName = "mcrmse"
    seed: int = field(default=0, metadata=limits(0))
    checkpoint: Checkpoint = field(default_factory=Checkpoint, metadata=OUTSIDE_IDENTITY)
    tracking: Tracking = field(default_factory=Tracking, metadata=OUTSIDE_IDENTITY)
    sweep: Sweep = field(default_factory=Sweep, metadata=OUTSIDE_IDENTITY)
    fast: Fast = field(default="auto", metadata=OUTSIDE_IDENTITY)
    dry_run: bool = field(default=False, metadata=OUTSIDE_IDENTITY)
    # Lets a teacher import the pooling class that it names.
    trust_code: bool = field(default=False, metadata=OUTSIDE_IDENTITY)
    out: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)
    # Not a setting: the keys that must act, for the rules that wait until the backbone is known.
    given: InitVar[frozenset[str]] = frozenset()

    def __post_init__(self, given: frozenset[str]) -> None:
        vars(self)["given"] = given

    @property
    def infer_length(self) -> int:
        return self.infer.max_length or self.train.max_length


@dataclass
class RescoreConfig:
    run: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)
    infer: Infer = field(default_factory=Infer)
    fast: Fast = field(default="auto", metadata=OUTSIDE_IDENTITY)
    trust_code: bool = field(default=False, metadata=OUTSIDE_IDENTITY)
    out: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)
