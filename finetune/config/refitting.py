"""Settings for `finetune refit`. Most come from the run, so these are only what may differ from it."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from finetune.config.data import Quoting, listed
from finetune.config.deciding import deciding_settings
from finetune.config.parse import AS_TYPED, limits
from finetune.config.rules import Conflicts, Idle, idle_file_settings, missing
from finetune.config.training import Adapter, Checkpoint, Fast, Loss, Model, Pooling, Tracking, Train

_KEEPS_SETTINGS = (
    "here: a refit keeps the run's settings, or the run's score would not be its own. Remove it, or distil into "
    "another model with model= and pseudo.pool."
)


@dataclass
class NewTables:
    """A value that is null stays the run's."""

    # Rows to add to the run's own, which may be among them.
    train: Any = None
    test: Any = None
    join: Any = None
    encoding: str | None = None
    columns: list[str] | None = field(default=None, metadata=AS_TYPED)
    quoting: Quoting | None = None


@dataclass
class StudentModel(Model):
    # Without a pool, it can only name the new place of the run's own backbone.
    backbone: str = ""


@dataclass
class StudentLoss(Loss):
    # By default, the teacher's.
    _target_: str = ""


@dataclass
class Pool:
    pool: Any = None
    stage: Literal["mixed", "first"] = "mixed"
    weight: float = field(default=0.5, metadata=limits(above=0))
    epochs: int = field(default=1, metadata=limits(1))


@dataclass
class RefitConfig:
    run: str | None = None
    data: NewTables = field(default_factory=NewTables)
    model: StudentModel = field(default_factory=StudentModel)
    pooling: Pooling = field(default_factory=Pooling)
    loss: StudentLoss = field(default_factory=StudentLoss)
    adapter: Adapter = field(default_factory=Adapter)
    train: Train = field(default_factory=Train)
    pseudo: Pool = field(default_factory=Pool)
    seed: int | None = field(default=None, metadata=limits(0))
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    tracking: Tracking = field(default_factory=Tracking)
    fast: Fast = "auto"
    dry_run: bool = False
    # Lets the run import the pooling and loss classes that it names.
    trust_code: bool = False
    out: str | None = None

    @property
    def distils(self) -> bool:
        return bool(self.model.backbone and listed(self.pseudo.pool))

    def _of_a_student(self) -> dict[str, bool]:
        """The keys and sections that would change the run's results, and whether each is off its default."""
        named = {
            "model": (
                "dropout",
                "attention_dropout",
                "reinit_layers",
                "freeze_layers",
                "freeze_embeddings",
                "init_from",
            ),
            "train": deciding_settings(self.train),
            "pseudo": ("stage", "weight", "epochs"),
        }
        keys = [f"{section}.{name}" for section, names in named.items() for name in names]
        usual = RefitConfig()
        return {key: attrgetter(key)(self) != attrgetter(key)(usual) for key in (*keys, "pooling", "loss", "adapter")}

    def conflicts(self) -> Conflicts:
        yield from missing(self, "refit", run="runs/base")
        if not self.distils:
            for key, changed in self._of_a_student().items():
                unlabelled = "model= distils the run into another model, which needs pseudo.pool, texts to label."
                yield changed, unlabelled if self.model.backbone else f"{key} does nothing {_KEEPS_SETTINGS}"

    def idle(self) -> Idle:
        for key in self._of_a_student():
            yield key, not self.distils, _KEEPS_SETTINGS
        tables = [self.data.train, self.data.test, self.pseudo.pool]
        yield from idle_file_settings("data.", tables, [self.data.join])
