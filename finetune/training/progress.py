"""The losses of recent steps: checked, shown, kept as curves and sent to Weights & Biases, which never gets a text."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.config.training import Tracking
from finetune.console import Progress, say
from finetune.errors import UserError
from finetune.training.checkpoint import Position
from finetune.training.schedule import Step


def check_available(settings: Tracking) -> None:
    # The `wandb/` folder that the client leaves in a working folder has a spec too, but no origin.
    if settings.kind == "wandb" and not getattr(find_spec("wandb"), "origin", None):
        raise UserError("tracking=wandb needs the wandb package. Install it with: pip install wandb")


class Tracker:
    """One model's wandb run. The same `run_id` carries on with the run that an earlier process began."""

    def __init__(
        self, settings: Tracking, *, group: str, name: str, run_id: str, config: dict[str, Any], folder: Path
    ) -> None:
        self._run: Any = None
        if settings.kind == "none":
            return
        with self._survive():
            import wandb

            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                mode=settings.mode,
                group=group,
                name=name,
                id=run_id,
                resume="allow",
                config=config,
                dir=folder,
                reinit="create_new",  # Leaves alone a run that the caller's own code has open.
                # wandb would upload the console, which shows a decoded input, and a notebook's cells.
                settings=wandb.Settings(console="off", save_code=False, disable_git=True, silent=True, symlink=False),
            )
            # wandb's own step only goes up, so it would drop what is logged between a checkpoint and a kill's redo.
            self._run.define_metric("*", step_metric="step")
            if self._run.url:
                say(f"wandb: {self._run.url}", every_process=True)

    def log(self, values: dict[str, Any], step: int) -> None:
        if self._run is not None:
            with self._survive():
                self._run.log(values | {"step": step})

    def finish(self, summary: dict[str, Any] | None) -> None:
        """Close the run. Without a summary, it is marked as having stopped before its end."""
        if self._run is not None:
            with self._survive():
                self._run.summary.update(summary or {})
                self._run.finish(exit_code=int(summary is None))
            self._run = None

    @contextmanager
    def _survive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"wandb failed, so training goes on without it: {error}", every_process=True)
            run, self._run = self._run, None
            if run is not None:
                with suppress(Exception):
                    run.finish(exit_code=1)


class Log(Progress):
    """Losses stay on the device until `flush`, which is the only place where training waits for it."""

    def __init__(
        self, name: str, steps: int, lr: float, position: Position, tracker: Tracker, *, speak: bool, bar: bool
    ):
        super().__init__(name, steps, position.step, speak=speak, bar=bar)
        self._lr, self._position, self._tracker = lr, position, tracker
        self._every = max(1, min(50, steps // 20))
        self._pending: list[tuple[Step, Tensor, int]] = []
        self._flushed = time.monotonic()
        self._earlier_seconds = position.seconds

    def step(self, step: Step, loss: Tensor, tokens: int) -> None:
        self._pending.append((step, loss, tokens))
        self._position.step = step.number
        if step.number % self._every == 0 or time.monotonic() - self._flushed > 5:
            self.flush()

    def flush(self) -> None:
        """Raises if a loss was not finite, so call it before anything is saved."""
        if not self._pending:
            return
        steps, on_device, tokens = zip(*self._pending, strict=True)
        losses, self._pending = torch.stack(on_device).tolist(), []
        for step, loss in zip(steps, losses, strict=True):
            if not math.isfinite(loss):
                raise UserError(
                    f"{self._name}, step {step.number}: the loss or its gradient is not finite, so training stopped. "
                    "Lower train.lr or, under fp16, set train.precision=bf16 or fp32."
                )
        now, last = time.monotonic(), steps[-1]
        speed = sum(tokens) / max(now - self._flushed, 1e-9)
        point = {
            "epoch": last.epoch,
            "loss": sum(losses) / len(losses),
            "lr": self._lr * last.rate,
            "tokens_per_second": speed,
        }
        self._position.curves["train"].append({"step": last.number, **point})
        self._position.seconds = self._earlier_seconds + now - self._began
        self._tracker.log(point, last.number)
        self._flushed = now
        facts = f"loss {point['loss']:.4f}, {speed:,.0f} tokens/s"
        self.update(last.number, facts, f"step {last.number}/{self._total}")

    def line(self, text: str) -> None:
        # In `finetune train | tee log`, Ctrl-C ends the reader first, and the checkpoint is still to be written.
        with suppress(BrokenPipeError):
            super().line(text)

    def evaluation(self, step: Step, metric: str, score: float) -> None:
        defined = score if math.isfinite(score) else None
        self._position.curves["validation"].append({"step": step.number, "epoch": step.epoch, "score": defined})
        self._tracker.log({f"validation_{metric}": score}, step.number)
        self.line(f"epoch {step.epoch:.2f}, {metric} {score:,.4f}")
        self._flushed = time.monotonic()  # Evaluation is no part of the next line's speed.
