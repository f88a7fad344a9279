"""A model's training state, in one safetensors file that is replaced atomically."""

import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from finetune.config.training import Checkpoint
from finetune.errors import UserError
from finetune.runs.files import atomic_file
from finetune.training.engine import Engine


@dataclass
class Position:
    """How far a model has come. The rows, rates and dropout of later steps follow from `step`."""

    step: int = 0
    seconds: float = 0.0
    curves: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {"train": [], "validation": []})
    best_score: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False
    tracking_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Checkpoints:
    """Only the first process touches the file, so several machines need no shared disk."""

    def __init__(self, path: Path, settings: Checkpoint, engine: Engine) -> None:
        self._path, self._settings = path, settings
        self._optimizer, self._gradients, self._processes = engine.optimizer, engine.gradients, engine.processes
        self._precision = engine.compute.precision
        self._tensors = self._optimizer.state()
        self._saved_at = time.monotonic()

    def due(self, step: int) -> bool:
        every_steps = self._settings.every_steps
        by_steps = every_steps is not None and step % every_steps == 0
        return by_steps or time.monotonic() - self._saved_at >= 60 * self._settings.every_minutes

    def save(self, position: Position) -> None:
        if self._processes.is_main:
            record = {
                "position": json.dumps(asdict(position)),
                "token_budget": str(self._gradients.budget),
                "precision": self._precision,
            }
            with atomic_file(self._path) as temporary:
                save_file(self._tensors, temporary, record)
        self._saved_at = time.monotonic()

    def restore(self, *, with_budget: bool) -> Position:
        """Load the checkpoint into the engine, if there is one. `with_budget` takes up its token budget too."""
        record = self._processes.broadcast(self._read() if self._processes.is_main and self._path.exists() else None)
        if record is None:
            return Position()
        self._optimizer.follow_main(self._processes, whole_state=True)
        if with_budget:
            # The same passes give the same roundings and dropout. A smaller card lowers it when memory runs out.
            self._gradients.budget = int(record["token_budget"])
        return Position(**json.loads(record["position"]))

    def _read(self) -> dict[str, str]:
        fix = "Delete it to train this fold from its start."
        try:
            with safe_open(self._path, "pt") as file:
                record = file.metadata()
                for name, tensor in self._tensors.items():
                    # On another card, `auto` may mean another precision, and only fp16 scales its loss.
                    if name == "loss_scale" and record.get("precision") != self._precision:
                        continue
                    if (stored := file.get_tensor(name)).shape != tensor.shape:
                        raise UserError(
                            f"{self._path} holds a model of another size, perhaps from other library versions. {fix}"
                        )
                    tensor.copy_(stored)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {self._path}: {error}. {fix}") from error
        return record
