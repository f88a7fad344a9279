"""Curves and scores in Weights & Biases. Texts are never sent, and a failure here never ends training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from finetune.config.train import Tracking
from finetune.console import say
from finetune.errors import UserError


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
