"""Settings for `finetune probe`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from finetune.config.data import CrossValidation, Data, MetricName, TaskName
from finetune.config.parse import OUTSIDE_IDENTITY, limits
from finetune.config.rules import Conflicts, Idle
from finetune.config.training import Fast, Model, Precision
from finetune.errors import suggest

HeadKind = Literal["ridge", "kernel", "svr", "span_mlp"]
Reduction = Literal["mean", "max", "cls", "last"]

# The settings that only some heads read.
_READ_BY: dict[str, tuple[HeadKind, ...]] = {
    "head.penalty": ("ridge", "kernel"),
    "head.gamma": ("kernel", "svr"),
    "head.exact_rows": ("kernel",),
    "head.landmarks": ("kernel",),
    "head.feature_share": ("ridge", "kernel", "svr"),
    "head.svr": ("svr",),
    "head.mlp": ("span_mlp",),
    "seed": ("kernel", "span_mlp"),
}


@dataclass
class Backbones:
    backbone: list[str] = field(default_factory=lambda: [Model.backbone])


@dataclass
class Span:
    """The columns that place a span: its first character, and either its end (exclusive) or its own text."""

    start: str | None = None
    end: str | None = None
    text: str | None = None
    # The text column that the offsets count in, where there are several.
    within: str | None = None


@dataclass
class Embed:
    # 0 is the embeddings' output and -1 the top layer's.
    layers: list[int] | Literal["all"] = "all"
    pooling: list[Reduction] = field(default_factory=lambda: ["mean"])
    # Pool over each of these, and not over the whole text.
    spans: dict[str, Span] = field(default_factory=dict)
    max_length: int = field(default=512, metadata=limits(4))
    precision: Precision = "auto"
    # The folder of cached embeddings. By default $FINETUNE_EMBEDDINGS, or ~/.cache/finetune/embeddings.
    cache: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)

    @property
    def offset_columns(self) -> list[str]:
        return list(dict.fromkeys(name for span in self.spans.values() for name in (span.start, span.end) if name))

    @property
    def mention_columns(self) -> list[str]:
        return list(dict.fromkeys(span.text for span in self.spans.values() if span.text))


@dataclass
class SVR:
    """Both apply to standardised targets."""

    c: float = field(default=1.0, metadata=limits(above=0))
    epsilon: float = field(default=0.1, metadata=limits(0))


@dataclass
class MLP:
    hidden: list[int] = field(default_factory=lambda: [64], metadata=limits(1))
    dropout: float = field(default=0.5, metadata=limits(0, 0.99))
    # An L2 penalty beside the mean loss.
    weight_decay: float = field(default=0.15, metadata=limits(0))
    lr: float = field(default=1e-3, metadata=limits(above=0))
    epochs: int = field(default=20, metadata=limits(1))
    batch_size: int = field(default=64, metadata=limits(1))


@dataclass
class Head:
    kind: HeadKind = "ridge"
    # `standard` standardises each dimension on the training rows. `unit` gives each pooled vector length 1.
    scaling: Literal["standard", "unit"] = "standard"
    # The variance of all numeric features together, as a share of the embeddings'.
    feature_share: float = field(default=0.1, metadata=limits(above=0))
    # Penalties to choose from. By default, a grid that follows the inputs' scale.
    penalty: list[float] | None = field(default=None, metadata=limits(above=0))
    # RBF coefficients to choose from, as multiples of scikit-learn's gamma="scale".
    gamma: list[float] | None = field(default=None, metadata=limits(above=0))
    # With more training rows than this, the kernel is approximated from `landmarks` of them.
    exact_rows: int = field(default=8000, metadata=limits(1, 20_000))
    landmarks: int = field(default=2000, metadata=limits(1, 20_000))
    svr: SVR = field(default_factory=SVR)
    mlp: MLP = field(default_factory=MLP)


@dataclass
class ProbeConfig:
    data: Data = field(default_factory=Data)
    cv: CrossValidation = field(default_factory=CrossValidation)
    model: Backbones = field(default_factory=Backbones)
    embed: Embed = field(default_factory=Embed)
    head: Head = field(default_factory=Head)
    task: TaskName = "regression"
    metric: MetricName = "mcrmse"
    seed: int = field(default=0, metadata=limits(0))
    fast: Fast = field(default="auto", metadata=OUTSIDE_IDENTITY)
    out: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)

    def idle(self) -> Idle:
        kind = self.head.kind
        for key, readers in _READ_BY.items():
            yield (
                key,
                kind not in readers,
                f"with head.kind={kind}. Remove it, or set head.kind to {' or '.join(readers)}.",
            )
        yield "head.feature_share", not self.data.features, "without data.features. Remove it, or name the features."
        yield "cv.only", self.cv.only is not None, "for a probe, whose folds share one set of embeddings. Remove it."

    def conflicts(self) -> Conflicts:
        head, columns = self.head, self.data.text_columns
        lists: dict[str, Any] = {
            "model.backbone": self.model.backbone,
            "embed.layers": self.embed.layers,
            "embed.pooling": self.embed.pooling,
            "head.penalty": head.penalty,
            "head.gamma": head.gamma,
        }
        for key, values in lists.items():
            yield (
                isinstance(values, list) and (not values or len(set(values)) < len(values)),
                f"{key} is {values}. Give at least one value, and each only once.",
            )
        yield (
            head.kind == "svr" and len(head.gamma or ()) > 1,
            "head.kind=svr takes one head.gamma. To have it chosen, use head.kind=kernel.",
        )
        yield (
            self.cv.full_fits > 1 and head.kind != "span_mlp",
            f"cv.full_fits={self.cv.full_fits} would repeat one fit of head.kind={head.kind}. Use cv.full_fits=1.",
        )
        for name, span in self.embed.spans.items():
            key = f"embed.spans.{name}"
            yield (
                span.start is None or (span.end is None) == (span.text is None),
                f"{key} needs start, the column of its first character's offset, and one of end "
                "(the column of the offset after its last) and text (the column that holds the span itself).",
            )
            if span.within is None:
                yield (
                    len(columns) > 1,
                    f"There are several text columns. Name the one that holds the span in {key}.within.",
                )
            elif span.within not in columns:
                yield True, f'{key}.within: "{span.within}" is not a text column. {suggest(span.within, columns)}'
        paired = self.task == "comparisons" or bool(self.data.swap)
        yield paired and bool(self.embed.spans), "embed.spans cannot follow two texts that change places. Remove one."
        yield (
            self.task == "comparisons" and head.kind != "ridge",
            f"head.kind={head.kind} cannot score a text alone, as task=comparisons needs. Use head.kind=ridge.",
        )
        yield (
            head.kind == "span_mlp" and self.task != "regression",
            f"head.kind=span_mlp makes its own choice among candidates. Remove task={self.task}.",
        )
        targets, spans = len(self.data.targets), len(self.embed.spans)
        yield (
            head.kind == "span_mlp" and spans != targets + 1,
            f"head.kind=span_mlp needs {targets + 1} spans in embed.spans, and there are {spans}: "
            "the mention to resolve, then one candidate for each of data.targets, in the same order.",
        )
