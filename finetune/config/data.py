"""Settings for the table and its folds, shared by every command that reads data."""

import unicodedata
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, Literal

from finetune.config.parse import AS_TYPED, OUTSIDE_IDENTITY, limits

Cut = Literal["start", "end", "both"]
MetricName = Literal["mcrmse", "rmse", "mae", "pearson", "spearman", "qwk", "log_loss", "accuracy", "f1", "auc"]
TaskName = Literal["regression", "grades", "classes", "comparisons"]
# What a task starts from, unless the user or a recipe names another metric or loss.
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "grades": {"metric": "qwk"},
    "classes": {"metric": "log_loss", "loss": {"_target_": "finetune.model.losses.CrossEntropy"}},
    "comparisons": {"metric": "accuracy", "loss": {"_target_": "finetune.model.losses.BradleyTerry"}},
}
Quoting = Literal["auto", "on", "off"]


@dataclass
class Data:
    """A source is a path, an `hf://name:split` data set or, from Python, a DataFrame or `datasets.Dataset`."""

    train: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    test: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    id: str | None = field(default=None, metadata=AS_TYPED)
    text: list[str] = field(default_factory=list, metadata=AS_TYPED)
    targets: list[str] = field(default_factory=list, metadata=AS_TYPED)
    features: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # The names of the one target's classes. With any list here, that target is read as text.
    classes: list[str] | None = field(default=None, metadata=AS_TYPED)
    # The features that are read as text, each with the names of its categories.
    categories: dict[str, list[str]] = field(default_factory=dict, metadata=AS_TYPED)
    # A text column that comes before the others in the input.
    context: str | None = field(default=None, metadata=AS_TYPED)
    # Two columns that are read in both orders, and the targets that change places with them.
    swap: list[str] = field(default_factory=list, metadata=AS_TYPED)
    swap_targets: list[str] = field(default_factory=list, metadata=AS_TYPED)
    weight: str | None = field(default=None, metadata=AS_TYPED)
    encoding: str = field(default="utf-8", metadata=OUTSIDE_IDENTITY)
    columns: list[str] | None = field(default=None, metadata=OUTSIDE_IDENTITY | AS_TYPED)
    # In a tab-separated or one-column file: whether quotes wrap a cell (on) or are part of its text (off).
    quoting: Quoting = field(default="auto", metadata=OUTSIDE_IDENTITY)
    join: Any = field(default=None, metadata=OUTSIDE_IDENTITY)
    join_on: str | None = field(default=None, metadata=AS_TYPED)
    # Part name -> fixed text with {column} fields, in input order. It stands in for `text`.
    template: dict[str, str] = field(default_factory=dict, metadata=AS_TYPED)
    # Parts in the order that they are cut. Parts not named are cut last, the longest first.
    cut_order: list[str] = field(default_factory=list, metadata=AS_TYPED)
    # What is kept of a part that is too long. `both` keeps half from each end.
    cut: Cut = "start"
    # [regular expression, replacement] pairs, applied in order to the columns' text.
    replace: list[list[str]] = field(default_factory=list, metadata=AS_TYPED)
    # The model reads each column's text `evened`, and without the white space around it.
    normalize: bool = True
    # The run format whose rules read numbers, make folds and choose checkpoints. A stored run keeps its own.
    rules: int = field(default=2, metadata=limits(1, 2))

    @property
    def id_column(self) -> str:
        return self.id or "id"

    @property
    def text_columns(self) -> list[str]:
        """The columns that make up the input, in order of first use."""
        if self.template:
            fields = (name for part in self.template.values() for _, name, _, _ in Formatter().parse(part) if name)
            return list(dict.fromkeys(fields))
        return [self.context, *self.text] if self.context else self.text

    @property
    def feature_count(self) -> int:
        """How many numbers the features give the head: one each, or one for each category."""
        return sum(len(self.categories[name]) if name in self.categories else 1 for name in self.features)


@dataclass
class CrossValidation:
    folds: int = field(default=5, metadata=limits(0))
    group: str | None = field(default=None, metadata=AS_TYPED)
    stratify: str | None = field(default=None, metadata=AS_TYPED)
    seed: int = field(default=0, metadata=limits(0))
    column: str | None = field(default=None, metadata=AS_TYPED)
    from_run: str | None = field(default=None, metadata=OUTSIDE_IDENTITY)
    only: list[int] | None = field(default=None, metadata=OUTSIDE_IDENTITY)
    full_fits: int = field(default=0, metadata=limits(0))
    # Which models predict new text. `auto` is all that the run has.
    predict_with: Literal["auto", "folds", "full"] = "auto"


def listed(source: Any) -> list[Any]:
    """The tables of a setting that takes none, one or several."""
    if source is None:
        return []
    return list(source) if isinstance(source, list | tuple) else [source]


def evened(text: str) -> str:
    """With every line end as \\n, no-break spaces as spaces, and each accent composed with its letter."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text.replace("\u00a0", " ").replace("\u202f", " "))
