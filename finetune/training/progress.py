"""The losses of recent steps: checked, drawn as a bar or printed as lines, and kept as curves."""

import math
import sys
import time
from datetime import timedelta
from typing import Self

import torch
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from torch import Tensor

from finetune.console import say
from finetune.errors import UserError
from finetune.training.checkpoint import Position
from finetune.training.plan import Step
from finetune.training.tracking import Tracker

_SECONDS_BETWEEN_LINES = 30


class Log:
    """Losses stay on the device until `flush`, which is the only place where training waits for it."""

    def __init__(
        self, name: str, steps: int, lr: float, position: Position, tracker: Tracker, *, speak: bool, bar: bool
    ):
        self._name, self._steps, self._lr, self._position, self._tracker = name, steps, lr, position, tracker
        self._every = max(1, min(50, steps // 20))
        self._pending: list[tuple[Step, Tensor, int]] = []
        self._speak, self._first_step = speak, position.step
        self._began = self._flushed = time.monotonic()
        self._printed = -math.inf
        self._earlier_seconds = position.seconds
        # The bar is short, so that the time left fits in 80 columns.
        columns = (TextColumn(name), BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, transient=True) if speak and bar and sys.stdout.isatty() else None
        if self._bar:
            self._task = self._bar.add_task("", total=steps, completed=position.step)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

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

        left = timedelta(
            seconds=round((now - self._began) * (self._steps - last.number) / (last.number - self._first_step))
        )
        text = f"loss {point['loss']:.4f}, {speed:,.0f} tokens/s, {left} left"
        if self._bar:
            self._bar.update(self._task, completed=last.number, description=text)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or last.number == self._steps:
            self.line(f"step {last.number}/{self._steps}, {text}")
            self._printed = now

    def evaluation(self, step: Step, metric: str, score: float) -> None:
        defined = score if math.isfinite(score) else None
        self._position.curves["validation"].append({"step": step.number, "epoch": step.epoch, "score": defined})
        self._tracker.log({f"validation_{metric}": score}, step.number)
        self.line(f"epoch {step.epoch:.2f}, {metric} {score:,.4f}")
        self._flushed = time.monotonic()  # Evaluation is no part of the next line's speed.

    def line(self, text: str) -> None:
        if self._speak:
            say(f"{self._name}: {text}", every_process=True)
